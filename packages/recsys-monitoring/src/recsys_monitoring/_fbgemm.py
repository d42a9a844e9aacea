"""What this package knows of FBGEMM: its base classes, its modules, and how it words a report."""

import ast
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from recsys_monitoring._event import Subject

try:
    try:
        from fbgemm_gpu.tbe.monitoring import TBEStatsReporter, TBEStatsReporterConfig
    except ModuleNotFoundError:
        # Newer releases keep this module too, but warn that it is deprecated.
        from fbgemm_gpu.runtime_monitor import TBEStatsReporter, TBEStatsReporterConfig
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"StatsReporterConfig needs torch and FBGEMM (fbgemm-gpu or fbgemm-gpu-cpu): {error}",
        name=error.name,
    ) from error

__all__ = ["TBEStatsReporter", "TBEStatsReporterConfig"]

_SEVERAL_TABLES = re.compile(r"<(\d+) tables>: (\[.*\])")
_NAME_WITH_FEATURE = re.compile(r"([\w.]+)\[(.*)\]", re.DOTALL)
_UNITS = {"_count": "count", "ids": "count", "_rows": "count", "_hit_rate": "ratio"}


def rename(module: Any, name_module: Callable[[str, Sequence[str]], str]) -> None:
    """If `module` is FBGEMM's, replace the random id that it reports under."""
    if hasattr(module, "uuid") and hasattr(module, "logging_table_name"):
        module.uuid = name_module("", _parse_tables(module.logging_table_name))


def set_steps(module: Any, step: int) -> None:
    """In FBGEMM's modules and recsys-kernels'. TorchRec hides its own from `modules()`."""
    if hasattr(module, "split_embedding_weights") and hasattr(module, "step"):
        module.step = step
        if hasattr(module, "last_reported_step"):
            module.last_reported_step = step  # Cache statistics are means over the steps since.
    for child in (*module._modules.values(), *vars(module).get("_lookups", ())):
        if child is not None:
            set_steps(child, step)


@lru_cache(maxsize=65536)
def parse_subjects(
    names: tuple[tuple[str, str], ...], tbe_id: str, unit: str | None = None
) -> tuple[Subject, ...]:
    """The subject of each pair of event name and embedding id. Amounts come with no unit."""
    return tuple(_parse_subject(*pair, tbe_id, unit) for pair in names)


def _parse_subject(event_name: str, embedding_id: str, tbe_id: str, unit: str | None) -> Subject:
    name, feature = _encodable(event_name), None
    if match := _NAME_WITH_FEATURE.fullmatch(name):
        name, feature = match.groups()
    # `report_data_amount` carries counts and ratios too, and only the name tells which.
    unit = unit or next((own for suffix, own in _UNITS.items() if name.endswith(suffix)), "bytes")
    tables = tuple(map(_encodable, _parse_tables(str(embedding_id))))
    return Subject(name, unit, _encodable(tbe_id), tables, feature)


def _parse_tables(embedding_id: str) -> list[str]:
    """Undo `get_table_name_for_logging`, which folds a module's table names into one string."""
    if embedding_id in ("", "<Unknown>"):
        return []
    if match := _SEVERAL_TABLES.fullmatch(embedding_id):
        try:
            names = ast.literal_eval(match[2])
        except (ValueError, TypeError, SyntaxError, RecursionError):
            return [embedding_id]
        if str(len(names)) == match[1] and all(isinstance(name, str) for name in names):
            return names
    return [embedding_id]


def _encodable(text: str) -> str:
    """Spell out lone surrogates, which undecodable file names leave and UTF-8 cannot hold."""
    return str(text).encode(errors="backslashreplace").decode()
