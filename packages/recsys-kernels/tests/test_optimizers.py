import contextlib
import pickle

import numpy as np
import pytest
import torch

from recsys_kernels._optimizers import OPTIMIZERS

from .kit import (
    CUDA,
    INTERPRETER,
    Pair,
    as_array,
    assert_near,
    batch_of,
    device_of,
    make_module,
    on_each_device,
    on_every_backend,
)
from .reference import Reference

ROWWISE = {"optimizer": "exact_row_wise_adagrad"}
SETTINGS = {
    "sgd": {"optimizer": "exact_sgd"},
    "adagrad": {"optimizer": "exact_adagrad", "eps": 0.1},
    "rowwise": ROWWISE,
    "rowwise l2": {**ROWWISE, "weight_decay": 0.3, "weight_decay_mode": "l2"},
    "rowwise decoupled": {**ROWWISE, "weight_decay": 0.3, "weight_decay_mode": "decouple"},
    "rowwise max_norm": {**ROWWISE, "max_norm": 1.3},
    "adam": {"optimizer": "adam", "weight_decay": 0.3, "beta1": 0.8},
    "partial adam": {"optimizer": "partial_row_wise_adam", "weight_decay": 0.3},
    "lamb": {"optimizer": "lamb", "weight_decay": 0.3, "beta2": 0.9},
    "partial lamb": {"optimizer": "partial_row_wise_lamb", "weight_decay": 0.3},
    "lars": {"optimizer": "lars_sgd", "weight_decay": 0.3, "eta": 0.5, "momentum": 0.7},
    "clipping": {"gradient_clipping": True, "max_gradient": 0.4},
}


@on_every_backend
@pytest.mark.parametrize("name", SETTINGS)
def test_two_steps_match_the_reference(backend, name):
    pair = Pair(backend, [(12, 6)], learning_rate=0.2, **SETTINGS[name])
    for _ in range(2):
        pair.step(pair.batch(8, (0, 2), weighted=name == "clipping"))


@on_every_backend
def test_a_zero_gradient_still_updates_and_an_unread_row_never_does(backend):
    pair = Pair(backend, [(3, 8)], optimizer="adam", learning_rate=0.2)
    pair.step(batch_of([[0], [1]]))
    before = pair.module.split_embedding_weights()[0].clone()
    pair.step(batch_of([[0]]), torch.zeros(1, 8))
    changed = (pair.module.split_embedding_weights()[0] != before).any(1)
    assert changed.tolist() == [True, False, False]


@on_each_device
@pytest.mark.parametrize("optimizer", ["exact_row_wise_adagrad", "lamb", "lars_sgd"])
def test_zero_norms_and_a_zero_epsilon_give_no_nan(backend, optimizer):
    module = make_module(backend, [(3, 6)], optimizer=optimizer, eps=0)
    module.split_embedding_weights()[0].zero_()
    output = module(*batch_of([[0], [1]]).tensors(device_of(backend)))
    output.backward(torch.zeros_like(output))
    assert not module.split_embedding_weights()[0].any()


@on_every_backend
def test_each_backward_uses_the_rate_of_its_own_forward_and_the_next_step(backend):
    pair = Pair(backend, [(6, 6)], optimizer="adam")
    calls = []
    for rate in (0.1, 0.5):
        pair.module.set_learning_rate(rate)
        pair.reference.options["learning_rate"] = rate
        batch = pair.batch(4, (1, 2))
        indices, offsets, _ = batch.tensors(pair.device)
        output = pair.module(indices, offsets)
        calls.append((output, pair.reference.forward(batch.indices, batch.offsets)[1]))
    pair.module.set_learning_rate(9.0)
    for output, call in reversed(calls):
        output.backward(output.detach())
        pair.reference.backward(call, as_array(output))
    pair.assert_same_tables()


@on_every_backend
@pytest.mark.parametrize("optimizer", ["adam", "exact_adagrad"])
def test_an_evaluation_does_not_advance_the_step(backend, optimizer):
    pair = Pair(backend, [(6, 6)], optimizer=optimizer, learning_rate=0.2)
    inputs = pair.batch(2).tensors(pair.device)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not pair.module(*inputs).requires_grad
    pair.module.eval()(*inputs)
    pair.module.train()
    for batch in (batch_of([[]]), pair.batch(4, (1, 2))):
        pair.step(batch)
    assert pair.module.iter.item() == 2


@on_every_backend
def test_adams_step_counts_backward_passes_in_either_mode(backend):
    pair = Pair(backend, [(6, 6)], optimizer="partial_row_wise_adam", learning_rate=0.2)
    batch = pair.batch(4, (1, 2))
    pair.module(*batch.tensors(pair.device))
    output = pair.module.eval()(*batch.tensors(pair.device))
    _, call = pair.reference.forward(batch.indices, batch.offsets)
    for _ in range(2):
        output.backward(output.detach(), retain_graph=True)
        pair.reference.backward(call, as_array(output))
    pair.assert_same_tables()


@pytest.mark.parametrize("mode", ["none", "l2", "decouple"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("option", ["weight_decay", "max_norm"])
def test_an_option_is_refused_exactly_where_it_would_do_nothing(option, optimizer, mode):
    options = {"optimizer": optimizer, "weight_decay_mode": mode}
    references = [Reference([[[1, 2]]], **options, **{option: value}) for value in (0, 0.5)]
    for reference in references:
        reference.apply({(0, 0): np.array([0.3, -1])}, 1, 0.1)
    has_effect = (references[0].tables[0] != references[1].tables[0]).any()
    module = make_module("cpu", [(1, 2)], **options)
    calls = [lambda: make_module("cpu", [(1, 2)], **options, **{option: 0.5})]
    if option == "weight_decay":
        calls.append(lambda: module.update_hyper_parameters({option: 0.5}))
    for call in calls:
        refusal = pytest.raises(ValueError, match=f"{option}=0.5 does nothing.*or use")
        with contextlib.nullcontext() if has_effect else refusal:
            call()


def test_a_pickle_with_an_unread_weight_decay_trains_as_it_did():
    pair = Pair("cpu", [(6, 6)], learning_rate=0.2)
    pair.module._current_rates = pair.module._current_rates._replace(weight_decay=0.5)
    pair.module = pickle.loads(pickle.dumps(pair.module))
    pair.module.set_learning_rate(0.2)
    pair.step(pair.batch(4, (1, 2)))


@on_each_device
def test_the_step_and_the_hyperparameters_can_be_set(backend):
    pair = Pair(backend, [(6, 6)], optimizer="adam")
    pair.module.set_optimizer_step(3)
    changes = {"eps": 0.01, "beta1": 0.5, "beta2": 0.0, "weight_decay": 0.1}
    pair.module.update_hyper_parameters({"lr": 0.3, **changes})
    pair.reference.options.update(changes, learning_rate=0.3)
    pair.reference.step = 3
    pair.step(pair.batch(4, (1, 2)))
    assert pair.module.get_learning_rate() == 0.3


def nudge(backend, dtype, start, change, rows, **options):
    """Every element starts at `start`, and one step of SGD adds `change`."""
    module = make_module(backend, [(rows, 64)], weights_precision=dtype, learning_rate=1, **options)
    (table,) = module.split_embedding_weights()
    table.fill_(start)
    ids = torch.arange(rows + 1, device=table.device)
    output = module(ids[:-1], ids)
    output.backward(torch.full_like(output, -change))
    return table.double().cpu()


@pytest.mark.parametrize(
    ("backend", "dtype", "rows"),
    [
        ("cpu", torch.float16, 1024),
        ("cpu", torch.bfloat16, 1024),
        pytest.param("interpreter", torch.float16, 16, marks=INTERPRETER.marks),
        pytest.param("cuda", torch.float16, 8192, marks=CUDA.marks),
        pytest.param("cuda", torch.bfloat16, 8192, marks=CUDA.marks),
    ],
)
@pytest.mark.parametrize("start", [-1.5, 0.0], ids=["normal", "subnormal"])
def test_stochastic_rounding_is_unbiased(backend, dtype, rows, start):
    torch.manual_seed(0)
    info = torch.finfo(dtype)
    last_place = info.eps if start else info.eps * info.smallest_normal
    if dtype == torch.bfloat16 and not start:
        start, last_place = 2.0**-100, info.eps * 2.0**-100
    moves = (nudge(backend, dtype, start, last_place / 4, rows) - start) / last_place
    assert set(moves.unique().tolist()) == {0, 1}
    spread = (0.25 * 0.75) ** 0.5
    assert abs(moves.mean() - 0.25) < 4 * spread / moves.numel() ** 0.5
    # Noise shared along a row or a column would make their means scatter.
    assert moves.mean(1).std() < 1.5 * spread / 8
    assert moves.mean(0).std() < 1.5 * spread / rows**0.5


@on_every_backend
def test_rounding_is_to_nearest_when_switched_off_and_never_touches_float32(backend):
    assert (nudge(backend, torch.float16, 1, 2**-12, 2, stochastic_rounding=False) == 1).all()
    assert (nudge(backend, torch.float32, 1, 2**-20, 2) == 1 + 2**-20).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on_each_device
def test_stochastic_rounding_leaves_a_value_that_needs_none(backend, dtype):
    for start in (1, -2, 2 - torch.finfo(dtype).eps, torch.finfo(dtype).max, 2.0**-20, 0):
        assert (nudge(backend, dtype, start, 0, 2000) == start).all()


@on_every_backend
def test_stochastic_rounding_keeps_nan_and_infinity(backend):
    assert nudge(backend, torch.float16, 1, float("nan"), 1).isnan().all()
    assert nudge(backend, torch.float16, 1, -float("inf"), 1).isneginf().all()


@on_each_device
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_100_000_lookups_of_one_row_are_accurate_and_repeat_bit_for_bit(backend, precision):
    device = device_of(backend)
    generator = torch.Generator().manual_seed(0)
    ids = torch.cat(
        [torch.full((100_000,), 7), torch.randint(8, 999, (20_000,), generator=generator)]
    )
    ids = ids[torch.randperm(len(ids), generator=generator)]
    grad = torch.rand(30_000, 32, generator=generator)

    def train(seed):
        module = make_module(backend, [(999, 32)], weights_precision=precision, learning_rate=1e-4)
        before = module.split_embedding_weights()[0].cpu().clone()
        torch.manual_seed(seed)
        module(ids.to(device), torch.arange(30_001, device=device) * 4).backward(grad.to(device))
        return before, module.split_embedding_weights()[0].cpu()

    before, after = train(1)
    expected = before[7].double() - 1e-4 * (ids == 7).view(-1, 4).sum(1).double() @ grad.double()
    assert_near(after[7], expected.numpy(), after.dtype)
    assert torch.equal(after, train(1)[1])
    assert torch.equal(after, train(2)[1]) == (precision == "fp32")
