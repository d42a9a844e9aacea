"""Out-of-range ids, padding and bad offsets."""

import logging
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from recsys_kernels import _engine
from recsys_kernels._triton import bounds
from testkit import ROOT

from .kit import (
    INTERPRETER,
    Batch,
    DeferredPair,
    Pair,
    batch_of,
    device_of,
    make_module,
    on_each_device,
    on_every_backend,
    on_triton,
)

BAD_IDS = [5, -2, 2**31, 2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)]


@on_every_backend
@pytest.mark.parametrize(
    ("pooling", "padding"), [("sum", 0), ("mean", 0), ("none", 0), ("sum", 40)], ids=str
)
def test_bad_ids_and_padding_read_no_row_and_only_bad_ids_are_counted(backend, pooling, padding):
    pair = Pair(backend, [(5, 8), (7, 8)], pooling_mode=pooling, optimizer="adam")
    pair.step(batch_of([[4, -1, *BAD_IDS[:4]], [-1], [*BAD_IDS, 6, 7], [3] + [-1] * 2 * padding]))
    assert pair.module.bounds_check_warning.item() == pair.reference.faults == 11
    pair.step(batch_of([[1], [-1]]))
    assert pair.module.bounds_check_warning.item() == 0


@on_every_backend
@pytest.mark.parametrize("kind", [Pair, DeferredPair])
def test_bad_int32_ids_in_a_weighted_variable_batch_get_no_gradient(backend, kind):
    pair = kind(backend, [(5, 8), (7, 8)], pooling_mode="mean", optimizer="exact_adagrad")
    batch = batch_of([[5, 4, -(2**31)], [2**31 - 1], [7, -2, 6]], [0.5] * 7)
    batch.sizes = [[1, 1], [0, 1]]
    pair.step(batch, id_dtype=torch.int32)
    assert pair.module.bounds_check_warning.item() == 5
    if kind is DeferredPair:
        pair.assert_same_norm()
        pair.apply()


@on_every_backend
def test_padding_and_bad_ids_read_no_row_even_if_their_weight_or_row_0_is_nan(backend):
    module = make_module(backend, [(5, 8)])
    (table,) = module.split_embedding_weights()
    table[0] = float("nan")
    expected = table[2].clone()
    output = module(*batch_of([[-1, 5, 2]], [float("nan")] * 2 + [1.0]).tensors(table.device))
    output.sum().backward()
    assert torch.equal(output[0], expected)
    assert table[1:].isfinite().all()


@on_every_backend
@pytest.mark.parametrize(
    ("offsets", "faults"),
    [
        ([-1, 4, 2, 9, 5], 4),
        ([2, 3, 3, 5, 6], 0),
        ([0, 1, 2, 3, 4], 1),
        ([9, 0, 2**40, -(2**40), 6], 3),
    ],
    ids=str,
)
def test_offsets_are_repaired_and_counted_as_by_fbgemm(backend, offsets, faults):
    for pooling in ("mean", "none"):
        pair = Pair(backend, [(5, 8), (7, 8)], pooling_mode=pooling)
        pair.step(Batch([0, 1, 2, 3, 4, 1], offsets, [0.5] * 6))
        assert pair.module.bounds_check_warning.item() == pair.reference.faults == faults


@on_triton
@pytest.mark.parametrize("one_program_bags", [3, 4])
def test_both_forms_of_the_offset_check(backend, one_program_bags, monkeypatch):
    monkeypatch.setattr(bounds, "ONE_PROGRAM_BAGS", one_program_bags)
    pair = Pair(backend, [(5, 8)])
    for offsets, faults in (([0, 1, 1, 2, 3], 0), ([0, 2, 1, 2, 3], 1)):
        pair.step(Batch([0, 1, 2], offsets))
        assert pair.module.bounds_check_warning.item() == faults


@on_every_backend
def test_backward_follows_the_repaired_offsets(backend):
    pair = Pair(backend, [(300, 4), (300, 4)], pooling_mode="mean")
    offsets = [0, 0, 3, 1, 1, 1, 2, 4, 4, 5, 6]
    pair.step(Batch([0, 1, 2, 3, 4, 5], offsets, [0.5] * 6), wanted=[0, 1])


@on_each_device
def test_inputs_that_change_before_backward_do_not_change_the_update(backend):
    module = make_module(backend, [(5, 8)], learning_rate=1)
    (table,) = module.split_embedding_weights()
    table.zero_()
    indices, offsets, _ = batch_of([[1], [2, 2]]).tensors(table.device)
    output = module(indices, offsets)
    indices.zero_()
    offsets.zero_()
    output.sum().backward()
    assert table[:, 0].tolist() == [0, -1, -2, 0, 0]


@on_each_device
@pytest.mark.parametrize("bags", [7, bounds.ONE_PROGRAM_BAGS, bounds.ONE_PROGRAM_BAGS + 1, 16_384])
def test_randomly_corrupted_offsets_match_the_reference(backend, bags):
    pair = Pair(backend, [(300, 4)], pooling_mode="mean")
    for position in (0, min(4095, bags), bags - 1, None):
        batch = pair.batch(bags, (0, 1))
        positions = pair.rng.integers(bags + 1, size=4) if position is None else [position]
        for at in positions:
            batch.offsets[at] += int(pair.rng.integers(-600, 600))
        pair.step(batch)
        assert pair.module.bounds_check_warning.item() == pair.reference.faults


@pytest.mark.parametrize("backend", ["cpu", INTERPRETER])
@pytest.mark.parametrize("mode", ["fatal", "v2_fatal"])
def test_fatal_mode_raises(backend, mode):
    module = make_module(backend, [(5, 8)], bounds_check_mode=mode)
    module(*batch_of([[4, -1]]).tensors("cpu"))
    for batch in (batch_of([[5]]), Batch([0, 1], [0, 1])):
        with pytest.raises(RuntimeError, match="FATAL, and an id is outside its table"):
            module(*batch.tensors("cpu"))


@on_each_device
@pytest.mark.parametrize("mode", ["ignore", "v2_ignore", "none", "warning", "v2_warning"])
def test_only_warning_modes_count_and_they_warn_once(backend, mode, monkeypatch, caplog):
    monkeypatch.setattr(_engine, "_has_warned", False)
    pair = Pair(backend, [(5, 8)], bounds_check_mode=mode)
    with caplog.at_level(logging.WARNING, "recsys_kernels"):
        for _ in range(3):
            pair.step(batch_of([[5, 1]]))
    warnings = [record for record in caplog.records if record.name == "recsys_kernels"]
    assert pair.module.bounds_check_warning.item() == len(warnings) == ("warning" in mode)


def test_fbgemms_variable_overrides_the_mode(monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "0")
    with pytest.raises(RuntimeError, match="FATAL"):
        make_module("cpu", [(5, 8)], bounds_check_mode="ignore")(*batch_of([[5]]).tensors("cpu"))


def run_in_child(function, *launcher):
    # Without the caching allocator, each tensor ends where its allocation does.
    script = f"import importlib; importlib.import_module({__name__!r}).{function}()"
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *launcher, sys.executable, "-c", script]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)


def fail_fatally():
    module = make_module("cuda", [(5, 8)], bounds_check_mode="fatal")
    module(*batch_of([[4]]).tensors("cuda")).cpu()
    print("a good batch passed", flush=True)
    module(*batch_of([[5]]).tensors("cuda")).cpu()


@pytest.mark.gpu
def test_fatal_mode_asserts_on_the_device():
    result = run_in_child("fail_fatally")
    assert "a good batch passed" in result.stdout
    assert result.returncode != 0
    assert "device-side assert" in result.stderr


def feed_garbage():
    rng, device, steps = np.random.default_rng(0), device_of("cuda"), 0
    modules = [
        make_module("cuda", [(9, 12), (300, 8)], [0, 1, 0], optimizer="exact_row_wise_adagrad"),
        make_module("cuda", [(9, 12), (300, 12)], [0, 1, 0], pooling_mode="none"),
    ]
    for module in modules:
        for ids, samples in ((0, 3), (50, 7), (2000, 7), (9000, 6000)):
            for form in ("plain", "weighted", "variable"):
                indices = rng.choice([*range(-3, 310), *BAD_IDS], ids).tolist()
                offsets = np.sort(rng.integers(-5, ids + 5, 3 * samples + 1))
                offsets[rng.integers(len(offsets), size=3)] = rng.choice([-(2**40), 0, ids // 2], 3)
                tensors = Batch(indices, offsets.tolist(), [1.0] * ids).tensors(device)
                weights = tensors[2].requires_grad_() if form == "weighted" else None
                variable = form == "variable" and module is modules[0]
                sizes = [[1, samples - 2], [0, 0], [2 * samples, 1]] if variable else None
                output = module(*tensors[:2], weights, None, sizes)
                output.backward(torch.ones_like(output))
                flat_sizes = sizes and [size for per_rank in sizes for size in per_rank]
                shape = module._engine.shape_of(ids, len(offsets), flat_sizes)
                module._engine.count_ids(shape, *tensors[:2])
                steps += 1
    torch.cuda.synchronize()
    print(f"finished {steps} steps")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_no_input_causes_an_access_out_of_bounds():
    checker = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no", "--padding=512"]
    result = run_in_child("feed_garbage", *checker)
    assert "finished 24 steps" in result.stdout, result.stdout + result.stderr
    assert "ERROR SUMMARY: 0 errors" in result.stdout
