"""What the command relies on in other libraries without their documentation's promise."""

import json
import os
from pathlib import Path

import fbgemm_gpu
import torch
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer import record_writer
from torch.utils import _python_dispatch

import recsys_tools
from recsys_kernels import TableBatchedEmbeddingBags
from recsys_tools.bench.sync.workload import Settings, Workload
from testkit.ranks import run_once
from testkit.upstream import assert_upstream_has


def check_attributes(kind):
    workload = Workload(Settings(1, False, 1, 100, 8, 4, 1, [1], [], 1))
    bags = workload.model.module.bags
    operator = torch.ops.aten.add.Tensor
    owners = [
        (bags, "_lookups"),
        (bags._lookups[0], "_emb_modules"),
        (bags._lookups[0]._emb_modules[0], "emb_module"),
        (workload.tbes[0], "_forward_hooks"),
        (_python_dispatch, "TorchDispatchMode"),
        (operator, "namespace name is_view"),
        (torch, "_C _check"),
        (torch.ops.aten, "_assert_scalar"),
        (torch.ops.higher_order, "cond"),
        (torch.cuda, "_sleep"),
        (os, "_exit"),
        (record_writer, "RecordWriter"),
        (event_pb2.Event(), "wall_time step file_version summary session_log"),
    ]
    only_with_cuda = "_cuda_clearCublasWorkspaces"
    if torch.version.cuda:
        owners.append((torch._C, only_with_cuda))
    assert_upstream_has(recsys_tools, owners, elsewhere=[only_with_cuda, "_delta_log", "_sidecars"])
    # `bench sync` times the tracking of rows by taking these hooks away.
    assert all(tbe._forward_hooks for tbe in workload.tbes)


def test_every_attribute_that_is_read_exists():
    run_once("cpu", 2, check_attributes)


def test_json_tells_the_encoding_of_any_text():
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    assert [json.detect_encoding("a,b".encode(name)) for name in encodings] == encodings


def test_fbgemm_names_its_build_where_the_doctor_looks():
    target = Path(fbgemm_gpu.__file__).parent / "docs" / "target.default.json.py"
    build = json.loads(target.read_text())
    assert build["version"] == fbgemm_gpu.__version__
    assert build["variant"] in ("cpu", "cuda")


def test_two_modules_can_share_their_weights_as_in_bench_monitoring():
    module = TableBatchedEmbeddingBags([(2, 4)], device="cpu")
    module.weights = torch.full((8,), 3.0)
    assert module(torch.tensor([1]), torch.tensor([0, 1])).tolist() == [[3.0] * 4]
