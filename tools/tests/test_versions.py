"""The versions that the packages declare are those that the stacks test."""

import sys

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from testkit import ROOT

from .recsys_command import recsys

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def versions(requirements, operator):
    """Each requirement's version after that operator, by name."""
    parts = (
        (each.name, part) for each in map(Requirement, requirements) for part in each.specifier
    )
    return {name: Version(part.version) for name, part in parts if part.operator == operator}


PROJECTS = {
    project["name"]: project
    for project in (
        read(folder)["project"] for folder in (*ROOT.glob("packages/*"), ROOT / "tools")
    )
}
STACKS = read(ROOT)["dependency-groups"]


@pytest.mark.parametrize("name", sorted(PROJECTS))
def test_a_stack_pins_the_lowest_version_of_each_dependency(name):
    project = PROJECTS[name]
    pinned = versions(STACKS["current"], "==") | versions(STACKS["floor"], "==")
    lists = project["dependencies"], *project.get("optional-dependencies", {}).values()
    declared = [text for texts in lists for text in texts]
    lowest = versions(declared, ">=")
    for each in map(Requirement, declared):
        if sibling := PROJECTS.get(each.name):
            assert each.specifier.contains(sibling["version"]), each
        else:
            assert each.name in lowest, f"{each} has no lower bound"
            assert pinned.get(each.name) == lowest[each.name], f"pin {each}'s bound in `floor`"


def test_the_current_stack_does_not_inherit_the_floors_versions():
    decided = {
        *versions(STACKS["current"], "=="),
        "torchmetrics",
        "triton",
    }  # by torch and TorchRec
    floor = versions(STACKS["floor"], "==")
    assert versions(STACKS["current"], ">") == {
        name: floor[name] for name in floor.keys() - decided
    }


@pytest.mark.parametrize(
    ("arguments", "status"), [(["train", "--help"], 0), (["export", "run"], 2)]
)
def test_typer_works_with_the_click_that_it_brings(arguments, status):
    """Older ones crash as they print help, or let a missing argument through."""
    result = recsys(*arguments)
    assert (result.exit_code, "Usage" in result.output) == (status, True)
