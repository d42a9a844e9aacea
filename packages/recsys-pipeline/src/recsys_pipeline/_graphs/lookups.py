"""Decides whether a graph can include a sharded module, and runs it on padded ids in a capture.

A TBE is a table-batched embedding module.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from recsys_pipeline._common.contracts import (
    StepCounter,
    held_gradient,
    host_rows,
    is_replayable,
    is_replayable_hook,
)
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._common.tables import lookups_of, tbe_of, walk
from recsys_pipeline._compat import kjts, nn_modules, sharded
from recsys_pipeline._compat.collisions import Remapper
from recsys_pipeline._compile.split_backward import SplitBackward
from recsys_pipeline._graphs.padded import PaddedKJT
from recsys_pipeline._graphs.watch import Mapped, Watch


class Lookup:
    """A sharded module that has been called, as it is now. Make a new one once it `has_changed`.

    Attributes:
        why_outside: Why it must run outside the graph, or None. The rest holds only if it is None.
        collection: Its parts.
        tbes: Its TBEs.
        processors: Its feature processors.
        remapper: Its managed collisions, if any.
        modules: The modules whose tensors a capture uses.
        parameters: The trainable tensors that get an ordinary gradient, in a fixed order.
        counters: The step counter of each TBE that reports statistics.
    """

    def __init__(self, module: ShardedModule) -> None:
        self._watch: Watch[None] = Watch(shapes=False)
        for slot in sharded.tracker_slots(module):
            self._watch.add_slot(None, *slot)
        self._watch.add(None, Mapped(sharded.why_stashed, [module]))
        self.processors: list[nn.Module] = []
        self.remapper: Remapper | None = None
        self.tbes: list[Any] = []  # Each is both a module and a `ReplayableLookup`.
        self.why_outside = sharded.why_not_replayable(module)
        if self.why_outside is None:
            self.collection = sharded.Collection(module)
            self.why_outside = self._inspect(self.collection)
        self._held = self._holding()

    def _inspect(self, collection: sharded.Collection) -> str | None:
        self.tbes = list(map(tbe_of, collection.wrappers))
        self._watch.add(None, Mapped(lookups_of, [collection.inner]))
        self._watch.add(None, lookups_of(collection.inner))
        self._watch.add(None, Mapped(type, self.tbes))
        for tbe in self.tbes:
            self._watch.add_slot(None, vars(tbe), "forward")
            self._watch.add(None, vars(tbe)["_modules"].values())  # The maps of dynamic tables.
        if not all(map(is_replayable, self.tbes)):
            return "its tables were not switched by recsys_kernels.accelerate"
        processors = [node.module for each in collection.processors for node in walk(each)]
        callees = [collection.module, collection.inner, *collection.senders, *collection.ddps]
        callees += [*collection.lookups, *collection.wrappers, *self.tbes, *collection.output_dists]
        for callee in (*callees, *processors):
            for registry in nn_modules.hook_registries(callee):
                self._watch.add(None, registry.values())
        if not all(map(is_replayable_hook, nn_modules.hooks(*callees, *processors))):
            return "it has hooks, or is fully sharded"
        if sharded.remaps_ids(collection.module):
            self.remapper = Remapper(collection.module)
            for owner, key in self.remapper.slots:
                self._watch.add_slot(None, owner, key)
                self._watch.add_tensor(None, owner[key])
        for tbe in self.tbes:
            for slots in nn_modules.tensor_slots(tbe):
                self._watch.add(None, slots.values())
            for tensor in nn_modules.own_tensors(tbe):
                if tensor.numel() or tensor.requires_grad or isinstance(tensor, nn.Parameter):
                    self._watch.add_tensor(None, tensor)
        self.modules = [*collection.lookups, *self.tbes, *processors]
        self.processors = collection.processors
        owners = [*processors, *(tbe for tbe in self.tbes if held_gradient(tbe) is None)]
        for processor in processors:
            self._watch.add(None, nn_modules.parameter_slots(processor).values())
        tensors = [tensor for owner in owners for tensor in nn_modules.own_tensors(owner)]
        for tensor in tensors:
            self._watch.add_tensor(None, tensor)
        self.parameters: list[Tensor] = [p for p in dict.fromkeys(tensors) if p.requires_grad]
        self.counters: list[StepCounter] = [*filter(None, (t.step_counter() for t in self.tbes))]
        return None

    def has_changed(self) -> bool:
        """Return whether anything that a capture would freeze has changed."""
        return bool(self._watch.changes()) or self._holding() != self._held

    def _holding(self) -> list[object]:
        """Return whether each TBE holds its gradient for a deferred update."""
        return [held and held.is_on for held in map(held_gradient, self.tbes)]

    @property
    def has_host_tables(self) -> bool:
        return any(map(host_rows, self.tbes))

    def compute(
        self, context: Multistreamable, received: KJTList, updates: SplitBackward
    ) -> object:
        """Run the lookups and the output dists on padded ids, during a capture.

        The backward of each TBE that gives no other tensor a gradient is left to `updates`.
        """
        if (remapper := self.remapper) is not None:
            for sharding, ids in enumerate(received):
                ids.source = remapper.in_graph(sharding, ids), ids.weights_or_none()
        with overriding(self._stand_ins(updates)):
            return self.collection.compute_and_output_dist(context, received)

    def _stand_ins(self, updates: SplitBackward) -> Iterator[tuple[nn.Module, dict[str, object]]]:
        collection = self.collection
        for ddp in collection.ddps:  # The graph averages the gradients itself.
            yield ddp, {"forward": ddp.module}
        for wrapper, tbe in zip(collection.wrappers, self.tbes, strict=True):
            split = None if self.processors or held_gradient(tbe) is None else updates
            forward = functools.partial(_call_tbe, wrapper.forward, collection.is_pooled, split)
            yield wrapper, {"forward": forward}
        for processor in collection.processors:
            yield processor, {"forward": functools.partial(process_padded, processor.forward)}
        for index, output_dist in enumerate(
            [] if collection.is_pooled else collection.output_dists
        ):
            forward = functools.partial(self._send_back, index, output_dist.forward)
            yield output_dist, {"forward": forward}

    def _send_back(
        self, index: int, forward: Callable[..., Awaitable], rows: Tensor, context: Any
    ) -> Awaitable:
        if context.route is None:  # No id has left this rank.
            return forward(rows, context)
        return context.route.send_back(self.collection.rows_all_to_all(index), rows)


def remapper_root(call_name: str) -> str:
    """Return the path of a call's `remapper_inputs` among a step's nodes."""
    return f"the ids of {call_name}"


def remapper_inputs(context: Any, ids: KJTList) -> dict[str, object] | None:
    """Return what a graph needs of managed collisions' input dist. None for a variable batch."""
    if context.variable_batch_per_feature:
        return None
    samples = sharded.batch_sizes_per_rank(context)
    return {"ids": list(ids), "divisor": context.divisor, "samples": samples}


def _call_tbe(
    forward: Callable[..., Tensor],
    is_pooled: bool,
    split: SplitBackward | None,
    /,
    ids: KeyedJaggedTensor,
    **options: object,
) -> Tensor:
    rows = forward(PaddedKJT.adopt(ids).for_tbe(is_pooled), **options)
    shares_output = options.get("vbe_output") is not None
    return rows if split is None or shares_output else split.detach(rows)


def process_padded(forward: Callable[[Any], Any], /, features: Any) -> Any:
    """Call a feature processor, and keep the capacities that its result may have lost."""
    result = forward(features)
    if isinstance(result, KeyedJaggedTensor) and kjts.known_counts(result) is None:
        result = copy.copy(result)
        kjts.set_counts(result, features.length_per_key())
    return result
