"""The doctor's advice: from what the checks found to a cause, and a command that fixes it."""

import importlib.util
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from recsys_tools import memory_cap
from recsys_tools.doctor.checks import FBGEMM_TRIAL, LIBRARIES, Stack

# FBGEMM declares no torch pin, yet each release loads with one torch only. Oldest first.
FBGEMM_FOR_TORCH = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
_NEWEST_TORCH = list(FBGEMM_FOR_TORCH)[-1]

_NO_CODE_FOR_CARD = re.compile("no kernel image is available|invalid device function")
_NO_PYTHON_HEADER = re.compile(r"Python\.h(: No such file|' file not found)")


@dataclass(frozen=True)
class Problem:
    """What is wrong, and a shell command that fixes it or shows more."""

    cause: str
    command: str

    def __str__(self) -> str:
        return f"{self.cause}\n\n    {self.command}\n"


def problem_before_import(stack: Stack) -> Problem | None:
    """Return the problem that the versions alone show, if any.

    This must be asked first, because importing a mismatched pair can abort the process.
    """
    versions = {"torch": stack.torch, "FBGEMM": stack.fbgemm, "TorchRec": stack.torchrec}
    if missing := [name for name, version in versions.items() if version is None]:
        return Problem(f"Not installed: {', '.join(missing)}. Run:", _install_command(stack))
    torch, fbgemm = _series(stack.torch), _series(stack.fbgemm)
    is_known = torch in FBGEMM_FOR_TORCH or fbgemm in FBGEMM_FOR_TORCH.values()
    if torch and fbgemm and is_known and FBGEMM_FOR_TORCH.get(torch) != fbgemm:
        pairs = ", ".join(f"{pair[0]} with {pair[1]}" for pair in FBGEMM_FOR_TORCH.items())
        return Problem(
            f"torch {stack.torch} and FBGEMM {stack.fbgemm} are a mismatched pair: each FBGEMM "
            f"loads with one torch only (torch {pairs}). Run:",
            _install_command(stack),
        )
    return None


def problem_after_import(stack: Stack, device: str) -> Problem | None:
    """Return the problem that prevents training on `device` ("auto", "cpu" or "cuda"), if any."""
    if stack.failed_module is not None:
        return _import_problem(stack, stack.failed_module)
    if device == "cpu":
        return None
    if stack.failed_trial is not None:
        return _trial_problem(stack, stack.failed_trial)
    if stack.torch_sees_gpu or stack.gpus:
        return _unusable_gpu_problem(stack)
    if device == "cuda":
        return Problem(
            "CUDA was asked for, but no GPU is visible. Pass --device cpu, or check "
            "CUDA_VISIBLE_DEVICES and the driver with:",
            "nvidia-smi",
        )
    return None


def _import_problem(stack: Stack, module: str) -> Problem:
    if module == "fbgemm_gpu" and stack.fbgemm_variant == "cuda" and not stack.has_driver:
        return Problem(
            "FBGEMM's CUDA build is installed, and it does not load without an NVIDIA driver, "
            "which this machine lacks. To use the CPU build, run:",
            _install_command(stack),
        )
    failure = f"{LIBRARIES[module]} fails to import ({stack.failure})"
    return (
        _build_tool_problem(stack)  # An import may start Triton too.
        or _memory_problem(failure, stack.failure)
        or Problem(f"{failure}. To fix it, run:", _install_command(stack, reinstall=module))
    )


def _unusable_gpu_problem(stack: Stack) -> Problem | None:
    if not stack.torch_sees_gpu and stack.torch_cuda is None:
        return Problem(
            "This machine has a GPU, but torch's CPU build is installed. Pass --device cpu to "
            "train on the CPU, or for the GPU run:",
            _install_command(stack, reinstall="torch"),
        )
    if stack.fbgemm_variant == "cpu":
        return Problem(
            "This machine has a GPU, but FBGEMM's CPU build is installed. Pass --device cpu to "
            "train on the CPU, or for the GPU run:",
            _install_command(stack),
        )
    if not stack.torch_sees_gpu:
        # CUDA fails to start where it cannot reserve its address space.
        return _memory_problem("torch cannot use the GPU", stack.stderr) or Problem(
            f"This machine has a GPU that torch cannot use. It needs a driver for CUDA "
            f"{stack.torch_cuda} and a valid CUDA_VISIBLE_DEVICES. Pass --device cpu to train on "
            "the CPU, or see the driver's CUDA version with:",
            "nvidia-smi",
        )
    return None


def _trial_problem(stack: Stack, trial: str) -> Problem:
    if problem := _build_tool_problem(stack):
        return problem
    if trial == FBGEMM_TRIAL and _NO_CODE_FOR_CARD.search(stack.failure):
        return Problem(
            f"FBGEMM {stack.fbgemm} has no code for the {stack.card} (compute capability "
            f"{stack.capability}). Its wheel covers 8.x, 9.0 and 10.x, such as the A100, L4, H100 "
            "and B200. Use such a card, pass --device cpu, or with the CUDA toolkit build FBGEMM "
            f"for this one. In the fbgemm_gpu folder of its source for {stack.fbgemm}, run:",
            f"{shlex.quote(sys.executable)} setup.py install --build-variant=cuda "
            f"-DTORCH_CUDA_ARCH_LIST={stack.capability}",
        )
    failure = f"{trial} fails on the {stack.card} ({stack.failure})"
    return _memory_problem(failure, stack.failure) or Problem(
        f"{failure}. See the driver's version, and whether the GPU is free, with:", "nvidia-smi"
    )


def _build_tool_problem(stack: Stack) -> Problem | None:
    """Return the problem if the failure shows that Triton cannot compile its launcher."""
    output = f"{stack.stderr}\n{stack.failure}"
    compiler = os.environ.get("CC")  # Triton runs this one without checking that it exists.
    if _NO_PYTHON_HEADER.search(output):
        return Problem(
            "Python.h is missing, and Triton needs it to build its launcher. Install the headers "
            "of this Python (python3-devel on Red Hat). On Debian or Ubuntu, run:",
            f"sudo apt-get install python3.{sys.version_info.minor}-dev",
        )
    if compiler and f"No such file or directory: {compiler!r}" in output:
        return Problem(
            f"CC names the C compiler {compiler!r}, which does not exist, and Triton needs one to "
            "build its launcher. Correct CC, or to let Triton find gcc or clang, run:",
            "unset CC",
        )
    if "Failed to find C compiler" in output:
        return Problem(
            "There is no C compiler, and Triton needs one to build its launcher. Put gcc or clang "
            "on PATH, or name one in CC. On Debian or Ubuntu, run:",
            "sudo apt-get install gcc libc6-dev",
        )
    return None


def _memory_problem(failure: str, error_text: str) -> Problem | None:
    """Return the problem if a memory limit explains `error_text`. `failure` says what failed."""
    if (cap := memory_cap.cap_behind(error_text)) is None:
        return None
    cause = f"{failure}, most likely because this process's memory is capped at {cap}."
    return Problem(f"{cause} {cap.remedy}:", cap.command)


def _install_command(stack: Stack, reinstall: str | None = None) -> str:
    """Return the command that installs a matching stack, in the build that this machine needs.

    `reinstall` names a module whose installed files are broken.
    """
    cuda = stack.torch_sees_gpu or bool(stack.gpus)
    if checkout := _checkout_of_environment():
        return _checkout_command(checkout, stack, cuda, reinstall)
    installed = _series(stack.torch), _series(stack.torchrec)
    torch = installed[0] if installed[0] in FBGEMM_FOR_TORCH else _NEWEST_TORCH
    series = FBGEMM_FOR_TORCH[torch]  # TorchRec's is the same as FBGEMM's.
    if importlib.util.find_spec("pip") is None:
        install = ["uv", "pip", "install", "--python", sys.executable]
    else:
        install = [sys.executable, "-m", "pip", "install"]
    steps = []
    if reinstall == "torch":
        steps.append(["--force-reinstall", f"torch=={torch}.*"])
    if reinstall == "torchrec":
        steps.append(["--force-reinstall", "--no-deps", f"torchrec=={series}.*"])
    if reinstall == "torchrec" or installed != (torch, series):
        steps.append([f"torch=={torch}.*", f"torchrec=={series}.*"])
    # The two builds own the same files and TorchRec pulls in the CUDA one, so this goes last.
    fbgemm = "fbgemm-gpu" if cuda else "fbgemm-gpu-cpu"
    steps.append(["--force-reinstall", "--no-deps", f"{fbgemm}=={series}.*"])
    return " && ".join(shlex.join(install + step) for step in steps)


def _checkout_command(checkout: Path, stack: Stack, cuda: bool, reinstall: str | None) -> str:
    """Return the user's command again, under a `uv run` that fixes the stack.

    In the checkout, `uv run` restores the pinned stack and would undo a `pip install`.
    """
    uv = str(checkout / "tools" / "uv") if (checkout / ".uv").exists() else "uv"
    options = [] if Path.cwd().is_relative_to(checkout) else ["--project", str(checkout)]
    if reinstall in ("torch", "torchrec"):
        options += ["--reinstall-package", reinstall]
    if cuda:
        options += ["--with", f"fbgemm-gpu=={FBGEMM_FOR_TORCH[_NEWEST_TORCH]}.0"]
    elif reinstall == "fbgemm_gpu" or stack.fbgemm_variant != "cpu":
        options += ["--reinstall-package", "fbgemm-gpu-cpu"]
    return shlex.join([uv, "run", *options, "recsys", *sys.argv[1:]])


def _checkout_of_environment() -> Path | None:
    """Return the repository's root if this process runs in its `.venv`."""
    checkout = Path(__file__).resolve().parents[3].parent
    # `uv run --with` has a prefix of its own, but keeps the workspace's packages on the path.
    in_workspace = any(
        Path(entry).resolve().is_relative_to(checkout / ".venv") for entry in sys.path
    )
    return checkout if in_workspace and (checkout / "tools" / "uv").exists() else None


def _series(version: str | None) -> str | None:
    """Return a release's "major.minor", or None for a nightly or local build."""
    match = re.fullmatch(
        r"(\d{1,2}\.\d+)(\.\d+)*(\.post\d+)?(\+(cpu|cu\d+|rocm.*))?", version or ""
    )
    return match[1] if match else None
