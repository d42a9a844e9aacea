"""The kernels' counting and timing, against plain Python and through FBGEMM's own reporter."""

import logging
import random
import sys
from collections import defaultdict

import pytest
import torch

from recsys_kernels._stats import StepReporter
from recsys_monitoring import StatsReporterConfig
from recsys_monitoring._fbgemm import TBEStatsReporterConfig

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make(rows, feature_table_map, *, interval=1, names=None, reporter=None, **options):
    events = []
    config = StatsReporterConfig(interval, [events.append])
    steps = StepReporter(
        reporter or config.create_reporter(),
        module_id="m",
        table_names=names or [f"t{table}" for table in range(len(rows))],
        rows=rows,
        feature_table_map=feature_table_map,
        table_bytes=[16 * count for count in rows],
        optimizer_bytes=[4 * count for count in rows],
        **options,
    )

    def reported():
        assert config.flush()
        values = {(e.step, e.name, e.feature or e.tables[0]): e.value for e in events}
        assert len(values) == len(events)
        return values

    return steps, reported


def expected_counts(rows, feature_table_map, ids_per_feature):
    expected, read = defaultdict(int), defaultdict(set)
    for feature, (table, ids) in enumerate(zip(feature_table_map, ids_per_feature, strict=True)):
        ids = [value for value in ids if value != -1]
        bad = sum(not 0 <= value < rows[table] for value in ids)
        read[table] |= {value if 0 <= value < rows[table] else 0 for value in ids}
        expected[1, "tbe.ids", f"t{table}"] += len(ids)
        expected[1, "tbe.distinct_rows", f"t{table}"] = len(read[table])
        expected[1, "tbe.out_of_range_ids", f"t{table}"] += bad
        expected[1, "tbe.table_bytes", f"t{table}"] = 16 * rows[table]
        expected[1, "tbe.optimizer_bytes", f"t{table}"] = 4 * rows[table]
        if bad:
            expected[1, "tbe.feature_out_of_range_ids", str(feature)] = bad
    return expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_counts_match_plain_python(device, dtype):
    limits = torch.iinfo(dtype)
    for seed in range(150):
        rng = random.Random(seed)
        rows = [rng.choice([1, 2, 7, 50, 2**30, 2**33]) for _ in range(rng.randint(1, 4))]
        table_map = [*range(len(rows)), *rng.choices(range(len(rows)), k=rng.randint(0, 3))]
        rng.shuffle(table_map)
        batch = rng.choice([0, 1, 5, None])
        bags = [rng.randint(0, 4) if batch is None else batch for _ in table_map]
        indices = [3] * rng.choice([0, 0, 2])
        offsets, ids_per_feature = [len(indices)], []
        for table, count in zip(table_map, bags, strict=True):
            odd = [-1, -2, rows[table] - 1, rows[table], 2**32 + 1, limits.min, limits.max]
            choices = [min(value, limits.max) for value in (*range(8), *odd)]
            start = len(indices)
            for _ in range(count):
                indices += rng.choices(choices, k=rng.randint(0, 400 if seed < 10 else 4))
                offsets.append(len(indices))
            ids_per_feature.append(indices[start:])
        steps, reported = make(rows, table_map)
        tensors = [torch.tensor(data, dtype=dtype, device=device) for data in (indices, offsets)]
        steps.begin(*tensors, bags)
        assert [tensor.tolist() for tensor in tensors] == [indices, offsets]
        assert reported() == expected_counts(rows, table_map, ids_per_feature), seed


@pytest.mark.parametrize("device", DEVICES)
def test_garbage_offsets_count_no_id_twice(device):
    steps, reported = make([10, 10, 10], [0, 1, 2])
    rng = random.Random(0)
    for _ in range(50):
        offsets = [0, *rng.choices([-(2**62), -1, 0, 3, 7, 10, 11, 2**32 + 1, 2**62], k=6)]
        steps.begin(torch.arange(10, device=device), torch.tensor(offsets, device=device), [2] * 3)
    values = reported()
    for step in range(1, 51):
        assert sum(values[step, "tbe.ids", f"t{table}"] for table in range(3)) == 10


def test_shards_are_one_table_and_a_mended_feature_falls_to_zero():
    steps, reported = make([5, 5], [0, 1], names=["wide"] * 2, feature_names=["clicks"] * 2)
    steps.begin(torch.tensor([1, 9, 1, 9]), torch.tensor([0, 2, 4]), [1, 1])
    steps.begin(torch.tensor([1, 1, 1, 1]), torch.tensor([0, 2, 4]), [1, 1])
    values = reported()
    assert (values[1, "tbe.ids", "wide"], values[1, "tbe.table_bytes", "wide"]) == (2, 160)
    assert [values[step, "tbe.feature_out_of_range_ids", "clicks"] for step in (1, 2)] == [1, 0]


def test_fbgemms_own_reporter_gets_the_reports(caplog):
    config = sys.modules[TBEStatsReporterConfig.__module__].StdLogStatsReporterConfig(2)
    steps, _ = make([5], [0], reporter=config.create_reporter())
    batch = (torch.tensor([1, 1, 7]), torch.tensor([0, 3]), [1])
    with caplog.at_level(logging.INFO):
        assert steps.begin(*batch) is None
        with steps.begin(*batch).forward():
            pass
    assert "[Batch #2][TBE:m][Table:t0] The event tbe.distinct_rows used 2 " in caplog.text
    assert "tbe.feature_out_of_range_ids[0] used 1 " in caplog.text
    assert "tbe.forward_time took" in caplog.text


def test_running_out_of_memory_loses_only_the_counts(monkeypatch, caplog):
    def no_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("no room to sort")

    steps, reported = make([5], [0])
    monkeypatch.setattr(torch.Tensor, "sort", no_memory)
    for _ in range(2):
        with steps.begin(torch.tensor([1]), torch.tensor([0, 1]), [1]).forward():
            pass
    assert set(reported()) == {(step, "tbe.forward_time", "t0") for step in (1, 2)}
    assert sum("no room to sort" in message for message in caplog.messages) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("bags", [[2, 2], [1, 3]])
def test_steps_run_ahead_of_a_busy_device_and_time_it(bags):
    steps, reported = make([50, 50], [0, 1])
    indices = torch.arange(40_000, device="cuda") % 60
    offsets = torch.arange(5, device="cuda") * 10_000

    def step(cycles):
        probe = steps.begin(indices, offsets, bags)
        with probe.forward():
            torch.cuda._sleep(cycles)
        with probe.backward():
            pass

    for _ in range(4):  # The first launch of a kernel loads it, which may wait for the device.
        step(20_000_000)
    reported()
    step(2_000_000_000)
    busy = torch.cuda.Event()
    busy.record()
    step(0)
    step(0)
    assert not busy.query()
    values = reported()
    assert values[5, "tbe.forward_time", "t0"] > 500
    assert values[7, "tbe.distinct_rows", "t1"] == 50
