"""One exchange of metric states between the ranks of a group.

Every rank opens with the collectives that the group last agreed on, whatever its metrics are now,
so sizes always match. The gather starts with a header that carries the digest of the rank's plan.
Usually the digests are equal and the states fit in those collectives, so nothing follows.

Anything more (agreeing on a new layout, a plan too large for the opening, list states) takes
further collectives. A rank that has gone on training cannot join those, so they happen only if
every header says that its rank is blocking. A rank that could need them always blocks.
"""

import struct
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_metrics._exchange import transport
from recsys_metrics._exchange.layout import (
    Layout,
    MetricMismatchError,
    can_adopt,
    decode,
    differences,
    encode,
    mismatch,
    reconcile,
)
from recsys_metrics._exchange.packing import Plan, Reduction, State, pack_lists, unpack_lists
from recsys_metrics._exchange.transport import device_types

_REMEMBERED_PLANS = 32
_LONGEST_CYCLE = 8
# Enough for a rank whose metrics changed to describe the change.
_MIN_BODY_BYTES = 480
# Gathering this much costs about what gathering nothing does.
_CHEAP_BODY_BYTES = 16 * 1024


@dataclass(frozen=True)
class Schedule:
    """The collectives that open an exchange: one gather, then an all-reduce for each dtype."""

    device_type: str
    body_bytes: int = _MIN_BODY_BYTES
    reduced_numel: dict[torch.dtype, int] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: Plan, body_bytes: int = 0) -> "Schedule":
        body_bytes = max(body_bytes, plan.gathered_bytes, _MIN_BODY_BYTES)
        return cls(plan.device_type, body_bytes, plan.reduced_numel)

    def fits(self, plan: Plan) -> bool:
        """Whether these collectives are large enough for the states of `plan`."""
        return (
            plan.device_type == self.device_type
            and plan.gathered_bytes <= self.body_bytes
            and all(self.reduced_numel.get(key, 0) >= n for key, n in plan.reduced_numel.items())
        )


class Channel:
    """The plans that a group has agreed on, and the schedule of its next exchange.

    It is equal on all ranks, because it changes only with headers that all of them have read.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.device_types = device_types(group)
        self.schedule = Schedule(self.device_types[0])
        self.plans: dict[int, Plan] = {}  # by digest, the most recently used last
        # The last exchange's collectives. If gloo's thread were their last owner, it would take the
        # GIL to free their tensors, which aborts a process that is exiting.
        self.works: list[dist.Work] = []
        self._history: deque[Plan] = deque(maxlen=2 * _LONGEST_CYCLE)

    def find(self, layout: Layout, idle: Collection[str]) -> Plan | None:
        """Return the agreed plan in which this rank can send its states, if there is one."""
        recent = reversed(self.plans.values())
        if not idle:
            return next((plan for plan in recent if plan.layout == layout), None)
        # Ranks that did update these metrics will have chosen the plan furthest from the defaults.
        usable = [plan for plan in recent if can_adopt(layout, idle, plan.layout)]
        return max(usable, key=lambda plan: plan.changed_states, default=None)

    def record(self, plan: Plan) -> None:
        """Note that the group has used `plan`, and choose the next schedule."""
        self.plans.pop(plan.digest, None)
        self.plans[plan.digest] = plan
        if len(self.plans) > _REMEMBERED_PLANS:
            del self.plans[next(iter(self.plans))]
        self._history.append(plan)
        sizes = [past.gathered_bytes for past in self._history]
        capacity = max((size for size in sizes if size <= _CHEAP_BODY_BYTES), default=0)
        self.schedule = Schedule.of(self._likely_next(), capacity)

    def _likely_next(self) -> Plan:
        """Predict the next plan. Sets of metrics, as for training and evaluation, take turns."""
        digests = [plan.digest for plan in self._history]
        for period in range(1, len(digests) // 2 + 1):
            if digests[-period:] == digests[-2 * period : -period]:
                return self._history[-period]
        return self._history[-1]


_CHANNELS: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]" = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup) -> Channel:
    if group not in _CHANNELS:
        _CHANNELS[group] = Channel(group)
    return _CHANNELS[group]


_HEADER = struct.Struct("<qq??14x")


class _Header(NamedTuple):
    digest: int  # zero: no agreed plan fits, and the body says what changed
    list_bytes: int
    blocking: bool
    exact: bool  # the rank's states have the plan's forms without being converted


class Exchange:
    """Copies this rank's states and starts sending them when made. `finish` starts no collective.

    Args:
        idle: the labels of the metrics that this rank never updated.
        states, reductions, devices: one for each of the layout's states, in order.
        blocking: wait here for the other ranks' headers, and join any further collectives.
    """

    @torch.no_grad()
    def __init__(
        self,
        group: dist.ProcessGroup,
        layout: Layout,
        idle: Collection[str],
        states: Sequence[State],
        reductions: Sequence[Reduction],
        devices: Sequence[torch.device],
        *,
        blocking: bool,
    ) -> None:
        self._group = group
        self._channel = channel_of(group)
        self._known_plans = dict(self._channel.plans)
        self._layout = layout
        self._reductions = reductions
        self._devices = devices
        self._devices_in_use = dict.fromkeys(devices)
        self._works: list[dist.Work] = []
        self._list_rows: Tensor | None = None
        self._error: MetricMismatchError | None = None
        self._checked = False

        schedule = self._channel.schedule
        self._device = transport.pick_device(schedule.device_type, self._devices_in_use)
        lists = [state for state in states if isinstance(state, list)]
        message = pack_lists(lists, self._device) if lists else None
        self._plan = plan = self._channel.find(layout, idle)
        fits = plan is not None and schedule.fits(plan)
        self._header = _Header(
            digest=plan.digest if plan else 0,
            list_bytes=0 if message is None else len(message),
            blocking=blocking or not fits or bool(lists) or bool(idle),
            exact=plan is not None and (not idle or plan.layout == layout),
        )
        self._send(schedule, plan if fits else None, states)
        if self._header.blocking:
            try:
                self._follow_up(idle, states, message, fits)
            except MetricMismatchError as error:
                self._error = error
            self._checked = True
        self._channel.works = self._works

    def done(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def check(self) -> None:
        """Raise if the ranks disagree."""
        if not self._checked:
            headers = self._read_headers()
            if not self._agree(headers):
                self._error = self._explain(headers)
            self._checked = True
        if self._error is not None:
            raise self._error

    @torch.no_grad()
    def finish(self) -> list[State]:
        """Wait, and return the states as reduced over all ranks, each on its own device."""
        self.check()
        self._wait()
        assert self._plan is not None
        reduced = self._plan.unpack(self._rows[:, _HEADER.size :], self._sums, self._reductions)
        if self._list_rows is not None:
            merged = unpack_lists(self._list_rows)
            for position, tensors in zip(self._plan.list_positions, merged, strict=True):
                tensors = [tensor.to(self._devices[position]) for tensor in tensors]
                reduction = self._reductions[position]
                reduced[position] = reduction(tensors) if tensors and reduction else tensors
        if any(device != self._device for device in self._devices_in_use):
            for position, device in enumerate(self._devices):
                if isinstance(state := reduced[position], Tensor):
                    reduced[position] = state.to(device)
        return reduced

    def _send(self, schedule: Schedule, plan: Plan | None, states: Sequence[State]) -> None:
        """Start the collectives of `schedule`, which carry the states if there is a `plan`."""
        self._device = device = transport.pick_device(schedule.device_type, self._devices_in_use)
        note = b"" if self._plan else self._describe_change().encode()
        opening = _HEADER.pack(*self._header) + note[: schedule.body_bytes]
        frame = torch.zeros(_HEADER.size + schedule.body_bytes, dtype=torch.uint8, device=device)
        frame[: len(opening)] = transport.to_device(opening, device)
        self._sums = {
            dtype: torch.zeros(numel, dtype=dtype, device=device)
            for dtype, numel in schedule.reduced_numel.items()
        }
        if plan is not None:
            states = states if self._header.exact else plan.conform(states)
            plan.pack(states, frame[_HEADER.size :], self._sums)
        self._rows, self._works = transport.start_gather(frame, self._group)
        for values in self._sums.values():
            self._works += transport.start_sum(values, self._group)

    def _follow_up(
        self, idle: Collection[str], states: Sequence[State], message: Tensor | None, sent: bool
    ) -> None:
        """Read the headers, and run the collectives that the opening ones did not cover."""
        headers = self._read_headers()
        agreed = self._agree(headers)
        if not all(header.blocking for header in headers):
            if not agreed:
                raise self._explain(headers)
            return
        if not agreed:
            self._plan, sent = self._negotiate(idle), False
            self._header = self._header._replace(exact=self._plan.layout == self._layout)
        assert self._plan is not None
        if not sent:
            self._send(Schedule.of(self._plan), self._plan, states)
        if message is not None:
            longest = max(header.list_bytes for header in headers)
            padded = torch.nn.functional.pad(message.to(self._device), (0, longest - len(message)))
            self._list_rows, works = transport.start_gather(padded, self._group)
            self._works += works
        self._channel.record(self._plan)

    def _wait(self) -> None:
        for work in self._works:
            work.wait()

    def _read_headers(self) -> list[_Header]:
        self._wait()
        rows = transport.from_device(self._rows[:, : _HEADER.size])
        return [_Header(*_HEADER.unpack(row)) for row in rows]

    @staticmethod
    def _agree(headers: list[_Header]) -> bool:
        same_plan = all(header.digest == headers[0].digest for header in headers)
        return same_plan and any(header.exact for header in headers)

    def _negotiate(self, idle: Collection[str]) -> Plan:
        """Gather all ranks' layouts, and return the plan that suits them all."""
        choices = self._channel.device_types
        on_accelerator = any(device.type == choices[-1] for device in self._devices_in_use)
        offer = bytes([on_accelerator]) + encode(self._layout, idle)
        offers = transport.gather_bytes(offer, self._group, self._device)
        first_rank: dict[bytes, int] = {}
        for rank, offer in zip(dist.get_process_group_ranks(self._group), offers, strict=True):
            first_rank.setdefault(offer[1:], rank)
        layout = reconcile({rank: decode(o) for o, rank in first_rank.items()})
        return Plan(layout, choices[-1] if all(offer[0] for offer in offers) else choices[0])

    def _describe_change(self) -> str:
        """Say how this rank's layout differs from the nearest agreed one."""
        now = f"on rank {dist.get_rank()}"
        changes = [
            differences(self._layout, plan.layout, now, "in the agreed layout")
            for plan in reversed(self._known_plans.values())
        ]
        fewest: list[str] = min(changes, key=len, default=[])
        return "; ".join(fewest)

    def _explain(self, headers: list[_Header]) -> MetricMismatchError:
        """Describe a mismatch from the opening gather alone, since no collective can follow."""
        digests = [header.digest for header in headers]
        if 0 in digests:
            (note,) = transport.from_device(self._rows[None, digests.index(0), _HEADER.size :])
            return mismatch([note.rstrip(b"\0").decode(errors="ignore")])
        other = next(index for index, digest in enumerate(digests) if digest != digests[0])
        ranks = dist.get_process_group_ranks(self._group)
        first, second = (self._known_plans[digests[index]].layout for index in (0, other))
        sides = (f"on rank {ranks[0]}", f"on rank {ranks[other]}")
        return mismatch(differences(first, second, *sides))
