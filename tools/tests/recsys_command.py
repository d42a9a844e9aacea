"""Run the `recsys` command in this process or a forked one, which saves importing torch again."""

import json
import logging
import os
import sys
import warnings
from unittest import mock

from typer.testing import CliRunner

from recsys_tools.__main__ import app
from recsys_tools.ranks import process_context


def recsys(*arguments):
    """The command's result. What it changes of logging and the environment is put back."""
    names = ["", "torch", "torchrec", "torchmetrics", "fbgemm_gpu", "triton"]
    names += [f"recsys_{n}" for n in ("kernels", "metrics", "monitoring", "pipeline", "sharding")]
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        with warnings.catch_warnings(), mock.patch.dict(os.environ):
            return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def train(*arguments, device="cpu"):
    result = recsys("train", *arguments, "--json", "--device", device)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def predict(*arguments, device="cpu"):
    result = recsys("predict", *arguments, "--device", device)
    assert result.exit_code == 0, result.stderr
    return list(map(float, result.stdout.splitlines()))


def evaluate(*arguments, device="cpu"):
    result = recsys("evaluate", *arguments, "--json", "--device", device)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments):
    """The one line that a failing command ends with."""
    result = recsys(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1].startswith("error: ")
    return result.stderr.splitlines()[-1]


def start(log, arguments, prepare, *prepare_arguments):
    """A process that calls `prepare`, then runs the command with its output going to `log`."""
    call = (str(log), list(map(str, arguments)), prepare, prepare_arguments)
    process = process_context("cpu").Process(target=_run, args=call)
    process.start()
    return process


def finish(process):
    process.join(120)
    process.kill()
    assert process.exitcode is not None, "the command did not end"
    return process.exitcode


def _run(log, arguments, prepare, prepare_arguments):
    import torch

    torch.set_num_threads(1)
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    prepare(*prepare_arguments)
    app(arguments)
