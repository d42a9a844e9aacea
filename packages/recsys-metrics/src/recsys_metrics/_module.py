"""`PackedMetricModule`: TorchRec's metric module with one exchange and cheap updates."""

import math
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function
from torchmetrics import MaxMetric, Metric
from torchrec.metrics.metric_module import RecMetricModule
from torchrec.metrics.metrics_config import RecTaskInfo
from torchrec.metrics.metrics_namespace import compose_customized_metric_key
from torchrec.metrics.rec_metric import RecMetric, RecMetricList

from recsys_metrics._common.patching import overriding
from recsys_metrics._compute import PendingMetrics, compute_all
from recsys_metrics._deferred import Updater
from recsys_metrics._evaluation import Entry, Evaluation, Sync, cloned
from recsys_metrics._exchange.transport import all_ranks_arrive
from recsys_metrics._task_metric import TaskMetric
from recsys_metrics._torchmetrics.states import enter_synced, is_distributed
from recsys_metrics._torchrec.entries import RULES, RecEntry, entry_to_compute, numbered
from recsys_metrics._torchrec.internals import (
    as_result,
    batches_of,
    computations,
    device_of,
    frozen_throughput,
    namespace,
    reports_here,
)
from recsys_metrics._torchrec.ties import fix_ties


class PackedMetricModule(RecMetricModule):
    """A `RecMetricModule` with the same keys and state dict, and far fewer collectives.

    Its values are the same too, except where scores tie.

    Pass it as `generate_metric_module(metric_class=PackedMetricModule, ...)`. Every rank of the
    metrics' group must call `compute`, `async_compute` and `sync` at the same points.
    """

    trained_batches: int
    compute_count: int
    last_compute_time: float
    compute_interval_steps: int
    min_compute_interval: float
    max_compute_interval: float
    _updater: Updater | None = None
    # `should_compute` uses this count, which follows a jump of `trained_batches` if all ranks jump.
    _agreed_batches = 0
    _unshared_batches = 0

    def add_metric(
        self,
        name: str,
        metric: Metric,
        task: str | RecTaskInfo | None = None,
        *,
        weighted: bool = True,
        groups: str | None = None,
    ) -> None:
        """Feed a torchmetrics metric, such as `BinnedAUC`, from one task's outputs.

        Args:
            name: it is reported as `{name}-{task}|lifetime_{name}`.
            metric: it gets `update(predictions, labels)`.
            task: the task or its name. It may be left out if there is only one.
            weighted: count rows by their weights, also if the metric takes none. Otherwise every
                weight but zero counts as one.
            groups: for a metric such as `GroupedAUC`, the key of the model's output that has each
                row's group. The default is "grouping_keys".
        """
        if not isinstance(metric, Metric):
            raise TypeError(f"{name!r} is a {type(metric).__name__}, not a torchmetrics Metric")
        tasks = {info.name: info for info in self.rec_tasks}
        if task is None and len(tasks) == 1:
            (task,) = tasks
        info = tasks.get(getattr(task, "name", task))
        if info is None:
            raise ValueError(f"task must be one of {list(tasks)}, not {task!r}")
        metrics = self._metrics()
        stock = [other for other in metrics if not isinstance(other, TaskMetric)]
        reports = not stock or any(map(reports_here, stock))
        added = TaskMetric(name, info, metric, reports, weighted, groups)
        for other in metrics:
            if isinstance(other, TaskMetric) and other.metric is metric:
                raise ValueError(f"this metric was already added as {other.label!r}: make another")
            if isinstance(other, TaskMetric) and other.label == added.label:
                raise ValueError(f"task {info.name!r} already has a metric named {name!r}")
            if other in stock and namespace(other) == name:
                raise ValueError(f"{name!r} is the name of one of the module's TorchRec metrics")
        metric.process_group = metric.process_group or self._group()
        self.rec_metrics.rec_metrics.append(added.to(device_of(self)))
        required = {*(self.rec_metrics.required_inputs or ()), *added.get_required_inputs()}
        self.rec_metrics.required_inputs = sorted(required) or None

    @torch.compiler.disable
    def update(self, model_out: dict[str, Tensor], **kwargs: Any) -> None:
        """Add a batch of the model's outputs, as `RecMetricModule.update` does.

        Its tensors may be reused afterwards as freely as with TorchRec's module.
        """
        metrics = self._metrics()
        if self._updater is None or self._updater.metrics != metrics:
            fix_ties(metrics)
            self._updater = Updater(metrics)
        is_usual = type(self.rec_metrics).update is RecMetricList.update
        with overriding([(self.rec_metrics, {"update": self._updater.update})] * is_usual):
            super().update(model_out, **kwargs)
        self._agreed_batches += 1

    def should_compute(self) -> bool:
        """Whether a compute is due. Ranks that update together agree, whichever of them loaded."""
        if self.trained_batches != self._agreed_batches + self._unshared_batches:
            if self._all_ranks_have(f"{self.trained_batches} batches"):
                self._agreed_batches = self.trained_batches
            self._unshared_batches = self.trained_batches - self._agreed_batches
        return self._agreed_batches % self.compute_interval_steps == 0

    def local_compute(self) -> dict[str, Any]:
        """Return the values from this rank's states, with no collective."""
        fix_ties(self._metrics())
        return super().local_compute()

    def compute(self) -> dict[str, Any]:
        """Return the values over all ranks, as `RecMetricModule.compute` does. Collective."""
        with record_function("## PackedMetricModule:compute ##"):
            return self._start(blocking=True).result()

    def async_compute(self) -> PendingMetrics:
        """Start `compute` without waiting. Later updates and resets do not change the result."""
        with record_function("## PackedMetricModule:async_compute ##"):
            return self._start(blocking=False)

    def sync(self) -> None:
        """Replace the local states with those of all ranks, until `unsync`."""
        if not self._takes_part():
            return
        entries = self._entries("sync")
        for entry in entries:
            entry.flush()
        states = Sync(entries, None, blocking=True).finish()
        for entry in entries:
            if entry.packable:
                for label, metric in entry.members.items():
                    enter_synced(metric, cloned(states[label]))
        for entry in sorted(entries, key=lambda entry: list(entry.members)):
            if not entry.packable:
                entry.module.sync()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        fix_ties(self._metrics())  # torchmetrics gives a copy its class's `update` again.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # In the metadata, since the keys must stay those of TorchRec's module.
        if hasattr(destination, "_metadata"):
            counts = destination._metadata.setdefault(prefix[:-1], {})
            counts.update(trained_batches=self.trained_batches, compute_count=self.compute_count)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        counts = rest[0]
        self.compute_count = counts.get("compute_count", self.compute_count)
        self.trained_batches = counts.get("trained_batches", self.trained_batches)
        # Stock saves no count, and torch.distributed.checkpoint leaves that of the new module.
        if not counts.get("trained_batches"):
            self.trained_batches = batches_of(self, state_dict, prefix) or self.trained_batches

    def _metrics(self) -> list[RecMetric]:
        return list(self.rec_metrics.rec_metrics)

    def _group(self) -> dist.ProcessGroup | None:
        parts = (part for metric in self._metrics() for part in computations(metric))
        return next((part.process_group for part in parts), None)

    def _takes_part(self) -> bool:
        """Whether this rank joins the collectives.

        A module without metrics is not told its group, so it joins if that has the world's size.
        """
        if not is_distributed():
            return False
        return len(self.rec_metrics) > 0 or self.world_size == dist.get_world_size()

    def _all_ranks_have(self, what: str) -> bool:
        group = self._group() or dist.group.WORLD
        if self._takes_part() and isinstance(group, dist.ProcessGroup):
            return all_ranks_arrive(what, group)
        return True

    def _entries(self, method: str) -> list[Entry]:
        metrics = self._metrics()
        names = numbered([namespace(metric) for metric in metrics])
        usual = getattr(type(self.rec_metrics), method) is getattr(RecMetricList, method)
        make = entry_to_compute if usual and method == "compute" else RecEntry
        entries = [
            metric.entry() if isinstance(metric, TaskMetric) else make(metric, name)
            for name, metric in zip(names, metrics, strict=True)
        ]
        if usual:
            return entries
        members = {label: metric for entry in entries for label, metric in entry.members.items()}
        return [Entry(self.rec_metrics, members, packable=False, rules=RULES)]

    def _start(self, *, blocking: bool) -> PendingMetrics:
        self.compute_count += 1
        evaluation = None
        if len(self.rec_metrics) > 0:
            self._retune_interval()
        if len(self.rec_metrics) > 0 or self._takes_part():
            evaluation = Evaluation(self._entries("compute"), None, blocking=blocking)
        throughput = self.throughput_metric
        if throughput is not None and not blocking:
            throughput = frozen_throughput(throughput)
        of_components = {
            compose_customized_metric_key(space, name): value if blocking else cloned(value)
            for space, component in self.state_metrics.items()
            for name, value in component.get_metrics().items()
        }

        def finish() -> dict[str, Any]:
            parts: list[Any] = evaluation.values() if evaluation else []
            parts += [{} if throughput is None else throughput.compute(), of_components]
            return as_result({key: part[key] for part in parts for key in part})

        return PendingMetrics(finish, evaluation.done if evaluation else lambda: True)

    def _retune_interval(self) -> None:
        """Fit `compute_interval_steps` to the configured seconds, once, at the second compute.

        TorchRec's version all-reduces over the world, and only on ranks whose own clock is out of
        range, which leaves those waiting for the rest.
        """
        shortest, longest = self.min_compute_interval, self.max_compute_interval
        if self.last_compute_time > 0 and shortest >= 0:
            elapsed = max(time.time() - self.last_compute_time, 1e-6)
            if math.isinf(longest):
                target = shortest + 1
            elif shortest == 0:
                target = longest - 1 if longest > 1 else longest
            else:
                target = (shortest + longest) / 2
            proposal = MaxMetric(process_group=self._group())
            fitted = max(int(self.compute_interval_steps * target / elapsed), 1)
            proposal.update(0 if shortest <= elapsed <= longest else fitted)
            (steps,) = compute_all({"compute_interval_steps": proposal}).values()
            self.compute_interval_steps = int(steps) or self.compute_interval_steps
            self.min_compute_interval = self.max_compute_interval = -1.0
        self.last_compute_time = time.time()
