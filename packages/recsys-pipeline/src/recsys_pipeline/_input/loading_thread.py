"""`DataLoadingThread`: loads, pins and copies batches in the background."""

import atexit
import contextlib
import functools
import itertools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import torch

from recsys_monitoring import one_time_rank0_logger
from recsys_pipeline._batch import StagedBatch
from recsys_pipeline._input.reader import Read, Reader
from recsys_pipeline._input.transfer import Transfer, resolve_device

Batch = TypeVar("Batch")

# How long a stop waits for a `next` or a copy that is under way.
_GRACE_SECONDS = 1.0
# How long a pause waits. An iterator that takes longer is waiting for data, not using the GPU.
_PAUSE_SECONDS = 10.0

_serial_numbers = itertools.count()
_running: "weakref.WeakSet[DataLoadingThread]" = weakref.WeakSet()


@functools.cache
def _stop_all_at_exit() -> None:
    # A daemon thread that is inside torch when the interpreter exits aborts the process.
    atexit.register(_stop_all)


def _stop_all() -> None:
    threads = list(_running)
    for thread in threads:
        thread.stop()
    for thread in threads:
        thread.join()


@contextlib.contextmanager
def loaders_paused() -> Iterator[None]:
    """Pause all loading threads, since none may draw GPU random numbers during a capture."""
    with contextlib.ExitStack() as paused:
        # Newest first, since a loader may be reading from an older one.
        for thread in sorted(_running, key=lambda thread: -thread._serial_number):
            if thread._loading.acquire(timeout=_PAUSE_SECONDS):
                paused.callback(thread._loading.release)
        yield


class DataLoadingThread(threading.Thread, Generic[Batch]):
    """Loads batches, pins them and copies them to `device`, at most `queue_size` ahead.

    Iterate over it, or call `get_next_batch`. It starts on first use if `start` was not called.
    An exception in the iterator or in `batch.to` is raised after the batches that preceded it.
    As a context manager, it stops and joins the thread on exit.

    Args:
        device: The CPU or CUDA device that batches are copied to.
        dataloader_iter: A loader or an iterator of batches.
        to_device_non_blocking: Pin the batches, and copy them asynchronously.
        memcpy_stream_priority: The priority of the copy stream, unless `memcpy_stream` is given.
        memcpy_stream: The CUDA stream to copy on. By default, a new one.
        queue_size: The most batches that may wait to be taken.

    Raises:
        ValueError: If `queue_size` is not positive, `device` is unusable, or `memcpy_stream` is on
            another device.
    """

    def __init__(
        self,
        device: torch.device | str,
        dataloader_iter: Iterable[Batch],
        to_device_non_blocking: bool = True,
        memcpy_stream_priority: int = 0,
        memcpy_stream: torch.cuda.Stream | None = None,
        *,
        queue_size: int = 2,
    ) -> None:
        if not isinstance(queue_size, int) or queue_size < 1:
            raise ValueError(f"queue_size must be a positive integer, not {queue_size!r}")
        super().__init__(name=type(self).__name__, daemon=True)
        self._device = resolve_device(device)
        iterator = iter(dataloader_iter)
        # If this thread is wrapped, an outer `Reader` searches its attributes for loaders. It must
        # find our reader, but not the iterator, which is advancing on another thread.
        self._reader = Reader(iterator, dataloader_iter)
        self._start_reading = functools.partial(self._reader.start, iterator)
        self._read = functools.partial(self._reader.read, iterator)
        stream, origin, priority = None, "none", memcpy_stream_priority
        if memcpy_stream is not None:
            origin, priority = "given", getattr(memcpy_stream, "priority", priority)
        if self._device.type == "cuda" and memcpy_stream is None:
            stream, origin = torch.cuda.Stream(self._device, priority=priority), "made"
        elif self._device.type == "cuda" and memcpy_stream is not None:
            if memcpy_stream.device != self._device:
                raise ValueError(f"memcpy_stream is on {memcpy_stream.device}, not {self._device}")
            stream = memcpy_stream
        self._transfer = Transfer(self._device, stream, None, to_device_non_blocking)
        self._queue_size = queue_size
        self._queue: deque[Read] = deque()
        self._end: Read | None = None
        self._changed = threading.Condition()
        self._loading, self._serial_number = threading.Lock(), next(_serial_numbers)
        self._launched = self._stopping = self._loaded_all = self._ended = False
        self._logger_name = f"recsys_pipeline.{type(self).__name__}"
        one_time_rank0_logger(self._logger_name).info(
            "%s: device=%s, non_blocking=%s, stream_priority=%s, stream=%s, queue_size=%d",
            type(self).__name__,
            self._device,
            to_device_non_blocking,
            priority,
            origin,
            queue_size,
        )

    def start(self) -> None:
        """Start loading, unless the thread has been started or stopped already."""
        with self._changed:
            if self._launched or self._stopping:
                return
            self._launched = True
            self._start_reading()
            _stop_all_at_exit()
            _running.add(self)
            super().start()

    def run(self) -> None:
        """Load until the data ends or `stop` is called. `start` calls this on the new thread."""
        # Nothing can interrupt an iterator that blocks. So it runs on a second thread, which a
        # stop can leave behind.
        worker = threading.Thread(target=self._load, name=f"{self.name}-worker", daemon=True)
        worker.start()
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._loaded_all)
        worker.join(_GRACE_SECONDS)
        _running.discard(self)
        one_time_rank0_logger(self._logger_name).info("%s stopped", type(self).__name__)
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _load(self) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            while self._wait_for_capacity():
                with self._loading:
                    self._transfer.wait_for_last_copy()
                    read = self._read(self._stage)
                if not isinstance(read.item, StagedBatch):
                    self._end = read
                    break
                self._put(read)
                del read
        except BaseException as error:
            self._end = Read(error, lambda: None)
        with self._changed:
            self._loaded_all = True
            self._changed.notify_all()

    def _stage(self, batch: object) -> StagedBatch:
        if self._stopping:  # Python may be exiting, and a thread inside torch would abort that.
            raise RuntimeError("the thread was stopped")
        return self._transfer.stage(batch)

    def _is_full(self) -> bool:
        return len(self._queue) >= self._queue_size

    def _wait_for_capacity(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or not self._is_full())
            return not self._stopping

    def _put(self, read: Read) -> None:
        with self._changed:
            if not self._stopping:
                self._queue.append(read)
                self._changed.notify_all()

    def _next_read(self) -> Read:
        self.start()
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopping or self._loaded_all)
            if self._queue:
                self._changed.notify_all()
                return self._queue.popleft()
            end, self._end = self._end, None
            return Read(StopIteration(), lambda: None) if end is None or self._stopping else end

    def __iter__(self) -> "DataLoadingThread[Batch]":
        return self

    def __next__(self) -> Batch:
        return self._next_read().use(self._device)

    def get_next_batch(self, none_throws: bool = False) -> Batch | None:
        """Wait for the next batch, and return it ready for the current stream.

        At the end of the data, return None, or with `none_throws` raise `StopIteration`.
        """
        return next(self) if none_throws else next(self, None)

    def stop(self) -> None:
        """Stop loading and drop the queued batches. It does not block."""
        with self._changed:
            self._stopping = True
            self._queue.clear()
            self._changed.notify_all()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread to end, which after `stop` takes at most a second.

        `timeout` is the most seconds to wait. Without one, it also returns, with a warning, when
        the queue is full and nothing takes from it.
        """
        if not self._launched:
            return
        while timeout is None and not self._ended:
            with self._changed:
                if not self._changed.wait(_GRACE_SECONDS) and self._is_full():
                    logging.getLogger(self._logger_name).warning(
                        "%s is still running, as nothing takes its batches: call stop() first",
                        type(self).__name__,
                    )
                    return
        super().join(timeout)

    def __enter__(self) -> "DataLoadingThread[Batch]":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self.join()
