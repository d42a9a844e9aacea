"""Install the packages as users do, each time into a new environment outside the checkout.

`nox -s installs` runs this file, which pytest does not collect by itself: it needs uv, git and a
package index. The commands come from the install page, so that page is what is checked.
"""

import json
import os
import random
import re
import shutil
import subprocess
import tarfile
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

from testkit import ROOT

from .markdown_examples import LIBRARIES, code_blocks, run, run_readme

pytestmark = pytest.mark.timeout(1800)

INSTALL_PAGE = ROOT / "tools/docs/install.md"
PACKAGES = {library.name: library for library in LIBRARIES} | {"recsys-tools": ROOT / "tools"}
ISOLATED = {"PYTHONPATH": None, "UV_PROJECT_ENVIRONMENT": None}


def documented(heading):
    [block] = code_blocks(INSTALL_PAGE, "sh", heading)
    return block


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.prefix = folder / "venv"
        self.python = self.prefix / "bin/python"
        run(["uv", "venv", self.prefix], folder, **ISOLATED)

    def shell(self, script, **variables):
        path = f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
        variables |= {**ISOLATED, "PATH": path, "VIRTUAL_ENV": self.prefix}
        return run(["bash", "-euo", "pipefail", "-c", script], self.folder, 1500, **variables)

    def installed(self):
        return {entry["name"] for entry in json.loads(self.shell("uv pip list -q --format json"))}

    def assert_packages_came_from(self, source):
        records = self.prefix.glob("lib/*/site-packages/recsys_*.dist-info/direct_url.json")
        urls = [json.loads(record.read_text())["url"] for record in records]
        assert [url.startswith(source.as_uri()) for url in urls] == [True] * len(PACKAGES), urls

    def assert_it_trains(self):
        rng = random.Random(0)
        items = [rng.randrange(20) for _ in range(20_000)]
        rows = [f"{int(item < 10)},{rng.random():.3f},item{item}\n" for item in items]
        (self.folder / "clicks.csv").write_text("label,price,item\n" + "".join(rows))
        assert "All is well" in self.shell("recsys doctor")
        assert "AUC" in self.shell("recsys train clicks.csv --out run")


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A git repository of the working tree's files, with wheels in `dist` and sdists in `sdist`."""
    folder = tmp_path_factory.mktemp("source")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if name and (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    commit = "git -c user.name=check -c user.email= -c commit.gpgsign=false commit -qm Snapshot"
    script = f"git init -q; git add .; {commit}\n{documented('From wheels')}"
    script += "uv build --all-packages --sdist --out-dir sdist"
    run(["bash", "-ec", script], folder, **ISOLATED)
    return folder


@pytest.fixture(scope="session")
def pip(tmp_path_factory):
    """An environment with nothing but pip."""
    environment = Environment(tmp_path_factory.mktemp("pip"))
    environment.shell("uv pip install pip")
    return environment


def wheel_of(source, name):
    [wheel] = source.glob(f"dist/{name.replace('-', '_')}-*.whl")
    return wheel


def metadata_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/METADATA")]
        return message_from_bytes(archive.read(name))


def files_under(folder):
    """Each file's bytes by its relative path, through the link to `common/` too."""
    walk = os.walk(folder, followlinks=True)
    paths = [Path(parent, name) for parent, _, names in walk for name in names]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("installer", ["uv pip", "python -m pip"], ids=["uv", "pip"])
@pytest.mark.parametrize("origin", ["folder", "wheel", "sdist", "git"])
@pytest.mark.parametrize("name", PACKAGES)
def test_each_way_installs_every_file_and_no_link(name, origin, installer, source, pip, tmp_path):
    folder, package = PACKAGES[name].relative_to(ROOT), name.replace("-", "_")
    [sdist] = source.glob(f"sdist/{package}-*.tar.gz")
    git = f"git+{source.as_uri()}#subdirectory={folder}"
    origins = {
        "folder": source / folder,
        "wheel": wheel_of(source, name),
        "sdist": sdist,
        "git": git,
    }
    pip.shell(f"{installer} install --no-deps --target {tmp_path} '{origins[origin]}'")
    installed = {k: v for k, v in files_under(tmp_path / package).items() if k[-4:] != ".pyc"}
    assert {"py.typed", "_common/contracts.py"} <= installed.keys()
    assert installed == files_under(source / folder / "src" / package)
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("name", PACKAGES)
def test_the_sdist_holds_the_changelog_of_its_version(name, source):
    [sdist] = source.glob(f"sdist/{name.replace('-', '_')}-*.tar.gz")
    folder = sdist.name.removesuffix(".tar.gz")
    with tarfile.open(sdist) as archive:
        changelog = archive.extractfile(f"{folder}/CHANGELOG.md").read().decode()
    assert folder.partition("-")[2] in changelog


@pytest.mark.parametrize("name", [library.name for library in LIBRARIES])
def test_a_library_alone_runs_its_readme(name, source, environment):
    wheel = wheel_of(source, name)
    metadata = metadata_of(wheel)
    needs_monitoring = "recsys-monitoring" in " ".join(metadata.get_all("Requires-Dist", []))
    siblings = wheel_of(source, "recsys-monitoring") if needs_monitoring else ""
    pins = re.findall(r"\S+==\S+", documented("uv, CPU"))
    (environment.folder / "pins.txt").write_text("\n".join(pins))

    def install(requirement):
        command = "echo fbgemm-gpu | uv pip install --excludes - -c pins.txt"
        environment.shell(f"{command} '{requirement}' {siblings}")
        if "torchrec" in environment.installed():
            environment.shell(f"{command} fbgemm-gpu-cpu")

    install(wheel)
    environment.shell(f"python -c 'import {name.replace('-', '_')}'")
    if extras := metadata.get_all("Provides-Extra"):
        install(f"{wheel}[{','.join(extras)}]")
    run_readme(PACKAGES[name], environment.python, environment.folder, **ISOLATED)
    ours = environment.installed() & PACKAGES.keys()
    assert ours == ({name, "recsys-monitoring"} if needs_monitoring else {name})


@pytest.mark.parametrize("origin", ["wheels", "git"], ids="recsys-tools-{}".format)
def test_the_command_trains(origin, source, environment):
    naming = documented("From git") if origin == "git" else f"recsys=({source}/dist/*.whl)\n"
    environment.shell(naming + documented("uv, CPU"), url=source.as_uri())
    environment.assert_packages_came_from(source)
    environment.assert_it_trains()


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a machine with no driver")
def test_the_doctor_fixes_a_cuda_install_without_a_driver(source, environment):
    environment.shell(f"recsys=({source}/dist/*.whl)\n{documented('uv, CUDA')}")
    environment.assert_packages_came_from(source)
    advice = environment.shell("! recsys doctor")
    assert "without an NVIDIA driver" in advice
    environment.shell(advice.strip().splitlines()[-1])
    assert "All is well" in environment.shell("recsys doctor")


def test_pip_installs_the_command(source, environment):
    environment.shell("uv pip install pip")
    environment.shell(documented("From git") + documented("pip, CPU"), url=source.as_uri())
    environment.assert_packages_came_from(source)
    environment.assert_it_trains()
