"""Frozen tables keep their weights and state, and the others train as they would have."""

import numpy as np
import pytest
import torch

from .kit import make_module, on_every_backend, random_batch

# Large and counted tables of two widths, one of them read by two features.
SPECS, FEATURES = [(300, 12), (9, 8), (290, 8), (7, 12)], [0, 1, 2, 1, 3]


def state_of(module):
    pairs = zip(module.split_embedding_weights(), module.split_optimizer_states(), strict=True)
    return [[tensor.clone() for tensor in (weights, *states)] for weights, states in pairs]


@on_every_backend
@pytest.mark.parametrize("frozen", [{0, 1}, {2, 3}])
def test_only_the_tables_that_are_not_frozen_train(backend, frozen):
    options = {"optimizer": "adam", "weight_decay": 0.1}
    module, plain = (make_module(backend, SPECS, FEATURES, **options) for _ in range(2))
    batch = random_batch(np.random.default_rng(0), [SPECS[t][0] for t in FEATURES], 1, (16, 18))
    inputs, start = batch.tensors(module.weights.device), state_of(module)
    module._engine.freeze(frozenset(frozen))
    for each in (module, plain):
        each(*inputs).sum().backward()
    expected = [start[t] if t in frozen else new for t, new in enumerate(state_of(plain))]
    torch.testing.assert_close(state_of(module), expected)
    for table in frozen:
        assert all(map(torch.equal, state_of(module)[table], start[table]))

    module._engine.freeze(frozenset())
    module(*inputs).sum().backward()
    assert not any(torch.equal(state_of(module)[t][0], start[t][0]) for t in frozen)
