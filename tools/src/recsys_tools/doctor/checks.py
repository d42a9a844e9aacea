"""The doctor's checks: what is installed, whether it imports, and whether it runs on the GPU."""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

# Each library's module and its name in messages, in the order of import.
LIBRARIES = {"torch": "torch", "fbgemm_gpu": "FBGEMM", "torchrec": "TorchRec"}
FBGEMM_TRIAL, KERNEL_TRIAL = "An FBGEMM operator", "A kernel of recsys-kernels"
_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class Stack:
    """What the checks have found so far. A version is None if its package is missing."""

    torch: str | None
    fbgemm: str | None
    fbgemm_variant: str | None  # "cpu", "cuda" or "unknown"
    torchrec: str | None
    has_driver: bool
    gpus: list[str]  # The names that nvidia-smi lists.
    # Known after importing.
    failed_module: str | None = None
    failure: str = ""  # The error of the failed import or trial.
    torch_cuda: str | None = None  # The CUDA version that torch was built for.
    torch_sees_gpu: bool = False
    # Known after `check_in_subprocess`.
    card: str = "GPU"
    capability: str = ""
    failed_trial: str | None = None
    stderr: str = ""


def installed_stack() -> Stack:
    """Return the installed versions and the machine's GPUs, without importing the libraries."""
    fbgemm, variant = _fbgemm_build()
    torch, torchrec = installed_version("torch"), installed_version("torchrec")
    return Stack(torch, fbgemm, variant, torchrec, _has_driver(), _gpus())


def installed_version(module: str) -> str | None:
    """Return a package's version, "unknown" if it has no metadata, or None if it is missing."""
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
    """Return FBGEMM's version and variant.

    The package's own files are asked first: the CPU and CUDA builds overwrite each other, and the
    metadata of both may be installed.
    """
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


def _gpus() -> list[str]:
    """Return the GPUs that the driver lists, or none if the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    try:
        listing = subprocess.check_output(
            ["nvidia-smi", "-L"], text=True, stderr=subprocess.DEVNULL, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", listing, re.MULTILINE)


def import_stack(
    stack: Stack, device: str, announce: Callable[[str], None] = lambda module: None
) -> Stack:
    """Import the libraries without their warnings, and return `stack` with the outcome.

    Args:
        stack: What is installed.
        device: With "cpu", torch is not asked for a GPU.
        announce: Called with each module's name before it is imported.
    """
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in LIBRARIES:
                announce(name)
                module = importlib.import_module(name)
                if name == "torch":
                    sees_gpu = device != "cpu" and module.cuda.is_available()
                    stack = replace(stack, torch_cuda=module.version.cuda, torch_sees_gpu=sees_gpu)
    except Exception as error:
        return replace(stack, failed_module=name, failure=_describe(error))
    finally:
        logging.disable(disabled_level)
    return stack


def _describe(error: Exception) -> str:
    causes = (error, error.__cause__) if error.__cause__ else (error,)
    text = "; ".join(f"{type(cause).__name__}: {cause}" for cause in causes)
    return " ".join(text.split())[:600]


def check_in_subprocess(stack: Stack) -> Stack:
    """Import the libraries and try the GPU, and return `stack` with the outcome.

    It is done in a child process, so that the doctor survives a crash or a hang.
    """
    script = f"from {__name__} import _check_and_report; _check_and_report()"
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            result = subprocess.run(
                [sys.executable, "-c", script, json.dumps(asdict(stack))],
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=False,
                # Unlike the `recsys` script, `-c` would import from the working directory. And
                # Triton's cache of earlier builds would hide a compiler that is missing now.
                env={**os.environ, "PYTHONSAFEPATH": "1", "TRITON_CACHE_DIR": cache},
            )
        output, errors, status = result.stdout, result.stderr, result.returncode
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    except subprocess.TimeoutExpired as timeout:
        output, errors = timeout.stdout or b"", timeout.stderr or b""
        ending = f"no answer within {_TIMEOUT_SECONDS} s"
    reports = re.findall(rb"^recsys-doctor (.*)$", output, re.MULTILINE)
    stack = Stack(**json.loads(reports[-1])) if reports else replace(stack, failed_module="torch")
    failure = stack.failure or f"the process ended: {ending}"
    return replace(stack, failure=failure, stderr=errors.decode(errors="replace"))


def _check_and_report() -> None:
    """Run the checks of the child process.

    Each step is reported as failed before it starts, so the last report is true after a crash.
    """

    def report(stack: Stack) -> None:
        print(f"\nrecsys-doctor {json.dumps(asdict(stack))}", flush=True)

    given = Stack(**json.loads(sys.argv[1]))
    stack = import_stack(given, "auto", lambda name: report(replace(given, failed_module=name)))
    if stack.failed_module is None and stack.torch_sees_gpu and stack.fbgemm_variant != "cpu":
        # A stack that imports may still have no code for the card, or no compiler for Triton.
        try:
            for name, trial in ((FBGEMM_TRIAL, _run_fbgemm), (KERNEL_TRIAL, _run_kernel)):
                report(replace(stack, failed_trial=name))
                card, capability = _card_and_capability()
                stack = replace(stack, card=card, capability=capability)
                trial()
        except Exception as error:
            stack = replace(stack, failed_trial=name, failure=_describe(error))
    report(stack)


def _card_and_capability() -> tuple[str, str]:
    import torch

    major, minor = torch.cuda.get_device_capability()
    return torch.cuda.get_device_name(), f"{major}.{minor}"


def _run_fbgemm() -> None:
    import torch

    lengths = torch.tensor([2, 0, 3], device="cuda")
    _expect(torch.ops.fbgemm.asynchronous_complete_cumsum(lengths).tolist(), [0, 2, 2, 5])


def _run_kernel() -> None:
    """Run only a forward pass, of one narrow table, which compiles the least."""
    import torch

    from recsys_kernels import TableBatchedEmbeddingBags

    tbe = TableBatchedEmbeddingBags([(2, 4)], device="cuda")
    tbe.split_embedding_weights()[0].copy_(torch.arange(8.0).view(2, 4))
    indices, offsets = (torch.tensor(values, device="cuda") for values in ([0, 1, 1], [0, 3]))
    with torch.no_grad():
        _expect(tbe(indices, offsets).tolist(), [[8, 11, 14, 17]])


def _expect(result: object, expected: object) -> None:
    if result != expected:
        raise RuntimeError(f"it gave {result}, not {expected}")
