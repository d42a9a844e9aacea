"""`recsys doctor`: find what is wrong with torch, FBGEMM and TorchRec, and say how to fix it.

`checks` gathers the facts, `advice` turns them into a cause and a command, and this module prints
them. None imports the three libraries at the top: the doctor is needed most when they fail to.
"""

import platform
import sys

import typer

from recsys_tools import memory_cap
from recsys_tools.doctor import advice, checks


def command() -> None:
    """Check torch, FBGEMM and TorchRec, and print the command that fixes what is wrong."""
    stack = checks.installed_stack()
    problem = advice.problem_before_import(stack)
    if problem is None:
        stack = checks.check_in_subprocess(stack)
        problem = advice.problem_after_import(stack, "auto")
    _print_versions(stack)
    if problem is not None:
        typer.echo(f"\n{problem}")
        raise SystemExit(1)
    device = "GPU" if stack.torch_sees_gpu else "CPU"
    typer.echo(f"\nAll is well: training will run on the {device}.")


def require_working_stack(device: str) -> None:
    """Import torch, FBGEMM and TorchRec quietly, or print the doctor's advice and exit.

    `device` is "auto", "cpu" or "cuda". Only "cpu" may leave a machine's GPU unused.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f'device must be "auto", "cpu" or "cuda", not {device!r}')
    stack = checks.installed_stack()
    problem = advice.problem_before_import(stack)
    if problem is None:
        problem = advice.problem_after_import(checks.import_stack(stack, device), device)
    if problem is not None:
        typer.echo(f"Error: {problem}", err=True)
        raise SystemExit(1)


def _print_versions(stack: checks.Stack) -> None:
    rows = {
        "Python": f"{platform.python_version()} ({sys.executable})",
        "torch": stack.torch,
        "FBGEMM": stack.fbgemm and f"{stack.fbgemm} ({stack.fbgemm_variant} build)",
        "TorchRec": stack.torchrec,
        "Triton": checks.installed_version("triton"),
        "GPU": ", ".join(stack.gpus) or ("seen by torch" if stack.torch_sees_gpu else "none"),
    }
    if caps := memory_cap.caps():
        rows["Memory"] = f"capped at {' and '.join(map(str, caps))}"
    for name, value in rows.items():
        typer.echo(f"{name:<9} {value or 'not installed'}")
