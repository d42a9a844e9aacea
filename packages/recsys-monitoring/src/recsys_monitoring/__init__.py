"""Embedding statistics for TorchRec models, and loggers that emit each message once."""

import importlib.util as _importlib_util
import sys as _sys
import typing as _typing

from recsys_monitoring._event import Event
from recsys_monitoring._loggers import LazyStr, format_size, one_time_logger, one_time_rank0_logger
from recsys_monitoring._restarts import set_statistics_step
from recsys_monitoring._sinks.json_lines import JsonLinesSink
from recsys_monitoring._sinks.log import LoggingSink
from recsys_monitoring._sinks.prometheus import PrometheusSink
from recsys_monitoring._sinks.tensorboard import TensorBoardSink

__all__ = [
    "Event",
    "JsonLinesSink",
    "LazyStr",
    "LoggingSink",
    "PrometheusSink",
    "StatsReporterConfig",
    "TensorBoardSink",
    "format_size",
    "one_time_logger",
    "one_time_rank0_logger",
    "set_statistics_step",
]

# The config subclasses FBGEMM's, so it is imported on first use. The rest needs no torch.
if _typing.TYPE_CHECKING:
    from recsys_monitoring._reporter import StatsReporterConfig
else:
    if "fbgemm_gpu" not in _sys.modules and _importlib_util.find_spec("fbgemm_gpu") is None:
        __all__.remove("StatsReporterConfig")

    def __getattr__(name: str) -> object:
        if name == "StatsReporterConfig":
            from recsys_monitoring._reporter import StatsReporterConfig

            return StatsReporterConfig
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
