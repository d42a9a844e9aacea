"""The maps of one module's dynamic tables, and the host's part of each lookup."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from recsys_kernels import _id_layout as layout
from recsys_kernels._cpu.index import rebuild
from recsys_kernels._dynamic.passes import OpenPasses
from recsys_kernels._dynamic.replicas import Replicas
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import Features, MapTensors, Pins, RawBatch, Shard

_logger = logging.getLogger("recsys_kernels")
_MOST_IDS = 2**30
_STEPS_PER_CHECK = 16  # For tables that are too small.

LookUp = Callable[[MapTensors, RawBatch, Tensor, bool], None]
Assign = Callable[[MapTensors, RawBatch, Tensor, Pins, bool], None]


class IdMaps(nn.Module):
    """Maps the ids of some of a module's tables to rows.

    Its buffers are in no state dict: each table's `DynamicTable` saves its own part of them.

    Attributes:
        shards: The dynamic tables, by their number in the module.
        passes: The forwards whose backward may follow.
        replicas: The ranks that must keep the same maps, if any.
        latest_rows: With replicas, the rows of the latest forward.
    """

    def __init__(self, geometry: Geometry, shards: dict[int, Shard], device: torch.device) -> None:
        super().__init__()
        self._geometry, self.shards = geometry, shards
        self.passes, self._frozen = OpenPasses(), frozenset[int]()
        self.replicas: Replicas | None = None
        self.latest_rows: Tensor | None = None
        self._recorded: list[None] | None = None
        self._allocate(device)

    @torch.inference_mode(False)
    def _allocate(self, device: torch.device) -> None:
        self.specs = layout.specs_of(self._geometry.rows, self.shards)
        self._counts_times = any(spec.is_lfu or spec.admit_after > 1 for spec in self.specs)
        ends, tables = self.specs[-1], len(self.specs)

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        tensors = MapTensors(
            torch.tensor(self.specs, device=device),
            zeros(max(ends.first_row, 1), 2),
            zeros(ends.first_bucket, layout.SLOTS + 1, dtype=torch.int32),
            zeros(max(ends.first_counter, 1), dtype=torch.int32),
            zeros(tables, 3),
            zeros(tables, layout.COUNTS),
        )
        tensors.records[:, 0] = layout.NO_ID
        _note_indexed(tensors.records)
        for name, tensor in tensors._asdict().items():
            self.register_buffer(f"map_{name}", tensor, persistent=False)
        self._adopt_device()

    @torch.inference_mode(False)
    def _adopt_device(self) -> None:
        self.device = device = self.stored().records.device
        self._features: dict[int, Features] = {}  # By the count of replicas.
        # The steps that are pinned before a replay, and a zero for calls that are not captured.
        self._replay_pins, self._no_pins = (
            torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2)
        )
        self._written_pins = 0
        self._crowding = _Crowding(self.shards, len(self.specs), device)
        self._features_of(1)
        self._write_specs()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        device = fn(self._no_pins.new_empty(0)).device
        if device != self.device and self.device.type == "meta":
            self._allocate(device)
        elif device != self.device:
            super()._apply(lambda tensor: tensor.to(device), recurse)
            self._adopt_device()
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.tensors()  # A copy's records have another version.
        return super().__getstate__() | {"replicas": None, "latest_rows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _note_indexed(self.stored().records)
        self._adopt_device()

    def stored(self) -> MapTensors:
        """Return the buffers, of which the records, sightings and status may be written to."""
        return MapTensors._make(self._buffers.values())

    def tensors(self) -> MapTensors:
        """Return the tensors for a backend. If torch wrote to the records, rebuild the index."""
        stored = self.stored()
        maps = stored._replace(records=stored.records.data)  # Our own writes then do not count.
        if vars(stored.records).get("indexed_version") != stored.records._version:
            if self.device.type != "meta":
                rebuild(maps)
            _note_indexed(stored.records)
        return maps

    def freeze(self, tables: frozenset[int]) -> None:
        """Make exactly these tables keep their ids from now on."""
        if tables != self._frozen:
            self._frozen = tables
            self._write_specs()

    def set_init_range(self, low: float, high: float) -> None:
        """Draw later rows from this range, in the tables whose options give none."""
        for table, shard in self.shards.items():
            self.shards[table] = shard._replace(init_range=(low, high))
        self.specs = layout.specs_of(self._geometry.rows, self.shards)
        self._write_specs()

    def _write_specs(self) -> None:
        specs = [s._replace(learns=int(at not in self._frozen)) for at, s in enumerate(self.specs)]
        self.stored().specs.copy_(torch.tensor(specs, device="cpu"))

    def _features_of(self, replicas: int) -> Features:
        if replicas not in self._features:
            tables, count = self._geometry.feature_tables, len(self._geometry.rows)
            tables = tables if replicas == 1 else (count, *tables) * replicas
            self._features[replicas] = Features.of(tables, count, self.device)
        return self._features[replicas]

    def batch(
        self, ids: Tensor, offsets: Tensor, first_bags: Tensor | None, samples: int
    ) -> RawBatch:
        return RawBatch(ids, offsets, first_bags, samples, self._features[1])

    def look_up(self, batch: RawBatch, backend: LookUp) -> Tensor:
        """Return each id's row or -1, and change no map. A static table's ids stay as they are."""
        backend(self.tensors(), batch, rows := self._new_rows(batch), True)
        self.latest_rows = None if self.replicas is None else rows
        return rows

    def peek(self, batch: RawBatch, backend: LookUp) -> Tensor:
        """As `look_up`, but only a hint, which may be taken while a step runs on another stream."""
        backend(self.stored(), batch, rows := self._new_rows(batch), False)
        return rows

    def step(self, batch: RawBatch, backend: Assign, held_since: int | None) -> Tensor:
        """As `look_up`, but give the new ids rows. Collective among the replicas.

        `held_since` is the first step whose rows the module's held gradient has, if it has any.
        """
        if self._recorded is None:
            pins = Pins(self.passes.begin(1, held_since), self._no_pins)
            self._crowding.check(self.stored().counts)
        else:
            pins = Pins(self.passes.begin(1, None), self._replay_pins)
            self._recorded.append(None)
        own = None
        if self.replicas is not None:
            count, features = len(batch.ids), self._features_of(self.replicas.count)
            batch, first, pinned = self.replicas.join(batch, pins.steps, features)
            own, pins = slice(first, first + count), pins._replace(steps=pinned)
        rows = self._new_rows(batch)
        backend(self.tensors(), batch, rows, pins, self._counts_times)
        if own is not None:
            self.latest_rows = rows = rows[own].clone()
        return rows

    def _new_rows(self, batch: RawBatch) -> Tensor:
        if len(batch.ids) > _MOST_IDS:
            raise ValueError(f"with dynamic tables, a batch may have at most {_MOST_IDS:,} ids")
        is_narrow = max(self._geometry.rows) < 2**31 - 1
        return torch.empty_like(batch.ids, dtype=torch.int32 if is_narrow else torch.int64)

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[None]]:
        """Wrap a capture, and yield a list that gets an item for each of its steps."""
        passes, self.passes, self._recorded = self.passes, OpenPasses(), []
        try:
            yield self._recorded
        finally:
            self.passes, self._recorded = passes, None

    def before_replay(self, steps: int, held_since: int | None) -> None:
        """Do the host's part of the `steps` in a graph."""
        counts = self.tensors().counts
        if steps:
            if (pinned := self.passes.begin(steps, held_since)) != self._written_pins:
                self._replay_pins.fill_(pinned)
                self._written_pins = pinned
            self._crowding.check(counts)


def _note_indexed(records: Tensor) -> None:
    vars(records)["indexed_version"] = records._version


class _Crowding:
    """Warns once of each table that keeps running out of rows, without waiting for the device."""

    def __init__(self, shards: dict[int, Shard], tables: int, device: torch.device) -> None:
        self._unwarned = {table: shard.name for table, shard in shards.items()}
        self._is_gpu, self._steps = device.type == "cuda", 0
        shape = tables, layout.COUNTS
        self._copy = torch.zeros(shape, dtype=torch.int64, device="cpu", pin_memory=self._is_gpu)
        self._crowded_out, self._rises = [0] * tables, [0] * tables

    def check(self, counts: Tensor) -> None:
        """Call it at each step. It reads the copy of `counts` that an earlier call has started."""
        self._steps += 1
        if self._steps % _STEPS_PER_CHECK:
            return
        if self._is_gpu and torch.cuda.is_current_stream_capturing():
            return
        before, self._crowded_out = self._crowded_out, self._copy[:, layout.CROWDED_OUT].tolist()
        self._copy.copy_(counts, non_blocking=True)
        for table, name in list(self._unwarned.items()):
            self._rises[table] += self._crowded_out[table] > before[table]
            if self._rises[table] > 1:
                self._unwarned = {t: other for t, other in self._unwarned.items() if other != name}
                _logger.warning(
                    "The dynamic table %r keeps turning ids away, %d so far on this rank, because "
                    "the steps in flight need all its rows. Such an id reads zeros and trains "
                    "nothing. Give the table more rows. This warning is not repeated.",
                    name,
                    self._crowded_out[table],
                )
                return
