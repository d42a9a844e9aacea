"""The work that runs on the id stream one step before its batch computes.

That is the batch's id transforms, each sharded module's input dist (the all-to-alls of sizes and
of ids), and the fetch of rows from tables in host memory.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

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
    all_to_alls: list[KJTAllToAll] = field(default_factory=list)

    @functools.cached_property
    def is_lookup(self) -> bool:
        """Whether the module is a sharded one, and not an id transform."""
        return isinstance(self.module, ShardedModule)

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

    Making it runs the transforms and starts the all-to-all of sizes. `send_ids` starts the
    all-to-all of ids, and `receive` waits for them. Every rank must make the same calls.

    Attributes:
        nodes: The batch's nodes, and those of the transforms' outputs.
        results: Each transform's output. After `receive`, also each lookup's context and ids.
        transformed: Each transform's output, by the name of its call.
        checks: A check for later changes to each node that a call was given, by its path.
        modes: Whether each call's module was in training mode.
    """

    def __init__(
        self, calls: list[Call], staged: StagedBatch, stream: torch.cuda.Stream | None
    ) -> None:
        self.calls = calls
        self.lookups = [call for call in calls if call.is_lookup]
        self.nodes = dict(staged.nodes)
        self.results: dict[Call, Any] = {}
        self.transformed: dict[str, object] = {}
        self.checks: dict[str, MutationCheck] = {}
        self.modes = {call: call.module.training for call in calls}
        self._stream = stream
        modules: list[ShardedModule] = [call.module for call in self.lookups]
        self._contexts = [module.create_context() for module in modules]
        self._ids_in_flight: list[Awaitable[KJTList]] = []
        self._received: list[KJTList] = []
        if stream is not None:
            staged.use_on(stream)
        with on_stream(stream), torch.no_grad():
            for call in calls:
                for path in call.paths:
                    self.checks[path] = MutationCheck(self.nodes.get(path))
                if not call.is_lookup:
                    args, kwargs = call.resolve(self.nodes)
                    output = call.module.forward(*args, **kwargs)
                    self.results[call] = self.transformed[call.name] = output
                    self.nodes.update(_batch.walk(output, f"{call.name}()"))
            all_to_alls = {id(a2a): a2a for call in self.lookups for a2a in call.all_to_alls}
            with (
                input_dist.sending_sizes_with(_send_sizes, list(all_to_alls.values())),
                input_dist.without_profiler_labels(modules),
            ):
                self._sizes_in_flight: list[Awaitable[Awaitable[KJTList]]] = [
                    # A copy, so that what `input_dist` caches on this stream stays on this stream.
                    module.input_dist(context, kjts.shallow_copy(self.ids_for(call)))
                    for call, module, context in zip(
                        self.lookups, modules, self._contexts, strict=True
                    )
                ]
        local = list(map(input_dist.ids_if_local, self._sizes_in_flight))
        if None not in local:
            self._received, self._sizes_in_flight = local, []

    def ids_for(self, call: Call) -> KeyedJaggedTensor:
        """Return the ids that a lookup is given, as they were before its input dist."""
        return call.find(self.nodes, call.paths[0])

    def send_ids(self) -> None:
        """Wait for the sizes and start the all-to-all of ids, unless that is done."""
        if self._sizes_in_flight:
            with on_stream(self._stream), torch.no_grad():
                self._ids_in_flight = [sizes.wait() for sizes in self._sizes_in_flight]
            self._sizes_in_flight = []

    def received_ids(self) -> list[KJTList]:
        """Return the result of each lookup's input dist, for use on the id stream."""
        self.send_ids()
        if self._ids_in_flight:
            with on_stream(self._stream), torch.no_grad():
                self._received = [ids.wait() for ids in self._ids_in_flight]
            self._ids_in_flight = []
        return self._received

    def receive(self, compute: torch.cuda.Stream | None) -> None:
        """Complete `results`, and make them usable on the `compute` stream."""
        contexts, received = self._contexts, self.received_ids()
        self._contexts, self._received = [], []
        self.results.update(zip(self.lookups, zip(contexts, received, strict=True), strict=True))
        if compute is not None and self._stream is not None:
            compute.wait_stream(self._stream)
            for streamable in (*contexts, *received):
                streamable.record_stream(compute)
            if self.transformed:
                record_stream(_batch.tensors_in(self.nodes), compute)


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
            for call, module_ids in zip(prefetch.lookups, received, strict=True):
                if self._needs_rows(call.module):
                    for tbe, ids in sharded.ids_by_tbe(call.module, module_ids):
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
