"""The input dists as a CUDA graph of their own, which runs a step early on the id stream.

Its results leave it as one flat tensor, so that one copy hands them to the step's graph. It also
reports the counts that only the device knows, and the host checks those before it starts the step.
"""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed.embedding_types import KJTList
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from recsys_pipeline import _batch
from recsys_pipeline._common.contracts import host_rows
from recsys_pipeline._compat import sharded, torch_core
from recsys_pipeline._compat.sharded import Collection
from recsys_pipeline._graphs import buffers, shapes
from recsys_pipeline._graphs.exchange import DeviceCounts, Distributed, distribute
from recsys_pipeline._graphs.handover import Handover
from recsys_pipeline._graphs.padded import PaddedKJT
from recsys_pipeline._graphs.recording import Recorder
from recsys_pipeline._graphs.rewrites import Rewrites
from recsys_pipeline._graphs.shapes import BAGS, Shape
from recsys_pipeline._overlap.prefetch import Call, Prefetch

_ALIGNMENT = 16


@dataclass
class SentIds:
    """The result of one replay of an `IdGraph`.

    Attributes:
        graph: That graph.
        flat: All the results' bytes.
        done: Follows the replay. None on a CPU.
        is_checked: Whether the graph has checked its counts.
    """

    graph: "IdGraph"
    flat: Tensor
    done: torch.cuda.Event | None
    is_checked: bool = False

    def results(self) -> dict[str, Distributed]:
        """Return each lookup's context and padded ids, by the name of its call."""
        return self.graph.results_in(self.flat)

    def tbe_inputs(self) -> Iterator[tuple[nn.Module | None, KeyedJaggedTensor]]:
        """Yield each TBE that has host tables, with the ids that it will be given."""
        results = self.results()
        for name, _, collection in self.graph.lookups:
            for tbe, ids in sharded.ids_by_tbe(collection.inner, results[name][1]):
                if host_rows(tbe):
                    yield tbe, ids.for_tbe(collection.is_pooled)


class IdGraph:
    """The input dists of some lookups. Constructing it measures a batch, and is collective.

    Args:
        lookups: Each call, with its module's parts.
        shape: The shape of the batch of `prefetch`, with capacities that cover it.
        prefetch: A batch.
        device: The model's device.

    Attributes:
        names: The names of the calls.
        lookups: Each call's name, the path of its ids and its module's parts.
        is_stale: Whether a capacity has changed, which needs a new graph.
        handed_over: The memory from which the step's graph reads the results.
    """

    def __init__(
        self,
        lookups: Sequence[tuple[Call, Collection]],
        shape: Shape[Any],
        prefetch: Prefetch,
        device: torch.device,
    ) -> None:
        self.names, self.is_stale = frozenset(call.name for call, _ in lookups), False
        self.lookups = [(call.name, call.paths[0], collection) for call, collection in lookups]
        self._device = device
        paths = dict.fromkeys(path for _, path, _ in self.lookups)
        self._description = {path: shape.description[path] for path in paths}
        counted = [key for path in paths for key in (path, path + BAGS) if key in shape.capacities]
        self._capacities = {key: shape.capacities[key] for key in counted}
        self._sizes = {key: capacity.sizes for key, capacity in self._capacities.items()}
        self._counts = DeviceCounts(shape.device_capacities.setdefault(self.names, []))
        with torch.inference_mode(False), prefetch.on_id_stream():
            self._buffers = {p: buffers.keyed_buffer(shape, p, prefetch.nodes[p]) for p in paths}
            buffers.fill(self._buffers, prefetch.nodes)
            self._distribute(Rewrites(device))
        self._counts.stop_measuring()

    def capture(self, recorder: Recorder, has_collectives: bool) -> None:
        self._rewrites, self._handover = Rewrites(self._device), Handover(self._device)
        with torch.inference_mode(False), torch.no_grad():
            slots = sum(len(site.sizes) for site in self._counts.sites)
            self._reported = torch.zeros(slots, dtype=torch.int64, device="cpu")
            if self._device.type == "cuda":
                self._reported = self._reported.pin_memory()
            with recorder.capturing(has_collectives) as self._graph:
                self._handover.capture_inputs(buffers.targets(self._buffers))
                results, tensors = self._distribute(self._rewrites)
                flat, views = _packed(tensors)
                self._handover.capture_outputs([flat])
                if slots:
                    self._reported.copy_(torch.cat(self._counts.counts), non_blocking=True)
            self._counts.counts.clear()
            by_id = dict(zip(map(id, tensors), views, strict=True))
            self._results = _map_tensors(results, lambda tensor: by_id[id(tensor)])
            self.handed_over = torch.zeros_like(flat)

    def _distribute(self, rewrites: Rewrites) -> tuple[dict[str, Distributed], list[Tensor]]:
        """Return the input dists' results, and the distinct tensors in them."""
        tensors: dict[int, Tensor] = {}
        with torch.no_grad(), rewrites.intercepting(), rewrites.in_lookup():
            results = {
                name: distribute(collection, self._buffers[path].read(), self._counts)
                for name, path, collection in self.lookups
            }
            results = _map_tensors(results, lambda each: tensors.setdefault(id(each), each))
        return results, list(tensors.values())

    def accepts(self, prefetch: Prefetch) -> bool:
        """Return whether the ids of a batch fit its buffers."""
        nodes = prefetch.nodes
        for path, expected in self._description.items():
            if shapes.describe(nodes.get(path), self._device) != expected:
                return False
        counts = shapes.count_values(nodes, self._description, prefetch.count_ids)
        return all(all(map(operator.le, counts[key], sizes)) for key, sizes in self._sizes.items())

    def send(self, prefetch: Prefetch) -> SentIds:
        """Start the input dists of a batch that it `accepts`. Collective."""
        with prefetch.on_id_stream() as stream:
            sources = buffers.sources(self._buffers, prefetch.nodes)
            (flat,) = self._handover.replay(self._graph, sources)
            return SentIds(self, flat, None if stream is None else stream.record_event())

    def check(self, sent: SentIds) -> None:
        """Wait for the counts of the latest `send`, and set `is_stale` if they need other sizes."""
        if sent.is_checked or not self._counts.sites:
            return
        sent.is_checked = True
        if sent.done is not None:
            sent.done.synchronize()
        counts, first = self._reported.tolist(), 0
        for capacity, sizes, _ in self._counts.sites:
            capacity.adapt(counts[first : first + len(sizes)])
            self.is_stale |= capacity.sizes != sizes
            first += len(sizes)

    def hand_over(self, sent: SentIds) -> Tensor:
        """Return the source for `handed_over`, ready for the current stream."""
        if sent.done is not None:
            stream = torch_core.current_stream(self._device)
            stream.wait_event(sent.done)
            sent.flat.record_stream(stream)
        return sent.flat

    def results(self) -> dict[str, Distributed]:
        """Return the results for a capture of the step, by the name of each call."""
        return self.results_in(self.handed_over)

    def results_in(self, flat: Tensor) -> dict[str, Distributed]:
        def view(like: Tensor) -> Tensor:
            part = flat.view(like.dtype).as_strided(
                like.shape, like.stride(), like.storage_offset()
            )
            return part.data  # Or autograd would take a write to one part for a change of all.

        return _map_tensors(self._results, view)

    def padding(self) -> float:
        """Return the share that padding adds to the bytes of the all-to-alls that it enlarges."""
        sent = [(site.capacity, site.bytes_sent) for site in self._counts.sites if site.bytes_sent]
        for _, path, collection in self.lookups if sent else ():
            if path + BAGS in self._capacities:
                sent.append((self._capacities[path + BAGS], collection.bytes_per_bag))
        needed = sum(sum(capacity.mean()) * size for capacity, size in sent)
        return sum(sum(each.sizes) * size for each, size in sent) / needed - 1 if needed else 0.0


def _packed(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the bytes of `tensors` end to end, each aligned, and a view of them for each."""
    gap = tensors[0].new_empty(_ALIGNMENT, dtype=torch.uint8)
    parts: list[Tensor] = []
    for tensor in tensors:
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
        parts += flat.view(torch.uint8), gap[: -tensor.nbytes % _ALIGNMENT]
    packed = torch.cat(parts)
    spans = packed.split([len(part) for part in parts])[::2]
    return packed, [
        span.view(tensor.dtype).view(tensor.shape)
        for span, tensor in zip(spans, tensors, strict=True)
    ]


def _map_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of input dists' results, with `function(tensor)` for each tensor."""

    def replace(node: Any) -> object:
        if isinstance(node, Tensor):
            return function(node)
        if isinstance(node, PaddedKJT):
            return node.map_tensors(function)
        if isinstance(node, KJTList):
            return KJTList([ids.map_tensors(function) for ids in node])
        if isinstance(node, Multistreamable):  # A context.
            context = copy.copy(node)
            vars(context).update(_batch.rebuild(vars(node), replace))
            return context
        return _batch.DESCEND

    return _batch.rebuild(tree, replace)
