"""The folder that recsys-kernels and recsys-sharding both hold."""

from testkit import ROOT


def sources(library, folder):
    package = f"recsys_{library}"
    files = (ROOT / f"packages/recsys-{library}/src/{package}/{folder}/sharded").glob("*.py")
    return {path.name: path.read_text().replace(f"{package}.{folder}", "") for path in files}


def test_the_two_copies_are_equal():
    kernels = sources("kernels", "_fbgemm")
    assert "prepare.py" in kernels
    assert kernels == sources("sharding", "_adapters")
