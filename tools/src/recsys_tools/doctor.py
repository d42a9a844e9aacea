"""`recsys doctor`: find what is wrong with torch, FBGEMM and TorchRec, and say how to mend it.

This module imports none of them at the top, because it is needed most when they do not import.
"""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import typer

from recsys_tools import gpu_trial, memory_cap

# FBGEMM declares no torch pin, yet each release loads with one torch only. Oldest first.
FBGEMM_FOR_TORCH = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
_NEWEST_TORCH = list(FBGEMM_FOR_TORCH)[-1]
_MODULES = {"torch": "torch", "fbgemm_gpu": "FBGEMM", "torchrec": "TorchRec"}
_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class Stack:
    """What is installed, and on what machine. A version is None if its package is missing."""

    torch: str | None
    fbgemm: str | None
    fbgemm_variant: str | None
    torchrec: str | None
    has_driver: bool
    gpus: tuple[str, ...]
    # The rest is known only after importing.
    failed_module: str | None = None
    failure: str = ""
    torch_cuda: str | None = None
    torch_sees_gpu: bool = False
    # And this only after the trials on the GPU.
    card: str = "GPU"
    capability: str = ""
    failed_trial: str | None = None
    stderr: str = ""


@dataclass(frozen=True)
class Problem:
    cause: str
    mend: str


def command() -> None:
    """Check torch, FBGEMM and TorchRec, and print the command that mends what is wrong."""
    stack = _installed_stack()
    problem = _problem_before_import(stack)
    if problem is None:
        stack = _try_in_subprocess(stack)
        problem = _problem_after_import(stack, "auto")
    rows = {
        "Python": f"{platform.python_version()} ({sys.executable})",
        "torch": stack.torch,
        "FBGEMM": stack.fbgemm and f"{stack.fbgemm} ({stack.fbgemm_variant} build)",
        "TorchRec": stack.torchrec,
        "Triton": _version("triton"),
        "GPU": ", ".join(stack.gpus) or ("seen by torch" if stack.torch_sees_gpu else "none"),
    }
    if caps := memory_cap.caps():
        rows["Memory"] = f"capped at {' and '.join(map(str, caps))}"
    for name, value in rows.items():
        typer.echo(f"{name:<9} {value or 'not installed'}")
    if problem is not None:
        typer.echo(f"\n{problem.cause}\n\n    {problem.mend}\n")
        raise SystemExit(1)
    typer.echo(
        f"\nAll is well: training will run on the {'GPU' if stack.torch_sees_gpu else 'CPU'}."
    )


def require_working_stack(device: str) -> None:
    """Import torch, FBGEMM and TorchRec quietly, or print what to do and exit.

    `device` is "auto", "cpu" or "cuda". Only "cpu" may leave a machine's GPU unused.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f'device must be "auto", "cpu" or "cuda", not {device!r}')
    stack = _installed_stack()
    problem = _problem_before_import(stack)
    if problem is None:
        problem = _problem_after_import(replace(stack, **_import_stack(device)), device)
    if problem is not None:
        typer.echo(f"Error: {problem.cause}\n\n    {problem.mend}\n", err=True)
        raise SystemExit(1)


def _problem_before_import(stack: Stack) -> Problem | None:
    """Faults that the versions give away. Importing a mismatched pair can abort the process."""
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


def _problem_after_import(stack: Stack, device: str) -> Problem | None:
    lacks_driver = stack.fbgemm_variant == "cuda" and not stack.has_driver
    if stack.failed_module == "fbgemm_gpu" and lacks_driver:
        return Problem(
            "FBGEMM's CUDA build is installed, and it does not load without an NVIDIA driver, "
            "which this machine lacks. To use the CPU build, run:",
            _install_command(stack),
        )
    failed = stack.failed_module or stack.failed_trial  # An import may start Triton too.
    if failed and (known := gpu_trial.missing_build_tool(f"{stack.stderr}\n{stack.failure}")):
        return Problem(*known)
    if stack.failed_module is not None:
        failure = f"{_MODULES[stack.failed_module]} fails to import ({stack.failure})"
        return _problem_with_memory(failure, stack.failure) or Problem(
            f"{failure}. To mend it, run:", _install_command(stack, reinstall=stack.failed_module)
        )
    if device == "cpu":
        return None
    if stack.torch_sees_gpu or stack.gpus:
        return _problem_with_gpu(stack)
    if device == "cuda":
        return Problem(
            "CUDA was asked for, but no GPU is visible. Pass --device cpu, or check "
            "CUDA_VISIBLE_DEVICES and the driver with:",
            "nvidia-smi",
        )
    return None


def _problem_with_gpu(stack: Stack) -> Problem | None:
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
        return _problem_with_memory("torch cannot use the GPU", stack.stderr) or Problem(
            f"This machine has a GPU that torch cannot use. It needs a driver for CUDA "
            f"{stack.torch_cuda} and a valid CUDA_VISIBLE_DEVICES. Pass --device cpu to train on "
            "the CPU, or see the driver's CUDA version with:",
            "nvidia-smi",
        )
    return _problem_with_trial(stack, stack.failed_trial) if stack.failed_trial else None


def _problem_with_trial(stack: Stack, trial: str) -> Problem:
    machine = stack.card, stack.capability, stack.fbgemm
    if known := gpu_trial.missing_code(trial, stack.failure, *machine):
        return Problem(*known)
    failure = f"{trial} fails on the {stack.card} ({stack.failure})"
    return _problem_with_memory(failure, stack.failure) or Problem(
        f"{failure}. See the driver's version, and whether the GPU is free, with:", "nvidia-smi"
    )


def _problem_with_memory(failure: str, symptom: str) -> Problem | None:
    if (cap := memory_cap.cap_behind(symptom)) is None:
        return None
    cause = f"{failure}, most likely because this process's memory is capped at {cap}."
    return Problem(f"{cause} {cap.cure}:", cap.command)


def _install_command(stack: Stack, reinstall: str | None = None) -> str:
    """The command that gives this environment a matching stack, in the build its machine needs."""
    cuda = stack.torch_sees_gpu or bool(stack.gpus)
    if checkout := _checkout_of_environment():
        return _checkout_command(checkout, stack, cuda, reinstall)
    torch = _series(stack.torch)
    torch = torch if torch in FBGEMM_FOR_TORCH else _NEWEST_TORCH
    series = FBGEMM_FOR_TORCH[torch]
    if importlib.util.find_spec("pip") is None:
        install = ["uv", "pip", "install", "--python", sys.executable]
    else:
        install = [sys.executable, "-m", "pip", "install"]
    steps = []
    if reinstall in ("torch", "torchrec"):
        pin = f"{reinstall}=={torch if reinstall == 'torch' else series}.*"
        steps.append([*install, "--force-reinstall", *["--no-deps"] * (reinstall != "torch"), pin])
    if reinstall == "torchrec" or (_series(stack.torch), _series(stack.torchrec)) != (
        torch,
        series,
    ):
        steps.append([*install, f"torch=={torch}.*", f"torchrec=={series}.*"])
    # The two builds own the same files and TorchRec pulls in the CUDA one, so this goes last.
    fbgemm = f"{'fbgemm-gpu' if cuda else 'fbgemm-gpu-cpu'}=={series}.*"
    steps.append([*install, "--force-reinstall", "--no-deps", fbgemm])
    return " && ".join(map(shlex.join, steps))


def _checkout_command(checkout: Path, stack: Stack, cuda: bool, reinstall: str | None) -> str:
    """In the checkout `uv run` restores the pinned stack, and would undo a `pip install`."""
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
    # `uv run --with` has a prefix of its own, but keeps the workspace's packages on the path.
    checkout = Path(__file__).resolve().parents[2].parent
    in_workspace = any(
        Path(entry).resolve().is_relative_to(checkout / ".venv") for entry in sys.path
    )
    return checkout if in_workspace and (checkout / "tools" / "uv").exists() else None


def _series(version: str | None) -> str | None:
    """A release's "major.minor"; None for nightly and local builds, which follow no table."""
    match = re.fullmatch(
        r"(\d{1,2}\.\d+)(\.\d+)*(\.post\d+)?(\+(cpu|cu\d+|rocm.*))?", version or ""
    )
    return match[1] if match else None


def _installed_stack() -> Stack:
    fbgemm, variant = _fbgemm_build()
    return Stack(_version("torch"), fbgemm, variant, _version("torchrec"), _has_driver(), _gpus())


def _version(module: str) -> str | None:
    if _package_folder(module) is None:
        return None
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _package_folder(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    # A folder that an uninstall left behind is found too, as a namespace package with no origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def _fbgemm_build() -> tuple[str | None, str | None]:
    """FBGEMM's version and variant, from the files in place: both builds may claim to own them."""
    folder = _package_folder("fbgemm_gpu")
    if folder is None:
        return None, None
    try:
        target = json.loads((folder / "docs" / "target.default.json.py").read_text())
        return target["version"], target["variant"]
    except (OSError, ValueError, KeyError):
        pass
    for distribution, variant in (("fbgemm-gpu", "cuda"), ("fbgemm-gpu-cpu", "cpu")):
        for found in importlib.metadata.distributions(name=distribution, path=[str(folder.parent)]):
            return found.version, variant
    return "unknown", "unknown"


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _gpus() -> tuple[str, ...]:
    """The GPUs that the driver lists, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ()
    try:
        listing = subprocess.check_output(
            ["nvidia-smi", "-L"], text=True, stderr=subprocess.DEVNULL, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", listing, re.MULTILINE))


def _import_stack(device: str, announce: Callable[[str], object] = lambda module: None) -> dict:
    """Import each package without its chatter, and return the fields of `Stack` that this tells."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    found: dict = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in _MODULES:
                announce(name)
                module = importlib.import_module(name)
                if name == "torch":
                    found["torch_cuda"] = module.version.cuda
                    found["torch_sees_gpu"] = device != "cpu" and module.cuda.is_available()
    except Exception as error:
        found.update(failed_module=name, failure=_describe(error))
    finally:
        logging.disable(disabled_level)
    return found


def _describe(error: Exception) -> str:
    causes = (error, error.__cause__) if error.__cause__ else (error,)
    text = "; ".join(f"{type(cause).__name__}: {cause}" for cause in causes)
    return " ".join(text.split())[:600]


def _try_in_subprocess(stack: Stack) -> Stack:
    """Import the stack and try the GPU where a crash or a hang cannot take the doctor with it."""
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            result = subprocess.run(
                [sys.executable, "-m", __spec__.name],
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=False,
                # Unlike the `recsys` script, `-m` would import from the working directory. And
                # what Triton has built before would hide that the compiler is missing now.
                env={**os.environ, "PYTHONSAFEPATH": "1", "TRITON_CACHE_DIR": cache},
            )
        output, errors, status = result.stdout, result.stderr, result.returncode
        failure = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    except subprocess.TimeoutExpired as timeout:
        output, errors = timeout.stdout or b"", timeout.stderr or b""
        failure = f"no answer within {_TIMEOUT_SECONDS} s"
    reports = re.findall(rb"^recsys-doctor (.*)$", output, re.MULTILINE)
    last = json.loads(reports[-1]) if reports else {"failed_module": "torch"}
    stack = replace(stack, stderr=errors.decode(errors="replace"))
    return replace(replace(stack, failure=f"the process ended: {failure}"), **last)


def _tell_doctor(**report: object) -> None:
    """Send the fields of `Stack` that hold if the process ends now."""
    print(f"\nrecsys-doctor {json.dumps(report)}", flush=True)


def _try_the_stack() -> None:
    found = _import_stack("auto", lambda module: _tell_doctor(failed_module=module))
    if "failed_module" not in found and found["torch_sees_gpu"] and _fbgemm_build()[1] != "cpu":
        try:
            for name, trial in gpu_trial.TRIALS.items():
                _tell_doctor(**found, failed_trial=name)
                found |= gpu_trial.describe_card()
                trial()
        except Exception as error:
            found.update(failed_trial=name, failure=_describe(error))
    _tell_doctor(**found)


if __name__ == "__main__":
    _try_the_stack()
