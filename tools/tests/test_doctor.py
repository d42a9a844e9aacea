"""The doctor, run in a bare environment on imitations of torch, FBGEMM and TorchRec."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from recsys_tools import doctor

ROOT = Path(__file__).parents[2]
NO_DRIVER = "raise OSError('libcuda.so.1: cannot open shared object file')"


class Machine:
    """A folder of packages that shadow the installed ones, and an `nvidia-smi` of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {"PATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
        self.torch("2.14.1")
        self.fbgemm("1.9.0", "cpu")
        self.package("torchrec", "1.9.2", "")

    def package(self, name, version, source):
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "__init__.py").write_text(source)
        (self.folder / f"{name}.dist-info").mkdir(exist_ok=True)
        (self.folder / f"{name}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}")

    def torch(self, version, cuda="13.0", sees_gpu=False):
        source = f"class version: cuda = {cuda!r}\nclass cuda: is_available = lambda: {sees_gpu}"
        self.package("torch", version, source)

    def fbgemm(self, version, variant, source="import logging; logging.warning('chatter')"):
        self.package("fbgemm_gpu", version, source)
        target = self.folder / "fbgemm_gpu/docs/target.default.json.py"
        target.parent.mkdir(exist_ok=True)
        target.write_text(json.dumps({"version": version, "variant": variant}))

    def add_gpu(self):
        program = self.folder / "nvidia-smi"
        program.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'\n")
        program.chmod(0o755)

    def run(self, call, prelude=""):
        paths = [self.folder, Path(doctor.__file__).parents[1], Path(typer.__file__).parents[1]]
        script = (
            "from recsys_tools import doctor\n"
            "doctor._checkout_of_environment = lambda: None\n"
            f"doctor._has_driver = lambda: {(self.folder / 'nvidia-smi').exists()}\n"
            f"{prelude}\ndoctor.{call}"
        )
        result = subprocess.run(
            [sys.executable, "-S", "-c", script],
            env={**self.environment, "PYTHONPATH": os.pathsep.join(map(str, paths))},
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        assert "Traceback" not in result.stderr
        return result.returncode, result.stdout + result.stderr

    def refusal(self, device="auto"):
        """The advice, which the doctor and a command that needs the stack must both give."""
        status, advice = self.run(f"require_working_stack({device!r})")
        doctor_status, report = self.run("command()")
        assert (status, doctor_status) == (1, 1)
        assert advice.removeprefix("Error: ") in report
        return advice


def installs(advice):
    """The requirements of the advice's command, in order."""
    return [word for word in shlex.split(advice.strip().splitlines()[-1]) if "==" in word]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_healthy_stack_passes_in_silence(machine):
    assert machine.run("require_working_stack('auto')") == (0, "")
    status, report = machine.run("command()")
    assert status == 0
    assert "1.9.0 (cpu build)" in report
    assert "will run on the CPU" in report


@pytest.mark.parametrize(
    ("torch", "fbgemm", "expected"),
    [
        ("2.14.1", "1.6.0", ["fbgemm-gpu-cpu==1.9.*"]),
        ("2.16.0", "1.9.0", ["torch==2.14.*", "torchrec==1.9.*", "fbgemm-gpu-cpu==1.9.*"]),
        ("2.11.0+cpu", "1.9.0", ["torch==2.11.*", "torchrec==1.6.*", "fbgemm-gpu-cpu==1.6.*"]),
    ],
)
def test_a_mismatched_pair_is_named_without_importing_it(machine, torch, fbgemm, expected):
    machine.torch(torch)
    machine.fbgemm(fbgemm, "cpu", "import os; os.abort()")
    advice = machine.refusal("cpu")
    assert f"torch {torch} and FBGEMM {fbgemm} are a mismatched pair" in advice
    assert installs(advice) == expected


def test_a_nightly_pair_is_judged_by_whether_it_imports(machine):
    machine.fbgemm("2026.11.2", "cpu")
    assert machine.run("require_working_stack('auto')") == (0, "")


def test_the_cuda_build_without_a_driver(machine):
    machine.fbgemm("1.9.0", "cuda", NO_DRIVER)
    advice = machine.refusal()
    assert "without an NVIDIA driver" in advice
    assert installs(advice) == ["fbgemm-gpu-cpu==1.9.*"]


def test_the_cpu_build_on_a_gpu_machine_is_allowed_only_by_choice(machine):
    machine.add_gpu()
    machine.torch("2.14.1", sees_gpu=True)
    advice = machine.refusal()
    assert "FBGEMM's CPU build" in advice
    assert installs(advice) == ["fbgemm-gpu==1.9.*"]
    assert machine.run("require_working_stack('cpu')") == (0, "")
    machine.torch("2.14.1")
    machine.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert machine.run("require_working_stack('auto')") == (0, "")


@pytest.mark.parametrize(("cuda", "cause"), [(None, "torch's CPU build"), ("13.0", "CUDA 13.0")])
def test_a_gpu_that_torch_cannot_use(machine, cuda, cause):
    machine.add_gpu()
    machine.torch("2.14.1", cuda=cuda)
    machine.fbgemm("1.9.0", "cuda")
    assert cause in machine.refusal()


def test_cuda_asked_for_without_a_gpu(machine):
    status, advice = machine.run("require_working_stack('cuda')")
    assert status == 1
    assert "no GPU is visible" in advice


def test_a_torch_that_fails_to_import(machine):
    machine.package("torch", "2.14.1", "raise ImportError('libcudnn.so.9 is missing')")
    advice = machine.refusal()
    assert "torch fails to import (ImportError: libcudnn.so.9 is missing)" in advice
    assert installs(advice)[0] == "torch==2.14.*"


def test_the_doctor_outlives_an_import_that_crashes(machine):
    machine.fbgemm("1.9.0", "cpu", "import os; os.kill(os.getpid(), 9)")
    status, report = machine.run("command()")
    assert status == 1
    assert "FBGEMM fails to import (the process ended: Killed)" in report


def test_missing_packages(machine):
    status, report = machine.run("command()", "doctor._package_folder = lambda module: None")
    assert status == 1
    assert "Not installed: torch, FBGEMM, TorchRec" in report
    assert installs(report) == ["torch==2.14.*", "torchrec==1.9.*", "fbgemm-gpu-cpu==1.9.*"]


def test_in_the_checkout_the_advice_repeats_the_command_with_the_cuda_build(machine):
    machine.add_gpu()
    machine.torch("2.14.1", sees_gpu=True)
    prelude = (
        "doctor._checkout_of_environment = doctor.Path.cwd\n"
        "doctor.sys.argv = ['recsys', 'train', 'my clicks.tsv']"
    )
    _, advice = machine.run("require_working_stack('auto')", prelude)
    assert "uv run --with fbgemm-gpu==1.9.0 recsys train 'my clicks.tsv'\n" in advice


def test_the_table_of_pairs_spans_the_pinned_stacks():
    pairs = list(doctor.FBGEMM_FOR_TORCH.items())
    lines = (ROOT / "pyproject.toml").read_text().splitlines()
    for group, (torch, fbgemm) in (("floor", pairs[0]), ("current", pairs[-1])):
        [pins] = [line for line in lines if line.startswith(f"{group} = ")]
        assert f'"torch=={torch}.' in pins
        assert f'"fbgemm-gpu-cpu=={fbgemm}.0"' in pins


@pytest.mark.gpu
def test_a_real_gpu_stack_is_healthy(capsys):
    doctor.command()
    doctor.require_working_stack("cuda")
    report = capsys.readouterr().out
    assert "(cuda build)" in report
    assert "will run on the GPU" in report
