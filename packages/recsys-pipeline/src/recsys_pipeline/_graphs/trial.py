"""Runs a probed forward again on stand-ins, to see whether padding or a passenger changes it.

The lookups' results are random embeddings. The model and the random generators stay as they were.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from recsys_pipeline import _batch
from recsys_pipeline._batch import Nodes
from recsys_pipeline._compat import kjts, torch_core
from recsys_pipeline._graphs import stand_ins
from recsys_pipeline._graphs.buffers import Writable
from recsys_pipeline._graphs.constants import integers
from recsys_pipeline._graphs.interception import Args, Kwargs
from recsys_pipeline._graphs.lookups import process_padded
from recsys_pipeline._graphs.obstacles import (
    Obstacle,
    Uncapturable,
    obstacles_of,
    raised_at,
    users_line,
)
from recsys_pipeline._graphs.padded import PaddedKJT, pad_bags, plain_kjt
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.probe import Probe, result_root
from recsys_pipeline._graphs.rewrites import Rewrites
from recsys_pipeline._model import split_result

_REMEDY = "Reach jagged values through their lengths or offsets, as to_padded_dense does"
# Relative to a result's norm. Other shapes get other kernels, which round differently.
_TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-6, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_ROW_SCALE = 0.1
_PIECE = 2**22


def _padding_changes(what: str, where: str | None = None) -> Uncapturable:
    return Uncapturable(Obstacle(f"the padding of jagged values changes {what}", _REMEDY, where))


class _Padding:
    """Makes one run's stand-ins. `noise` scales the padding, and None means no padding.

    Attributes:
        leaves: The embeddings that need a gradient, each with its number of real rows.
    """

    def __init__(self, noise: float | None, device: torch.device) -> None:
        self.leaves: list[tuple[Tensor, int]] = []
        self.noise, self._device = noise, device
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in (0, 1)]

    def tensor(self, real: Tensor, pads: bool = False, is_weights: bool = False) -> Tensor:
        """Return a copy of `real`, with random values if it has none."""
        if not pads and not real.is_meta:
            return real.clone()
        rows = len(real) if real.dim() else 0
        shape = (self._padded(rows), *real.shape[1:]) if pads else real.shape
        result = torch.zeros(shape, dtype=real.dtype, device=self._device)
        own = result[:rows] if real.dim() else result
        if real.is_meta:
            own.normal_(0, _ROW_SCALE, generator=self._generators[0])
        else:
            own.copy_(real)
        if pads and self.noise and rows:
            if real.is_floating_point() and not is_weights:
                result[rows:].normal_(0, 1, generator=self._generators[1]).mul_(1 + own.abs().max())
            else:  # It may be an index, so it must be in range.
                result[rows:] = own.max()
        if real.requires_grad:
            self.leaves.append((result.requires_grad_(), rows))
            return Writable.apply(result)
        return result

    def jagged(self, real: JaggedTensor, pads: bool) -> JaggedTensor:
        weights = real.weights_or_none()
        weights = None if weights is None else self.tensor(weights, pads, is_weights=True)
        sizes = {name: tensor.clone() for name, tensor in kjts.cached_sizes(real).items()}
        return JaggedTensor(self.tensor(real.values(), pads), weights, **sizes)

    def keyed(self, real: KeyedJaggedTensor, pinned: Collection[int] = ()) -> KeyedJaggedTensor:
        ids = _batch.map_tensors(real, Tensor.clone)
        if self.noise is None:
            return ids
        counts = enumerate(ids.length_per_key())
        capacities = [count if key in pinned else self._padded(count) for key, count in counts]
        if ids.variable_stride_per_key():
            bags = list(map(self._padded, ids.stride_per_key()))
            lengths = pad_bags(ids.lengths(), integers(ids.stride_per_key(), self._device), bags)
            arrays, inverse = (ids.values(), ids.weights_or_none()), ids.inverse_indices_or_none()
            strides = [[count] for count in bags]
            ids = plain_kjt(ids.keys(), arrays, strides, lengths=lengths, inverse_indices=inverse)
        padded = PaddedKJT.from_packed(ids, capacities)
        for array in (padded.values(), padded.weights_or_none()) if self.noise else ():
            if array is not None and array.numel():
                for segment, count in zip(array.split(capacities), padded.counts, strict=True):
                    segment[count:] = array.max()
        return padded

    def _padded(self, count: int) -> int:
        return count if self.noise is None else count + count // 8 + 32


class _Result(NamedTuple):
    """What an operator gave."""

    shape: torch.Size
    dtype: torch.dtype
    norm: Tensor
    numbers: list[float]  # The Python numbers that a pointwise operator was given.


class _Log(Rewrites):
    """Records each floating-point result, by the user's line, the operator and its count there."""

    def __init__(self, device: torch.device, has_padding: bool) -> None:
        super().__init__(device, has_padding=has_padding)
        self.results: dict[tuple[str | None, OpOverload, int], _Result] = {}
        self._is_padded = has_padding
        self._counts: Counter[tuple[str | None, OpOverload]] = Counter()

    def operator(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        size = kwargs.get("output_size")
        # On a GPU this would be a fatal device assertion.
        if op is torch.ops.aten.repeat_interleave.Tensor and size not in (None, args[0].sum()):
            raise _padding_changes("the output_size of repeat_interleave", users_line())
        result = (self._poisoning if self._is_padded else super().operator)(op, args, kwargs)
        if type(result) is not Tensor or result.layout is not torch.strided or result.is_nested:
            return result
        if result.is_floating_point() and not op.is_view and "empty" not in op.name():
            key = users_line(), op
            self._counts[key] += 1
            is_pointwise = torch.Tag.pointwise in op.tags
            numbers = [each for each in args if is_pointwise and isinstance(each, (int, float))]
            norm = _finite_norm(result.detach())
            self.results[(*key, self._counts[key])] = _Result(
                result.shape, result.dtype, norm, numbers
            )
        return result

    def _poisoning(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Call `op` so that the padding of a result is NaN if nothing writes to it."""
        is_repeatable = not torch_core.written_arguments(op) and not op.is_view
        if op.namespace == "fbgemm" and is_repeatable:
            # Its kernels allocate their own results, and will get this memory again.
            _fill_with_nan(op(*args, **kwargs), but=(args, kwargs))
        result = super().operator(op, args, kwargs)
        if "empty" in op.name():
            _fill_with_nan(result)
        return result


def _fill_with_nan(tree: object, but: object = ()) -> None:
    kept = set(map(torch_core.storage_key, _batch.tensors_in(_batch.walk(but))))
    for tensor in _batch.tensors_in(_batch.walk(tree)):
        if tensor.is_floating_point() and torch_core.storage_key(tensor) not in kept:
            tensor.fill_(torch.nan)


class _Run(NamedTuple):
    results: dict[str, list[Tensor]]
    log: _Log


# Makes its stand-ins, and returns a function that gives the loss, if any, and the output.
_Forward = Callable[[_Padding], Callable[[], tuple[Tensor | None, object]]]


class Trial:
    """The checks of a forward that `probe` has observed.

    Args:
        parts: The model.
        probe: A finished probe, whose forward `may_repeat`.
        training: Whether to compare the loss and the gradients too.
    """

    def __init__(self, parts: ModelParts, probe: Probe, training: bool) -> None:
        self._parts, self._probe, self._training = parts, probe, training

    def find_reads(self, passengers: Collection[str]) -> dict[str, str | None]:
        """Return the first of `passengers` that forward uses, with its line, if there is one."""
        reads: dict[str, str | None] = {}
        forward = functools.partial(self._forward, passengers, reads)
        try:
            self._run(self._parts.dense_modules(), forward, None, with_gradients=False)
        except Exception as error:
            # Code in C may refuse a stand-in without using it, so any of them may be at fault.
            return reads or dict.fromkeys(passengers, raised_at(error))
        return reads

    def check_padding(self) -> Sequence[Obstacle]:
        """Return why the dense layers cannot be given padded values, if they cannot."""
        try:
            self._compare(self._parts.dense_modules(), functools.partial(self._forward, (), {}))
        except Exception as error:  # If the model is at fault, the eager step raises it.
            return obstacles_of(error, "the check of padding")
        return ()

    def check_processors(self) -> dict[str, str]:
        """Return each lookup whose feature processors cannot take padded ids, with the reason."""
        reasons: dict[str, str] = {}
        for name, module, features in self._probe.processed:
            try:
                self._compare(
                    list(module.modules()), functools.partial(_prepare_processor, module, features)
                )
            except Exception as error:
                (obstacle, *_) = obstacles_of(error, "the check of padding")
                reasons.setdefault(name, f"in its feature processor, {obstacle.summary}")
        return reasons

    def _forward(
        self, passengers: Collection[str], reads: dict[str, str | None], padding: _Padding
    ) -> Callable[[], tuple[Tensor | None, object]]:
        probe, trace = self._probe, self._probe.trace

        def replace(path: str, node: Any) -> object:
            if isinstance(node, Tensor):
                return padding.tensor(node)
            if isinstance(node, JaggedTensor):
                return padding.jagged(node, trace.rows.get(path, (path, 0)) not in trace.pins)
            if path not in trace.with_ids:
                return _batch.map_tensors(node, Tensor.clone)
            return padding.keyed(node, {index for owner, index in trace.pins if owner == path})

        nodes: Nodes = {}
        for root in probe.roots:
            nodes |= stand_ins.substitute(probe.inputs, root, replace, passengers, reads)
        inputs = dict(nodes)
        for call in probe.calls:
            if (result := trace.results.get(call.name)) is not None:
                nodes |= stand_ins.substitute(result, result_root(call), replace)

        def forward() -> tuple[Tensor | None, object]:
            result = stand_ins.run_forward(
                self._parts, nodes, probe.calls, lambda call: nodes[result_root(call)]
            )
            loss, output = split_result(result, self._training)
            return loss if self._training else None, stand_ins.with_references(output, inputs)

        return forward

    def _compare(self, modules: Sequence[nn.Module], forward: _Forward) -> None:
        """Raise `Uncapturable` if padding changes any of the results of `forward`."""
        real = self._run(modules, forward, None)
        try:
            # Noise reveals a use of the padding that zeros happen not to affect, such as a maximum.
            zeros, noisy = (self._run(modules, forward, noise) for noise in (0.0, 1.0))
        except RuntimeError as error:
            first_line = str(error).partition("\n")[0]
            raise _padding_changes(f"a shape: {first_line}", raised_at(error)) from None
        first_padded = first_changed = None
        for key, expected in real.log.results.items():
            padded, where = zeros.log.results.get(key), key[0]
            if padded is None or padded.shape != expected.shape:
                first_padded = where if padded is not None else first_padded
                continue
            # These two checks see an effect that is too small to show in the results.
            if padded.numbers != expected.numbers:
                raise _padding_changes(f"a number in {key[1].overloadpacket}", where)
            if not _are_close(noisy.log.results.get(key, padded).norm, padded.norm, padded.dtype):
                raise _padding_changes(f"the result of {key[1].overloadpacket}", where)
            if not _are_close(padded.norm, expected.norm, padded.dtype):
                first_changed = first_changed or where
        for run in (zeros, noisy):
            for name, tensors in real.results.items():
                found = run.results[name]
                if len(found) != len(tensors) or not all(map(_are_close, found, tensors)):
                    raise _padding_changes(name, first_changed or first_padded)

    def _run(
        self,
        modules: Sequence[nn.Module],
        forward: _Forward,
        noise: float | None,
        with_gradients: bool = True,
    ) -> _Run:
        device = self._parts.device
        padding, log = _Padding(noise, device), _Log(device, has_padding=noise is not None)
        run = forward(padding)
        with (
            stand_ins.restoring(modules, device) as buffers,
            stand_ins.aliased(modules) as aliases,
            log.intercepting(),
        ):
            loss, output = run()
        found = {"the outputs": _batch.tensors_in(_batch.walk(output)), "a buffer": buffers}
        if loss is not None and loss.requires_grad and with_gradients:
            with stand_ins.as_in_backward(device), _Log(device, noise is not None).operators():
                inputs = [*(leaf for leaf, _ in padding.leaves), *aliases.values()]
                grads = torch.autograd.grad(loss.sum(), inputs, materialize_grads=True)
            pairs = list(zip(padding.leaves, grads, strict=False))
            found["the loss"] = [
                loss,
                *(
                    grad[rows:].nan_to_num().count_nonzero()
                    for (_, rows), grad in pairs
                    if grad.dim()
                ),
            ]
            # Keeping the rows themselves would double the step's memory.
            found["the embeddings' gradients"] = [
                grad[:rows].norm(dim=-1) for (_, rows), grad in pairs if grad.dim()
            ]
            # Compared as one tensor, since a gradient that should be zero is all rounding error.
            dense = [grad.flatten() for grad in grads[len(pairs) :]]
            found["the dense gradients"] = [torch.cat(dense)] if dense else []
        return _Run({name: [each.detach() for each in found[name]] for name in found}, log)


def _prepare_processor(
    module: nn.Module, features: Any, padding: _Padding
) -> Callable[[], tuple[Tensor | None, object]]:
    is_keyed = isinstance(features, KeyedJaggedTensor)
    features = padding.keyed(features) if is_keyed else padding.jagged(features, pads=True)
    return functools.partial(_process, module, features)


def _process(module: nn.Module, features: Any) -> tuple[Tensor | None, object]:
    """Call a feature processor, and return a loss and the real part of its result."""
    result = process_padded(module.forward, features)
    if isinstance(result, KeyedJaggedTensor):
        result = PaddedKJT.adopt(result).packed()
    count, weights = int(result.lengths().sum()), result.weights_or_none()
    if weights is None:
        return None, (result.lengths(), result.values()[:count])
    factors = torch.arange(count, device=weights.device).sin()
    return weights[:count] * factors, (result.lengths(), result.values()[:count], weights[:count])


def _are_close(found: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> bool:
    if found.shape != expected.shape or torch.equal(found, expected):
        return found.shape == expected.shape
    if not found.is_floating_point():
        return False
    kind = found.device.type
    dtype = (
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype or found.dtype
    )
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    error = (found - expected).masked_fill_(is_same, 0)
    limit = _TOLERANCE[dtype] * _finite_norm(expected)
    return bool(error.isfinite().all() and _finite_norm(error) <= limit)


def _finite_norm(tensor: Tensor) -> Tensor:
    """Return the float64 norm of the finite values. It works in pieces, to need little memory."""
    pieces = tensor.flatten().split(_PIECE)
    return torch.stack([piece.double().nan_to_num(0, 0, 0).norm() for piece in pieces]).norm()
