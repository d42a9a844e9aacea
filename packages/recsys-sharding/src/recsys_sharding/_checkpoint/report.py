"""`LoadReport`."""

import logging
from dataclasses import dataclass, field

logger = logging.getLogger("recsys_sharding")


@dataclass
class LoadReport:
    """What a load did, by the names of the model's state dict. It is the same on every rank.

    Attributes:
        path: the checkpoint that was read.
        step: its step, if a `CheckpointManager` saved it.
        loaded: what was loaded whole.
        grown: the tables that got their old rows, with the old and the new number of rows.
        new: what the checkpoint lacks, and so kept its values.
        mismatched: what has another shape there, and so kept its values, with the reason.
        dropped: what only the checkpoint has.
        state_left: optimizer state that was not loaded although its weights were, with the reason.
        evicted: the managed-collision tables that have no row for some of their ids, and how many.
    """

    path: str
    step: int | None
    loaded: list[str] = field(default_factory=list)
    grown: dict[str, tuple[int, int]] = field(default_factory=dict)
    new: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    state_left: dict[str, str] = field(default_factory=dict)
    evicted: dict[str, int] = field(default_factory=dict)


def left_anything(report: LoadReport) -> bool:
    left = report.new, report.mismatched, report.dropped, report.state_left, report.evicted
    return any((report.grown, *left))


def log(report: LoadReport) -> None:
    logger.info("Loaded whole from %r: %s", report.path, report.loaded)
    if left_anything(report):
        lines = [f"Loaded {len(report.loaded):,} value(s) whole from {report.path!r}. The others:"]
        lines += [f"grown: {n!r}, from {a:,} to {b:,} rows" for n, (a, b) in report.grown.items()]
        lines += [f"new, so left as it is: {name!r}" for name in report.new]
        lines += [f"left as it is: {reason}" for reason in report.mismatched.values()]
        lines += [f"dropped: {name!r}" for name in report.dropped]
        lines += [f"optimizer state left: {n!r}: {why}" for n, why in report.state_left.items()]
        lines += [f"evicted from {name!r}: {n:,} id(s)" for name, n in report.evicted.items()]
        logger.warning("%s", "\n  ".join(lines))
