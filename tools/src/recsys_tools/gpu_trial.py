"""The doctor's trials on the GPU, and what their failures mean. A stack that imports may still have
no code for the card, or no means to compile ours."""

import os
import re
import shlex
import sys

_NO_CODE = re.compile("no kernel image is available|invalid device function")
_NO_HEADER = re.compile(r"Python\.h(: No such file|' file not found)")
_NO_COMPILER = "Failed to find C compiler"


def describe_card() -> dict[str, str]:
    import torch

    major, minor = torch.cuda.get_device_capability()
    return {"card": torch.cuda.get_device_name(), "capability": f"{major}.{minor}"}


def _run_fbgemm() -> None:
    import torch

    lengths = torch.tensor([2, 0, 3], device="cuda")
    _expect(torch.ops.fbgemm.asynchronous_complete_cumsum(lengths).tolist(), [0, 2, 2, 5])


def _run_kernel() -> None:
    """A forward alone, of one narrow table, compiles the least."""
    import torch

    from recsys_kernels import TableBatchedEmbeddingBags

    bags = TableBatchedEmbeddingBags([(2, 4)], device="cuda")
    bags.split_embedding_weights()[0].copy_(torch.arange(8.0).view(2, 4))
    indices, offsets = (torch.tensor(values, device="cuda") for values in ([0, 1, 1], [0, 3]))
    with torch.no_grad():
        _expect(bags(indices, offsets).tolist(), [[8, 11, 14, 17]])


def _expect(result: list, expected: list) -> None:
    if result != expected:
        raise RuntimeError(f"it gave {result}, not {expected}")


TRIALS = {"An FBGEMM operator": _run_fbgemm, "A kernel of recsys-kernels": _run_kernel}


def missing_code(
    trial: str, failure: str, card: str, capability: str, fbgemm: str | None
) -> tuple[str, str] | None:
    """The cause and the command that mends it, if FBGEMM has no code for the card."""
    if TRIALS[trial] is not _run_fbgemm or not _NO_CODE.search(failure):
        return None
    python = shlex.quote(sys.executable)
    return (
        f"FBGEMM {fbgemm} has no code for the {card} (compute capability {capability}). Its "
        "wheel covers 8.x, 9.0 and 10.x, such as the A100, L4, H100 and B200. Use such a card, "
        "pass --device cpu, or with the CUDA toolkit build FBGEMM for this one. In the "
        f"fbgemm_gpu folder of its source for {fbgemm}, run:",
        f"{python} setup.py install --build-variant=cuda -DTORCH_CUDA_ARCH_LIST={capability}",
    )


def missing_build_tool(output: str) -> tuple[str, str] | None:
    """The same, if a failed process's `output` shows that Triton cannot build its launcher."""
    compiler = os.environ.get("CC")  # Triton runs this one without looking for it first.
    if _NO_HEADER.search(output):
        return (
            "Python.h is missing, and Triton needs it to build its launcher. Install the headers "
            "of this Python (python3-devel on Red Hat). On Debian or Ubuntu, run:",
            f"sudo apt-get install python3.{sys.version_info.minor}-dev",
        )
    if compiler and f"No such file or directory: {compiler!r}" in output:
        return (
            f"CC names the C compiler {compiler!r}, which does not exist, and Triton needs one to "
            "build its launcher. Correct CC, or to let Triton find gcc or clang, run:",
            "unset CC",
        )
    if _NO_COMPILER in output:
        return (
            "There is no C compiler, and Triton needs one to build its launcher. Put gcc or clang "
            "on PATH, or name one in CC. On Debian or Ubuntu, run:",
            "sudo apt-get install gcc libc6-dev",
        )
    return None
