"""The page on dynamic tables runs, and its server gives the trainer's scores."""

import os

import torch

from testkit import ROOT
from testkit.ranks import run_once

from .markdown_examples import code_blocks

PAGE = ROOT / "packages/recsys-kernels/docs/dynamic-tables.md"


def run_page(_kind, folder):
    os.chdir(folder)
    torch.manual_seed(0)
    exec("\n".join(code_blocks(PAGE, "python")), page := {})
    logits = page["model"].eval()(page["batch_of"](page["clicker"], page["skipper"], 12345))
    torch.testing.assert_close(page["scores"], logits.sigmoid())
    assert page["scores"][2] == page["served"].head.bias.sigmoid()


def test_the_served_scores_are_the_trainers(tmp_path):
    run_once("cpu", 2, run_page, tmp_path)
