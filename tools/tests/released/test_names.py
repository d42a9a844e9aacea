"""A program that follows the latest release's user docs keeps working."""

import json

import pytest

from .names import RELEASED_NAMES, _parameters, breaks, documented, list_names

# Deliberate breaks since that release. Each has its upgrade step in a changelog.
INTENDED = [
    "recsys_pipeline.TrainPipeline: the default of pad_sequences was False",
    "recsys_sharding.ModelParallel2D: the default of average was 'weights'",
]


def test_every_documented_name_of_the_latest_release_is_kept():
    assert breaks(json.loads(RELEASED_NAMES.read_text()), list_names(inherited=True)) == INTENDED


def test_only_names_that_a_page_shows_in_code_are_checked(tmp_path):
    (tmp_path / "README.md").write_text("Call `lib.f(b=1)`, and not hidden.")
    listing = {"lib.f": _parameters(lambda a, b, *, c: None), "lib.hidden": None}
    shown = [["positional_only", "a"], ["positional_or_keyword", "b"]]
    assert documented(listing, tmp_path) == {"lib.f": shown}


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
