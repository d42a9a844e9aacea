"""The training loop: passes over the caller's iterators."""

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
from recsys_pipeline._batch import batch_nbytes
from recsys_pipeline._compat import stock_pipeline
from recsys_pipeline._input.buffers import BufferPool
from recsys_pipeline._input.feed import Feed, Leftover, Position
from recsys_pipeline._input.source import Source, Sources
from recsys_pipeline._input.transfer import Transfer, resolve_device
from recsys_pipeline._overlap.contents import tracking_versions
from recsys_pipeline._report import Report
from recsys_pipeline._step import StepRunner
from recsys_pipeline._streams import side_stream

_END = object()


class TrainPipeline:
    """Trains and evaluates `model`, overlapping the copy, the id all-to-all and compute.

    `model(batch)` returns `(loss, output)`. Results equal a plain loop's. Every rank makes the
    same calls in the same order, but may have a different number of batches.

    Args:
        model: Sharded or not. It is left unchanged between steps.
        optimizer: May be None when there is nothing to step.
        device: Where batches go.
        execute_all_batches: Taken for `TrainPipelineSparseDist`'s sake. Every batch runs before
            its iterator ends, even if this is False.
        custom_model_fwd: Called as `custom_model_fwd(batch)` in place of `model(batch)`.
        cuda_graphs: Replay each step, or as much of it as possible, from a CUDA graph.
        pad_sequences: Let a graph pad an `EmbeddingCollection`'s rows, if that changes no result.
        autocast: The dtype to autocast the forward to. Under float16 the loss is scaled, and an
            update whose gradients overflow is skipped.
        max_grad_norm: Clip the replicated parameters' gradients to this total norm.
        clip_tables: Let that norm cover the sharded tables' gradients, and clip them too.
        accumulate: Average this many batches into one update. Like `clip_tables`, it needs the
            fused tables on `recsys_kernels.accelerate`.
        id_transforms: Submodules, or their names, that compute ids from the batch alone. They
            run a step early, so that the sharded modules they feed are overlapped too.
        inplace_copy: Copy batches into reused buffers.
        replica_sync: An object whose `maybe_sync()` is called after each optimizer step. By
            default that is the model, if it has the method.
        sync_interval: Steps between calls of a stock `DMPCollection`'s `sync()`; None for never.
        process_group: The ranks that step together. By default, the model's.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device | str,
        execute_all_batches: bool = True,
        *,
        custom_model_fwd: Callable[[Any], Any] | None = None,
        cuda_graphs: bool = False,
        pad_sequences: bool = False,
        autocast: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        clip_tables: bool = False,
        accumulate: int = 1,
        id_transforms: Sequence[nn.Module | str] = (),
        inplace_copy: bool = True,
        replica_sync: Any = None,
        sync_interval: int | None = 1,
        process_group: dist.ProcessGroup | None = None,
        **refused: Any,
    ) -> None:
        stock_pipeline.refuse_options(refused)
        stock_pipeline.refuse_hooks(self)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        if optimizer is not None and not callable(getattr(optimizer, "step", None)):
            raise TypeError(f"optimizer must be an optimizer or None, not {optimizer!r}")
        if custom_model_fwd is not None and not callable(custom_model_fwd):
            raise TypeError(f"custom_model_fwd must be callable, not {custom_model_fwd!r}")
        if autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast must be torch.bfloat16 or torch.float16, not {autocast!r}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}")
        if clip_tables and max_grad_norm is None:
            raise ValueError("clip_tables needs a max_grad_norm")
        accumulate = _checked_batches("accumulate", accumulate, least=1)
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
            pad_sequences=pad_sequences,
            autocast=autocast,
            max_grad_norm=max_grad_norm,
            clip_tables=bool(clip_tables),
            accumulate=accumulate,
        )
        self._copy_stream = side_stream(self._device)
        self._pool = BufferPool(self._device) if inplace_copy else None
        self._transfer = Transfer(self._device, self._copy_stream, self._pool)
        self._sources = Sources()
        self._feed: Feed | None = None
        self._feed_owner: object = None
        self._leftover: Leftover | None = None
        self._has_logged_size = self._is_stepping = False

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Run the iterator's next batch and return its output, or raise StopIteration.

        It trains if `model.training`, and otherwise evaluates without gradients.
        """
        source = self._sources.of_iterator(dataloader_iter)
        output = self._next_output(source, source, None, self._model.training)
        if output is _END:
            raise StopIteration
        return output

    def train(self, batches: Iterable[Any], *, limit: int | None = None) -> Iterator[Any]:
        """Train on each batch and yield its output, until a rank runs out or reaches `limit`."""
        limit = _checked_limit(limit)
        return self._outputs(self._sources.of_iterable(batches), limit, training=True)

    def evaluate(self, batches: Iterable[Any], *, limit: int | None = None) -> Iterator[Any]:
        """Yield the output of each of this rank's batches, up to `limit`, in evaluation mode.

        Unlike leaving the loop early, `limit` is safe when some ranks have fewer batches.
        """
        limit = _checked_limit(limit)
        return self._outputs(self._sources.of_iterable(batches), limit, training=False)

    def finish_group(self) -> None:
        """Update now with the batches accumulated so far, if any. Call it on every rank."""
        self._require_no_step()
        self._steps.finish_group()

    @property
    def leftover(self) -> Leftover | None:
        """What the last finished training pass left unused, or None if it used every batch."""
        return self._leftover

    @property
    def scaler(self) -> torch.amp.GradScaler:
        """Scales the loss under float16 autocast. Checkpoint it with the optimizer."""
        return self._steps.scaler

    def report(self) -> Report:
        """What the latest pass overlaps and captures, and why not the rest."""
        return self._steps.report()

    def remaining(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """The batches read ahead from `iterator` and not run, then the rest of it.

        Call it on every rank, to go on with an iterator outside this pipeline.
        """
        self._close_feed()
        return self._sources.of_iterator(iterator).remaining(self._device)

    def reset(self) -> None:
        """Drop the batches read ahead, the buffers and the graphs. Call it on every rank."""
        self._close_feed()
        self._sources.clear()
        if self._pool is not None:
            self._pool.clear()
        self._steps.drop_graphs()

    def _outputs(self, source: Source, limit: int | None, training: bool) -> Iterator[Any]:
        owner = object()
        try:
            while True:
                # In a list, so that this frame does not keep the output alive once it is yielded.
                output = [self._next_output_in_mode(source, owner, limit, training)]
                if output[0] is _END:
                    return
                limit = limit and limit - 1
                yield output.pop()
        finally:
            if self._feed_owner is owner:
                self._close_feed()
            self._sources.drop_abandoned()

    def _next_output_in_mode(
        self, source: Source, owner: object, limit: int | None, training: bool
    ) -> Any:
        if training:
            if not self._model.training:
                self._model.train()
            return self._next_output(source, owner, limit, training)
        # Set per step: a loop that is left early must not leave the model in evaluation mode.
        with _model.evaluating(self._model, self._modules):
            return self._next_output(source, owner, limit, training)

    def _next_output(self, source: Source, owner: object, limit: int | None, training: bool) -> Any:
        self._require_no_step()
        if training and not torch.is_grad_enabled():
            raise RuntimeError("cannot train with gradients disabled: did you mean to evaluate?")
        feed = self._feed_for(source, owner, limit)
        compute = None if self._copy_stream is None else torch.cuda.current_stream(self._device)
        self._is_stepping = True
        try:
            while (position := self._advance(feed, training, compute)) is not None:
                self._log_first_size(position)
                output = self._steps.run(feed, position, training, compute)
                if compute is None:
                    with tracking_versions():
                        feed.finish_sending()
                if position.is_real:
                    return output
            return _END
        finally:
            self._is_stepping = False

    def _require_no_step(self) -> None:
        if self._is_stepping:
            raise RuntimeError("this pipeline is in the middle of a step; use a second one here")

    def _feed_for(self, source: Source, owner: object, limit: int | None) -> Feed:
        if self._feed is None or self._feed_owner is not owner or source.reader.was_rewound():
            self._close_feed()
            self._sources.drop_abandoned()
            stock_pipeline.refuse_hooks(self)  # those set on the instance since it was made
            agreement = agreement_among(self._group)
            self._feed = Feed(source, limit, self._transfer, agreement, self._device)
            self._feed_owner = owner
        return self._feed

    def _close_feed(self) -> None:
        feed, self._feed, self._feed_owner = self._feed, None, None
        if feed is not None:
            feed.close()
            self._steps.end_feed()

    def _advance(
        self, feed: Feed, training: bool, compute: torch.cuda.Stream | None
    ) -> Position | None:
        position = None
        try:
            with tracking_versions():
                position = feed.advance(training)
        finally:
            if position is None:
                self._close_feed()
        if position is None and training:
            self._leftover = feed.leftover
            self._steps.finish_group()  # One that an earlier loop left, or whose last batch failed.
        # Only now, so that a batch read on demand is copied while the step before it computes.
        if self._pool is not None:
            self._pool.reclaim()
            if self._copy_stream is not None and compute is not None:
                # Whatever read the reclaimed buffers is already queued on the compute stream.
                self._copy_stream.wait_stream(compute)
        return position

    def _log_first_size(self, position: Position) -> None:
        if not self._has_logged_size and self._pool is not None:
            self._has_logged_size = True
            logger = one_time_logger("recsys_pipeline")
            if logger.isEnabledFor(logging.INFO):
                size = LazyStr(lambda: format_size(batch_nbytes(position.staged.batch)))
                logger.info("Copying batches in place to %s; the first is %s", self._device, size)


def _checked_limit(limit: Any) -> int | None:
    return None if limit is None else _checked_batches("limit", limit, least=0)


def _checked_batches(name: str, count: Any, least: int) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < least:
        raise ValueError(f"{name} must be a number of batches, {least} or more, not {count!r}")
    return operator.index(count)
