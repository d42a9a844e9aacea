"""Builds a module and the float64 reference, feeds both the same batches, and compares them."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
import triton

from recsys_kernels import TableBatchedEmbeddingBags, defer_updates
from recsys_kernels._engine import Engine
from recsys_kernels._options import parse
from recsys_kernels._triton.backend import TritonBackend

from .reference import DEFAULTS, Reference

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
INTERPRETER = pytest.param(
    "interpreter",
    marks=pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="Triton is compiling"),
)
on_triton = pytest.mark.parametrize("backend", [INTERPRETER, CUDA])
on_every_backend = pytest.mark.parametrize("backend", ["cpu", INTERPRETER, CUDA])
on_each_device = pytest.mark.parametrize("backend", ["cpu", CUDA])


def device_of(backend):
    return torch.device("cuda", 0) if backend == "cuda" else torch.device("cpu")


@contextmanager
def triton_on_cpu():
    def make_backend(engine, device):
        return TritonBackend(engine.geometry, engine.options, device)

    # The CPU then stands in for a GPU, with tables "in host memory" too.
    locations = mock.patch.dict(parse._LOCATIONS["cpu"], parse._LOCATIONS["cuda"])
    with mock.patch.object(Engine, "_make_backend", make_backend), locations:
        yield


def make_module(backend, specs, *arguments, **options):
    """Return a module whose tables have seeded values in [-1, 1]."""
    options["device"] = device_of(backend)
    if backend == "interpreter":
        with triton_on_cpu():
            module = TableBatchedEmbeddingBags(specs, *arguments, **options)
    else:
        module = TableBatchedEmbeddingBags(specs, *arguments, **options)
    generator = torch.Generator().manual_seed(0)
    for table in module.split_embedding_weights():
        table.copy_(torch.rand(table.shape, generator=generator) * 2 - 1)
    return module


@dataclass
class Batch:
    indices: list
    offsets: list
    weights: list | None = None
    sizes: list | None = None

    def tensors(self, device, dtype=torch.int64):
        ids = [torch.tensor(v, dtype=dtype, device=device) for v in (self.indices, self.offsets)]
        return *ids, None if self.weights is None else torch.tensor(self.weights, device=device)


def batch_of(bags, weights=None):
    offsets = np.cumsum([0, *map(len, bags)]).tolist()
    return Batch([int(row) for bag in bags for row in bag], offsets, weights)


def random_batch(rng, feature_rows, samples, lengths=(0, 4), weighted=False):
    """Return a skewed batch. `samples` is the batch size, or each feature's size on each rank."""
    sizes = None if isinstance(samples, int) else samples
    counts = [samples] * len(feature_rows) if sizes is None else map(sum, sizes)
    batch = batch_of(
        [
            (rows * rng.random(rng.integers(lengths[0], lengths[1] + 1)) ** 2).astype(int)
            for rows, count in zip(feature_rows, counts, strict=True)
            for _ in range(count)
        ]
    )
    batch.sizes = sizes
    if weighted:
        batch.weights = rng.uniform(-1, 2, len(batch.indices)).astype(np.float32).tolist()
    return batch


def as_array(tensor):
    return tensor.detach().cpu().double().numpy()


def assert_near(actual, expected, dtype=torch.float32, what="value"):
    """Allow one unit in the last place of `dtype`, plus float32's error on sums of this size."""
    expected = np.asarray(expected)
    finite = np.abs(expected[np.isfinite(expected)])
    slack = 1e-5 * max(finite.max(initial=0), 1e-30)
    actual = as_array(actual).reshape(expected.shape)
    np.testing.assert_allclose(actual, expected, torch.finfo(dtype).eps, slack, err_msg=what)


class Pair:
    """Our module and the reference, with the same tables and options."""

    def __init__(self, backend, specs, feature_table_map=None, **options):
        self.device = device_of(backend)
        self.rng = np.random.default_rng(0)
        self.module = make_module(backend, specs, feature_table_map, **options)
        tables = map(as_array, self.module.split_embedding_weights())
        shared = {name: value for name, value in options.items() if name in DEFAULTS}
        self.reference = Reference(list(tables), feature_table_map, **shared)
        self.feature_rows = [specs[table][0] for table in self.reference.features]
        self.held = None

    def batch(self, samples, lengths=(0, 4), weighted=False):
        return random_batch(self.rng, self.feature_rows, samples, lengths, weighted)

    def set_row(self, table, row, value):
        self.module.split_embedding_weights()[table][row] = value
        self.reference.tables[table][row] = value

    def step(self, batch, grad=None, wanted=None, id_dtype=torch.int64):
        """Run one forward and backward, compare every result, and return the output."""
        indices, offsets, weights = batch.tensors(self.device, id_dtype)
        if weights is not None:
            weights.requires_grad_()
        flags = None if wanted is None else torch.tensor(wanted, device=self.device).int()
        output = self.module(indices, offsets, weights, flags, batch.sizes)
        expected, call = self.reference.forward(
            batch.indices, batch.offsets, batch.weights, batch.sizes
        )
        assert_near(output, expected, output.dtype, "output")
        assert (indices.tolist(), offsets.tolist()) == (batch.indices, batch.offsets)

        if grad is None:
            grad = torch.tensor(self.rng.normal(size=output.shape))
        grad = grad.to(self.device, output.dtype)
        output.backward(grad)
        weight_grad = self.reference.backward(call, as_array(grad), wanted, self.held)
        if weights is not None and self.reference.options["pooling_mode"] != "none":
            assert_near(weights.grad, weight_grad, what="gradient of per-sample weights")
        self.assert_same_tables()
        return output

    def assert_same_tables(self):
        for number, table in enumerate(self.module.split_embedding_weights()):
            assert_near(table, self.reference.tables[number], table.dtype, f"table {number}")
            # The next step starts from the same rounded values.
            self.reference.tables[number][:] = as_array(table)
        ours = self.module.split_optimizer_states() or [[] for _ in self.reference.states]
        for number, states in enumerate(ours):
            for actual, expected in zip(states, self.reference.states[number], strict=True):
                assert actual.shape == expected.shape
                assert_near(actual, expected, what=f"state of table {number}")


class DeferredPair(Pair):
    """`step` only accumulates, and checks that no table moves. `apply` updates them."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.updates, self.held, self.steps = defer_updates(self.module), {}, 0

    def scale(self, factor):
        self.updates.scale_gradients(factor)
        self.held = {row: float(factor) * g for row, g in self.held.items()}

    def assert_same_norm(self):
        assert_near(self.updates.grad_norm(), np.sqrt(sum(g @ g for g in self.held.values())))

    def apply(self):
        self.updates.step()
        self.steps += 1
        self.reference.apply(self.held, self.steps, self.reference.options["learning_rate"])
        self.assert_same_tables()
        assert self.module.iter.item() == self.steps

    def zero_grad(self):
        self.updates.zero_grad()
        self.held = {}
