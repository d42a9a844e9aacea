import itertools
import logging
import threading

import pytest
import torch

from recsys_pipeline import DataLoadingThread
from recsys_pipeline._input import loading_thread
from testkit.logs import logged

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(loading_thread, "_GRACE_SECONDS", 0.1)


def numbered(count=None):
    return (torch.tensor([number]) for number in itertools.islice(itertools.count(), count))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_arrive_in_order_on_the_device(device):
    shared = torch.zeros(2**18)
    with DataLoadingThread(device, (shared.fill_(number) for number in range(20))) as loader:
        found = [(batch.device.type, batch.min(), batch.max()) for batch in loader]
        assert loader.get_next_batch() is None
        with pytest.raises(StopIteration):
            loader.get_next_batch(none_throws=True)
    assert found == [(device, number, number) for number in range(20)]
    assert not loader.is_alive()


def test_the_queue_is_bounded_and_joining_it_full_returns():
    read = []
    loader = DataLoadingThread("cpu", (read.append(n) or n for n in numbered()), queue_size=3)
    assert next(loader) == 0
    with logged() as records:
        loader.join()
    assert "call stop() first" in records[-1].getMessage()
    assert len(read) == 4
    loader.stop()
    loader.join()
    assert not loader.is_alive()
    assert loader.get_next_batch() is None


class Unmovable:
    def __init__(self, error):
        self.error = error

    def to(self, device, non_blocking):
        raise self.error


def failing_iterator():
    yield from numbered(2)
    raise OSError("bad shard")


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (failing_iterator, OSError, "bad shard"),
        (
            lambda: [*numbered(2), Unmovable(ValueError("out of memory"))],
            ValueError,
            "out of memory",
        ),
        (lambda: [*numbered(2), Unmovable(StopIteration())], RuntimeError, "raised StopIteration"),
    ],
)
def test_an_error_reaches_the_caller_after_the_good_batches(batches, error, message):
    loader = DataLoadingThread("cpu", batches())
    assert [next(loader), loader.get_next_batch()] == [0, 1]
    with pytest.raises(error, match=message):
        loader.get_next_batch()
    loader.join()
    assert not loader.is_alive()


def test_stopping_returns_while_the_iterator_blocks():
    entered, release, got = threading.Event(), threading.Event(), []

    def blocking():
        entered.set()
        release.wait()
        yield torch.ones(1)

    loader = DataLoadingThread("cpu", blocking())
    consumer = threading.Thread(target=lambda: got.append(loader.get_next_batch()))
    consumer.start()
    entered.wait()
    loader.stop()
    loader.join()
    consumer.join()
    release.set()
    assert got == [None]
    assert not loader.is_alive()


def test_stopping_before_the_start():
    loader = DataLoadingThread("cpu", numbered())
    loader.stop()
    loader.join()
    assert list(loader) == []


@pytest.mark.parametrize("rank", [0, 1])
def test_rank_0_logs_once_under_the_subclass_name(monkeypatch, rank):
    monkeypatch.setenv("RANK", str(rank))
    name = f"LoaderOfRank{rank}"
    subclass = type(name, (DataLoadingThread,), {})
    with logged(level=logging.INFO) as records:
        for _ in range(2):
            with subclass("cpu", numbered(), False, -1):
                pass
    expected = [
        f"{name}: device=cpu, non_blocking=False, stream_priority=-1, stream=none, queue_size=2",
        f"{name} stopped",
    ]
    assert [record.getMessage() for record in records] == ([] if rank else expected)


@pytest.mark.gpu
@pytest.mark.parametrize("origin", ["given", "made"])
def test_the_log_says_where_the_stream_came_from(origin):
    stream = torch.cuda.Stream(priority=-1) if origin == "given" else None
    with logged() as records:
        type(origin, (DataLoadingThread,), {})("cuda", [], True, -1, stream)
    assert f"stream_priority=-1, stream={origin}" in records[0].getMessage()


def test_a_bad_queue_size():
    with pytest.raises(ValueError, match="queue_size"):
        DataLoadingThread("cpu", [], queue_size=0)
