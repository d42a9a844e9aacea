import random

import pytest

from recsys_pipeline._graphs.capacity import Capacity


def follow(counts):
    """How often the sizes changed, and the last ones."""
    capacity, changes = Capacity(counts[0]), 0
    for step in counts:
        changes += capacity.adapt(step)
        assert all(size >= count for size, count in zip(capacity.sizes, step, strict=True))
    return changes, capacity.sizes


@pytest.mark.parametrize("mean", [3, 1000, 1_000_000])
def test_chance_variation_changes_the_sizes_at_most_twice(mean):
    draw = random.Random(0)
    counts = [[round(abs(draw.gauss(mean, 2 * mean**0.5))) for _ in range(5)] for _ in range(3000)]
    assert follow(counts)[0] <= 2


def test_a_hundredfold_drift_takes_few_changes():
    assert follow([[1000 + 33 * step] for step in range(3000)])[0] <= 13


def test_capacity_is_given_back_after_one_jump_and_kept_for_many():
    changes, (size,) = follow([[1000], [100_000], *[[1000]] * 600])
    assert (changes, size < 1500) == (2, True)
    assert follow([[100_000 if step % 900 == 1 else 1000] for step in range(20_000)])[0] <= 5
