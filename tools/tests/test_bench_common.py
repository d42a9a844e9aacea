import re
from pathlib import Path

import pytest

from recsys_tools import bench

FOLDERS = sorted(path.parent for path in Path(bench.__file__).parent.glob("*/__init__.py"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_benchmarks_share_code_only_through_common(folder):
    source = "".join(path.read_text() for path in folder.rglob("*.py"))
    imported = set(re.findall(r"recsys_tools\.bench(?:\.| import )(\w+)", source))
    assert imported <= {"common", folder.name}
