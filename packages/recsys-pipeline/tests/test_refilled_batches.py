"""A loader may refill whatever it gave, though the pipeline has read two batches ahead."""

import array
import collections

import numpy as np
import pytest
import torch

from recsys_pipeline import DataLoadingThread
from testkit.ranks import KINDS

from .kit import echoing


class InPlace:
    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking=False):
        self.x = self.x.to(device)
        return self


class Delegating(InPlace):
    def __getattr__(self, name):
        return getattr(self.x, name)


class LeavesOnHost(InPlace):
    def to(self, device):
        return type(self)(self.x)


class Converts(InPlace):
    def to(self, device):
        return InPlace(torch.as_tensor(self.x)[:1])


class Plain:
    def __init__(self, x):
        self.x = x


class Rows(list):
    def __init__(self, first, second):
        super().__init__([first, second])

    def to(self, device):
        return self


# The memory that is refilled, the batch around it, and where the model finds it.
CASES = {
    "tensor": (torch.zeros(4), lambda x: x, lambda batch: batch),
    "in-place to": (torch.zeros(4), InPlace, lambda batch: batch.x),
    "nested in-place to": (torch.zeros(4), lambda x: InPlace(InPlace(x)), lambda batch: batch.x.x),
    "__getattr__": (torch.zeros(4), Delegating, lambda batch: batch.x),
    "left on the host": (torch.zeros(4), LeavesOnHost, lambda batch: batch.x),
    "array behind to": (np.zeros(4), LeavesOnHost, lambda batch: batch.x),
    "view of an array": (np.zeros(4), Converts, lambda batch: batch.x),
    "view of a tensor": (torch.zeros(4), Converts, lambda batch: batch.x),
    "list with to": (torch.zeros(4), lambda x: Rows(x, None), lambda batch: batch[0]),
    "tensor in an object": (torch.zeros(4), lambda x: [Plain(x)], lambda batch: batch[0].x),
    "array in objects": (np.zeros(4), lambda x: [Plain(Plain(x))], lambda batch: batch[0].x.x),
    "memoryview": (bytearray(4), lambda x: [memoryview(x)], lambda batch: batch[0]),
    **{
        name: (memory, lambda x: {"x": x}, lambda batch: batch["x"])
        for name, memory in {
            "array": np.zeros(4),
            "array of objects": np.zeros(4, object),
            "list": [0] * 4,
            "long list": [0] * 1000,
            "deque": collections.deque([0]),
            "bytearray": bytearray(4),
            "array.array": array.array("i", [0]),
        }.items()
    },
}


@pytest.mark.parametrize("device", KINDS)
@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_refilled_memory(case, threaded, device):
    memory, wrap, unwrap = CASES[case]

    def refilling(batch=wrap(memory)):  # noqa: B008
        for number in range(6):
            memory[0] = number
            yield batch

    batches = DataLoadingThread(device, refilling()) if threaded else refilling()
    outputs = list(echoing(device, unwrap).train(batches))
    assert [int(output[0]) for output in outputs] == [*range(6)]


def test_a_refilled_object():
    def refilling(batch=InPlace(None)):  # noqa: B008
        for number in range(6):
            batch.x, batch.number = torch.tensor(number), number
            yield batch

    outputs = echoing(look=lambda batch: (int(batch.x), batch.number)).train(refilling())
    assert list(outputs) == [(number, number) for number in range(6)]


def test_what_batches_share_is_passed_as_it_is():
    shared = [Plain({word: word for word in range(1000)}), Plain(print), object(), torch.nn.ReLU()]
    (output,) = echoing().train([shared])
    assert list(map(id, output)) == list(map(id, shared))
