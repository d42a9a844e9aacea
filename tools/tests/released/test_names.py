"""A program written against a release keeps working: its names are added to, never changed."""

import json
from pathlib import Path

import pytest

from .names import _parameters, breaks, list_names

LISTINGS = sorted(Path(__file__).parent.glob("*/names.json"))
# `None` averages gradients where it can. `average="weights"` gives the earlier default.
AVERAGE = "recsys_sharding.ModelParallel2D: the default of average was 'weights'"
INTENDED = {
    # A benchmark's default workload follows real jobs. `--fixed` gives the one that it had.
    "0.1.0": ["recsys bench pipeline: the default of --ragged was False"],
    # The fingerprints were an undocumented state, which no state dict held.
    "cb4a087": ["recsys_metrics.BinnedAUC.fingerprints is gone", AVERAGE],
}


def test_every_released_name_is_kept():
    assert LISTINGS
    today = list_names(inherited=True)
    for listing in LISTINGS:
        release = listing.parent.name
        assert breaks(json.loads(listing.read_text()), today) == INTENDED.get(release, []), release


def changes(released, today):
    return breaks({"f": _parameters(released)}, {"f": _parameters(today)})


@pytest.mark.parametrize(
    "today",
    [
        lambda a, b=1, new=0, *, c=2, **rest: None,
        lambda a=0, b=1, c=2, **others: None,
        lambda a, b=1, *, new=0, c=2, **rest: None,
    ],
)
def test_an_addition_passes(today):
    assert changes(lambda a, b=1, *, c=2, **rest: None, today) == []


@pytest.mark.parametrize(
    ("today", "change"),
    [
        (lambda a, *, c=2, **rest: None, "b was removed, renamed or moved"),
        (lambda a, bee=1, *, c=2, **rest: None, "b was removed, renamed or moved"),
        (lambda a, new=0, b=1, *, c=2, **rest: None, "b was removed, renamed or moved"),
        (lambda a, *, b=1, c=2, **rest: None, "b was removed, renamed or moved"),
        (lambda a, /, b=1, *, c=2, **rest: None, "a was removed, renamed or moved"),
        (lambda a, b=1, *, c=2: None, "rest was removed, renamed or moved"),
        (lambda a, b=1, *, c=3, **rest: None, "the default of c was 2"),
        (lambda a, b, *, c=2, **rest: None, "the default of b was 1"),
        (lambda a, b=1, *, c=2, new, **rest: None, "new is new and required"),
    ],
)
def test_any_other_change_fails(today, change):
    assert f"f: {change}" in changes(lambda a, b=1, *, c=2, **rest: None, today)


def test_a_lost_name_fails():
    found = breaks({"field": None, "method": []}, {"method": None})
    assert found == ["field is gone", "method: it is no longer called"]
