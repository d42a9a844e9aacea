"""Statistics from real embedding modules, from the constructor or `fused_params` to the sink."""

import copy
import json
import pickle
import queue
import sys

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, EmbeddingLocation
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import table_wise
from torchrec.distributed.types import ShardingPlan

from recsys_kernels import TableBatchedEmbeddingBags, accelerate
from recsys_monitoring import JsonLinesSink, StatsReporterConfig, one_time_rank0_logger
from testkit import ROOT
from testkit.ranks import run_once
from testkit.training import plan_for

from .markdown_examples import code_blocks, run

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_module(device, config):
    location = (EmbeddingLocation.HOST, ComputeDevice.CPU)
    if device == "cuda":
        location = (EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
    return TableBatchedEmbeddingBags(
        [(10, 4, *location), (100, 8, *location)],
        feature_table_map=[0, 1, 1],
        optimizer="exact_row_wise_adagrad",
        table_names=["user", "item"],
        stats_reporter_config=config,
    )


def make_batch(device):
    """Two samples. The last feature sends two bad ids."""
    indices = torch.tensor([1, 1, -1, 5, 6, 6, 7, 100, -9], device=device)
    return indices, torch.tensor([0, 1, 3, 4, 6, 7, 9], device=device)


def train(module, device, steps):
    for _ in range(steps):
        module(*make_batch(device)).sum().backward()


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_reports_everything_at_its_interval(device):
    events = []
    config = StatsReporterConfig(3, [events.append])
    module, silent = make_module(device, config), make_module(device, None)
    train(module, device, 7)
    train(silent, device, 7)
    assert config.flush()
    assert {event.step for event in events} == {3, 6}
    assert len({event.module for event in events}) == 1
    values = {(e.name, *e.tables, e.feature): e.value for e in events if e.step == 3}
    assert values.pop(("tbe.forward_time", "item", "user", None)) > 0
    assert values.pop(("tbe.backward_time", "item", "user", None)) > 0
    assert values == {
        ("tbe.ids", "user", None): 2,
        ("tbe.distinct_rows", "user", None): 1,
        ("tbe.out_of_range_ids", "user", None): 0,
        ("tbe.table_bytes", "user", None): 10 * 4 * 4,
        ("tbe.optimizer_bytes", "user", None): 10 * 4,
        ("tbe.ids", "item", None): 6,
        ("tbe.distinct_rows", "item", None): 3,
        ("tbe.out_of_range_ids", "item", None): 2,
        ("tbe.feature_out_of_range_ids", "item", "2"): 2,
        ("tbe.table_bytes", "item", None): 100 * 8 * 4,
        ("tbe.optimizer_bytes", "item", None): 100 * 4,
    }
    torch.testing.assert_close(
        module.split_embedding_weights(), silent.split_embedding_weights(), rtol=0, atol=0
    )


@pytest.mark.parametrize("device", DEVICES)
def test_copies_made_in_mid_report_go_on_reporting(device, tmp_path):
    config = StatsReporterConfig(2, [JsonLinesSink(tmp_path / "stats")])
    module = make_module(device, config)
    train(module, device, 2)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        train(twin, device, 2)
    assert config.flush()
    lines = read(tmp_path / "stats")
    assert [line["step"] for line in lines if line["name"] == "tbe.backward_time"] == [2, 4, 4]


@pytest.mark.gpu
def test_steps_between_reports_launch_nothing_more_and_no_step_waits():
    def launches(module):
        indices, offsets = make_batch("cuda")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.cuda.set_sync_debug_mode("error")
            try:
                module(indices, offsets).sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        return sorted(e.name for e in profile.events() if e.device_type.name == "CUDA")

    events = []
    config = StatsReporterConfig(3, [events.append])
    module, silent = make_module("cuda", config), make_module("cuda", None)
    train(silent, "cuda", 3)
    baseline = launches(silent)
    assert launches(module) == baseline  # The first step only loads the kernel that counts.
    train(module, "cuda", 2)
    assert launches(module) == launches(module) == baseline
    assert len(launches(module)) == len(baseline) + 3  # clear, count, copy
    assert config.flush()
    assert [event.step for event in events if event.name == "tbe.ids"] == [3, 3, 6, 6]


@pytest.mark.gpu
def test_a_late_backward_on_a_side_stream_is_reported_without_a_flush():
    events = queue.SimpleQueue()
    module = make_module("cuda", StatsReporterConfig(10, [events.put]))
    with torch.cuda.stream(torch.cuda.Stream()):
        train(module, "cuda", 9)
        output = module(*make_batch("cuda"))
        for late_step in range(3):
            torch.cuda.synchronize()
            module(*make_batch("cuda"))
            if late_step == 1:
                output.sum().backward()
    while (event := events.get(timeout=30)).name != "tbe.backward_time":
        assert event.step == 10
    assert event.step == 10


@pytest.mark.gpu
def test_the_last_steps_report_is_written_at_exit(tmp_path):
    script = """
import torch
module = make_module("cuda", StatsReporterConfig(1, [JsonLinesSink("stats")]))
batch = make_batch("cuda")
train(module, "cuda", 1)
torch.cuda._sleep(1_000_000_000)
module(*batch).sum().backward()
del module
"""
    imports = f"import sys; sys.path += {sys.path!r}; from {__name__} import *"
    run([sys.executable, "-c", imports + script], tmp_path, CUDA_VISIBLE_DEVICES=None)
    lines = read(tmp_path / "stats")
    assert [line["step"] for line in lines if line["name"] == "tbe.backward_time"] == [1, 2]


def train_sharded(device_type, folder):
    """Returns how many records the rank-0 logger emitted on this rank."""
    device = torch.device(
        device_type, torch.cuda.current_device() if device_type == "cuda" else None
    )
    for kernels in ("stock", "accelerated"):
        config = StatsReporterConfig(2, [JsonLinesSink(folder / kernels)])
        tables = [
            EmbeddingBagConfig(
                name="user", num_embeddings=10, embedding_dim=4, feature_names=["u"]
            ),
            EmbeddingBagConfig(
                name="item", num_embeddings=20, embedding_dim=4, feature_names=["seen", "bought"]
            ),
        ]
        bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        sharder = EmbeddingBagCollectionSharder(fused_params={"stats_reporter_config": config})
        placements = {
            table.name: table_wise(rank, compute_kernel="fused")
            for rank, table in enumerate(tables)
        }
        plan = plan_for(bags, placements, sharder, 2, device)
        model = DistributedModelParallel(
            bags, device=device, plan=ShardingPlan({"": plan}), sharders=[sharder]
        )
        if kernels == "accelerated":
            accelerate(model)
        for _ in range(4):
            batch = KeyedJaggedTensor.from_lengths_sync(
                ["u", "seen", "bought"], torch.tensor([3, 4, 99]), torch.tensor([1, 1, 1])
            )
            model(batch.to(device)).values().sum().backward()
        assert config.flush()
    records = []
    logger = one_time_rank0_logger("sharded")
    logger.addFilter(records.append)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(1 - dist.get_rank()))  # The process group knows better.
        for _ in range(5):
            logger.warning("once")
    return len(records)


@pytest.mark.parametrize("device", DEVICES)
def test_ranks_of_a_sharded_model_share_one_file(device, tmp_path):
    assert run_once(device, 2, train_sharded, tmp_path) == [1, 0]
    stock, accelerated = read(tmp_path / "stock"), read(tmp_path / "accelerated")
    for lines in (stock, accelerated):
        assert {(line["rank"], *line["tables"]) for line in lines} == {(0, "user"), (1, "item")}
    bad = [line for line in accelerated if line["name"] == "tbe.feature_out_of_range_ids"]
    assert [(line["step"], line["feature"], line["value"]) for line in bad] == [
        (2, "bought", 2),
        (4, "bought", 2),
    ]


def test_the_readmes_reporter_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    readme = ROOT / "packages/recsys-monitoring/README.md"
    exec("\n".join(code_blocks(readme, "py", "Finding the hot table and the bad feature")), {})
    assert capsys.readouterr().out.endswith(
        "hottest table: item\nfeature 1 of item sent 1 bad ids\n"
    )
