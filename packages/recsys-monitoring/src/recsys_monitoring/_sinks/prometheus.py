"""A sink that serves Prometheus gauges."""

import json
import os
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recsys_monitoring._event import Event, Report
from recsys_monitoring._sinks.base import BatchSink, require_extra

if TYPE_CHECKING:
    from prometheus_client.core import GaugeMetricFamily

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


@dataclass(frozen=True)
class PrometheusSink(BatchSink):
    """Serves each statistic's latest value as a gauge, from the first report on.

    Args:
        port: Each rank listens on this port plus its local rank. With None, the gauges join the
            client's default registry, for a server that you already run.
        address: The address to listen on.
    """

    port: int | None = None
    address: str = "127.0.0.1"

    def __post_init__(self) -> None:
        require_extra(self, "prometheus_client", "prometheus-client")
        if self.port is not None and (type(self.port) is not int or not 0 < self.port < 65536):
            raise ValueError(f"port must be an integer from 1 to 65535, not {self.port!r}")

    def write_reports(self, reports: Sequence[Report]) -> None:
        with _opening:
            key = None if self.port is None else (os.getpid(), self)
            if key not in _collectors:
                _collectors[key] = self._open(reports[0].rank)
        latest = _collectors[key].latest
        for report in reports:
            for event in report.events():
                latest[event.name, event.rank, event.module, event.tables, event.feature] = event

    def _open(self, rank: int) -> "_Collector":
        from prometheus_client import REGISTRY, CollectorRegistry, start_http_server

        collector = _Collector()
        registry = REGISTRY if self.port is None else CollectorRegistry()
        registry.register(collector)
        if self.port is not None:
            port = self.port + int(os.environ.get("LOCAL_RANK", rank))
            start_http_server(port, self.address, registry)
        return collector


class _Collector:
    """Keeps the latest event of each series, and leaves all formatting to the scrape."""

    def __init__(self) -> None:
        self.latest: dict[tuple[object, ...], Event] = {}

    def collect(self) -> Iterable["GaugeMetricFamily"]:
        from prometheus_client.core import GaugeMetricFamily

        families: dict[str, GaugeMetricFamily] = {}
        steps: dict[tuple[str, str], int] = {}
        for event in self.latest.copy().values():
            name = _metric_name(event)
            if name not in families:
                families[name] = GaugeMetricFamily(name, f"{event.name} at the latest report")
            families[name].add_sample(
                name, _labels(event), event.value * _SECONDS.get(event.unit, 1)
            )
            module = (str(event.rank), event.module)
            steps[module] = max(event.step, steps.get(module, 0))
        step_family = GaugeMetricFamily(
            "recsys_report_step", "The step of the latest report", labels=["rank", "module"]
        )
        for module, step in steps.items():
            step_family.add_metric(module, step)
        return [*families.values(), step_family]


def _metric_name(event: Event) -> str:
    name = "recsys_" + re.sub(r"[^a-zA-Z0-9_]", "_", event.name)
    suffix = "_seconds" if event.unit in _SECONDS else "_bytes" if event.unit == "bytes" else ""
    return name.removesuffix(suffix) + suffix


def _labels(event: Event) -> dict[str, str]:
    labels = {"rank": str(event.rank), "module": event.module}
    if len(event.tables) == 1:
        labels["table"] = event.tables[0]
    elif event.tables:
        labels["tables"] = json.dumps(event.tables, ensure_ascii=False)
    if event.feature is not None:
        labels["feature"] = event.feature
    return labels


_collectors: dict[object, _Collector] = {}
_opening = threading.Lock()
