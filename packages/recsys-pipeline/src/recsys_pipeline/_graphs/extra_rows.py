"""Checks that a sequence model ignores the rows that `pad_sequences` appends to its embeddings."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from recsys_pipeline import _batch
from recsys_pipeline._compat import nn_modules, torch_core
from recsys_pipeline._graphs.embeddings import ResultSpec
from recsys_pipeline._graphs.recording import Uncapturable
from recsys_pipeline._graphs.stand_ins import StaticBatch, aliased, as_in_backward
from recsys_pipeline._model import split_result
from recsys_pipeline._overlap.prefetch import Call, Prefetch

_CHANGES = "the rows that pad_sequences adds change"
# Relative to a result's norm. Other shapes get other kernels, which round differently.
_TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-6, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_ROW_SCALE = 0.1


class ExtraRowsCheck:
    """Runs the dense model on random embeddings, with and without extra rows, and compares.

    It leaves the model and the random generators as they were.

    Args:
        modules: The dense modules, with the root first.
        prefetch: A batch, with its input dists' results.
        specs: Describes each lookup's result, by the name of its call.
        device: The model's device.
        training: Whether to compare the loss and the gradients too.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        prefetch: Prefetch,
        specs: dict[str, ResultSpec | None],
        device: torch.device,
        training: bool,
    ) -> None:
        self._modules, self._prefetch, self._specs = modules, prefetch, specs
        self._device, self._training = device, training
        self._leaves: list[tuple[Tensor, int]] = []  # each with its number of real rows

    def run(self) -> None:
        """Raise `Uncapturable` if extra rows change any result."""
        expected = self._step(None)
        # Noise reveals a use of the extra rows that zeros happen not to affect, such as a maximum.
        for noise in (0.0, 1.0):
            try:
                with _SizeGuard():
                    found = self._step(noise)
            except RuntimeError as error:
                raise Uncapturable(f"{_CHANGES} a shape: {str(error).splitlines()[0]}") from None
            for name, tensors in expected.items():
                if not _are_close(found[name], tensors):
                    raise Uncapturable(f"{_CHANGES} {name}")

    def _step(self, noise: float | None) -> dict[str, list[Tensor]]:
        """Return one step's results. `noise` scales the extra rows, and None means no such rows."""
        self._leaves = []
        self._generators = [torch.Generator(self._device).manual_seed(seed) for seed in (0, 1)]
        with self._restoring_the_model() as buffers, aliased(self._modules) as aliases:
            result = StaticBatch(self._prefetch).forward(
                self._modules[0], lambda call: self._look_up(call, noise)
            )
        loss, output = split_result(result, self._training)
        found = {"the outputs": _batch.tensors_in(_batch.walk(output)), "a buffer": buffers}
        if self._training:
            found["the loss"] = [loss]
            found |= self._gradients(loss.sum(), list(aliases.values()), bool(noise))
        return {name: [tensor.detach() for tensor in tensors] for name, tensors in found.items()}

    def _gradients(
        self, loss: Tensor, parameters: list[Tensor], has_noise: bool
    ) -> dict[str, list[Tensor]]:
        leaves, self._leaves = self._leaves, []
        with as_in_backward(self._device):
            inputs = [*(leaf for leaf, _ in leaves), *parameters]
            grads = torch.autograd.grad(loss, inputs, materialize_grads=True)
        norms = []  # Keeping the rows themselves would double the step's memory.
        for (_, real), grad in zip(leaves, grads, strict=False):
            if has_noise and grad[real:].any():
                raise Uncapturable(f"{_CHANGES} the loss")
            norms.append(grad[:real].norm(dim=1))
        # Compared as one tensor, since a gradient that should be zero is all rounding error.
        dense = [torch.cat([grad.flatten() for grad in grads[len(leaves) :]])] if parameters else []
        return {"the embeddings' gradients": norms, "the dense gradients": dense}

    @contextlib.contextmanager
    def _restoring_the_model(self) -> Iterator[list[Tensor]]:
        """Give the model copies of its buffers, yield those, and restore it and the generators."""
        copies: list[Tensor] = []
        with contextlib.ExitStack() as scope:
            scope.enter_context(
                torch.random.fork_rng([self._device] * (self._device.type != "cpu"))
            )
            scope.callback(torch.clear_autocast_cache)
            for _, buffers in map(nn_modules.tensor_slots, self._modules):
                scope.callback(buffers.update, dict(buffers))
                own = {
                    name: buffer.detach().clone()
                    for name, buffer in buffers.items()
                    if buffer is not None
                }
                buffers.update(own)
                copies += own.values()
            yield copies

    def _look_up(self, call: Call, noise: float | None) -> object:
        if (spec := self._specs[call.name]) is None:
            return None
        ids = self._prefetch.ids_for(call)
        tensors = []
        for tensor_spec, shape in zip(spec.tensors, spec.shapes(spec.count_rows(ids)), strict=True):
            real = shape[0]
            extra = real // 8 + 32 if noise is not None and tensor_spec.has_row_per_id else 0
            tensor = torch.zeros(
                real + extra, *shape[1:], dtype=tensor_spec.dtype, device=self._device
            )
            if tensor_spec.dtype.is_floating_point:
                tensor[:real].normal_(0, _ROW_SCALE, generator=self._generators[0])
                tensor[real:].normal_(0, noise or 0, generator=self._generators[1])
            else:
                jagged = ids[tensor_spec.feature]
                tensor[:real] = jagged.values() if tensor_spec.has_row_per_id else jagged.lengths()
            if tensor_spec.requires_grad:
                self._leaves.append((tensor.requires_grad_(), real))
            tensors.append(tensor)
        return spec.build(tensors)


class _SizeGuard(torch_core.TorchDispatchMode):
    """Raises for a wrong `output_size`, which on a GPU would be a fatal device assertion."""

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        size = kwargs.get("output_size")
        if func is torch.ops.aten.repeat_interleave.Tensor and size not in (None, args[0].sum()):
            raise RuntimeError("the output_size of repeat_interleave counts the added rows")
        return func(*args, **kwargs)


def _are_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return False
    for ours, theirs in zip(found, expected, strict=True):
        if torch.equal(ours, theirs):
            continue
        if not ours.is_floating_point():
            return False
        kind = ours.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else ours.dtype
        error = (ours - theirs).masked_fill_((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)
        if (
            not error.float().norm()
            <= _TOLERANCE[dtype] * theirs.nan_to_num(0, 0, 0).float().norm()
        ):
            return False
    return True
