"""Buffered updates give the states that TorchRec's immediate ones do."""

import copy
import random

import pytest
import torch
import torchmetrics
from torchrec.metrics import rec_metric
from torchrec.metrics.metrics_config import RecComputeMode

from recsys_metrics import BinnedAUC, PackedMetricModule
from recsys_tools.bench.common.traffic import Traffic
from testkit.ranks import KINDS

from .kit import (
    NINE,
    ROWS,
    assert_same,
    feed,
    make_batch,
    make_module,
    make_pair,
)

FOUR = ("ne", "calibration", "ctr", "mse")


def assert_agree(pair, device="cpu"):
    assert_same(*(module.state_dict() for module in pair), device)
    assert_same(*(module.local_compute() for module in pair), device)


@pytest.mark.parametrize("device", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_random_histories(device, seed, monkeypatch):
    monkeypatch.setattr(rec_metric, "MAX_BUFFER_COUNT", 7)
    rng = random.Random(seed)
    mode = list(RecComputeMode)[seed % 3]
    window = ROWS * (3 if seed < 3 else 50)
    pair = make_pair(rng.sample(NINE, 3), 2, device=device, window=window, rec_compute_mode=mode)
    rows, saved = ROWS, pair[1].state_dict()
    for step in range(100):
        rows = rng.choice([rows] * 8 + [1, 5, ROWS, 4 * ROWS])
        batch = make_batch(step, 2, device=device, rows=rows)
        if rng.random() < 0.2:
            batch.update({key: batch[key].long() for key in ("label0", "label1")})
        if "UNFUSED" in mode.name and rng.random() < 0.05:
            batch.update({key: batch[key][:0] for key in ("score1", "label1", "weight1")})
        action = rng.choices(["none", "compare", "reset", "load"], [50, 2, 1, 1])[0]
        for module in pair:
            module.update(batch)
            if action == "reset":
                module.reset()
            elif action == "load":
                module.load_state_dict(copy.deepcopy(saved))
        for tensor in batch.values():
            tensor.zero_()  # the caller may reuse its buffers
        if action == "compare":
            assert_agree(pair, device)
            saved = pair[1].state_dict()
    assert_agree(pair, device)


@pytest.mark.parametrize("device", KINDS)
def test_autocast_inference_mode_and_gradients(device):
    pair = make_pair(FOUR, device=device)
    contexts = [torch.enable_grad, torch.inference_mode, lambda: torch.autocast(device)]
    for context in contexts * 2:
        for step in range(2):
            with context():
                batch = make_batch(step, device=device)
                batch["score0"].requires_grad_()
                for module in pair:
                    module.update(batch)
    assert_agree(pair, device)
    assert not any(value.requires_grad for value in pair[0].compute().values())


def test_every_way_to_the_states_sees_buffered_updates():
    ours, stock = pair = make_pair(["ne"])
    readers = [
        lambda module: module.rec_metrics[0].compute(),
        lambda module: module.rec_metrics[0].state_dict(),
        lambda module: torch.nn.Sequential(module).state_dict(),
        lambda module: copy.deepcopy(module).state_dict(),
        lambda module: module.to("cpu").compute(),
    ]
    for step, read in enumerate(readers):
        feed(pair, [step, step + 10])
        assert_same(read(ours), read(stock))
    feed(pair, [0])
    assert ours.rec_metrics[0].get_memory_usage()


def test_bad_input_fails_at_its_own_update_and_loses_no_other():
    pair = make_pair(["precision"])
    feed(pair, range(3))
    batch = make_batch(0)
    for bad in ({"label0": batch["label0"].bool()}, {"weight0": batch["weight0"][:3]}):
        for module in pair:
            with pytest.raises((AssertionError, RuntimeError)):
                module.update(batch | bad)
    assert_agree(pair)


def test_running_out_of_memory_loses_no_buffered_batch(monkeypatch):
    def no_memory(*args):
        raise torch.OutOfMemoryError

    pair = make_pair(["ctr", "ne"])
    feed(pair, range(3))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "log2", no_memory)
        with pytest.raises(torch.OutOfMemoryError):
            pair[0].compute()
    assert_agree(pair)


def test_an_update_runs_a_fraction_of_the_operators():
    pair, batch, operators = make_pair(FOUR), make_batch(0), []
    for module in pair:
        module.update(batch)
        with Traffic() as traffic:
            for _ in range(64):
                module.update(batch)
            module.state_dict()
        operators.append(traffic.operators)
    assert operators[0] < operators[1] / 5


@pytest.mark.gpu
def test_updates_do_not_wait_for_the_device():
    module = make_module(PackedMetricModule, [*NINE, "auc"], 2, device="cuda")
    module.add_metric("binned", BinnedAUC(), "t0")
    module.add_metric("error", torchmetrics.MeanAbsoluteError(), "t0")
    batch = make_batch(0, 2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(70):
            module.update(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module.compute()["ctr-t0|lifetime_ctr"] > 0


@pytest.mark.gpu
def test_a_captured_update_counts_once_for_each_replay():
    pair = make_pair(FOUR, device="cuda")
    feed(pair, range(3), device="cuda")
    batch = make_batch(5, device="cuda")
    for module in pair:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            module.update(batch)
        for _ in range(3):
            graph.replay()
    assert_same(*(module.state_dict() for module in pair), "cuda")
