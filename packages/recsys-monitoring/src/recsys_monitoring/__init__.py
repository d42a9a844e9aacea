"""Embedding statistics that reach a dashboard, and loggers that speak once."""

from recsys_monitoring._loggers import one_time_logger, one_time_rank0_logger
from recsys_monitoring._text import LazyStr, format_size

__all__ = ["LazyStr", "format_size", "one_time_logger", "one_time_rank0_logger"]
