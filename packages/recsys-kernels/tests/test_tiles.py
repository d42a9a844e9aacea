"""However the work is cut up among programs, the results are the float64 reference's."""

import pytest
import torch

from recsys_kernels._triton import tiles

from .kit import CUDA, Pair, batch_of, on_triton

ADAGRAD = {"optimizer": "exact_row_wise_adagrad", "learning_rate": 0.1}
# The ids of a chunk, in a small batch of width 8.
CHUNK = tiles.window(1, tiles.WARP_ELEMENTS, 8, 1) * 8 // tiles.WARP_ELEMENTS


def batch_of_runs(rng, runs):
    """Row i is read `runs[i]` times."""
    ids = rng.permutation([row for row, run in enumerate(runs) for _ in range(run)])
    return batch_of([ids[start::16] for start in range(16)])


@on_triton
@pytest.mark.parametrize("groups", [1, 3, tiles.most_groups(4)])
def test_bags_on_both_sides_of_the_short_path(backend, groups, monkeypatch):
    monkeypatch.setattr(tiles, "forward_groups", lambda *_: groups)
    pair = Pair(backend, [(300, 64)])
    short = tiles.SHORT_BAG_DEPTH * groups
    for longest in (short, short + 1):
        lengths = [longest, 0, 1, longest - 1, 2, 1, longest]
        pair.step(batch_of([pair.rng.integers(300, size=n) for n in lengths]))


@on_triton
def test_bags_on_both_sides_of_the_gather_depth_and_the_id_span(backend):
    pair = Pair(backend, [(300, 128)])
    lengths = [tiles.LONG_BAG_DEPTH, tiles.LONG_BAG_DEPTH + 1, 32, 33]
    pair.step(batch_of([pair.rng.integers(3, size=n) for n in lengths]))


@on_triton
@pytest.mark.parametrize(
    ("pooling", "weighted", "planned"), [("sum", True, 4), ("mean", False, 1), ("sum", False, 32)]
)
def test_bags_in_pieces_that_are_uneven_or_empty(backend, pooling, weighted, planned, monkeypatch):
    monkeypatch.setattr(tiles, "most_pieces", lambda *_: planned)
    pair = Pair(backend, [(300, 32), (300, 8)], pooling_mode=pooling)
    lengths = 37, 0, 3, 4, 70, 5, 0, 1, 2, 90
    batch = batch_of([pair.rng.integers(3, size=n) for n in lengths])
    batch.weights = [0.25 * n for n in range(len(batch.indices))] if weighted else None
    pair.step(batch)


@on_triton
@pytest.mark.parametrize("length", [tiles.OUTPUT_BOUND_BAG, tiles.OUTPUT_BOUND_BAG + 1])
def test_strips_in_either_order_of_programs_count_an_out_of_range_id_once(backend, length):
    pair = Pair(backend, [(5, 140), (5, 16)], pooling_mode="mean")
    batch = pair.batch(2, (length, length))
    batch.indices[1] = 5
    pair.step(batch)
    assert pair.module.bounds_check_warning.item() == 1


@on_triton
def test_runs_on_both_sides_of_every_chunk_threshold(backend):
    spans = [1, tiles.LOCKSTEP_CHUNKS + 1, tiles.LOCKSTEP_CHUNKS + 2]
    runs = [CHUNK * span + extra for span in spans for extra in (0, -1, 1)]
    pair = Pair(backend, [(300, 8)], **ADAGRAD)
    pair.step(batch_of_runs(pair.rng, runs))


@on_triton
def test_runs_on_both_sides_of_every_threshold_of_merged_chunks(backend, monkeypatch):
    monkeypatch.setattr(tiles, "WINDOWS_TO_MERGE", 1)
    merged = CHUNK * tiles.MERGED_CHUNKS
    runs = [3 * CHUNK, merged - 3 * CHUNK - 1, 2, merged, merged * (tiles.LOCKSTEP_CHUNKS + 2), 1]
    pair = Pair(backend, [(300, 8)], **ADAGRAD)
    pair.step(batch_of_runs(pair.rng, runs))


@on_triton
def test_passes_keep_their_partial_sums_apart_where_their_keys_meet(backend):
    """One row of each table crosses a chunk near the border, within the wider pass's window."""
    pair = Pair(backend, [(300, 8), (300, 260), (300, 520)], **ADAGRAD)
    pair.step(batch_of([[0] * n for n in (250, 270, 510)]))


@on_triton
def test_a_wide_rows_last_strip_is_pooled_once_by_the_narrow_launch(backend):
    pair = Pair(backend, [(9, 8), (9, 136), (9, 148)], pooling_mode="mean")
    batch = pair.batch(3, (1, 12))
    batch.indices[-1] = 9
    pair.step(batch)
    assert pair.module.bounds_check_warning.item() == 1


@on_triton
def test_sharing_a_window_among_programs_changes_no_bit(backend, monkeypatch):
    tables = []
    for parts in (tiles.WindowParts(0, 0, 0), tiles.WindowParts(1, 2, 1)):
        monkeypatch.setattr(tiles, "window_parts", lambda *_, parts=parts: parts)
        pair = Pair(backend, [(300, 16)], **ADAGRAD)
        pair.step(batch_of_runs(pair.rng, [1, 2, 3, 1, 9, 1, 1, 5, 20, 2, 1, 4, 17, 1, 3, 6]))
        tables += pair.module.split_embedding_weights()
    assert torch.equal(*tables)


@pytest.mark.parametrize("backend", [CUDA])
@pytest.mark.parametrize("dims", [(16, 16), (128, 128), (4, 24, 64, 100, 256, 520)])
def test_large_batches_with_hot_rows(backend, dims, monkeypatch):
    monkeypatch.setattr(tiles, "ENOUGH_PROGRAMS", 64)
    monkeypatch.setattr(tiles, "WINDOWS_TO_MERGE", 64)
    specs = [((2, 3000)[table % 2], dim) for table, dim in enumerate(dims)]
    pair = Pair(backend, specs, **ADAGRAD)
    pair.step(pair.batch(20_000 // len(dims), (0, 12)))
