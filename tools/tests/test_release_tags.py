import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def release(tmp_path):
    for folder, name, version in [
        ("packages/recsys-kernels", "recsys-kernels", "0.2.0"),
        ("packages/recsys-metrics", "recsys-metrics", "0.1.0"),
        ("tools", "recsys-tools", "1.0.0rc1"),
    ]:
        (tmp_path / folder).mkdir(parents=True)
        project = f'[project]\nname = "{name}"\nversion = "{version}"\n'
        (tmp_path / folder / "pyproject.toml").write_text(project)
    script = shutil.copy(Path(__file__).parents[1] / "release.py", tmp_path / "tools")
    return lambda tag: subprocess.run(
        [sys.executable, script, tag], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("name", "version", "folder"),
    [("recsys-kernels", "0.2.0", "packages/recsys-kernels"), ("recsys-tools", "1.0.0rc1", "tools")],
)
def test_a_tag_names_one_package(release, name, version, folder):
    result = release(f"{name}-v{version}")
    assert result.returncode == 0
    assert result.stdout == f"name={name}\nversion={version}\nfolder={folder}\n"


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("recsys-metrics-v0.2.0", "packages/recsys-metrics/pyproject.toml says 0.1.0"),
        ("recsys-kernels-v0.2", "says 0.2.0"),
        ("recsys-other-v0.2.0", "no package named recsys-other"),
        ("v0.2.0", "not a release tag"),
        ("recsys-kernels-v0.2.0\nfolder=tools", "not a release tag"),
    ],
)
def test_a_wrong_tag_is_refused(release, tag, message):
    result = release(tag)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
