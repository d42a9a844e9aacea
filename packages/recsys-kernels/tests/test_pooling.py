"""Forward and backward against the float64 reference, across layouts and types."""

import numpy as np
import pytest
import torch

from .kit import Pair, batch_of, on_each_device, on_every_backend

ADAGRAD = {"optimizer": "exact_row_wise_adagrad", "learning_rate": 0.1}


@on_every_backend
@pytest.mark.parametrize(
    ("pooling", "weighted"), [("sum", 0), ("sum", 1), ("mean", 0), ("mean", 1)]
)
def test_mixed_widths_and_a_table_shared_by_distant_features(backend, pooling, weighted):
    pair = Pair(backend, [(9, 12), (300, 8)], [0, 1, 0], pooling_mode=pooling, **ADAGRAD)
    pair.step(pair.batch(5, weighted=weighted))


@on_every_backend
def test_no_pooling_gives_one_row_per_id_and_ignores_weights(backend):
    pair = Pair(backend, [(9, 12), (300, 12)], [0, 1, 0], pooling_mode="none", **ADAGRAD)
    batch = pair.batch(4, weighted=True)
    assert pair.step(batch).shape == (len(batch.indices), 12)


@on_every_backend
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_variable_batches_with_empty_ranks_and_features(backend, pooling):
    pair = Pair(backend, [(9, 4), (30, 8)], [1, 0, 1], pooling_mode=pooling, **ADAGRAD)
    pair.step(pair.batch([[2, 0, 3], [0, 0, 0], [1, 4, 2]], weighted=pooling == "mean"))


@on_each_device
@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("dim", [1, 7, 64, 130, 1000, 4096])
def test_any_width(backend, dim, pooling):
    pair = Pair(backend, [(40, dim), (3, dim)], pooling_mode=pooling, **ADAGRAD)
    for _ in range(2):
        pair.step(pair.batch(150, (0, 6)))


@on_every_backend
def test_odd_and_very_wide_rows_in_one_module(backend):
    pair = Pair(backend, [(5, 257), (4, 1), (6, 129)], **ADAGRAD)
    pair.step(pair.batch(2, (1, 2), weighted=True))


@on_each_device
@pytest.mark.parametrize(
    ("table", "output"), [("fp16", "fp32"), ("bf16", "bf16"), ("fp32", "fp16"), ("fp16", "bf16")]
)
def test_table_and_output_precisions(backend, table, output):
    specs = [(20, 32), (500, 32)]
    pair = Pair(backend, specs, weights_precision=table, output_dtype=output, **ADAGRAD)
    pair.step(pair.batch(40, weighted=True))
    pair.step(pair.batch(40, (20, 40)))


@on_every_backend
@pytest.mark.parametrize("dims", [(16, 136), (16, 12)], ids=["eight at a time", "four"])
def test_float16_tables_with_a_float16_output(backend, dims):
    pair = Pair(backend, [(20, dim) for dim in dims], weights_precision="fp16", output_dtype="fp16")
    pair.step(pair.batch(2, (1, 4)))


@on_every_backend
def test_float16_tables_and_int32_ids(backend):
    pair = Pair(backend, [(20, 16)], weights_precision=torch.float16, **ADAGRAD)
    pair.step(pair.batch(6), id_dtype=torch.int32)


@on_every_backend
@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize("bags", [[], [[], [], [], []]], ids=["no bags", "empty bags"])
def test_nothing_to_look_up(backend, pooling, bags):
    pair = Pair(backend, [(5, 8), (6, 8)], pooling_mode=pooling, optimizer="adam")
    assert not pair.step(batch_of(bags, weights=[])).any()


@on_every_backend
def test_a_table_with_no_rows_gives_zeros(backend):
    pair = Pair(backend, [(4, 8), (0, 8), (4, 8)], **ADAGRAD)
    assert not pair.step(batch_of([[3], [0, 1], [0]]))[:, 8:16].any()


@on_every_backend
@pytest.mark.parametrize("samples", [4, [[2, 1], [0, 2]]], ids=["fixed", "variable"])
def test_only_wanted_features_get_weight_gradients_and_all_tables_learn(backend, samples):
    pair = Pair(backend, [(9, 8), (30, 8)], **ADAGRAD)
    pair.step(pair.batch(samples, (1, 3), weighted=True), wanted=[0, 1])


@on_every_backend
def test_gradients_that_are_slices_or_broadcasts(backend):
    pair = Pair(backend, [(9, 8)], **ADAGRAD)
    wide = torch.randn(3, 21, generator=torch.Generator().manual_seed(0)).to(pair.device)
    aligned = torch.cat([wide, wide[:, :3]], 1)
    for grad in (
        aligned[:, 8:16],
        wide[:, 1:9],
        wide[:1, :8].expand(3, 8),
        wide[0, 0].expand(3, 8),
    ):
        pair.step(pair.batch(3, (1, 2)), grad)


@on_every_backend
@pytest.mark.parametrize("weighted", [False, True])
def test_the_gradient_of_a_mean_may_be_a_slice(backend, weighted):
    pair = Pair(backend, [(9, 4), (9, 8)], pooling_mode="mean")
    wide = torch.randn(3, 28, generator=torch.Generator().manual_seed(0)).to(pair.device)
    pair.step(pair.batch(3, (1, 3), weighted), wide[:, 8:20])


@on_each_device
def test_random_modules(backend):
    for seed in range(12 if backend == "cpu" else 2):
        rng = np.random.default_rng(seed)
        specs = [(int(rng.integers(1, 400)), int(rng.integers(1, 40))) for _ in range(3)]
        features = [*rng.permutation(3).tolist(), *rng.integers(3, size=2).tolist()]
        pair = Pair(backend, specs, features, pooling_mode=["sum", "mean"][seed % 2], **ADAGRAD)
        for longest in (3, 70):
            pair.step(pair.batch(int(rng.integers(1, 30)), (0, longest), weighted=seed % 3 == 2))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_large_batch_of_alternating_widths_on_the_cpu(precision):
    """It is large enough for the radix sort, for rows to be copied once each and updated in parts,
    and for its longest bag to be summed in pieces."""
    specs = [(700, 300), (3, 7), (90, 300)]
    pair = Pair("cpu", specs, weights_precision=precision, pooling_mode="mean", optimizer="adam")
    lengths = [[900, 0, 1100, 5], [0, 9000, 0, 2], [1, 300, 0, 0]]
    pairs = zip(specs, lengths, strict=True)
    pair.step(batch_of([pair.rng.integers(-1, rows, n) for (rows, _), own in pairs for n in own]))
