"""TorchRec modules and batches for the tests."""

import dataclasses
import functools

import torch
import torch.distributed as dist
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import (
    MetricsConfig,
    RecMetricDef,
    RecMetricEnum,
    RecTaskInfo,
    SessionMetricDef,
)

from recsys_metrics import PackedMetricModule

from .compare import assert_equal

ROWS = 16
NINE = ("ne", "calibration", "ctr", "mse", "mae", "accuracy", "precision", "recall", "weighted_avg")


def assert_same(ours, stock, device="cpu"):
    """Equal bits on a CPU. On a GPU the order of a float32 sum depends on the tensor's shape."""
    assert type(ours) is type(stock)
    assert list(ours) == list(stock)
    rtol, atol = (0, 0) if device == "cpu" else (1e-5, 1e-7)
    assert_equal(dict(ours), dict(stock), rtol=rtol, atol=atol)


def make_tasks(count):
    sessions = SessionMetricDef("session_id", top_threshold=1)
    return [
        RecTaskInfo(f"t{i}", f"label{i}", f"score{i}", f"weight{i}", sessions, tensor_name="extra")
        for i in range(count)
    ]


def make_module(kind, names, tasks=1, *, device="cpu", group=None, window=3 * ROWS, **options):
    """`names` is a sequence of metric names, or maps them to their arguments."""
    ranks, rank = (dist.get_world_size(group), dist.get_rank(group)) if _in_group() else (1, 0)
    tasks = make_tasks(tasks)
    arguments = names if isinstance(names, dict) else dict.fromkeys(names)
    definitions = {
        RecMetricEnum(name): RecMetricDef(tasks, [], window * ranks, dict(given or {}))
        for name, given in arguments.items()
    }
    config = dataclasses.replace(MetricsConfig(tasks, definitions), **options)
    return generate_metric_module(kind, config, ROWS, ranks, rank, {}, torch.device(device), group)


def make_pair(*args, **options):
    """Our module and TorchRec's."""
    return [
        make_module(PackedMetricModule, *args, **options),
        make_module(RecMetricModule, *args, **{"group": reference_group(), **options}),
    ]


@functools.cache
def reference_group():
    """Stock's thousands of collectives would take minutes on NCCL ranks that share a GPU."""
    return dist.new_group(backend="gloo") if _in_group() and dist.get_backend() == "nccl" else None


def make_batch(step, tasks=1, *, device="cpu", rows=ROWS, classes=None):
    generator = torch.Generator().manual_seed(1000 * step + (dist.get_rank() if _in_group() else 0))
    rand = functools.partial(torch.rand, generator=generator)
    batch = {name: rand(rows) for name in ("extra", "latest_imp", "total_latest_imp")}
    batch["session_id"] = torch.arange(rows) // 4
    batch["grouping_keys"] = (rand(rows) < 0.5).long()
    for i in range(tasks):
        batch[f"score{i}"] = rand(rows, classes) if classes else rand(rows)
        batch[f"label{i}"] = (rand(rows) < 0.4).float()
        batch[f"weight{i}"] = rand(rows) + 0.5
    return {name: tensor.to(device) for name, tensor in batch.items()}


def feed(modules, steps, tasks=1, **options):
    for step in steps:
        for module in modules:
            module.update(make_batch(step, tasks, **options))


def _in_group():
    return dist.is_initialized()
