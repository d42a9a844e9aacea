"""Checks for the whole workspace. `nox` runs all but `gpu`, `newest` and `installs`."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests", "floor"]

SOURCES = [str(path) for path in (*sorted(Path("packages").glob("*/src")), Path("tools/src"))]
CUDA_FBGEMM = "fbgemm-gpu==1.9.0"
# The packages that work without TorchRec, and their test files that do not. Any other file that
# imports it fails in `newest`: nothing there skips for want of a package.
NEED_TORCHREC = {
    "packages/recsys-kernels": ["fbgemm", "upstream"],
    "packages/recsys-metrics": [
        *("added_metrics", "buffered_updates", "match_torchrec", "module", "resuming", "ties"),
        "upstream",
    ],
}


def run_on_stack(session: nox.Session, stack: str, *command: str) -> None:
    """Run a command with one pinned stack; the current one lives in the workspace's `.venv`."""
    folder = ".venv" if stack == "current" else f".nox/{stack}"
    groups = ["--no-default-groups", "--group", "dev", "--group", stack]
    environment = {"UV_PROJECT_ENVIRONMENT": folder, "VIRTUAL_ENV": None}
    # Without cached bytecode, each process that a test starts takes twice as long to import torch.
    environment["PYTHONDONTWRITEBYTECODE"] = None
    session.run("uv", "run", "--quiet", *groups, *command, env=environment, external=True)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Ruff, on all code."""
    run_on_stack(session, "current", "ruff", "check")
    run_on_stack(session, "current", "ruff", "format", "--check")


@nox.session(python=False)
def types(session: nox.Session) -> None:
    """Mypy, on the source."""
    run_on_stack(session, "current", "mypy", *SOURCES, "tools/release.py")


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """The tests that need no GPU, on the newest supported torch and TorchRec."""
    run_on_stack(session, "current", "pytest", "-n", "auto", "-m", "not gpu", *session.posargs)


@nox.session(python=False)
def floor(session: nox.Session) -> None:
    """The same tests, on the oldest supported version of every dependency."""
    run_on_stack(session, "floor", "pytest", "-n", "auto", "-m", "not gpu", *session.posargs)


@nox.session
def newest(session: nox.Session) -> None:
    """recsys-kernels and recsys-metrics without TorchRec, on today's newest torch and Triton."""
    tools = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "scikit-learn", "typer"]
    session.install("--upgrade", "--exclude-newer=false", "torch", "torchmetrics", *tools)
    # Resolved along with ours, torch would give way to a cap of theirs. This way a cap fails.
    ours = [*NEED_TORCHREC, "packages/recsys-monitoring"]
    session.install("--no-deps", *(f"--editable={folder}" for folder in ours))
    session.run("uv", "pip", "check", external=True)
    session.run("uv", "pip", "show", "torch", "triton", external=True)
    ignored = [
        f"--ignore={folder}/tests/test_{name}.py"
        for folder, names in NEED_TORCHREC.items()
        for name in names
    ]
    # The tests borrow from tools, which imports recsys-monitoring and would install TorchRec.
    environment = {"PYTHONPATH": str(Path("tools/src").resolve()), "PYTHONDONTWRITEBYTECODE": None}
    pytest = ["pytest", "-n", "auto", "-m", "not gpu", *ignored, *NEED_TORCHREC]
    session.run(*pytest, *session.posargs, env=environment)


@nox.session(python=False)
def installs(session: nox.Session) -> None:
    """Install from wheels and a git URL, outside the checkout, and run what was installed."""
    run_on_stack(session, "current", "pytest", "tools/tests/check_installs.py", *session.posargs)


@nox.session(python=False)
def gpu(session: nox.Session) -> None:
    """The GPU tests, beside FBGEMM's CUDA build. A missing GPU is a failure."""
    pytest = ["python", "-m", "pytest", "-n", "4", "-m", "gpu", "--require-gpu"]
    run_on_stack(session, "current", "--with", CUDA_FBGEMM, *pytest, *session.posargs)
