"""Checking that a sequence model gives the same results when its rows are padded."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recsys_pipeline import _batch
from recsys_pipeline._compat import nn_modules, torch_core
from recsys_pipeline._graphs.embeddings import ResultForm
from recsys_pipeline._graphs.recording import Uncapturable
from recsys_pipeline._graphs.standing_in import StaticBatch, aliased, as_in_backward
from recsys_pipeline._model import split_result
from recsys_pipeline._overlap.prefetch import Call, Prefetch

_CHANGES = "padding the sequences' rows changes"
# Relative to the whole of a result. Other shapes get other kernels, which round differently.
_TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-6, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_ROW_SCALE = 0.1


class PaddingCheck:
    """Runs the dense model on made-up embeddings, and leaves it as it was."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        prefetch: Prefetch,
        forms: dict[str, ResultForm | None],
        device: torch.device,
        training: bool,
    ) -> None:
        """The first of `modules` is the root."""
        self._modules, self._prefetch, self._forms = modules, prefetch, forms
        self._device, self._training = device, training
        self._leaves: list[tuple[Tensor, int]] = []  # each with its number of real rows

    def run(self) -> None:
        expected = self._step(None)
        # Noise shows a use of the padding that zeros happen not to change, as in a maximum.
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
        """`noise` is the size of the padding's values, or None for no padding."""
        self._leaves = []
        self._generators = [torch.Generator(self._device).manual_seed(seed) for seed in (0, 1)]
        with self._sparing_the_model() as buffers, aliased(self._modules) as aliases:
            result = StaticBatch(self._prefetch).forward(
                self._modules[0], lambda call: self._look_up(call, noise)
            )
        loss, output = split_result(result, self._training)
        found = {"the outputs": _batch.tensors_in(_batch.walk(output)), "a buffer": buffers}
        if self._training:
            found["the loss"] = [loss]
            found |= self._gradients(loss.sum(), list(aliases.values()), bool(noise))
        return {name: [each.detach() for each in tensors] for name, tensors in found.items()}

    def _gradients(
        self, loss: Tensor, parameters: list[Tensor], has_noise: bool
    ) -> dict[str, list[Tensor]]:
        leaves, self._leaves = self._leaves, []
        with as_in_backward(self._device):
            inputs = [*(leaf for leaf, _ in leaves), *parameters]
            grads = torch.autograd.grad(loss, inputs, materialize_grads=True)
        norms = []  # The rows themselves would take as much memory again as a step does.
        for (_, real), grad in zip(leaves, grads, strict=False):
            if has_noise and grad[real:].any():
                raise Uncapturable(f"{_CHANGES} the loss")
            norms.append(grad[:real].norm(dim=1))
        # As one, since a gradient that should be zero is all rounding error.
        dense = [torch.cat([each.flatten() for each in grads[len(leaves) :]])] if parameters else []
        return {"the embeddings' gradients": norms, "the dense gradients": dense}

    @contextlib.contextmanager
    def _sparing_the_model(self) -> Iterator[list[Tensor]]:
        copies: list[Tensor] = []
        with contextlib.ExitStack() as scope:
            scope.enter_context(
                torch.random.fork_rng([self._device] * (self._device.type != "cpu"))
            )
            scope.callback(torch.clear_autocast_cache)
            for _, buffers in map(nn_modules.tensor_slots, self._modules):
                scope.callback(buffers.update, dict(buffers))
                own = {
                    name: each.detach().clone()
                    for name, each in buffers.items()
                    if each is not None
                }
                buffers.update(own)
                copies += own.values()
            yield copies

    def _look_up(self, call: Call, noise: float | None) -> Any:
        if (form := self._forms[call.name]) is None:
            return None
        ids = self._prefetch.ids_for(call)
        tensors = []
        for part, shape in zip(form.parts, form.shapes(form.count_rows(ids)), strict=True):
            real = shape[0]
            padding = real // 8 + 32 if noise is not None and part.is_by_id else 0
            tensor = torch.zeros(real + padding, *shape[1:], dtype=part.dtype, device=self._device)
            if part.dtype.is_floating_point:
                tensor[:real].normal_(0, _ROW_SCALE, generator=self._generators[0])
                tensor[real:].normal_(0, noise or 0, generator=self._generators[1])
            else:
                jagged = ids[part.feature]
                tensor[:real] = jagged.values() if part.is_by_id else jagged.lengths()
            if part.requires_grad:
                self._leaves.append((tensor.requires_grad_(), real))
            tensors.append(tensor)
        return form.build(tensors)


class _SizeGuard(torch_core.TorchDispatchMode):
    """On a GPU, a wrong `output_size` is an assertion that the process cannot recover from."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        size = kwargs.get("output_size")
        if func is torch.ops.aten.repeat_interleave.Tensor and size not in (None, args[0].sum()):
            raise RuntimeError("repeat_interleave is told to expect the padded number of rows")
        return func(*args, **kwargs)


def _are_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    if [each.shape for each in found] != [each.shape for each in expected]:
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
