"""Switches a sharded TorchRec model to these kernels."""

import logging
from dataclasses import dataclass

from torch import nn

from recsys_kernels._options import UnsupportedOption

_logger = logging.getLogger("recsys_kernels")


@dataclass(frozen=True)
class Report:
    """What became of the tables that have a shard on this rank."""

    switched: tuple[str, ...]
    skipped: dict[str, str]  # Why each of the others stays as it was.

    def __str__(self) -> str:
        total = len(self.switched) + len(self.skipped)
        lines = [f"{len(self.switched)} of {total} tables on this rank use recsys-kernels"]
        return "\n".join(lines + [f"  {name!r}: {why}" for name, why in self.skipped.items()])


def accelerate(model: nn.Module) -> Report:
    """Switch the fused tables of an already sharded model to these kernels, in place.

    No table is copied, in host memory either, and no rank waits for another. State dicts, the fused
    optimizer and learning-rate schedules work as before. A table that needs an option these kernels
    lack stays on FBGEMM: the report's `skipped` says why, and its `switched` names the rest.

    Afterwards, under any plan and on either kernel, bags pool as in the unsharded model, and id -1
    or any other outside its table reads and trains nothing. `requires_grad_(False)` on a table's
    weight freezes that table.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    # The rest of the package works without FBGEMM.
    from recsys_kernels._common.sharded.prepare import prepare
    from recsys_kernels._fbgemm.cached_state import follow_host_tables
    from recsys_kernels._fbgemm.groups import find_groups
    from recsys_kernels._fbgemm.switch import switch

    switched: dict[str, None] = {}
    skipped: dict[str, str] = {}
    on_host = []
    for group in find_groups(model):
        try:
            switch(group)
        except UnsupportedOption as reason:
            skipped.update(dict.fromkeys(group.tables, str(reason)))
        else:
            switched.update(dict.fromkeys(group.tables))
            on_host += [group.module] if group.module.host_rows() else []
    prepare(model, _say_not_frozen)
    follow_host_tables(model, on_host)
    return Report(tuple(switched), skipped)


def _say_not_frozen(_kernel: nn.Module, table: str) -> None:
    _logger.warning(
        "Table %r is not frozen and goes on training, because accelerate left it on FBGEMM. "
        "The report's `skipped` says why.",
        table,
    )
