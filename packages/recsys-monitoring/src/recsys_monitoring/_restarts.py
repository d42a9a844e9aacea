"""Keeps the names and steps of statistics the same after a restart.

A TBE (table-batched embedding module) is named after its path in the model, or "tbe" if that is not
known. If an earlier TBE of the same config reports one of its tables under that name, it gets a
number too: "tbe#2".
"""

import itertools
import operator
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@dataclass(eq=False)
class NameRequest:
    """One TBE's request for a name. A pickled reporter stores it."""

    stem: str
    tables: frozenset[str] | None = None  # FBGEMM tells them only with its first report.
    name: str | None = None

    def set_tables(self, tables: Iterable[str]) -> None:
        # recsys-kernels calls an unnamed first table "table_0", and FBGEMM calls it nothing.
        self.tables = frozenset(tables) or frozenset(["table_0"])


class Namer:
    """Names the TBEs of one config, in the order of their requests."""

    def __init__(self) -> None:
        self._requests: list[NameRequest] = []

    def request(self, stem: str = "tbe") -> NameRequest:
        """Add a request for the name `stem`, behind all earlier ones."""
        self._requests.append(request := NameRequest(stem))
        return request

    def is_certain(self, request: NameRequest) -> bool:
        """Return whether all the earlier TBEs that want the same name have told their tables."""
        return all(earlier.tables is not None for earlier in self._rivals_before(request))

    def name(self, request: NameRequest) -> str:
        """Return the request's name. Earlier TBEs whose tables are unknown lose their turn."""
        if request.name is None:
            for earlier in self._rivals_before(request):
                if earlier.name is None and earlier.tables is not None:
                    earlier.name = self._first_free_name(earlier)
            request.name = self._first_free_name(request)
        return request.name

    def _rivals_before(self, request: NameRequest) -> list[NameRequest]:
        earlier = self._requests[: self._requests.index(request)]
        return [other for other in earlier if other.stem == request.stem]

    def _first_free_name(self, request: NameRequest) -> str:
        tables = request.tables or frozenset()
        taken = {
            other.name for other in self._requests if not tables.isdisjoint(other.tables or ())
        }
        numbered = (f"{request.stem}#{number}" for number in itertools.count(2))
        return next(name for name in itertools.chain([request.stem], numbered) if name not in taken)


# By the config's id. A pickle of the config must not carry used names into another run.
_namers: dict[int, Namer] = {}


def namer_of(config: object) -> Namer:
    """Return the one `Namer` of this config object."""
    if id(config) not in _namers:
        _namers[id(config)] = Namer()
        weakref.finalize(config, _namers.pop, id(config))
    return _namers[id(config)]


def set_statistics_step(model: "nn.Module", step: int) -> None:
    """Make the TBEs in `model` report their next forward call as step `step + 1`.

    Args:
        model: A model, sharded or not, or one TBE of FBGEMM's or of recsys-kernels'.
        step: The number of forward calls that the run has made so far.

    Raises:
        ValueError: If `step` is negative.
    """
    step = operator.index(step)
    if step < 0:
        raise ValueError(f"step must not be negative, but is {step}")
    from recsys_monitoring._common import contracts, tables  # They import torch.

    for node in tables.walk(model):
        if isinstance(node.module, contracts.CountsSteps):
            contracts.set_statistics_step(node.module, step)
