"""The work that is done for a batch one step before it computes."""

from typing import Any

import torch

from recsys_pipeline import _batch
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
        self._lookups = [call for call in calls if call.is_lookup]
        self._contexts = [call.module.create_context() for call in self._lookups]  # type: ignore[operator]
        self._in_flight: list[Any] | None = None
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
            exchanges = {id(each): each for call in self._lookups for each in call.exchanges}
            with input_dist.deferring_sizes(list(exchanges.values())):
                requests = [
                    # A copy, so that what `input_dist` caches on this stream stays on it.
                    call.module.input_dist(context, kjts.shallow_copy(self.ids_for(call)))  # type: ignore[operator]
                    for call, context in zip(self._lookups, self._contexts, strict=True)
                ]
            self._send_ids = input_dist.exchange_sizes(requests, self._contexts)

    def ids_for(self, call: Call) -> Any:
        args, kwargs = call.resolve(self.nodes)
        return (*args, *kwargs.values())[0]

    def send_ids(self) -> list[Any]:
        if self._in_flight is None:
            with on_stream(self._stream), torch.no_grad():
                self._in_flight = self._send_ids()
        return self._in_flight

    def receive(self, compute: torch.cuda.Stream | None) -> None:
        """Make the results usable on `compute`."""
        in_flight = self.send_ids()
        with on_stream(self._stream), torch.no_grad():
            received = [request.wait() for request in in_flight]
        in_flight.clear()
        contexts, self._contexts = self._contexts, []
        del self._send_ids
        self.results.update(zip(self._lookups, zip(contexts, received, strict=True), strict=True))
        if compute is not None and self._stream is not None:
            compute.wait_stream(self._stream)
            for each in (*contexts, *received):
                each.record_stream(compute)
            if self.transformed:
                record_stream(self.nodes, compute)
