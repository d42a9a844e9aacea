"""Notice tables that were overwritten behind torch's back, as through `weight.data`."""

import torch
from torch import Tensor

from recsys_sharding._sync.runs import Run

_SPOTS = 8


class SpotCheck:
    """Remembers one value in a few rows of each table, and finds changes that no id explains."""

    def __init__(self, runs: list[Run], bounds: list[int], device: torch.device) -> None:
        """`runs` hold the weights of every table, in order."""
        self._columns = []
        numbered = []
        for run in runs:
            start = bounds[run.tables.start]
            rows = [
                bounds[table] + (bounds[table + 1] - bounds[table]) * spot // _SPOTS
                for table in run.tables
                for spot in range(_SPOTS)
            ]
            numbered += rows
            within = (torch.tensor(rows, device=device) - start).clamp_(max=len(run.tensor) - 1)
            self._columns.append((run, within))
        self._rows = torch.tensor(numbered, device=device)
        self.start_afresh()

    def start_afresh(self) -> None:
        self._late: tuple[Tensor, torch.cuda.Event] | None = None
        self.remember()

    def remember(self) -> None:
        self._values = self._read()

    def check_later(self, touched_rows: Tensor) -> None:
        """Queue a check behind the step on the GPU. The next sync hears of its result."""
        self._late = self.overwritten(touched_rows), torch.cuda.current_stream().record_event()

    def take_late(self) -> Tensor | None:
        if self._late is None:
            return None
        (overwritten, ready), self._late = self._late, None
        ready.wait()
        overwritten.record_stream(torch.cuda.current_stream())
        return overwritten

    def overwritten(self, touched_rows: Tensor) -> Tensor:
        """For each table, whether it changed outside the ascending `touched_rows`."""
        before = torch.searchsorted(touched_rows, self._rows)
        untouched = before == torch.searchsorted(touched_rows, self._rows, right=True)
        return ((self._read() != self._values) & untouched).view(-1, _SPOTS).any(1)

    def _read(self) -> Tensor:
        return torch.cat([run.first_column(rows) for run, rows in self._columns])
