"""The rules on imports, read from the source: those inside functions count too."""

import ast
import graphlib
import importlib.util

import pytest

from testkit import ROOT

PACKAGES = sorted([*ROOT.glob("packages/*/src/recsys_*"), ROOT / "tools/src/recsys_tools"])
each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)


def modules_of(package):
    """Each module's name, and the dotted names that it imports."""
    modules = {}
    for path in [*package.rglob("*.py"), *package.glob("_common/**/*.py")]:
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        imported = modules[name.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert bool(node.level) <= ("_common" in name), f"{path} has a relative import"
                relative = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                imported.update(f"{source}.{alias.name}" for alias in node.names)
    return modules


def arrows_in(package):
    modules = modules_of(package)
    for module, imported in modules.items():
        for name in imported:
            target = name if name in modules else name.rpartition(".")[0]
            if target in modules:
                yield module, target


@each_package
@pytest.mark.parametrize("depth", [2, 3, None], ids=["folders", "subfolders", "files"])
def test_there_is_no_cycle(package, depth):
    graph = graphlib.TopologicalSorter()
    for arrow in arrows_in(package):
        importer, imported = (".".join(name.split(".")[:depth]) for name in arrow)
        if importer != imported:
            graph.add(importer, imported)
    assert len(list(graph.static_order())) > 1


@each_package
def test_siblings_are_reached_by_their_public_names_alone(package):
    names = set().union(*modules_of(package).values())
    ours = [name.split(".") for name in names if name.startswith("recsys_")]
    siblings = [parts for parts in ours if parts[0] != package.name]
    assert not [parts for parts in siblings if any(part.startswith("_") for part in parts)]
    if package.name != "recsys_tools":
        assert {parts[0] for parts in siblings} <= {"recsys_monitoring"}
