"""A loader's `state_dict()` is what it would be in a plain loop, whatever has been read ahead."""

import copy
import itertools
import pickle
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from recsys_pipeline import DataLoadingThread
from testkit.ranks import run_once

from .kit import echoing, numbered, numbers, steps_of

pytestmark = pytest.mark.timeout(120)
COUNT = 6


class Continuing(IterableDataset):
    """Each pass goes on where the last one stopped. Its state is a view of itself."""

    def __init__(self):
        self.left = []

    def __iter__(self):
        self.left = self.left or numbered(COUNT)
        while self.left:
            yield self.left.pop(0)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def shuffled(**options):
    generator = torch.Generator().manual_seed(0)
    return StatefulDataLoader(numbered(COUNT), None, True, generator=generator, **options)


def two_epochs(loader):
    for _ in range(2):
        yield from loader


def through_a_thread(pipeline, batches):
    with DataLoadingThread("cpu", batches) as thread:
        yield from pipeline.train(thread)


def from_a_thread(_pipeline, batches):
    with DataLoadingThread("cpu", batches, queue_size=1) as thread:
        yield from thread


LOADERS = {
    "own": Continuing,
    "torchdata": shuffled,
    "nodes": lambda: nodes.Loader(nodes.IterableWrapper(numbered(COUNT))),
}
WRAPPERS = {
    "itself": lambda loader: loader,
    "iter": iter,
    "map": lambda loader: map(torch.clone, loader),
    "expression": lambda loader: (batch for batch in loader),
    "epochs": two_epochs,
}
RUNS = {
    "train": lambda pipeline, batches: pipeline.train(batches),
    "evaluate": lambda pipeline, batches: pipeline.evaluate(batches, limit=COUNT + 2),
    "progress": lambda pipeline, batches: steps_of(pipeline, iter(batches)),
    "thread": through_a_thread,
    "thread alone": from_a_thread,
    "wrapped thread": lambda pipeline, batches: pipeline.train(from_a_thread(None, batches)),
}


def state_of(loader):
    """In a form that `==` compares."""
    state = pickle.loads(pickle.dumps(loader.state_dict()))
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, state)


def trace(outputs, loader):
    return [*((int(output[0]), state_of(loader)) for output in outputs), state_of(loader)]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", LOADERS)
def test_the_state_after_each_step_and_at_the_end(kind, wrapper, run):
    ours, plain, wrap = LOADERS[kind](), LOADERS[kind](), WRAPPERS[wrapper]
    limit = COUNT + 2 if run == "evaluate" else None
    expected = trace(itertools.islice(wrap(plain), limit), plain)
    assert trace(RUNS[run](echoing(), wrap(ours)), ours) == expected


@pytest.mark.parametrize("run", ["train", "progress", "thread"])
@pytest.mark.parametrize("kind", LOADERS)
def test_resuming_after_a_loop_was_left(kind, run):
    pipeline, loader, resumed = echoing(), LOADERS[kind](), LOADERS[kind]()
    seen = numbers(itertools.islice(RUNS[run](pipeline, loader), 3))
    list(pipeline.evaluate(numbered(2)))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + numbers(pipeline.train(resumed))) == [*range(COUNT)]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers(persistent):
    pipeline = echoing()
    ours, plain = (shuffled(num_workers=1, persistent_workers=persistent) for _ in range(2))
    for taken in (2, None):
        expected = trace(itertools.islice(plain, taken), plain)
        assert trace(itertools.islice(steps_of(pipeline, iter(ours)), taken), ours) == expected


@pytest.mark.parametrize("kind", LOADERS)
def test_later_passes_equal_a_plain_loops(kind):
    pipeline, ours, plain = echoing(accumulate=2), LOADERS[kind](), LOADERS[kind]()
    for taken in (2, 3, None, 1):
        expected = trace(itertools.islice(plain, taken), plain)
        assert trace(itertools.islice(pipeline.train(ours), taken), ours) == expected


@pytest.mark.parametrize("kind", ["own", "nodes"])
def test_a_loader_that_others_have_moved_since_gives_its_own_state(kind):
    ours, plain = LOADERS[kind](), LOADERS[kind]()
    with DataLoadingThread("cpu", ours) as thread:
        next(thread)
    for loader in (ours, plain):
        list(loader)
        next(iter(loader))
        list(itertools.islice(loader, 4))
    assert state_of(ours) == state_of(plain)


def resume_uneven_ranks(_kind):
    loader, resumed = (StatefulDataLoader(numbered(3 + 2 * dist.get_rank()), None) for _ in "ab")
    list(echoing(process_group=dist.group.WORLD).train(loader))
    resumed.load_state_dict(loader.state_dict())
    return numbers(resumed)


def test_the_longer_rank_resumes_at_its_leftover_batches():
    assert run_once("cpu", 2, resume_uneven_ranks) == [[0, 1, 2], [3, 4]]


def test_a_loader_behind_a_closure():
    loader = shuffled()
    iterator = iter(loader)
    next(echoing().train(next_one() for next_one in itertools.repeat(lambda: next(iterator))))
    assert loader.state_dict()["_num_yielded"] == 1


def test_a_thread_over_a_wrapper_has_the_state_of_an_epochs_start():
    class Wrapper:
        def __iter__(self):
            yield from self.loader

    wrapper = Wrapper()
    wrapper.loader = shuffled()
    list(wrapper)
    expected = state_of(wrapper.loader)
    with DataLoadingThread("cpu", wrapper, queue_size=COUNT + 1) as thread:
        thread.join()
        assert state_of(wrapper.loader) == expected


def test_a_stateful_data_set_in_a_plain_data_loader():
    dataset = Continuing()
    list(itertools.islice(echoing().train(DataLoader(dataset, None)), 2))
    assert numbers(dataset.state_dict()["left"]) == [2, 3, 4, 5]


def test_a_state_that_contains_the_time():
    class Stamped(Continuing):
        def state_dict(self):
            return {"left": len(self.left), "time": time.perf_counter_ns()}

    loader = Stamped()
    list(itertools.islice(through_a_thread(echoing(), loader), 1))
    assert loader.state_dict()["left"] == COUNT - 1


def test_a_loader_whose_state_fails_still_trains():
    class Failing(Continuing):
        def state_dict(self):
            raise NotImplementedError

    loader = Failing()
    assert numbers(through_a_thread(echoing(), loader)) == [*range(COUNT)]
    with pytest.raises(NotImplementedError):
        loader.state_dict()


def test_a_state_that_cannot_be_pickled():
    class Local(nodes.IterableWrapper):
        def get_state(self):
            return {**super().get_state(), "function": lambda: None}

    node = Local(numbered(COUNT))
    list(itertools.islice(echoing().train(node), 2))
    assert node.state_dict()["_num_yielded"] == 2


def test_epochs_of_a_loader_that_cannot_be_found():
    def two_hidden_epochs(loader):
        return itertools.chain.from_iterable({1: loader, 2: loader}.values())

    ours, plain = shuffled(), shuffled()
    expected = trace(two_hidden_epochs(plain), plain)
    assert trace(echoing().train(two_hidden_epochs(ours)), ours) == expected


def test_a_state_from_before_the_loader_was_reached_is_refused():
    loader = shuffled()
    days = {"first": numbered(1), "second": loader}
    outputs = echoing().train(itertools.chain.from_iterable(days.values()))
    next(outputs)
    with pytest.raises(RuntimeError, match="pass the loader itself"):
        loader.state_dict()


def test_a_loader_can_still_be_copied_and_is_freed():
    loader = Continuing()
    with DataLoadingThread("cpu", loader) as thread:
        list(thread)
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        next(iter(twin))
        assert len(twin.state_dict()["left"]) == COUNT - 1
    reference = weakref.ref(loader)
    del loader
    assert reference() is None


def test_leaving_a_loop_frees_a_data_loaders_iterator():
    references = []

    class Watched(DataLoader):
        def __iter__(self):
            references.append(weakref.ref(iterator := super().__iter__()))
            return iterator

    pipeline = echoing()
    assert numbers(itertools.islice(pipeline.train(Watched(numbered(9), None)), 1)) == [0]
    assert references[0]() is None
