"""Ranks split the rows into equal numbers of steps, without overlap or loss."""

import pytest

from recsys_tools.data import order
from recsys_tools.data.order import Split

from .click_files import numbered_spool


@pytest.fixture(autouse=True)
def several_windows(monkeypatch):
    monkeypatch.setattr(order, "_WINDOW_BLOCKS", 2)


def steps_of(split, *arguments, **options):
    steps = []
    for rows, is_real, _ in split.rank_rows(*arguments, **options):
        numbers = rows.ids[:, 0]
        assert rows.bag(0).tolist() == numbers.repeat(numbers % 3).tolist()
        by_step = zip(numbers.reshape(is_real.shape), is_real, strict=True)
        steps += [own[real].tolist() for own, real in by_step]
    return steps


@pytest.mark.parametrize("random_split", [False, True])
@pytest.mark.parametrize(
    ("rows", "batch_size", "ranks"), [(5, 32, 4), (1024, 64, 2), (1025, 2, 3), (7001, 100, 7)]
)
def test_each_row_is_used_once(rows, batch_size, ranks, random_split):
    used = []
    with numbered_spool(rows) as numbers:
        for test in (False, True):
            split = Split(numbers, test, 0.2, random_split)
            by_rank = [steps_of(split, batch_size, rank, ranks) for rank in range(ranks)]
            assert {len(steps) for steps in by_rank} == {split.steps(batch_size)}
            assert max(len(step) for steps in by_rank for step in steps) <= -(-batch_size // ranks)
            together = [sorted(sum(step, [])) for step in zip(*by_rank, strict=True)]  # noqa: RUF017
            assert together == [sorted(step) for step in steps_of(split, batch_size)]
            used.append(sorted(row for step in together for row in step))
            assert len(used[-1]) == split.rows
    assert sorted(used[0] + used[1]) == list(range(rows))
    assert len(used[1]) == round(0.2 * rows)
    if rows > 5:
        assert (used[1] == list(range(len(used[0]), rows))) != random_split


def test_epochs_differ_and_any_step_can_be_the_first():
    with numbered_spool(6000) as numbers:
        split = Split(numbers, False, 0.2)
        steps = steps_of(split, 256, epochs=2)
        assert len(steps) == split.steps(256, 2)
        rows = [row for step in steps for row in step]
        assert sorted(rows[:4800]) == sorted(rows[4800:]) == list(range(4800))
        assert rows[:4800] != rows[4800:]
        for first in range(len(steps) + 1):
            assert steps_of(split, 256, epochs=2, first_step=first) == steps[first:]
