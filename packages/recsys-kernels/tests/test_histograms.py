"""Small tables with long bags, which are counted and multiplied instead of gathered and sorted."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from recsys_kernels._triton import histogram, steps, tiles
from recsys_kernels._triton.backward.sort import KeySorter

from .kit import CUDA, Pair, as_array, batch_of, make_module, on_triton

ADAGRAD = {"optimizer": "exact_row_wise_adagrad", "learning_rate": 0.1}


@contextmanager
def expect_sorts(expected):
    real = KeySorter._sort_into
    with (
        mock.patch.object(tiles, "MOST_MERGED_IDS", 0),
        mock.patch.object(KeySorter, "_sort_into", autospec=True, side_effect=real) as sort,
    ):
        yield
    assert sort.call_count == expected


@on_triton
@pytest.mark.parametrize(("length", "rows"), tiles.HISTOGRAM_TIERS)
def test_both_sides_of_each_tier(backend, length, rows):
    for table_rows, bag, sorts in ((rows, length, 0), (rows, length - 1, 1), (rows + 1, length, 1)):
        pair = Pair(backend, [(table_rows, 8)], **ADAGRAD)
        with expect_sorts(sorts):
            pair.step(batch_of([[0, table_rows - 1, *pair.rng.integers(table_rows, size=bag - 2)]]))


@on_triton
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_every_small_feature_is_counted_and_shared_tables_update_once(backend, pooling):
    pair = Pair(backend, [(5, 72), (20, 6)], [0, 1, 0], pooling_mode=pooling, optimizer="adam")
    with expect_sorts(0):
        pair.step(batch_of([pair.rng.integers(5, size=n) for n in (0, 140, 1, 0, 30, 9)]))


@on_triton
def test_a_program_counts_several_bags_with_empty_and_long_ones_among_them(backend, monkeypatch):
    monkeypatch.setattr(tiles, "counted_bags", lambda _: 3)
    pair = Pair(backend, [(9, 8)], pooling_mode="mean")
    with expect_sorts(0):
        pair.step(batch_of([pair.rng.integers(9, size=n) for n in (0, 64, 65, 3, 0, 0, 1)]))


@on_triton
@pytest.mark.parametrize("length", [17, 18])
def test_beside_large_tables_a_small_one_is_counted_if_it_has_enough_ids(
    backend, length, monkeypatch
):
    monkeypatch.setattr(tiles, "FEWEST_COUNTED_ELEMENTS", 2 * 18 * 12)
    pair = Pair(backend, [(300, 8), (9, 12), (400, 12)], **ADAGRAD)
    with mock.patch.object(steps, "count_and_pool", wraps=steps.count_and_pool) as count:
        pair.step(pair.batch(2, (length, length)))
    assert count.called == (length == 18)


@on_triton
def test_weights_and_variable_batches_take_the_sorted_path(backend):
    pair = Pair(backend, [(9, 8)], **ADAGRAD)
    with expect_sorts(2):
        pair.step(pair.batch(2, (16, 20), weighted=True))
        pair.step(pair.batch([[1, 1]], (16, 20)))


@on_triton
def test_unread_rows_are_left_alone_and_rows_with_no_gradient_are_not(backend):
    pair = Pair(backend, [(4, 8)], optimizer="adam", weight_decay=0.5, learning_rate=0.1)
    before = pair.module.split_embedding_weights()[0].clone()
    pair.step(batch_of([[1] * 20, [2] * 20]), torch.tensor([[0.0] * 8, [1.0] * 8]))
    changed = (pair.module.split_embedding_weights()[0] != before).any(1)
    assert changed.tolist() == [False, True, True, False]


@on_triton
@pytest.mark.parametrize("extra", [0, 1, 3001])
def test_counts_on_both_sides_of_what_bfloat16_represents(backend, extra):
    pair = Pair(backend, [(3, 8)], pooling_mode="mean" if extra > 1 else "sum")
    pair.step(batch_of([[1] * (histogram.LARGEST_EXACT_COUNT.value + extra) + [2], [0, 1]]))


@on_triton
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinity_reaches_only_the_bags_and_rows_that_meet_it(backend):
    pair = Pair(backend, [(4, 8)])
    pair.set_row(0, 3, float("inf"))
    grad = torch.tensor([[1.0] * 8, [float("nan")] * 8, [1.0] * 8])
    output = pair.step(batch_of([[0] * 20, [1] * 20, [2, 3] * 10]), grad)
    assert output.isfinite().all(1).tolist() == [True, True, False]


@on_triton
@pytest.mark.parametrize("scales", [(1e-8, 1e-8), (1e6, 1e6), (1e-8, 1e6)], ids=str)
def test_gradients_keep_float32_accuracy_at_any_size(backend, scales, monkeypatch):
    samples = 40_000 if backend == "cuda" else 6
    monkeypatch.setattr(tiles, "BAGS_PER_SPLIT", 256 if backend == "cuda" else 4)
    module = make_module(backend, [(16, 24)], learning_rate=1)
    (table,) = module.split_embedding_weights()
    table.zero_()
    rng = np.random.default_rng(0)
    # Even bags read the first eight rows, and odd ones the rest.
    halves = np.arange(samples)[:, None] % 2
    ids = rng.integers(8, size=(samples, 32)) + 8 * halves
    grad = (rng.uniform(0.5, 1.5, (samples, 24)) * np.array(scales)[halves]).astype(np.float32)
    with expect_sorts(0):
        output = module(*batch_of(ids).tensors(table.device))
        output.backward(torch.tensor(grad, device=table.device))
    counts = (ids[:, :, None] == np.arange(16)).sum(1)
    np.testing.assert_allclose(-as_array(table), counts.T @ grad.astype(np.float64), rtol=2e-6)


@pytest.mark.parametrize("backend", [CUDA])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_many_bags_of_the_largest_small_tables(backend, precision):
    pair = Pair(backend, [(256, 128), (70, 300), (1, 4)], weights_precision=precision, **ADAGRAD)
    with expect_sorts(0):
        pair.step(pair.batch(601, (0, 150)))
