"""Run the examples in the project's documents, as a reader would."""

import os
import re
import signal
import subprocess
from contextlib import suppress

from testkit import ROOT

LIBRARIES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TRITON_INTERPRET", "PYTEST_")


def code_blocks(document, language, heading=None):
    """The document's blocks in one language; with `heading`, only those directly under it."""
    blocks, current_heading = [], None
    for match in re.finditer(r"(?ms)^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", document.read_text()):
        current_heading = match[3] or current_heading
        if match[1] == language and heading in (None, current_heading):
            blocks.append(match[2])
    assert blocks, f"{document} has no {language} block under {heading or 'any heading'}"
    return blocks


def run(command, folder, timeout=240, **variables):
    """Run a command on a machine with no GPU or launcher, and return its output if it succeeds.

    A variable given as None is unset.
    """
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)}
    environment = {**inherited, "CUDA_VISIBLE_DEVICES": "", **variables}
    with subprocess.Popen(
        command,
        cwd=folder,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            with suppress(ProcessLookupError):  # An example may have started ranks.
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, f"{command} exited with {process.returncode}:\n{output}"
    return output


def run_readme(library, python, folder, **variables):
    """Run a library's Python blocks in order, as one script."""
    script = folder / "script.py"
    script.write_text("\n".join(code_blocks(library / "README.md", "python")))
    return run([python, script], folder, **variables)
