"""The work that is done for a batch one step before it computes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from recsys_pipeline import _batch
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._compat import input_dist, kjts
from recsys_pipeline._overlap.calls import Call
from recsys_pipeline._overlap.contents import Contents
from recsys_pipeline._streams import Staged, on_stream, record_stream


class Prefetch:
    """One batch's early work: its id transforms, then the all-to-alls of sizes and of ids."""

    def __init__(self, calls: list[Call], staged: Staged, stream: torch.cuda.Stream | None) -> None:
        self.calls = calls
        self.nodes = dict(staged.nodes)
        self.transformed: dict[str, Any] = {}
        self.results: dict[Call, Any] = {}
        self.contents: dict[str, Contents] = {}
        self.modes = {call: call.module.training for call in calls}
        self._stream = stream
        self.lookups = [call for call in calls if call.is_lookup]
        self._contexts = [call.module.create_context() for call in self.lookups]  # type: ignore[operator]
        self._received: list[Any] = []
        self._in_flight: list[Any] = []
        if stream is not None:
            staged.hand_to(stream)
        with on_stream(stream), torch.no_grad():
            for call in calls:
                self.contents.update((path, Contents(self.nodes.get(path))) for path in call.paths)
                if not call.is_lookup:
                    args, kwargs = call.resolve(self.nodes)
                    output = call.module.forward(*args, **kwargs)
                    self.results[call] = self.transformed[call.name] = output
                    self.nodes.update(_batch.walk(output, f"{call.name}()"))
            exchanges = {id(each): each for call in self.lookups for each in call.exchanges}
            with (
                input_dist.sending_sizes_with(_send_sizes, list(exchanges.values())),
                input_dist.unlabelled([call.module for call in self.lookups]),
            ):
                self._requests: list[Any] = [
                    # A copy, so that what `input_dist` caches on this stream stays on it.
                    call.module.input_dist(context, kjts.shallow_copy(self.ids_for(call)))  # type: ignore[operator]
                    for call, context in zip(self.lookups, self._contexts, strict=True)
                ]
        kept = list(map(input_dist.kept_ids, self._requests))
        if None not in kept:
            self._received, self._requests = kept, []

    def ids_for(self, call: Call) -> Any:
        return call.find(self.nodes, call.paths[0])

    def send_ids(self) -> None:
        if self._requests:
            with on_stream(self._stream), torch.no_grad():
                self._in_flight, self._requests = [each.wait() for each in self._requests], []

    def received_ids(self) -> list[Any]:
        """What each lookup's `input_dist` gave, for use on this stream."""
        self.send_ids()
        if self._in_flight:
            with on_stream(self._stream), torch.no_grad():
                self._received, self._in_flight = [each.wait() for each in self._in_flight], []
        return self._received

    def receive(self, compute: torch.cuda.Stream | None) -> None:
        """Make the results usable on `compute`."""
        contexts, received = self._contexts, self.received_ids()
        self._contexts, self._received = [], []
        self.results.update(zip(self.lookups, zip(contexts, received, strict=True), strict=True))
        if compute is not None and self._stream is not None:
            compute.wait_stream(self._stream)
            for each in (*contexts, *received):
                each.record_stream(compute)
            if self.transformed:
                record_stream(_batch.tensors_in(self.nodes), compute)


def _send_sizes(group: dist.ProcessGroup, rows: list[list[int]]) -> Callable[[], list[list[int]]]:
    return agreement_among(group).all_to_all(rows)
