"""FBGEMM's reporter base classes, and parsers of the strings in its reports."""

import ast
import re
from functools import lru_cache

from recsys_monitoring._event import Series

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

# For each value of a report, its event name and FBGEMM's `embedding_id`, which names its tables.
Labels = tuple[tuple[str, str], ...]

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SEVERAL_TABLES = re.compile(r"<(\d+) tables>: (\[.*\])")
_NAME_WITH_FEATURE = re.compile(r"([\w.]+)\[(.*)\]", re.DOTALL)
_UNITS = {
    "_count": "count",
    "ids": "count",
    "_rows": "count",
    "_hit_rate": "ratio",
    ".fill": "ratio",
}


def is_random_id(tbe_id: str) -> bool:
    """Return whether `tbe_id` is a UUID, such as FBGEMM draws for each TBE in every run."""
    return _UUID.fullmatch(str(tbe_id)) is not None


@lru_cache(maxsize=65536)
def parse_series(labels: Labels, module: str, unit: str | None = None) -> tuple[Series, ...]:
    """Return the series of each label.

    Args:
        labels: Pairs of event name and embedding id. A name may end in `[feature]`.
        module: The name of the TBE that reports.
        unit: The unit of all the values, or None to infer each from its event name.
    """
    return tuple(_parse_label(*label, module, unit) for label in labels)


def _parse_label(event_name: str, embedding_id: str, module: str, unit: str | None) -> Series:
    name, feature = _encodable(event_name), None
    if match := _NAME_WITH_FEATURE.fullmatch(name):
        name, feature = match.groups()
    # `report_data_amount` carries counts and ratios too, and only the name tells which.
    unit = unit or next((own for suffix, own in _UNITS.items() if name.endswith(suffix)), "bytes")
    tables = tuple(map(_encodable, parse_tables(embedding_id)))
    return Series(name, unit, _encodable(module), tables, feature)


def parse_tables(embedding_id: str) -> list[str]:
    """Return the table names that FBGEMM's `get_table_name_for_logging` joined into one string."""
    embedding_id = str(embedding_id)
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
    """Escape lone surrogates, which come from undecodable file names and which UTF-8 rejects."""
    return str(text).encode(errors="backslashreplace").decode()
