"""Rows whose ids are known before their step runs, so that a sync need not wait for that step."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recsys_sharding._sync.watch import Lookup, Watch

# Between rare syncs, repeats are dropped once there are this many.
_LONG_LIST = 2**22

Withdraw = Callable[[nn.Module], None]


class ExpectedRows:
    """They are worked out on a stream of their own, which never waits for a step."""

    def __init__(
        self,
        watches: list[Watch],
        device: torch.device,
        is_wanted: bool,
        on_update: Callable[[Watch], None],
    ) -> None:
        self._watches = [watch for watch in watches if is_wanted and watch.kernel.is_fused]
        self._device, self._on_update = device, on_update
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._covered: dict[Watch, nn.Module] | None = None  # During a step.
        self.clear()

    def clear(self) -> None:
        self.rows: dict[Watch, list[Tensor]] = {}
        self.passes: Counter[Watch] = Counter()
        self._ids, self._most_ids = 0, _LONG_LIST

    @property
    def is_in_a_step(self) -> bool:
        return self._covered is not None

    def rows_of(self, watches: Iterable[Watch]) -> list[Tensor]:
        return [rows for watch in watches for rows in self.rows.get(watch, ())]

    def covers(self, watch: Watch) -> bool:
        return watch in (self._covered or ())

    @contextlib.contextmanager
    def expecting(
        self, lookups: Sequence[tuple[nn.Module, Any]], ready: torch.cuda.Event | None
    ) -> Iterator[Withdraw]:
        this_step = []
        # The step waits for this, since the model may change its ids in place or free them.
        with self.aside(ready):
            self._drop_repeats()
            for (module, received), watch in itertools.product(lookups, self._watches):
                if found := watch.kernel.ids_in(module, received):
                    ids, counts = found
                    starts = torch.tensor([0, *itertools.accumulate(counts[:-1])], device="cpu")
                    lookup = Lookup(ids, starts.to(self._device, non_blocking=True))
                    rows = watch.rows([lookup], without=watch.kernel.frozen_tables)
                    this_step.append((module, watch, rows))
        self._covered = {watch: module for module, watch, _ in this_step}
        try:
            yield self._withdraw
        finally:
            for _, watch, rows in this_step:
                self._on_update(watch)
                self.passes[watch] += 1
                self.rows.setdefault(watch, []).append(rows)
                self._ids += len(rows)
            self._covered = None

    @contextlib.contextmanager
    def aside(self, ready: torch.cuda.Event | None = None) -> Iterator[None]:
        """Work inside it does not queue behind the current stream, which then waits for it."""
        if self._stream is None:
            yield
            return
        if ready is not None:
            self._stream.wait_event(ready)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _withdraw(self, module: nn.Module) -> None:
        """Its backward is logged after all. Its expected rows stay, as too many do no harm."""
        self._covered = {w: each for w, each in (self._covered or {}).items() if each is not module}

    def _drop_repeats(self) -> None:
        if self._ids > self._most_ids:
            self.rows = {watch: [torch.cat(parts).unique()] for watch, parts in self.rows.items()}
            self._ids = sum(len(rows) for [rows] in self.rows.values())
            self._most_ids = max(_LONG_LIST, 2 * self._ids)
