"""Several backward passes and a step equal the float64 reference's step on their summed rows."""

import copy

import numpy as np
import pytest
import torch

from recsys_kernels import defer_updates
from recsys_kernels._optimizers import OPTIMIZERS

from .kit import (
    DeferredPair,
    as_array,
    assert_near,
    batch_of,
    make_module,
    on_each_device,
    on_every_backend,
)

MIXED = [(300, 12), (9, 8)]
ONE_WIDTH = [(300, 8), (9, 8)]
ADAGRAD = {"optimizer": "exact_row_wise_adagrad", "learning_rate": 0.1}
# With a tiny eps, the order of a sum that nearly cancels decides the update.
ADAM = {"optimizer": "adam", "learning_rate": 0.1, "weight_decay": 0.1, "eps": 0.01}


@on_each_device
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_takes_one_step_for_several_passes(backend, optimizer):
    options = {"optimizer": optimizer, "weight_decay_mode": "l2"}
    if optimizer in ("exact_sgd", "exact_adagrad"):
        options["weight_decay"] = 0
    pair = DeferredPair(backend, ONE_WIDTH, **ADAM | options)
    for passes in (3, 1, 4):
        for samples in range(5, 5 + passes):
            pair.step(pair.batch(samples))
        pair.apply()
        pair.zero_grad()


@on_every_backend
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_counted_gathered_weighted_and_empty_passes_join(backend, pooling):
    specs = ONE_WIDTH if pooling == "none" else MIXED
    pair = DeferredPair(backend, specs, [0, 1, 1], pooling_mode=pooling, **ADAGRAD)
    padded = pair.batch(2, (1, 3))
    padded.indices[:2] = -1, 1000
    batches = [padded, pair.batch(2, (0, 0)), pair.batch(1, (17, 19))]
    if pooling != "none":
        batches += [pair.batch(2, weighted=True), pair.batch([[1, 0], [2, 1], [0, 0]])]
    for batch in batches:
        pair.step(batch)
    pair.assert_same_norm()
    pair.apply()


@on_every_backend
def test_sequences_with_hot_rows_and_a_16_bit_gradient_that_is_a_slice(backend):
    pair = DeferredPair(backend, ONE_WIDTH, pooling_mode="none", output_dtype="bf16", **ADAGRAD)
    for batch in (
        batch_of([[3] * 30 + [-1, 4], [0, 8] * 9]),
        batch_of([[-1], [-1]]),
        pair.batch(3),
    ):
        wide = torch.tensor(pair.rng.normal(size=(len(batch.indices), 11)))
        pair.step(batch, wide.to(pair.device, torch.bfloat16)[:, 3:])
    pair.assert_same_norm()
    pair.apply()


@on_every_backend
def test_a_scale_applies_only_to_the_passes_before_it(backend):
    pair = DeferredPair(backend, MIXED, **ADAM)
    pair.scale(7)
    for factor in (0.5, torch.tensor([-3.0], device=pair.device)):
        pair.step(pair.batch(3))
        pair.scale(factor)
        pair.assert_same_norm()
    pair.scale(torch.tensor(0.25))
    pair.apply()


@on_every_backend
def test_16_bit_gradients_join_float32_sums_and_are_clamped_first(backend):
    halves = {"weights_precision": "fp16", "output_dtype": "bf16", "stochastic_rounding": False}
    for clamp in (False, True):
        pair = DeferredPair(backend, ONE_WIDTH, gradient_clipping=clamp, **halves)
        for lengths in ((0, 4), (17, 19), (0, 4)):
            pair.step(pair.batch(1, lengths))
        pair.apply()


@on_every_backend
@pytest.mark.parametrize("specs", [ONE_WIDTH, MIXED], ids=["one width", "mixed"])
def test_sums_by_row_replace_the_gradient_and_take_further_passes(backend, specs):
    pair = DeferredPair(backend, specs, pooling_mode="mean", **ADAM)
    pair.step(batch_of([[5] * 11 + [7], [-1, 299], [8, 0], [8]]))
    pair.scale(0.5)
    held = pair.module.held_gradient()
    assert sorted(set(held.rows().tolist())) == [5, 7, 299, 300, 308, 309]
    rows = torch.tensor([5, 6, 7, 299, 300, 308], device=pair.device)
    pair.held[0, 6] = np.zeros(specs[0][1])  # Another replica's row.
    sums = held.sum_by_row(rows, [4, 2])
    assert_near(sums.sort().values, np.sort(np.concatenate(list(pair.held.values()))))
    pair.apply()
    pair.step(pair.batch(2))
    pair.apply()


@on_each_device
@pytest.mark.parametrize("dims", [(16, 16), (4, 128, 520)])
def test_hot_rows_repeat_bit_for_bit(backend, dims):
    results = []
    for _ in range(2):
        pair = DeferredPair(backend, [(300, dim) for dim in dims], **ADAGRAD)
        for _ in range(3):
            pair.step(batch_of([pair.rng.integers(3, size=100) ** 5 for _ in range(4 * len(dims))]))
        pair.assert_same_norm()
        pair.apply()
        results.append([pair.updates.grad_norm(), *pair.module.split_embedding_weights()])
    assert all(map(torch.equal, *results))


@on_each_device
def test_deferred_tables_behave_as_ordinary_parameters(backend):
    pair = DeferredPair(backend, ONE_WIDTH, **ADAM)
    pair.updates.step()  # With no gradient, it counts no step.
    pair.step(pair.batch(4))
    pair.zero_grad()
    pair.assert_same_norm()
    grad = torch.ones(4, 16, device=pair.device)
    pair.step(pair.batch(4), grad)
    grad.fill_(torch.nan)
    with torch.no_grad():
        pair.module(*pair.batch(4).tensors(pair.device))
    pair.module.set_learning_rate(0.5)
    pair.reference.options["learning_rate"] = 0.5
    pair.apply()
    pair.assert_same_norm()
    pair.apply()
    pair.module(*pair.batch(4, (1, 2)).tensors(pair.device)).backward(grad)
    assert pair.updates.grad_norm().isnan()


@on_every_backend
def test_a_frozen_table_holds_no_gradient(backend):
    pair = DeferredPair(backend, MIXED, **ADAM)
    pair.module._engine.freeze(frozenset({1}))
    for lengths in ((0, 4), (17, 19)):
        pair.step(pair.batch(1, lengths))
    pair.held = {(table, row): g for (table, row), g in pair.held.items() if table == 0}
    pair.assert_same_norm()
    pair.apply()


@on_each_device
def test_a_compiled_lookup_defers_too(backend):
    pair = DeferredPair(backend, ONE_WIDTH, pooling_mode="mean", **ADAM)
    compiled = torch.compile(pair.module, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        batch = pair.batch(3, (2, 2))
        compiled(*batch.tensors(pair.device)).sum().backward()
        _, call = pair.reference.forward(batch.indices, batch.offsets)
        pair.reference.backward(call, np.ones(48), held=pair.held)
    pair.apply()


def test_a_copy_updates_in_backward_again():
    module = make_module("cpu", ONE_WIDTH)
    defer_updates(module)
    twin = copy.deepcopy(module)
    twin(torch.tensor([1, 1]), torch.tensor([0, 1, 2])).sum().backward()
    assert not torch.equal(twin.weights, module.weights)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not list"):
        defer_updates([])
    with pytest.raises(ValueError, match="Linear has no tables"):
        defer_updates(torch.nn.Linear(1, 1))
    updates = defer_updates(make_module("cpu", ONE_WIDTH))
    with pytest.raises(ValueError, match="one element"):
        updates.scale_gradients(torch.ones(2))
    with pytest.raises(TypeError, match="not str"):
        updates.scale_gradients("2")


def clipped_step(pair, inputs):
    pair.updates.zero_grad()
    for tensors in inputs:
        output = pair.module(*tensors)
        output.backward(output.detach())
    pair.updates.scale_gradients(1 / pair.updates.grad_norm())
    pair.updates.step()


def follow_clipped_step(pair, batches):
    held = {}
    for batch in batches:
        output, call = pair.reference.forward(*vars(batch).values())
        pair.reference.backward(call, output, held=held)
    norm = np.sqrt(sum(g @ g for g in held.values()))
    pair.steps += 1
    pair.reference.apply({row: g / norm for row, g in held.items()}, pair.steps, 0.1)


@pytest.mark.gpu
def test_a_clipped_step_never_waits_and_replays_from_a_graph():
    pair = DeferredPair("cuda", MIXED, pooling_mode="mean", **ADAM)
    batches = [pair.batch(20, (3, 3), weighted=True), pair.batch(20, (20, 20))]
    inputs = [batch.tensors("cuda") for batch in batches]
    stream, busy, graph = torch.cuda.Stream(), torch.cuda.Event(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # Loading a kernel, or a first allocation, may wait.
            clipped_step(pair, inputs)
        torch.cuda._sleep(2_000_000_000)
        busy.record()
        clipped_step(pair, inputs)
        assert not busy.query()
    with torch.cuda.graph(graph, stream=stream):
        clipped_step(pair, inputs)
    graph.replay()
    graph.replay()
    for _ in range(6):
        follow_clipped_step(pair, batches)
    pair.assert_same_tables()
    with pytest.raises(RuntimeError, match="cannot enter or leave a CUDA graph"):
        pair.updates.step()


@pytest.mark.gpu
def test_memory_follows_the_ids_and_not_the_tables():
    module = make_module("cuda", [(2_000_000, 16)], **ADAGRAD)
    updates, grad = defer_updates(module), torch.ones(100, 16, device="cuda")
    ids = torch.randint(2_000_000, (2000,), device="cuda")
    offsets = torch.arange(101, device="cuda") * 20
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    for _ in range(4):
        module(ids, offsets).backward(grad)
    norm = as_array(updates.grad_norm())
    updates.step()
    updates.zero_grad()
    stats = torch.cuda.memory_stats()
    assert norm > 0
    assert stats["requested_bytes.all.peak"] - before < 2 * 4 * grad.nbytes + 50 * 4 * len(ids)
    assert stats["requested_bytes.all.current"] == before
    module(ids, offsets).backward(grad)
    with pytest.raises(RuntimeError, match="before moving"):
        module.cpu()
