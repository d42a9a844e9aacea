"""A dynamic table's part of the state dict, and how its ids are dealt out to its shards.

Each shard of rows owns a range of hashes. The ranges start out in proportion to the rows. A load
into other shards moves their bounds if it must, so that even a full table fits.
"""

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recsys_kernels import _id_layout as layout
from recsys_kernels._dynamic.maps import IdMaps
from recsys_kernels._id_layout import NO_ID
from recsys_kernels._options.dynamic_ids import DynamicIds

HASH_BITS = 47  # Of the hash that chooses a shard.
_FORMAT = 1
_SHARD_KEY = re.compile(r"rows_(\d+)_(\d+)\.column_(\d+)\.ids")

Read = Callable[[str], Tensor]


def shard_hash(ids: Tensor) -> Tensor:
    return layout.shift_right(layout.mix(ids), 64 - HASH_BITS)


def _prefix(rows: range, column: int) -> str:
    return f"rows_{rows.start}_{rows.stop}.column_{column}."


class _Local(NamedTuple):
    """One of this rank's shards."""

    maps: IdMaps
    table: int  # Its number there.
    rows: range
    column: int

    def state(self) -> dict[str, Tensor]:
        """Return views of what the shard saves."""
        maps, spec = self.maps.stored(), self.maps.specs[self.table]
        ids, usage = maps.records[spec.first_row :][: spec.rows].T
        state = {"ids": ids, "usage": usage, "clock": maps.status[self.table, : layout.FILLED]}
        if spec.counters:
            state["sightings"] = maps.sightings[spec.first_counter :][: spec.counters]
        return state


class DynamicTable(nn.Module):
    """The `dynamic_ids` child of a table's module, on every rank. It provides `contracts.SavedIds`.

    Args:
        name: The table's name.
        options: Its options.
        sizes: The rows of each shard of one column, in order.
        columns: The first column of each column-wise shard.
        device: Where its ids arrive.

    Attributes:
        bounds: With several `sizes`, the lowest `shard_hash` of each shard but the first.
    """

    def __init__(
        self,
        name: str,
        options: DynamicIds,
        sizes: Sequence[int],
        columns: Collection[int],
        device: torch.device,
    ) -> None:
        super().__init__()
        self.name, self.options, self._columns = name, options, set(columns)
        self._ends = list(itertools.accumulate(sizes))
        self._ranges = list(map(range, [0, *self._ends], self._ends))
        self._locals: list[_Local] = []
        with torch.inference_mode(False):
            self.bounds = self._even_bounds().to(device) if len(sizes) > 1 else None

    def _even_bounds(self) -> Tensor:
        bounds = [(end << HASH_BITS) // max(self._ends[-1], 1) for end in self._ends[:-1]]
        return torch.tensor(bounds, dtype=torch.int64, device="cpu")

    def add_shard(self, maps: IdMaps, table: int, first_row: int) -> None:
        """Note that this rank has the shard at `first_row`, as table number `table` of `maps`."""
        if rows := range(first_row, first_row + maps.specs[table].rows):
            self._locals.append(_Local(maps, table, rows, maps.shards[table].first_column))

    def extra_repr(self) -> str:
        return repr(self.options)

    def _state(self) -> dict[str, Tensor]:
        state = {"format": torch.tensor(_FORMAT, device="cpu")}
        state |= {} if self.bounds is None else {"bounds": self.bounds}
        for shard in self._locals:
            prefix = _prefix(shard.rows, shard.column)
            state |= {prefix + name: tensor for name, tensor in shard.state().items()}
        return state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._state().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        *_, missing, unexpected, errors = rest
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        own = self._state()
        missing += [prefix + name for name in own if name not in given]
        unexpected += [prefix + name for name in given if name not in own]
        try:
            self._check_format(given.get("format", own["format"]))
            if given and {n: t.shape for n, t in given.items()} != {
                n: t.shape for n, t in own.items()
            }:
                raise ValueError(
                    f"the ids of {self.name!r} were saved with other shards or options; load them "
                    "with recsys_sharding.load_checkpoint"
                )
        except ValueError as error:
            errors.append(str(error))
            return
        with torch.no_grad():
            for name, tensor in given.items():
                own[name].copy_(tensor)

    def _check_format(self, saved: Tensor) -> None:
        if int(saved) > _FORMAT:
            raise ValueError(
                f"the ids of {self.name!r} have format {int(saved)}; this release of "
                f"recsys-kernels reads up to {_FORMAT}"
            )

    def ids_by_row(self, first_row: int, first_column: int) -> Tensor:
        (shard,) = (
            s for s in self._locals if (s.rows.start, s.column) == (first_row, first_column)
        )
        state = shard.state()
        is_alive = self._is_alive(state["usage"], int(state["clock"][layout.CLOCK]))
        return state["ids"].where(is_alive, NO_ID)

    def replace_ids(self, ids: Tensor) -> None:
        (shard,) = self._locals
        state = shard.state()
        state["clock"][layout.CLOCK] = 1
        state["ids"].copy_(ids)
        state["usage"].copy_(ids != NO_ID)
        shard.maps.tensors()  # Rebuild the index now, and not in the next request.

    def _is_alive(self, usage: Tensor, clock: int) -> Tensor:
        return usage.int() > clock - (self.options.expire_after or clock)

    def convert(
        self, names: Collection[str], read: Read
    ) -> tuple[dict[str, Tensor], dict[int, Tensor] | None]:
        self._check_format(read("format"))
        saved: dict[range, list[int]] = {}
        for start, stop, column in sorted(
            tuple(map(int, match.groups())) for match in map(_SHARD_KEY.fullmatch, names) if match
        ):
            saved.setdefault(range(start, stop), []).append(column)
        state = {"format": torch.tensor(_FORMAT, device="cpu")}
        bounds = read("bounds") if "bounds" in names else torch.empty(0, device="cpu")
        if list(saved) != [*filter(None, self._ranges)] or len(bounds) != len(self._ranges) - 1:
            return self._moved(state, saved, read)
        state |= {} if self.bounds is None else {"bounds": bounds}
        for shard in self._locals:
            column = shard.column
            if set(saved[shard.rows]) != self._columns:
                column = self._common_column(shard.rows, saved[shard.rows], read)
            source, target = _prefix(shard.rows, column), _prefix(shard.rows, shard.column)
            for name, like in shard.state().items():
                is_saved = source + name in names
                state[target + name] = read(source + name) if is_saved else torch.zeros_like(like)
        return state, None

    def _common_column(self, rows: range, columns: list[int], read: Read) -> int:
        """Return a column whose saved ids are those of all `columns`."""
        ids = (read(_prefix(rows, column) + "ids") for column in columns)
        if len(columns) > 1 and not all(itertools.starmap(torch.equal, itertools.pairwise(ids))):
            raise ValueError(
                f"the column-wise shards of {self.name!r} were saved with different ids, so it "
                "loads only with the same shards"
            )
        return columns[0]

    def _moved(
        self, state: dict[str, Tensor], saved: dict[range, list[int]], read: Read
    ) -> tuple[dict[str, Tensor], dict[int, Tensor]]:
        """Deal the saved ids out to shards of other sizes, and add this rank's to `state`."""
        if not self._locals and self.bounds is None:
            return state, {}
        prefixes = [_prefix(rows, self._common_column(rows, saved[rows], read)) for rows in saved]
        ids, usage = (torch.cat([read(at + name) for at in prefixes]) for name in ("ids", "usage"))
        clock = max(int(read(prefix + "clock")[layout.CLOCK]) for prefix in prefixes)
        rows = (self._is_alive(usage, clock) & (ids != NO_ID)).nonzero().view(-1)
        hashes = shard_hash(ids[rows])
        bounds = self._bounds_for(hashes)
        state |= {} if self.bounds is None else {"bounds": bounds}
        owners, sources = torch.bucketize(hashes, bounds, right=True), {}
        for shard in self._locals:
            own = rows[owners == self._ranges.index(shard.rows)]
            new = {
                name: torch.zeros_like(like, device="cpu") for name, like in shard.state().items()
            }
            new["ids"].fill_(NO_ID)[: len(own)] = ids[own]
            new["usage"][: len(own)], new["clock"][layout.CLOCK] = usage[own], clock
            state |= {_prefix(shard.rows, shard.column) + name: new[name] for name in new}
            sources[shard.rows.start] = torch.cat(
                [own, own.new_full([len(shard.rows) - len(own)], -1)]
            )
        return state, sources

    def _bounds_for(self, hashes: Tensor) -> Tensor:
        """Return bounds under which no shard gets more of `hashes` than it has rows."""

        def fit(bounds: Tensor) -> bool:
            counts = torch.bucketize(hashes, bounds, right=True).bincount(minlength=len(self._ends))
            return all(
                n <= len(rows) for n, rows in zip(counts.tolist(), self._ranges, strict=True)
            )

        if fit(bounds := self._even_bounds()):
            return bounds
        ordered = torch.cat([hashes.sort().values, hashes.new_tensor([2**HASH_BITS])])
        bounds = ordered[[len(hashes) * end // max(self._ends[-1], 1) for end in self._ends[:-1]]]
        if not fit(bounds):
            raise ValueError(
                f"{self.name!r} was saved with {len(hashes):,} ids, which do not fit its "
                f"{self._ends[-1]:,} rows; give it more rows"
            )
        return bounds
