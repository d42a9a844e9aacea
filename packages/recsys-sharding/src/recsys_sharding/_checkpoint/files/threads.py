"""Works on several files at once. Hashing and writing release Python's global lock."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

THREADS = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `work` of each item, or raise its first error. It runs on the caller's CUDA stream.

    An item is taken only when a thread is free for it. Unlike a `ThreadPoolExecutor`, this works
    while Python exits, as a background save may have to.
    """
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    waiting, taking, threads = enumerate(items), threading.Lock(), []
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def run() -> None:
        try:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            while not errors:
                with taking:
                    if (taken := next(waiting, None)) is None:
                        return
                results[taken[0]] = work(taken[1])
        except BaseException as error:
            errors.append(error)

    with contextlib.suppress(RuntimeError):  # With no more threads, this one does the rest.
        for _ in range(min(THREADS, operator.length_hint(items, THREADS)) - 1):
            (thread := threading.Thread(target=run, name="checkpoint files")).start()
            threads.append(thread)
    run()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(results))]
