"""What the ranks of one group remember together: agreed plans, and what they will send next."""

import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from recsys_metrics._exchange.layout import Layout, can_adopt
from recsys_metrics._exchange.plan import Plan
from recsys_metrics._exchange.transport import device_types

_REMEMBERED_PLANS = 32
_LONGEST_CYCLE = 8
# Room for a rank whose metrics changed to say how.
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

    def holds(self, plan: Plan) -> bool:
        return (
            plan.device_type == self.device_type
            and plan.gathered_bytes <= self.body_bytes
            and all(self.reduced_numel.get(key, 0) >= n for key, n in plan.reduced_numel.items())
        )


class Channel:
    """Equal on all ranks of a group, as it changes only on what all of them have read."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.device_types = device_types(group)
        self.schedule = Schedule(self.device_types[0])
        self.plans: dict[int, Plan] = {}  # by digest, the most recently used last
        # The last exchange's. If gloo's thread were their last owner, it would take the GIL to free
        # their tensors, which aborts a process that is exiting.
        self.works: list[dist.Work] = []
        self._history: deque[Plan] = deque(maxlen=2 * _LONGEST_CYCLE)

    def find(self, layout: Layout, idle: Collection[str]) -> Plan | None:
        """The agreed plan in which this rank can send its states, if there is one."""
        recent = reversed(self.plans.values())
        if not idle:
            return next((plan for plan in recent if plan.layout == layout), None)
        # Ranks that did update these metrics will have chosen the plan furthest from the defaults.
        usable = [plan for plan in recent if can_adopt(layout, idle, plan.layout)]
        return max(usable, key=lambda plan: plan.changed_states, default=None)

    def record(self, plan: Plan) -> None:
        self.plans.pop(plan.digest, None)
        self.plans[plan.digest] = plan
        if len(self.plans) > _REMEMBERED_PLANS:
            del self.plans[next(iter(self.plans))]
        self._history.append(plan)
        sizes = [past.gathered_bytes for past in self._history]
        room = max((size for size in sizes if size <= _CHEAP_BODY_BYTES), default=0)
        self.schedule = Schedule.of(self._likely_next(), room)

    def _likely_next(self) -> Plan:
        """Sets that take turns, such as training and evaluation metrics, repeat in a cycle."""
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
