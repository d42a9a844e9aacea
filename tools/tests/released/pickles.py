"""The modules, metrics and reporter configs that users pickle: how each is made, and then used.

Stored values come from the `use_` functions, so never change what one does. Add another.
"""

import contextlib
import functools
import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torchmetrics
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from prometheus_client import REGISTRY
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import MetricsConfig, RecMetricDef, RecMetricEnum, RecTaskInfo

import recsys_monitoring as monitoring
from recsys_kernels import TableBatchedEmbeddingBags
from recsys_metrics import BinnedAUC, PackedMetricModule, compute_all
from recsys_sharding import fused_params
from recsys_tools.ranks import run_ranks

# A sink keeps an absolute path. This one means the working directory of whoever loads the sink.
HERE = "/proc/self/cwd"
EVENTS = [
    monitoring.Event("sample.ids", 12, "count", 3, 0, "bags", ("users",), None, 1.5),
    monitoring.Event("sample.time", 0.25, "ms", 4, 1, "bags", ("users", 'é "x"'), "clicks", 2.0),
]


class Sample(NamedTuple):
    """`use` returns JSON values. `reference` makes another project's object that gives the same."""

    make: Any
    use: Any
    reference: Any = None


@contextlib.contextmanager
def working_in(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def ramp(count, start):
    """Scattered values in (0, 1), which unlike random ones are the same under every torch."""
    return (torch.arange(start, start + count) * 37 % 101 + 0.5) / 101


def train_tables(module, steps):
    for step in steps:
        ids = (ramp(9, 10 * step) * 5).long()
        output = module(ids, torch.tensor([0, 2, 2, 3, 6, 7, 9]))
        output.backward(ramp(output.numel(), step).view_as(output) - 0.5)
    return output


def make_tables(kind=TableBatchedEmbeddingBags, steps=2, **options):
    specs = [(rows, 4, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in (5, 7)]
    options = fused_params(learning_rate=0.1, eps=1e-3, stochastic_rounding=False, **options)
    module = kind(specs, [0, 1, 1], table_names=["users", "items"], **options)
    for table in module.split_embedding_weights():
        table.copy_(ramp(table.numel(), len(table)).view_as(table))
    if steps:
        train_tables(module, range(steps))
    return module


def use_tables(module):
    module.set_learning_rate(0.05)
    output = train_tables(module, range(2, 5))
    return {
        "output": output.tolist(),
        "weights": [table.tolist() for table in module.split_embedding_weights()],
        "states": [[s.tolist() for s in of_one] for of_one in module.split_optimizer_states()],
    }


def make_reporting_tables():
    config = make_config()
    module = make_tables(steps=4, optimizer="exact_row_wise_adagrad", stats_reporter_config=config)
    config.flush()
    return module


def use_reporting_tables(module):
    values = use_tables(module)
    make_config().flush()
    events = read_events()
    counts = [e for e in events if e["name"] in ("tbe.ids", "tbe.distinct_rows")]
    return values | {
        "counts": sorted([e["step"], e["name"], e["tables"], e["value"]] for e in counts),
        "timed": [e["step"] for e in events if e["name"] == "tbe.backward_time"],
    }


def use_tables_state(state):
    module = make_tables(steps=0, optimizer="adam")
    module.load_state_dict(state)
    return use_tables(module)


def use_fused_params(params):
    module = make_tables(SplitTableBatchedEmbeddingBagsCodegen, **params)
    return use_tables(module)


def scores(step):
    return ramp(8, 8 * step), (ramp(8, 11 * step + 3) < 0.5).float(), ramp(8, step) + 0.5


def make_auc():
    metric = BinnedAUC(64, report_error_bound=True)
    metric.update(*scores(0))
    return metric


def use_auc(metric):
    metric.update(*scores(1))
    return {name: value.item() for name, value in metric.compute().items()}


def use_auc_state(state):
    metric = BinnedAUC(64, report_error_bound=True)
    metric.load_state_dict(state)
    return use_auc(metric)


def feed_logits(metric, step):
    values, labels, weights = scores(step)
    metric.update(12 * values - 6, labels, weights)
    return metric


def use_auc_of_logits(metric):
    return feed_logits(metric, 1).compute().item()


def use_auc_of_logits_state(state):
    metric = BinnedAUC()
    metric.load_state_dict(state)
    return use_auc_of_logits(metric)


def make_torchmetrics(compute=compute_all):
    classifiers = [torchmetrics.classification.BinaryAUROC(), torchmetrics.Accuracy("binary")]
    metrics = {
        "mse": torchmetrics.MeanSquaredError(),
        "both": torchmetrics.MetricCollection(classifiers),
    }
    for metric in metrics.values():
        metric.update(scores(0)[0], scores(0)[1].long())
    compute(metrics)
    return metrics


def use_torchmetrics(metrics):
    for metric in metrics.values():
        metric.update(scores(1)[0], scores(1)[1].long())
    values = compute_all(metrics)
    return {name: value.item() for name, value in (values.pop("both") | values).items()}


def feed(module, steps):
    for step in steps:
        module.update(dict(zip(("prediction", "label", "weight"), scores(step), strict=True)))
    return module


def make_metric_module(kind=PackedMetricModule, steps=4):
    """TorchRec 1.9 cannot update most of its other metrics from a pickle of TorchRec 1.6."""
    tasks = [RecTaskInfo("click"), RecTaskInfo("buy")]
    names = ("accuracy", "precision", "auc")
    config = MetricsConfig(tasks, {RecMetricEnum(n): RecMetricDef(tasks, [], 40) for n in names})
    module = generate_metric_module(kind, config, 8, 1, 0, {}, torch.device("cpu"))
    if kind is PackedMetricModule:
        module.add_metric("binned_auc", BinnedAUC(64), "click")
    return feed(module, range(steps))  # It is pickled with three batches held back.


def use_metric_module(module):
    return {key: value.item() for key, value in feed(module, range(4, 7)).compute().items()}


def use_metric_module_state(state):
    module = make_metric_module(steps=0)
    module.load_state_dict(state)
    return use_metric_module(module)


def read_events():
    return list(map(json.loads, Path("events.jsonl").read_text().splitlines()))


def make_config():
    sink = monitoring.JsonLinesSink(f"{HERE}/events.jsonl")
    return monitoring.StatsReporterConfig(3, [sink], queue_size=50)


def use_config(config):
    return {"queue_size": config.queue_size} | use_reporter(config.create_reporter())


def use_reporter(reporter):
    for step in filter(reporter.should_report, range(1, 8)):
        reporter.report_data_amount(step, "sample.ids", 10 * step, "users", "bags")
    make_config().flush()
    return {"events": [event | {"time": None} for event in read_events()]}


def use_json_lines_sink(sink):
    for event in EVENTS:
        sink(event)
    return read_events()


def use_tensorboard_sink(sink):
    sink(EVENTS[0])
    (scalar,) = EventAccumulator("board/rank0").Reload().Scalars("sample.ids/bags/users")
    return [scalar.step, scalar.value]


def use_prometheus_sink(sink):
    sink(EVENTS[0])
    labels = {"rank": "0", "module": "bags", "table": "users"}
    return [sink.address, REGISTRY.get_sample_value("recsys_sample_ids", labels)]


def logged(call):
    handler = mock.Mock(level=logging.NOTSET)
    with mock.patch.object(logging.getLogger("sample"), "handlers", [handler]):
        call()
    return [[c.args[0].levelname, c.args[0].getMessage()] for c in handler.handle.call_args_list]


def use_logger(logger):
    # A call site speaks once in a process, so each use compiles its own.
    twice = compile("for n in 1, 2: logger.error('call %d', n)", os.getcwd(), "exec")
    return logged(lambda: exec(twice, {"logger": logger}))


def tables_sample(on_fbgemm, **options):
    """FBGEMM has few optimizers on the CPU."""
    make = functools.partial(make_tables, **options)
    reference = functools.partial(make, SplitTableBatchedEmbeddingBagsCodegen)
    return Sample(make, use_tables, reference if on_fbgemm else None)


SAMPLES = {
    "tables_sgd": tables_sample(True),
    "tables_adagrad": tables_sample(True, optimizer="exact_adagrad"),
    "tables_rowwise_adagrad": tables_sample(True, optimizer="exact_row_wise_adagrad"),
    "tables_adam": tables_sample(False, optimizer="adam", weight_decay=0.01, beta1=0.8),
    "tables_lamb": tables_sample(False, optimizer="lamb", gradient_clipping=True, max_gradient=0.3),
    "tables_with_reporter": Sample(make_reporting_tables, use_reporting_tables),
    "tables_state_dict": Sample(
        lambda: make_tables(optimizer="adam").state_dict(), use_tables_state
    ),
    "fused_params": Sample(lambda: fused_params(optimizer="exact_adagrad"), use_fused_params),
    "binned_auc": Sample(make_auc, use_auc),
    "binned_auc_state_dict": Sample(lambda: make_auc().state_dict(), use_auc_state),
    "binned_auc_of_logits": Sample(lambda: feed_logits(BinnedAUC(), 0), use_auc_of_logits),
    "binned_auc_of_logits_state_dict": Sample(
        lambda: feed_logits(BinnedAUC(), 0).state_dict(), use_auc_of_logits_state
    ),
    "torchmetrics": Sample(
        lambda: run_ranks(make_torchmetrics, 2)[0],
        use_torchmetrics,
        lambda: make_torchmetrics(compute=lambda metrics: None),
    ),
    "metric_module": Sample(
        make_metric_module, use_metric_module, lambda: make_metric_module(RecMetricModule)
    ),
    "metric_module_state_dict": Sample(
        lambda: make_metric_module().state_dict(), use_metric_module_state
    ),
    "event": Sample(lambda: EVENTS[1], lambda event: event._asdict()),
    "reporter_config": Sample(make_config, use_config),
    "reporter": Sample(lambda: make_config().create_reporter(), use_reporter),
    "json_lines_sink": Sample(
        lambda: monitoring.JsonLinesSink(f"{HERE}/events.jsonl"), use_json_lines_sink
    ),
    "tensorboard_sink": Sample(
        lambda: monitoring.TensorBoardSink(f"{HERE}/board"), use_tensorboard_sink
    ),
    "prometheus_sink": Sample(monitoring.PrometheusSink, use_prometheus_sink),
    "logging_sink": Sample(
        lambda: monitoring.LoggingSink("sample", logging.ERROR),
        lambda sink: logged(lambda: sink(EVENTS[0])),
    ),
    "one_time_logger": Sample(lambda: monitoring.one_time_rank0_logger("sample"), use_logger),
}
