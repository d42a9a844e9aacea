"""`TrainPipeline`: training and evaluation passes over the caller's iterators."""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from recsys_monitoring import LazyStr, format_size, one_time_logger
from recsys_pipeline import _model
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._batch import batch_nbytes, side_stream
from recsys_pipeline._common.contracts import ReplicaSync
from recsys_pipeline._compat import stock_pipeline, torch_core
from recsys_pipeline._input.batch_queue import BatchQueue, Leftover, QueueEntry, Source, Sources
from recsys_pipeline._input.transfer import Buffers, Transfer, resolve_device
from recsys_pipeline._overlap.mutation import tracking_versions
from recsys_pipeline._step import Report, StepRunner

_END = object()


class TrainPipeline:
    """Trains and evaluates a model, overlapping the copy to the device, input dist and compute.

    `model(batch)` must return `(loss, output)`. The results equal a plain loop's. Every rank must
    make the same calls in the same order, but may have a different number of batches.

    Args:
        model: A sharded or unsharded model. It is left unchanged between steps.
        optimizer: The optimizer, or None if there is nothing to step.
        device: The CPU or CUDA device that batches are copied to.
        execute_all_batches: Accepted for compatibility with `TrainPipelineSparseDist`. Every batch
            runs before its iterator ends, even if this is False.
        custom_model_fwd: A function that is called instead of `model(batch)`.
        cuda_graphs: Replay each step, or as much of it as possible, from a CUDA graph.
        compile: Compile forward and backward, from the lookups to the loss, with `torch.compile`.
        pad_sequences: Let a graph add zeros to the jagged values that forward sees, such as an
            `EmbeddingCollection`'s output, if a trial shows that this changes no result.
        autocast: The dtype to autocast forward to. Under float16 the loss is scaled, and an update
            whose gradients overflow is skipped.
        max_grad_norm: Clip the replicated parameters' gradients to this total norm.
        clip_tables: Include the sharded tables' gradients in that norm, and clip them too.
        accumulate: Average this many batches into one update. Like `clip_tables`, it needs
            `recsys_kernels.accelerate` for fused tables.
        id_transforms: Submodules, or their names, that compute ids from the batch alone. They
            run a step early, so that the sharded modules they feed are overlapped too.
        inplace_copy: Copy batches into buffers of a steady size, whose memory is reused.
        replica_sync: An object whose `maybe_sync()` is called after each optimizer step. By
            default that is the model, if it has the method.
        sync_interval: Steps between calls of a stock `DMPCollection`'s `sync()`, or None for never.
        process_group: The ranks that step together. By default, the model's.

    Raises:
        TypeError: If an argument has the wrong type, or is an option that only
            `TrainPipelineSparseDist` has, or if a subclass overrides one of that class's hooks.
        ValueError: If a value is out of range, or a table cannot defer its update as `accumulate`
            and `clip_tables` require.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device | str,
        execute_all_batches: bool = True,
        *,
        custom_model_fwd: Callable[[Any], object] | None = None,
        cuda_graphs: bool = False,
        compile: bool = False,
        pad_sequences: bool = True,
        autocast: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        clip_tables: bool = False,
        accumulate: int = 1,
        id_transforms: Sequence[nn.Module | str] = (),
        inplace_copy: bool = True,
        replica_sync: ReplicaSync | None = None,
        sync_interval: int | None = 1,
        process_group: dist.ProcessGroup | None = None,
        **unsupported: object,
    ) -> None:
        stock_pipeline.refuse_options(unsupported)
        stock_pipeline.refuse_hooks(self)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if optimizer is not None and not callable(getattr(optimizer, "step", None)):
            raise TypeError(f"optimizer must be an optimizer or None, not {optimizer!r}")
        if custom_model_fwd is not None and not callable(custom_model_fwd):
            raise TypeError(f"custom_model_fwd must be callable, not {custom_model_fwd!r}")
        if not isinstance(compile, bool):
            raise TypeError(f"compile must be True or False, not {compile!r}")
        if autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast must be torch.bfloat16 or torch.float16, not {autocast!r}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}")
        if clip_tables and max_grad_norm is None:
            raise ValueError("clip_tables needs a max_grad_norm")
        accumulate = _checked_count("accumulate", accumulate, minimum=1)
        if sync_interval is not None and (not isinstance(sync_interval, int) or sync_interval < 1):
            raise ValueError(f"sync_interval must be a positive integer, not {sync_interval!r}")
        if not execute_all_batches:
            one_time_logger("recsys_pipeline").warning(
                "execute_all_batches=False has no effect: an iterator's last batches run before its"
                " StopIteration, not with the next iterator's"
            )
        self._model, self._device = model, resolve_device(device)
        self._group = _model.find_group(model) if process_group is None else process_group
        self._modules = [module for _, module in _model.named_modules(model)]
        self._steps = StepRunner(
            model,
            optimizer,
            self._device,
            self._group,
            syncs=_model.replica_syncs(model, replica_sync, sync_interval),
            id_transforms=_model.find_transforms(model, id_transforms),
            custom_model_fwd=custom_model_fwd,
            cuda_graphs=cuda_graphs,
            compile=compile,
            pad_sequences=pad_sequences,
            autocast=autocast,
            max_grad_norm=max_grad_norm,
            clip_tables=bool(clip_tables),
            accumulate=accumulate,
        )
        self._copy_stream = side_stream(self._device)
        # One event serves every step, since making one costs the host more than recording it.
        self._computed = None if self._copy_stream is None else torch.cuda.Event()
        self._buffers = Buffers(self._device) if inplace_copy else None
        self._transfer = Transfer(self._device, self._copy_stream, self._buffers)
        self._sources = Sources()
        self._queue: BatchQueue | None = None
        self._queue_loop: object = None  # Identifies the loop that `_queue` serves.
        self._leftover: Leftover | None = None
        self._has_logged_size = self._is_stepping = False

    def progress(self, dataloader_iter: Iterator[object]) -> Any:
        """Run the iterator's next batch, and return the model's output.

        It trains if `model.training`, and otherwise evaluates without gradients.

        Args:
            dataloader_iter: An iterator of batches. Pass the same one for each step of a pass.

        Raises:
            StopIteration: At the end of the pass. Training ends when any rank runs out of batches,
                and evaluation when all have.
        """
        source = self._sources.of_iterator(dataloader_iter)
        output = self._next_output(source, source, None, self._model.training)
        if output is _END:
            raise StopIteration
        return output

    def train(self, batches: Iterable[object], *, limit: int | None = None) -> Iterator[Any]:
        """Train on each batch and yield the model's output, until any rank runs out of batches.

        Args:
            batches: A loader, or an iterator, which continues at its first batch that has not run.
            limit: The most batches to read and run.
        """
        limit = _checked_limit(limit)
        return self._outputs(self._sources.of_iterable(batches), limit, training=True)

    def evaluate(self, batches: Iterable[object], *, limit: int | None = None) -> Iterator[Any]:
        """Yield the output for each of this rank's batches, in evaluation mode without gradients.

        Args:
            batches: A loader, or an iterator, which continues at its first batch that has not run.
            limit: The most batches to read and run. Unlike leaving the loop early, it is safe when
                some ranks have fewer batches.
        """
        limit = _checked_limit(limit)
        return self._outputs(self._sources.of_iterable(batches), limit, training=False)

    def finish_group(self) -> None:
        """Update now with the batches accumulated so far, if any. Call it on every rank."""
        self._require_no_step()
        self._steps.finish_group()

    @property
    def leftover(self) -> Leftover | None:
        """The batches that the last finished training pass left unused, or None if it used all."""
        return self._leftover

    @property
    def scaler(self) -> torch.amp.GradScaler:
        """The scaler of the loss under float16 autocast. Checkpoint it with the optimizer."""
        return self._steps.scaler

    def report(self) -> Report:
        """Return what the latest pass overlaps and captures, with a reason for each exception."""
        return self._steps.report()

    def remaining(self, iterator: Iterator[object]) -> Iterator[Any]:
        """Return the batches that were read ahead from `iterator` and not run, then the rest of it.

        Use it to continue with an iterator outside this pipeline. Call it on every rank.
        """
        self._close_queue()
        return self._sources.of_iterator(iterator).remaining(self._device)

    def reset(self) -> None:
        """Drop the batches read ahead, the buffers and the graphs. Call it on every rank."""
        self._close_queue()
        self._sources.clear()
        if self._buffers is not None:
            self._buffers.reset()
        self._steps.drop_graphs()

    def _outputs(self, source: Source, limit: int | None, training: bool) -> Iterator[object]:
        loop = object()
        try:
            while True:
                # In a list, so that this frame does not keep the output alive once it is yielded.
                output = [self._next_output_in_mode(source, loop, limit, training)]
                if output[0] is _END:
                    return
                limit = limit and limit - 1
                yield output.pop()
        finally:
            if self._queue_loop is loop:
                self._close_queue()

    def _next_output_in_mode(
        self, source: Source, loop: object, limit: int | None, training: bool
    ) -> object:
        if training:
            if not self._model.training:
                self._model.train()
            return self._next_output(source, loop, limit, training)
        # The mode is set for each step, so that leaving the loop early does not leave it set.
        with _model.evaluating(self._model, self._modules):
            return self._next_output(source, loop, limit, training)

    def _next_output(
        self, source: Source, loop: object, limit: int | None, training: bool
    ) -> object:
        """Run steps until one has a batch of this rank's own. Return its output, or `_END`."""
        self._require_no_step()
        if training and not torch.is_grad_enabled():
            raise RuntimeError("cannot train with gradients disabled: did you mean to evaluate?")
        queue = self._queue_for(source, loop, limit)
        compute = None if self._copy_stream is None else torch_core.current_stream(self._device)
        self._is_stepping = True
        try:
            while (entry := self._advance(queue, training, compute)) is not None:
                self._log_first_size(entry)
                output = self._steps.run(queue, entry, training, compute)
                if compute is None:
                    with tracking_versions():
                        queue.wait_for_input_dist()
                if entry.has_own_batch:
                    return output
            return _END
        finally:
            self._is_stepping = False

    def _require_no_step(self) -> None:
        if self._is_stepping:
            raise RuntimeError("this pipeline is in the middle of a step; use a second one here")

    def _queue_for(self, source: Source, loop: object, limit: int | None) -> BatchQueue:
        if self._queue is None or self._queue_loop is not loop or source.was_rewound():
            self._close_queue()
            self._sources.drop_stale()
            stock_pipeline.refuse_hooks(self)  # One may have been set on the instance since.
            agreement = agreement_among(self._group)
            self._queue = BatchQueue(source, limit, self._transfer, agreement, self._device)
            self._queue_loop = loop
        return self._queue

    def _close_queue(self) -> None:
        queue, self._queue, self._queue_loop = self._queue, None, None
        if queue is not None:
            queue.close()
            self._sources.pause(queue.source)
            self._steps.after_queue_closed()

    def _advance(
        self, queue: BatchQueue, training: bool, compute: torch.cuda.Stream | None
    ) -> QueueEntry | None:
        entry = None
        try:
            with tracking_versions():
                entry = queue.advance(training)
        finally:
            if entry is None:
                self._close_queue()
        if entry is None and training:
            self._leftover = queue.leftover
            # A group is still open if an earlier loop left it, or if its last batch raised.
            self._steps.finish_group()
        if self._buffers is not None and self._copy_stream is not None and compute is not None:
            # This keeps the host within two steps of the device, and so bounds the buffers in use.
            # It follows the read, so that a batch read on demand is copied during the step before.
            self._copy_stream.wait_event(compute.record_event(self._computed))
        return entry

    def _log_first_size(self, entry: QueueEntry) -> None:
        if not self._has_logged_size and self._buffers is not None:
            self._has_logged_size = True
            logger = one_time_logger("recsys_pipeline")
            if logger.isEnabledFor(logging.INFO):
                size = LazyStr(lambda: format_size(batch_nbytes(entry.staged.batch)))
                logger.info("Copying batches in place to %s; the first is %s", self._device, size)


def _checked_limit(limit: int | None) -> int | None:
    return None if limit is None else _checked_count("limit", limit, minimum=0)


def _checked_count(name: str, count: int, minimum: int) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < minimum:
        raise ValueError(f"{name} must be a number of batches, {minimum} or more, not {count!r}")
    return operator.index(count)
