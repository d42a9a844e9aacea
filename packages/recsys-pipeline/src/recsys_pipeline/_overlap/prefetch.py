"""The work that runs on the id stream one step before its batch computes.

That is the batch's id transforms, each sharded module's input dist (the all-to-alls of sizes and
of ids), and the fetch of rows from tables in host memory.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from recsys_pipeline import _batch
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._batch import Kind, Nodes, StagedBatch, on_stream, record_stream
from recsys_pipeline._common.contracts import HostTables, host_rows
from recsys_pipeline._common.tables import lookups_of, tbe_of, wrappers_of
from recsys_pipeline._compat import input_dist, kjts, sharded
from recsys_pipeline._overlap.mutation import MutationCheck

Args = tuple[object, ...]
Kwargs = dict[str, object]


@dataclass(frozen=True)
class Ref:
    """A placeholder in a call's arguments, for the node at `path` among a step's inputs."""

    path: str


@dataclass(eq=False)
class Call:
    """One call that a step makes of a sharded module or an id transform."""

    name: str
    module: nn.Module
    arguments: tuple[Args, Kwargs] | None = None  # With `Ref`s. None if it is not overlapped.
    why_not: str | None = None  # Why it is not overlapped.
    misses: int = 0  # The steps in a row that could not use its prefetched result.
    senders: list[nn.Module] = field(default_factory=list)

    @functools.cached_property
    def is_lookup(self) -> bool:
        """Whether the module is a sharded one, and not an id transform."""
        return isinstance(self.module, ShardedModule)

    @functools.cached_property
    def remaps_ids(self) -> bool:
        """Whether the module has managed collisions, and pools the remapped ids."""
        return sharded.remaps_ids(self.module)

    @functools.cached_property
    def has_row_per_id(self) -> bool:
        return sharded.has_row_per_id(self.module)

    @functools.cached_property
    def signature(self) -> str:
        """A key that is the same for this call in every pass. It needs `arguments`."""
        return f"{self.name}{self.arguments!r}"

    @functools.cached_property
    def paths(self) -> list[str]:
        """The paths of the step's inputs that the call takes. It needs `arguments`."""
        return [node.path for node in _flatten(self.arguments) if isinstance(node, Ref)]

    def resolve(self, nodes: Nodes) -> tuple[Args, Kwargs]:
        """Return the call's arguments, with each `Ref` replaced by its node."""

        def replace(node: object) -> object:
            return self.find(nodes, node.path) if isinstance(node, Ref) else _batch.DESCEND

        return _batch.rebuild(self.arguments, replace)

    def find(self, nodes: Nodes, path: str) -> object:
        """Return the node at `path`, or raise if this batch has none."""
        if path not in nodes:
            raise RuntimeError(
                f"{self.name} was given {path}, which is now missing: an id transform must return"
                " the same structure for every batch"
            )
        return nodes[path]

    def matches(self, nodes: Nodes, args: Args, kwargs: Kwargs) -> bool:
        """Return whether `args` and `kwargs` are the same objects that `resolve` finds."""
        expected, given = _flatten(self.resolve(nodes)), _flatten((args, kwargs))
        return len(expected) == len(given) and all(map(_batch.same, expected, given))


def _flatten(node: Any) -> list[object]:
    """Return the lengths, keys and leaves of nested containers, which DDP's forward rebuilds."""
    kind = _batch.kind_of(node)
    if kind is Kind.DICT:
        return [len(node), *(leaf for item in node.items() for leaf in _flatten(item))]
    if kind is Kind.SEQUENCE:
        return [len(node), *(leaf for child in node for leaf in _flatten(child))]
    return [node]


class Prefetch:
    """Runs one batch's id transforms and input dists on `stream`, ahead of its step.

    Making it runs the transforms. `start` starts the all-to-all of sizes, `send_ids` starts that of
    ids, and `receive` waits for them. Every rank must make the same calls.

    Attributes:
        nodes: The batch's nodes, and those of the transforms' outputs.
        results: Each transform's output. After `receive`, also each lookup's context and ids.
        sent: The `SentIds` of the input dists that a CUDA graph has run instead, if any.
        checks: A check for later changes to each node that a call was given, by its path.
        modes: Whether each transform was in training mode.
    """

    def __init__(
        self, calls: list[Call], staged: StagedBatch, stream: torch.cuda.Stream | None
    ) -> None:
        self.calls = calls
        self.lookups = [call for call in calls if call.is_lookup]
        self.nodes = dict(staged.nodes)
        self.results: dict[Call, Any] = {}
        self.sent: Any = None
        self.checks: dict[str, MutationCheck] = {}
        self.modes = {call: call.module.training for call in calls if not call.is_lookup}
        self._staged: StagedBatch | None = staged
        self._stream = stream
        self._started: set[Call] = set()
        self._contexts: dict[Call, Multistreamable] = {}
        self._sizes_in_flight: dict[Call, Awaitable[Awaitable[KJTList]]] = {}
        self._ids_in_flight: dict[Call, Awaitable[KJTList]] = {}
        self._received: dict[Call, KJTList] = {}
        self._has_new_transforms = bool(self.modes)
        for call in self.modes:
            with self.on_id_stream(), torch.no_grad():
                self._check(call)
                args, kwargs = call.resolve(self.nodes)
                self.results[call] = call.module.forward(*args, **kwargs)
                self.nodes.update(_batch.walk(self.results[call], f"{call.name}()"))

    @contextlib.contextmanager
    def on_id_stream(self) -> Iterator[torch.cuda.Stream | None]:
        """Make the id stream current, after the batch's copy, and yield it."""
        if self._staged is not None and self._stream is not None:
            self._staged.use_on(self._stream)
        self._staged = None
        with on_stream(self._stream):
            yield self._stream

    def _check(self, call: Call) -> None:
        for path in call.paths:
            self.checks[path] = self.checks.get(path) or MutationCheck(self.nodes.get(path))

    def start(self, lookups: Iterable[Call]) -> None:
        """Start the input dist of each of `lookups`, unless that is done."""
        if not (calls := [call for call in lookups if call not in self._started]):
            return
        self._started.update(calls)
        senders = dict.fromkeys(sender for call in calls for sender in call.senders)
        with (
            self.on_id_stream(),
            torch.no_grad(),
            input_dist.sending_sizes_with(_send_sizes, list(senders)),
            input_dist.without_profiler_labels([call.module for call in calls]),
        ):
            for call in calls:
                module: ShardedModule = call.module
                self._check(call)
                self._contexts[call] = context = module.create_context()
                # A copy, so that what `input_dist` caches on this stream stays on this stream.
                request = module.input_dist(context, kjts.shallow_copy(self.ids_for(call)))
                if (local := input_dist.ids_if_local(request)) is None:
                    self._sizes_in_flight[call] = request
                else:
                    self._received[call] = local

    def ids_for(self, call: Call) -> KeyedJaggedTensor:
        """Return the ids that a lookup is given, as they were before its input dist."""
        return call.find(self.nodes, call.paths[0])

    def count_ids(self, ids: KeyedJaggedTensor) -> list[int]:
        """Return how many ids each key has. A read of the device waits for the id stream."""
        if (counts := kjts.known_counts(ids)) is None:
            with self.on_id_stream():
                # On a copy, since the lengths that it may cache belong to this stream.
                kjts.set_counts(ids, counts := kjts.shallow_copy(ids).length_per_key())
        return counts

    def send_ids(self) -> None:
        """Wait for the sizes and start the all-to-all of ids, unless that is done."""
        if self._sizes_in_flight:
            with on_stream(self._stream), torch.no_grad():
                for call, sizes in self._sizes_in_flight.items():
                    self._ids_in_flight[call] = sizes.wait()
            self._sizes_in_flight = {}

    def received_ids(self) -> dict[Call, KJTList]:
        """Return the result of each input dist since the last `receive`, for the id stream."""
        self.send_ids()
        if self._ids_in_flight:
            with on_stream(self._stream), torch.no_grad():
                self._received |= {call: ids.wait() for call, ids in self._ids_in_flight.items()}
            self._ids_in_flight = {}
        return self._received

    def receive(self, compute: torch.cuda.Stream | None) -> None:
        """Add the input dists that have started to `results`, for use on the `compute` stream."""
        if not (self._contexts or self._has_new_transforms):
            return
        contexts, received = self._contexts, self.received_ids()
        self._contexts, self._received = {}, {}
        self.results.update((call, (contexts[call], received[call])) for call in contexts)
        if compute is not None and self._stream is not None:
            compute.wait_stream(self._stream)
            for streamable in (*contexts.values(), *received.values()):
                streamable.record_stream(compute)
            if self._has_new_transforms:
                record_stream(_batch.tensors_in(self.nodes), compute)
        self._has_new_transforms = False

    def distributed_ids(self) -> list[tuple[nn.Module, KJTList]]:
        """Return each sharded module whose ids have been received or replayed, with those."""
        replayed = {} if self.sent is None else self.sent.results()
        found = [(call, replayed.get(call.name) or self.results.get(call)) for call in self.lookups]
        return [(call.module, result[1]) for call, result in found if result is not None]


def _send_sizes(group: dist.ProcessGroup, rows: list[list[int]]) -> Callable[[], list[list[int]]]:
    return agreement_among(group).all_to_all(rows)


class HostRowFetcher:
    """Has the TBEs with host tables cache the next batch's rows, on the id stream."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._has_host_tables: dict[nn.Module, bool] = {}

    def forget_modules(self) -> None:
        """Look for host tables again, since `accelerate` may be called between passes."""
        self._has_host_tables.clear()

    def fetch(self, prefetch: Prefetch | None) -> None:
        """Start fetching the rows for `prefetch`. Call it after the previous batch's forward."""
        if prefetch is None or not any(self._needs_rows(call.module) for call in prefetch.lookups):
            return
        received = prefetch.received_ids()
        with on_stream(self._stream), torch.no_grad():
            inputs = [] if prefetch.sent is None else list(prefetch.sent.tbe_inputs())
            for call, module_ids in received.items():
                if self._needs_rows(call.module):
                    inputs += sharded.ids_by_tbe(call.module, module_ids)
            for tbe, ids in inputs:
                if host_rows(tbe):
                    _fetch_rows(cast(HostTables, tbe), ids)

    def _needs_rows(self, module: nn.Module) -> bool:
        if module not in self._has_host_tables:
            tbes = [tbe_of(w) for lookup in lookups_of(module) for w in wrappers_of(lookup)]
            self._has_host_tables[module] = any(map(host_rows, tbes))
        return self._has_host_tables[module]


def _fetch_rows(tbe: HostTables, ids: KeyedJaggedTensor) -> None:
    sizes = ids.stride_per_key_per_rank() if ids.variable_stride_per_key() else None
    tbe.prefetch(ids.values(), ids.offsets(), None, sizes)
