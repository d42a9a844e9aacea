"""Replaces the calls that a CUDA graph cannot record, or that padding would break.

A host constant is uploaded once, a host read gets the value that was worked out beforehand, and a
few of torch's and FBGEMM's functions become others with the same results.
"""

import contextlib
import copy
import inspect
import math
from collections.abc import Collection, Hashable, Iterator, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from recsys_pipeline._compat import dynamo, torch_core
from recsys_pipeline._graphs import constants, index_backward
from recsys_pipeline._graphs.interception import Args, Function, Interceptor, Kwargs
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable, users_line
from recsys_pipeline._graphs.segments import move_segments, zero_from

_aten = torch.ops.aten
# These accept CPU tensors beside a first argument on the device, and upload them at every call.
_UPLOADING = (_aten.copy_, _aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


class Rewrites(Interceptor):
    """Makes the replacements while it is `intercepting`.

    Args:
        device: The model's device.
        answers: The result of each host read of the dense layers in order, or None to make them.
        has_padding: Whether the dense layers see padded values.
        distinct_gathers: The keys of the indexings that `index_backward` may speed up.

    Attributes:
        uploads: The constants, which must live as long as the graph.
        has_dense_uploads: Whether the dense layers gave a CPU tensor to an operator on the device.
    """

    def __init__(
        self,
        device: torch.device,
        answers: Sequence[object] | None = None,
        has_padding: bool = False,
        distinct_gathers: Collection[Hashable] = (),
    ) -> None:
        super().__init__(device)
        self.uploads: list[Tensor] = []
        self.has_dense_uploads = False
        self._answers = None if answers is None else list(answers)
        self._has_padding, self._distinct_gathers = has_padding, distinct_gathers
        self._is_in_lookup = False

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with self._keeping_uploads(), super().intercepting():
            yield

    @contextlib.contextmanager
    def in_compiled_code(self, stance: dynamo.Stance) -> Iterator[None]:
        """Use it instead of `intercepting`. It has no function mode, which Dynamo would trace."""
        with self._keeping_uploads(), dynamo.for_cuda_graph(stance), self.operators():
            yield

    @contextlib.contextmanager
    def in_backward(self, is_compiled: bool) -> Iterator[None]:
        """Wrap the backward pass, which repeats the uploads of an indexing."""
        # Under a dispatch mode, some of autograd's formulas make extra copies.
        mode = self.operators() if self.has_dense_uploads else contextlib.nullcontext()
        compiled = dynamo.for_cuda_graph("default") if is_compiled else contextlib.nullcontext()
        with self._keeping_uploads(), compiled, mode:
            yield

    @contextlib.contextmanager
    def _keeping_uploads(self) -> Iterator[None]:
        with torch_core.showing_uploads(), constants.kept_in(self.uploads):
            yield

    @contextlib.contextmanager
    def in_lookup(self) -> Iterator[None]:
        """Wrap a sharded module's code, which always sees padding and reads only host tensors."""
        before, self._is_in_lookup = self._is_in_lookup, True
        try:
            with self.functions():  # A lazy result is awaited while the outer mode handles a call.
                yield
        finally:
            self._is_in_lookup = before

    def function(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        name = str(getattr(function, "overloadpacket", function))
        if name == "fbgemm.batch_index_select_dim0":
            given = inspect.signature(_repeat_rows).bind(*args, **kwargs).arguments
            if given.get("permute_output_dim_0_1"):
                return _repeat_rows(**given)
        if function is Tensor.__getitem__ and self._distinct_gathers:
            return index_backward.index(args[0], args[1], self._distinct_gathers)
        return function(*args, **kwargs)

    def operator(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if op is _aten.segment_reduce.default:
            # Its check that the lengths cover all rows reads them on the host.
            return op(*args, **kwargs | {"unsafe": True})
        if op.name() == "fbgemm::offsets_range" and (self._has_padding or self._is_in_lookup):
            return _positions_in_bags(op(*args, **kwargs), args[0])
        if self.device.type == "cpu":
            return op(*args, **kwargs)
        if op is _aten.copy_.default and self.is_on_host(args[0]) and self.is_on_device(args[1]):
            return op(args[0], self.host_read(Tensor.cpu, args[1:2], {}))  # Inductor's `cpu()`.
        if op is _aten._pin_memory.default:
            return constants.pinned(args[0], self.device)
        if kwargs.get("pin_memory") and op is not _aten._to_copy.default:
            return constants.pinned(op(*args, **kwargs | {"pin_memory": False}), self.device)
        target = kwargs.get("device") if op is _aten._to_copy.default else None
        if target is not None and target.type == self.device.type and self.is_on_host(args[0]):
            host = op(*args, **kwargs | {"device": args[0].device, "pin_memory": False})
            return constants.upload(host, self.device).clone()  # The model may write to it.
        if op.overloadpacket in _UPLOADING and self.is_on_device(args[0]):
            args = tuple(map(self._uploaded, args))
        return op(*args, **kwargs)

    def _uploaded(self, argument: object) -> object:
        if isinstance(argument, (list, tuple)):
            return list(map(self._uploaded, argument))
        if not (isinstance(argument, Tensor) and self.is_on_host(argument)):
            return argument
        self.has_dense_uploads |= not self._is_in_lookup
        return constants.upload(argument, self.device)

    def host_read(self, read: Function, args: Args, kwargs: Kwargs) -> object:
        if self._answers is None or self._is_in_lookup:
            return read(*args, **kwargs)
        if not self._answers:
            what = "forward reads a tensor on the host that it did not read before"
            raise Uncapturable(Obstacle(what, "Keep that value on the device", users_line()))
        return copy.deepcopy(self._answers.pop(0))


def _positions_in_bags(positions: Tensor, offsets: Tensor) -> Tensor:
    """Give the padding position 0. It would count on from the last bag, past any table's end."""
    if (ids := getattr(offsets, "padded_kjt", None)) is None:
        return zero_from(positions, offsets[-1:])
    starts = ids.segment_starts()
    return move_segments(positions, starts, ids.counts, starts, len(positions), 0)


def _repeat_rows(
    inputs: Tensor,
    indices: Tensor,
    input_num_indices: list[int],
    input_rows: list[int],
    input_columns: list[int],
    permute_output_dim_0_1: bool = False,
) -> Tensor:
    """FBGEMM's expansion of a variable batch, whose own kernels upload their sizes at each call."""
    unit, device = math.gcd(*input_columns), inputs.device
    widths = [columns // unit for columns in input_columns]
    firsts = constants.bounds_of(
        rows * width for rows, width in zip(input_rows, widths, strict=True)
    )
    columns = [
        (key, width, firsts[key] + at) for key, width in enumerate(widths) for at in range(width)
    ]
    key, width, first = (constants.integers(each, device) for each in zip(*columns, strict=True))
    units = torch.addcmul(first, indices.view(len(widths), -1).T[:, key].long(), width)
    # In float32, since backward adds up the gradients of all the samples that share a row.
    rows = inputs.float().view(-1, unit).index_select(0, units.flatten())
    return rows.view(-1).to(inputs.dtype)
