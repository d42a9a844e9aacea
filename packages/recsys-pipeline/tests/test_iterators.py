"""Each pass gets its own batches, whatever kind of iterator gives them."""

import gc
import io
import itertools
import logging
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes

from testkit.logs import logged

from .kit import echoing, numbered, numbers, steps_of


def test_an_iterator_resumes_where_a_loop_left_it():
    pipeline, iterator = echoing(), iter(numbered(9))
    for output in pipeline.train(iterator):
        if output[0] == 2:
            break
    assert numbers([pipeline.progress(iterator)]) == [3]
    assert numbers(pipeline.remaining(iterator)) == [4, 5, 6, 7, 8]


def test_reset_drops_what_was_read_ahead():
    pipeline, iterator = echoing(), iter(numbered(9))
    pipeline.progress(iterator)
    pipeline.reset()
    assert numbers(pipeline.train(iterator)) == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("taken", [1, 3])
def test_a_persistent_loader_starts_again_from_its_first_batch(taken):
    loader = DataLoader(numbered(4), None, num_workers=1, persistent_workers=True)
    pipeline, iterator = echoing(), iter(loader)
    for _ in range(taken):
        pipeline.progress(iterator)
    iterator = iter(loader)
    assert numbers(steps_of(pipeline, iterator)) == [0, 1, 2, 3]


def test_an_abandoned_iterator_is_freed_with_its_batches():
    staged = []

    class Watched(list):
        def to(self, device):
            staged.append(weakref.ref(moved := Watched()))
            return moved

    pipeline, iterator = echoing(), (Watched() for _ in range(9))
    pipeline.progress(iterator)
    reference = weakref.ref(iterator)
    del iterator
    list(pipeline.train(numbered(2)))
    assert reference() is None
    assert [batch() for batch in staged] == [None] * 3


def test_an_abandoned_iterators_workers_end():
    pipeline, iterator = echoing(), iter(DataLoader(numbered(9), None, num_workers=1))
    pipeline.progress(iterator)
    list(pipeline.evaluate(numbered(2)))
    (worker,) = iterator._workers
    del iterator
    assert not worker.is_alive()


def test_many_unfinished_built_in_iterators_lose_nothing(monkeypatch):
    monkeypatch.setattr("recsys_pipeline._input.batch_queue.one_time_logger", logging.getLogger)
    pipeline, iterators = echoing(), [map(torch.clone, numbered(4)) for _ in range(10)]
    with logged(level=logging.WARNING) as records:
        for number in range(4):
            assert numbers(map(pipeline.progress, iterators)) == [number] * 10
    assert "call reset() to free them" in records[0].getMessage()


class Mapped:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return map(torch.clone, self.make())


RELEASES = {
    "end": lambda pipeline, loader: list(pipeline.train(iter(loader))),
    "last batch": lambda pipeline, loader: list(map(pipeline.progress, [iter(loader)] * 9)),
    "limit": lambda pipeline, loader: list(pipeline.train(iter(loader), limit=1)),
    "reset": lambda pipeline, loader: (pipeline.progress(iter(loader)), pipeline.reset()),
    "made by the pipeline": lambda pipeline, loader: next(pipeline.train(loader)),
}


@pytest.mark.parametrize("release", RELEASES)
def test_a_built_in_iterator_is_freed_once_no_batch_is_kept_for_it(release):
    pipeline, references = echoing(), []

    def make():
        references.append(weakref.ref(inner := (batch for batch in numbered(9))))
        return inner

    RELEASES[release](pipeline, Mapped(make))
    list(pipeline.train(numbered(1)))
    assert references[0]() is None


class Counting:
    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 5:
            raise StopIteration
        self.at += 1
        return torch.tensor([self.at - 1])


class Popping:
    __slots__ = ("left", "passes")

    def __iter__(self):
        self.left, self.passes = numbered(5), getattr(self, "passes", 0) + 1
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


class Wrapping:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        self.inner = iter(self.make())
        return self

    def __next__(self):
        return next(self.inner)


class Seeking:
    def __init__(self):
        self.file, self.ever_read = io.TextIOWrapper(io.BytesIO(b"0\n1\n2\n3\n4\n")), 0

    def __iter__(self):
        self.file.seek(0)
        return self

    def __next__(self):
        self.ever_read += 1
        return torch.tensor([int(next(self.file))])


def hiding():
    """Its position is in a closure, as it might be in C++."""
    source = Counting()

    class Hiding:
        __slots__ = ()

        def __iter__(self):
            iter(source)
            return self

        def __next__(self):
            return next(source)

    return Hiding()


class Reusing:
    """It rewinds the one iterator that it returns."""

    def __init__(self):
        self.iterator = type("Bare", (Counting,), {"__iter__": lambda self: self})()

    def __iter__(self):
        self.iterator.at = 0
        return self.iterator


class Passing:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def around(inner):
    return Wrapping(lambda: inner)


REWINDING = {
    "counter": Counting,
    "hidden": hiding,
    "reused": Reusing,
    "nodes": lambda: nodes.Loader(nodes.IterableWrapper(numbered(5))),
    "list": Popping,
    "generator": lambda: Wrapping(lambda: (batch for batch in numbered(5))),
    "nested": lambda: around(Counting()),
    "file": Seeking,
}


@pytest.mark.parametrize("form", ["train", "progress"])
@pytest.mark.parametrize("kind", REWINDING)
def test_a_loader_that_rewinds_itself_starts_each_pass_afresh(kind, form):
    pipeline, loader = echoing(), REWINDING[kind]()
    for taken in (9, 9, 1, 9, 3, 4, 5, 9):
        outputs = pipeline.train(loader) if form == "train" else steps_of(pipeline, iter(loader))
        assert numbers(itertools.islice(outputs, taken)) == [*range(min(taken, 5))]


class Resetting(Counting):
    at = 0

    def __iter__(self):
        return self

    def reset(self):
        self.at = 0


@pytest.mark.parametrize("make", [Resetting, lambda: nodes.IterableWrapper(numbered(5))])
def test_a_loader_that_is_rewound_by_reset(make):
    pipeline, loader = echoing(), make()
    assert numbers(itertools.islice(pipeline.train(loader), 1)) == [0]
    assert numbers(itertools.islice(pipeline.train(loader), 1)) == [1]
    loader.reset()
    outputs = pipeline.train(loader)
    assert numbers(itertools.islice(outputs, 2)) == [0, 1]
    loader.reset()
    assert numbers(outputs) == [0, 1, 2, 3, 4]


class Slicing:
    """It spreads one stream over its passes, five batches in each."""

    inner = None

    def stream(self):
        self.inner = self.inner or iter(numbered(9))
        return self.inner

    def __iter__(self):
        return itertools.islice(self.stream(), 5)


class Yielding(Slicing):
    def __iter__(self):
        yield from super().__iter__()


class Sharing(Slicing):
    __iter__ = Slicing.stream


class Lazy(Slicing):
    def __iter__(self):
        self.stream()
        return self

    def __next__(self):
        return next(self.inner)


@pytest.mark.parametrize("kind", [Slicing, Yielding, Sharing, Lazy])
def test_a_loader_whose_iter_does_not_rewind_loses_nothing(kind):
    pipeline, loader = echoing(), kind()
    passes = [numbers(itertools.islice(pipeline.train(loader), 3)) for _ in range(3)]
    assert passes == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


@pytest.mark.parametrize(
    ("wrap", "ahead"),
    [
        (lambda batches: batches, 2),
        (lambda batches: map(torch.clone, batches), 2),
        (lambda batches: DataLoader(IterableWrapper(batches, False), None), 2),
        (lambda batches: nodes.Loader(nodes.IterableWrapper(batches)), 2),
        (lambda batches: Passing(DataLoader(IterableWrapper(batches, False), None)), 2),
        (around, 0),
        (lambda batches: (batch for batch in around(batches)), 2),
    ],
    ids=[
        "generator",
        "map",
        "DataLoader",
        "nodes",
        "yield from",
        "unknown",
        "unknown in a generator",
    ],
)
def test_only_iterators_whose_rewind_would_show_are_read_ahead(wrap, ahead):
    read = []
    outputs = echoing().train(wrap(read.append(batch) or batch for batch in numbered(9)))
    assert numbers(itertools.islice(outputs, 3)) == [0, 1, 2]
    assert len(read) == 3 + ahead


def test_the_rest_of_a_rewinding_loader_does_not_rewind_it():
    pipeline, loader = echoing(), iter(Counting())
    pipeline.progress(loader)
    assert numbers(pipeline.remaining(loader)) == [1, 2, 3, 4]


def test_an_abandoned_loader_that_rewinds_is_freed_and_a_kept_one_is_not():
    pipeline, kept, abandoned = echoing(), iter(Counting()), iter(Counting())
    pipeline.progress(kept)
    pipeline.progress(abandoned)
    reference = weakref.ref(abandoned)
    del abandoned
    list(pipeline.train(numbered(2)))
    gc.collect()
    assert reference() is None
    assert numbers(steps_of(pipeline, kept)) == [1, 2, 3, 4]


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_a_limit_reads_no_batch_past_it(method):
    pipeline, iterator = echoing(), iter(numbered(9))
    run = getattr(pipeline, method)
    assert numbers(run(iterator, limit=0)) == []
    assert numbers(run(iterator, limit=np.int64(3))) == [0, 1, 2]
    assert numbers([next(iterator)]) == [3]
    assert numbers(run(iterator, limit=50)) == [4, 5, 6, 7, 8]
    assert pipeline.leftover is None


def test_a_limit_counts_across_another_pass():
    pipeline, seen = echoing(), []
    for output in pipeline.train(numbered(9), limit=4):
        seen += [output, *pipeline.evaluate(numbered(9), limit=1)]
    assert numbers(seen) == [0, 0, 1, 0, 2, 0, 3, 0]


@pytest.mark.parametrize("limit", [-1, 2.0, "3", True])
def test_a_bad_limit_is_refused_at_once(limit):
    with pytest.raises(ValueError, match="limit must be"):
        echoing().evaluate([], limit=limit)
