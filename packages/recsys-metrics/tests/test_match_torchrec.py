"""Every metric class that TorchRec ships gives stock's keys, values and state dict."""

import importlib
import inspect
import itertools
import logging
import pkgutil
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchrec.metrics
from torchrec.metrics import hindsight_target_pr
from torchrec.metrics.metric_module import RecMetricModule
from torchrec.metrics.metrics_config import RecComputeMode
from torchrec.metrics.rec_metric import RecMetric, RecMetricList

from recsys_metrics import PackedMetricModule
from testkit.ranks import run_once

from .kit import ROWS, assert_same, make_batch, make_tasks, reference_group

TASKS = 2
# What stock TorchRec itself cannot run.
UNFUSABLE = {
    "HindsightTargetPRMetric",
    "OutputMetric",
    "PrecisionSessionMetric",
    "RecallSessionMetric",
}
CPU_ONLY = {"HindsightTargetPRMetric"}
ARGUMENTS = {
    "MSEMetric": [{"include_r_squared": True}],
    "MultiLabelPrecisionMetric": [{"num_labels": 2}],
    "MulticlassRecallMetric": [{"number_of_classes": 3}],
    "NEMetric": [{"include_logloss": True}],
    "PrecisionMetric": [{"threshold": 0.3}],
    "RecalibratedNEMetric": [{"recalibration_coefficient": 0.5}],
    "SegmentedNEMetric": [{"num_groups": 2}],
    "TowerQPSMetric": [{"warmup_steps": 1}],
}


def shipped_classes():
    found = set()
    for info in pkgutil.iter_modules(torchrec.metrics.__path__):
        if not info.ispkg and "benchmark" not in info.name:
            module = importlib.import_module(f"torchrec.metrics.{info.name}")
            found.update(value for _, value in inspect.getmembers(module, inspect.isclass))
    return sorted((c for c in found - {RecMetric} if RecMetric in c.__mro__), key=str)


def run_module(module_class, metric_class, arguments, options, device, group):
    """What a module gives over a few computes, with its windows overflowing."""
    ranks, tasks = dist.get_world_size(group), make_tasks(options["tasks"])
    metric = metric_class(
        world_size=ranks,
        my_rank=dist.get_rank(group),
        batch_size=ROWS,
        window_size=3 * ROWS * ranks,
        process_group=group,
        **(options | arguments | {"tasks": tasks}),
    )
    module = module_class(ROWS, ranks, tasks, RecMetricList([metric])).to(device)
    name, seen = metric_class.__name__, []
    extra = {"num_candidates": torch.tensor([6, 10], device=device)} if name == "GAUCMetric" else {}
    classes = 3 if name == "MulticlassRecallMetric" else None
    for step in range(5):
        batch = make_batch(step, len(tasks), device=device, classes=classes)
        if name == "MultiLabelPrecisionMetric":
            batch.update({f"score{i}": (4 * batch[f"score{i}"]).floor() for i in range(len(tasks))})
        if name == "NDCGMetric" and "UNFUSED" not in options["compute_mode"].name:
            batch["session_id"] = batch["session_id"].repeat(len(tasks), 1)
        with mock.patch.object(time, "monotonic", return_value=step**2):  # for tower QPS
            module.update(batch, **extra)
        if step == 1:
            seen.append(module.compute())
    seen += [module.state_dict(), module.local_compute()]
    packed = module_class is PackedMetricModule
    seen.append(module.async_compute().result() if packed else module.compute())
    for values in seen:
        # TorchRec reports this threshold as the length of an uninitialised tensor.
        for key in (key for key in values if key.endswith("_hindsight_target_pr")):
            values[key] = torch.tensor(values[key].shape)
    return seen


def compare_all(device, members, variants):
    """Returns the names of the classes compared, and why stock could not run the others."""
    logging.disable(logging.WARNING)
    hindsight_target_pr.THRESHOLD_GRANULARITY = 20  # it loops over its thresholds in Python
    group = dist.new_group(members) if members else None
    compared, refused = set(), {}
    if members and dist.get_rank() not in members:
        return compared, refused
    for metric_class, options in itertools.product(shipped_classes(), variants):
        name = metric_class.__name__
        for arguments in ARGUMENTS.get(name, [{}]):
            case = (metric_class, arguments, options, device)
            try:
                expected = run_module(RecMetricModule, *case, group or reference_group())
            except Exception as error:
                refused[name, options["compute_mode"].name] = repr(error)
                continue
            found = run_module(PackedMetricModule, *case, group)
            for ours, stock in zip(found, expected, strict=True):
                try:
                    assert_same(ours, stock, device)
                except AssertionError as error:
                    raise AssertionError(f"{name} {arguments} {options}: {error}") from error
            compared.add(name)
    return compared, refused


def check(device, world_size, members, variants):
    compared, refused = run_once(device, world_size, compare_all, members, variants)[-1]
    assert compared | {name for name, _ in refused} == {kind.__name__ for kind in shipped_classes()}
    surprises = [
        f"{name} {mode}: {reason}"
        for (name, mode), reason in refused.items()
        if not (name in UNFUSABLE and mode.startswith("FUSED"))
        and not (name in CPU_ONLY and device == "cuda")
    ]
    assert not surprises, "\n".join(surprises)


EVERY_MODE = [
    {"tasks": TASKS, "compute_mode": mode, "compute_on_all_ranks": True} for mode in RecComputeMode
]
VALIDATED = [
    {
        "tasks": 1,
        "compute_mode": RecComputeMode.UNFUSED_TASKS_COMPUTATION,
        "should_validate_update": True,
    }
]


def test_every_class_in_every_mode():
    check("cpu", 2, None, EVERY_MODE)


def test_every_class_on_a_subgroup_with_validated_updates():
    check("cpu", 3, [1, 2], VALIDATED)


@pytest.mark.gpu
def test_every_class_in_every_mode_on_nccl():
    check("cuda", 2, None, EVERY_MODE)
