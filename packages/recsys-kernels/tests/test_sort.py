"""The two ways to sort a batch's keys: NVIDIA's library, and `torch.sort` as the fallback."""

import functools
import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from recsys_kernels._triton.backward import sort
from recsys_kernels._triton.backward.sort import KeySorter

from .kit import Pair, device_of, on_each_device


def ready_sorter(no_key, key_dtype, device):
    sorter = KeySorter(no_key, key_dtype, device)
    keys = torch.zeros(1, dtype=key_dtype, device=device)
    sorter.sort(keys, keys.int())  # The second sort waits for the library to compile.
    return sorter


def without_torch_sort():
    return mock.patch.object(torch, "sort", side_effect=AssertionError("torch sorted"))


@on_each_device
@pytest.mark.parametrize("no_key", [1, 255, 256, 2**31 - 1, 2**33])
def test_the_order_is_numpys_stable_one(backend, no_key):
    rng, device = np.random.default_rng(0), device_of(backend)
    key_dtype = torch.int32 if no_key < 2**31 else torch.int64
    sorter = ready_sorter(no_key, key_dtype, device)
    for count in (1, 1000, 100_001):
        keys = rng.choice([no_key, *rng.integers(no_key, size=300)], count)
        payload, order = rng.integers(2**31, size=count), np.argsort(keys, kind="stable")
        on_device = torch.tensor(keys, dtype=key_dtype, device=device)
        result = sorter.sort(on_device, torch.tensor(payload, device=device).int())
        assert [part.tolist() for part in result] == [keys[order].tolist(), payload[order].tolist()]
        assert on_device.tolist() == keys.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["sum", "mean", "weighted", "none"])
def test_training_gives_the_same_bits_with_either_sort(form, monkeypatch):
    def make_pair():
        pooling = "sum" if form == "weighted" else form
        return Pair("cuda", [(7, 12), (3000, 12)], pooling_mode=pooling, learning_rate=0.01)

    def step(pair):
        pair.step(pair.batch(2000, (0, 6), weighted=form == "weighted"))

    with_library = make_pair()
    step(with_library)
    with without_torch_sort():
        step(with_library)
    monkeypatch.setattr(sort, "library_is_installed", lambda: False)
    with_torch = make_pair()
    step(with_torch)
    step(with_torch)
    torch.testing.assert_close(
        with_library.module.state_dict(), with_torch.module.state_dict(), rtol=0, atol=0
    )


@pytest.mark.gpu
def test_the_library_keeps_no_tensor_alive():
    sorter = ready_sorter(9, torch.int32, device_of("cuda"))
    keys, payload = torch.ones(2, 1000, dtype=torch.int32, device="cuda")
    with without_torch_sort():
        tensors = [weakref.ref(tensor) for tensor in (keys, payload, *sorter.sort(keys, payload))]
    del keys, payload
    gc.collect()
    assert [tensor() for tensor in tensors] == [None] * 4


@pytest.mark.gpu
def test_a_later_process_takes_the_compiled_sort_from_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sort, "_library_sort", sort._LibrarySort)
    keys = torch.tensor([2, 0, 1], dtype=torch.int32, device="cuda")
    for _ in range(2):
        sorter = ready_sorter(9, torch.int32, keys.device)
        with without_torch_sort():
            assert sorter.sort(keys, -keys)[1].tolist() == [0, -1, -2]
        monkeypatch.setattr("cuda.compute.make_radix_sort", None)


def test_a_library_that_fails_is_logged_once_and_torch_sorts(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cuda", None)  # Importing it now raises.
    monkeypatch.setattr(sort, "library_is_installed", lambda: True)
    monkeypatch.setattr(sort, "_library_sort", functools.cache(sort._LibrarySort))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    keys = torch.tensor([2, 0, 1], dtype=torch.int32)
    for sorter in [KeySorter(9, torch.int32, torch.device("cuda")) for _ in range(2)]:
        for _ in range(2):
            assert sorter.sort(keys, -keys)[1].tolist() == [0, -1, -2]
    (message,) = caplog.messages
    assert "torch.sort is used: ModuleNotFoundError" in message
