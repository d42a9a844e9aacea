"""The ways to sort a batch's keys: our merge sort, NVIDIA's library, and else `torch.sort`."""

import functools
import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from recsys_kernels import defer_updates
from recsys_kernels._triton import tiles
from recsys_kernels._triton.backward import sort
from recsys_kernels._triton.backward.merge_sort import merge_sort
from recsys_kernels._triton.backward.sort import KeySorter

from .kit import Pair, device_of, make_module, on_each_device, on_triton, random_batch


@pytest.fixture(autouse=True)
def _radix_sort_of_any_size(monkeypatch):
    monkeypatch.setattr(tiles, "MOST_MERGED_IDS", 0)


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


@on_triton
@pytest.mark.parametrize("no_key", [2**31 - 1, 2**45])
@pytest.mark.parametrize("order", ["mixed", "grouped", "descending"])
def test_the_merge_sorts_order_is_numpys_stable_one(backend, no_key, order, monkeypatch):
    counts = 1, 512, 513, 4096, 4097, 100_001, 2**18
    if backend == "interpreter":
        counts = 1, 128, 641
        monkeypatch.setattr(tiles, "FIRST_LIST", 128)
    rng, device = np.random.default_rng(0), device_of(backend)
    for count in counts:
        keys = rng.choice([0, no_key, *rng.integers(no_key, size=count // 20)], count)
        if order != "mixed":
            groups = keys // (no_key // 4) if order == "grouped" else -keys
            keys = keys[np.argsort(groups, kind="stable")]
        places = np.argsort(keys, kind="stable")
        given = torch.tensor(keys, device=device, dtype=torch.int32 if no_key < 2**31 else None)
        payload = None if order == "mixed" else torch.arange(count, device=device).int() * 3
        expected = keys[places], places if payload is None else places * 3
        for ours, numpys in zip(merge_sort(given, payload, False), expected, strict=True):
            np.testing.assert_array_equal(ours.cpu(), numpys)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["sum", "mean", "weighted", "none"])
def test_training_gives_the_same_bits_with_every_sort(form, monkeypatch):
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
    monkeypatch.setattr(tiles, "MOST_MERGED_IDS", 2**18)
    with_merges = make_pair()
    with without_torch_sort():
        step(with_merges)
        step(with_merges)
    for other in (with_torch, with_merges):
        states = with_library.module.state_dict(), other.module.state_dict()
        torch.testing.assert_close(*states, rtol=0, atol=0)


@on_triton
@pytest.mark.parametrize("way", ["plain", "frozen", "deferred", "deferred after a forward"])
def test_sorting_beside_the_copy_changes_no_bit(backend, way, monkeypatch):
    def train():
        module = make_module(backend, [(7, 12), (300, 12)], pooling_mode="none", optimizer="adam")
        updates = defer_updates(module) if way == "deferred" else None
        rng, outputs = np.random.default_rng(0), []
        for _ in range(2):
            batch = random_batch(rng, [7, 300], 5 if backend == "interpreter" else 5000)
            batch.indices[3], batch.offsets[0] = -1, batch.offsets[1]
            outputs.append(module(*batch.tensors(device_of(backend))))
            if way == "deferred after a forward" and not updates:
                updates = defer_updates(module)
            module._engine.freeze(frozenset([0] if way == "frozen" else []))
            outputs[-1].square().sum().backward()
        if updates:
            updates.step()
        return outputs, module.state_dict()

    late = train()
    monkeypatch.setattr(tiles, "sorts_beside_copy", lambda *_: True)
    real = KeySorter.sort_beside
    with mock.patch.object(KeySorter, "sort_beside", autospec=True, side_effect=real) as beside:
        torch.testing.assert_close(train(), late, rtol=0, atol=0)
    assert beside.call_count == {"deferred": 0, "deferred after a forward": 1}.get(way, 2)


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
