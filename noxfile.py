"""Checks for the whole workspace. `nox` runs all but `gpu` and the slow `installs`."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests", "floor"]

SOURCES = [str(path) for path in (*sorted(Path("packages").glob("*/src")), Path("tools/src"))]
CUDA_FBGEMM = "fbgemm-gpu==1.9.0"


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
    """The same tests, on the oldest supported torch and TorchRec."""
    run_on_stack(session, "floor", "pytest", "-n", "auto", "-m", "not gpu", *session.posargs)


@nox.session(python=False)
def installs(session: nox.Session) -> None:
    """Install from wheels and a git URL, outside the checkout, and run what was installed."""
    run_on_stack(session, "current", "pytest", "tools/tests/check_installs.py", *session.posargs)


@nox.session(python=False)
def gpu(session: nox.Session) -> None:
    """The GPU tests, beside FBGEMM's CUDA build. A missing GPU is a failure."""
    pytest = ["python", "-m", "pytest", "-n", "4", "-m", "gpu", "--require-gpu"]
    run_on_stack(session, "current", "--with", CUDA_FBGEMM, *pytest, *session.posargs)
