"""The doctor, run in a bare environment on imitations of torch, FBGEMM and TorchRec."""

import json
import os
import resource
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import typer

from recsys_tools import doctor, memory_cap
from recsys_tools.doctor.advice import FBGEMM_FOR_TORCH

from .test_versions import read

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
        paths = [self.folder, Path(doctor.__file__).parents[2], Path(typer.__file__).parents[1]]
        script = (
            "import pathlib, sys\n"
            "from recsys_tools import doctor\n"
            "doctor.advice._checkout_of_environment = lambda: None\n"
            f"doctor.checks._has_driver = lambda: {(self.folder / 'nvidia-smi').exists()}\n"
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


def test_the_doctor_survives_an_import_that_crashes(machine):
    machine.fbgemm("1.9.0", "cpu", "import os; os.kill(os.getpid(), 9)")
    status, report = machine.run("command()")
    assert status == 1
    assert "FBGEMM fails to import (the process ended: Killed)" in report


def test_the_doctor_survives_an_import_that_hangs(machine):
    machine.package("torchrec", "1.9.2", "import time; time.sleep(50)")
    status, report = machine.run("command()", "doctor.checks._TIMEOUT_SECONDS = 2")
    assert status == 1
    assert "fails to import (the process ended: no answer within 2 s)" in report


def try_gpu(machine, fbgemm="pass", kernel="pass"):
    """The doctor's verdict on a T4, where each trial is the given statement."""
    machine.add_gpu()
    machine.torch("2.14.1", sees_gpu=True)
    machine.fbgemm("1.9.0", "cuda")
    trials = f"""
import os
from recsys_tools.doctor import checks
def operator(): {fbgemm}
def kernel(): {kernel}
checks._card_and_capability = lambda: ("Tesla T4", "7.5")
checks._run_fbgemm, checks._run_kernel = operator, kernel
"""
    machine.package("torchrec", "1.9.2", trials)
    return machine.run("command()")


def test_a_gpu_that_passes_both_trials(machine):
    status, report = try_gpu(machine)
    assert status == 0
    assert "will run on the GPU" in report


def test_a_card_that_fbgemm_has_no_code_for(machine):
    error = "CUDA error: no kernel image is available for execution on the device"
    status, report = try_gpu(machine, fbgemm=f"raise RuntimeError({error!r})")
    assert status == 1
    assert "FBGEMM 1.9.0 has no code for the Tesla T4 (compute capability 7.5)" in report
    assert report.strip().endswith("-DTORCH_CUDA_ARCH_LIST=7.5")


def test_the_doctor_survives_a_kernel_that_crashes(machine):
    status, report = try_gpu(machine, kernel="os.abort()")
    assert status == 1
    assert "recsys-kernels fails on the Tesla T4 (the process ended: Aborted)" in report


@pytest.mark.parametrize(
    ("setting", "cause", "remedy"),
    [
        ("os.environ['PATH'] = ''", "There is no C compiler", "install gcc"),
        ("pass", "CC names the C compiler '/absent/cc'", "unset CC"),
        ("sysconfig.get_paths = lambda **_: dict(include='/absent')", "Python.h is", "-dev"),
    ],
    ids=["compiler", "CC", "header"],
)
def test_what_the_real_triton_needs_to_build_its_launcher(machine, setting, cause, remedy):
    if remedy == "unset CC":
        machine.environment["CC"] = "/absent/cc"
    build = (
        f"import site, sysconfig; site.addsitedir({sysconfig.get_path('purelib')!r}); "
        f"os.environ['PATH'] = {os.environ['PATH']!r}; "
        f"from triton.runtime.build import compile_module_from_src; {setting}; "
        "compile_module_from_src('#include <Python.h>', 'launcher')"
    )
    status, report = try_gpu(machine, kernel=build)
    assert status == 1
    assert cause in report
    assert remedy in report.strip().splitlines()[-1]


def test_the_real_stack_under_an_address_space_limit():
    command = ["sh", "-c", 'ulimit -v 524288; exec "$@"', "-", sys.executable, "-c"]
    script = "from recsys_tools import doctor; doctor.command()"
    result = subprocess.run([*command, script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 1
    assert "memory is capped at 0.5 GiB by a limit on its address space" in result.stdout
    assert result.stdout.strip().endswith("ulimit -v unlimited")


@pytest.mark.parametrize(
    ("gib", "failure", "blamed"),
    [
        (3, "the process ended: Aborted", True),
        (3, "ImportError: undefined symbol: _ZN3c10", False),
        (64, "the process ended: Aborted", False),
        (64, "ImportError: libtorch_cpu.so: failed to map segment from shared object", True),
        (None, "MemoryError:", False),
    ],
)
def test_a_ulimit_is_blamed_only_for_what_it_may_cause(monkeypatch, gib, failure, blamed):
    size = resource.RLIM_INFINITY if gib is None else gib * 2**30
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (size, size))
    assert (memory_cap.cap_behind(failure) is not None) == blamed


@pytest.mark.parametrize(
    ("membership", "root", "name", "none"),
    [
        ("0::/job/step", "", "memory.max", "max"),
        ("5:cpu:/\n4:memory:/job/step", "memory", "memory.limit_in_bytes", 2**63 - 4096),
    ],
)
def test_a_kill_is_traced_to_a_limit_above_the_cgroup(machine, membership, root, name, none):
    groups = machine.folder / "groups"
    (groups / root / "job/step").mkdir(parents=True)
    (groups / "own").write_text(membership)
    (groups / root / "job/step" / name).write_text(f"{none}\n")
    machine.package("torchrec", "1.9.2", "import os; os.kill(os.getpid(), 9)")
    prelude = (
        "from recsys_tools._common import memory\n"
        f"memory._CGROUPS = memory.Path({str(groups)!r})\n"
        "memory._MEMBERSHIP = memory._CGROUPS / 'own'"
    )
    assert "capped" not in machine.run("command()", prelude)[1]
    (groups / root / "job" / name).write_text(f"{2**29}\n")
    status, report = machine.run("command()", prelude)
    assert status == 1
    assert "memory is capped at 0.5 GiB by its cgroup" in report
    assert report.strip().endswith(f"cat {groups / root / 'job' / name}")


def test_missing_packages(machine):
    status, report = machine.run("command()", "doctor.checks._package_folder = lambda module: None")
    assert status == 1
    assert "Not installed: torch, FBGEMM, TorchRec" in report
    assert installs(report) == ["torch==2.14.*", "torchrec==1.9.*", "fbgemm-gpu-cpu==1.9.*"]


def test_in_the_checkout_the_advice_repeats_the_command_with_the_cuda_build(machine):
    machine.add_gpu()
    machine.torch("2.14.1", sees_gpu=True)
    prelude = (
        "doctor.advice._checkout_of_environment = pathlib.Path.cwd\n"
        "sys.argv = ['recsys', 'train', 'my clicks.tsv']"
    )
    _, advice = machine.run("require_working_stack('auto')", prelude)
    assert "uv run --with fbgemm-gpu==1.9.0 recsys train 'my clicks.tsv'\n" in advice


def test_the_table_of_pairs_spans_the_pinned_stacks():
    pairs = list(FBGEMM_FOR_TORCH.items())
    groups = read(ROOT)["dependency-groups"]
    for group, (torch, fbgemm) in (("floor", pairs[0]), ("current", pairs[-1])):
        assert any(pin.startswith(f"torch=={torch}.") for pin in groups[group])
        assert f"fbgemm-gpu-cpu=={fbgemm}.0" in groups[group]


@pytest.mark.gpu
def test_a_real_gpu_stack_is_healthy(capsys):
    doctor.command()
    doctor.require_working_stack("cuda")
    report = capsys.readouterr().out
    assert "(cuda build)" in report
    assert "will run on the GPU" in report


@pytest.mark.gpu
def test_a_real_gpu_with_no_compiler(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(SystemExit):
        doctor.command()
    assert "There is no C compiler" in capsys.readouterr().out
