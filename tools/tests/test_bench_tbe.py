import itertools
import json
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_tools.__main__ import app
from recsys_tools.bench.common.timing import current_device
from recsys_tools.bench.tbe import accumulation, dynamic, measure
from recsys_tools.bench.tbe.batches import compulsory_bytes, make_batches
from recsys_tools.bench.tbe.random_shapes import draw_shapes
from recsys_tools.bench.tbe.workloads import SUITE, Optimizer, fbgemm_choices, load_workloads
from recsys_tools.errors import UserError

SMALL = {"tables": 3, "rows": [1000, 50], "dim": 8, "batch": 64, "bag": 3}
CPU = torch.device("cpu")


def write(tmp_path, **workloads):
    path = tmp_path / "shapes.json"
    path.write_text(json.dumps({"workloads": workloads}))
    return path


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "tbe", *map(str, arguments)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_times_the_users_shapes(tmp_path, device):
    name = "[red]$x$"
    path = write(tmp_path, **{name: {**SMALL, "ragged": True, "zipf": 1.1}}, other=SMALL)
    arguments = [path, "--device", device, "--only", name, "--batch-scale", 2]
    summary = json.loads(bench(*arguments, "--json", "--chart", tmp_path / "a.svg").stdout)
    (entry,) = summary["workloads"]
    assert entry["ids"] == pytest.approx(3 * 128 * 3, rel=0.1)
    best = min(figures["wall_ms"] for figures in entry["fbgemm_settings"].values())
    assert entry["speedup"]["wall"] == best / entry["ours"]["wall_ms"]
    assert set(entry["speedup"]) == ({"wall", "forward", "step"} if device == "cuda" else {"wall"})
    assert name in (tmp_path / "a.svg").read_text()
    assert name in bench(*arguments).stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_times_deferred_passes_only_if_they_equal_a_joined_batch(tmp_path, device, monkeypatch):
    ragged = {**SMALL, "ragged": True}
    path = write(tmp_path, a={**ragged, "weighted": True}, b={**ragged, "pooling": "none"})
    arguments = [path, "--device", device, "--accumulate", 2]
    summary = json.loads(bench(*arguments, "--json").stdout)
    assert [entry["deferred_ms"] > 0 for entry in summary["workloads"]] == [True, True]
    assert "2 steps ms" in bench(*arguments, "--only", "b").stdout
    monkeypatch.setattr(accumulation, "join_batches", lambda _, batches: batches[0])
    assert "our tables and FBGEMM's differ" in bench(*arguments).stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_times_dynamic_tables_only_if_they_equal_static_ones(tmp_path, device, monkeypatch):
    path = write(tmp_path, a={**SMALL, "rows": [4000, 50], "ragged": True})
    arguments = [path, "--device", device, "--dynamic"]
    figures = bench(*arguments).stdout.split()
    assert 23.5 <= float(figures[-1]) <= 24  # The map's bytes a row.
    monkeypatch.setattr(dynamic, "_fill", lambda *_: None)
    assert "differ" in bench(*arguments).stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("call", "timed"),
    [("evaluation", "ab"), ("variable-batch", "a"), ("weight-gradients", "a"), ("sharded", "ab")],
)
def test_it_times_each_way_to_call_the_tables(tmp_path, device, call, timed, monkeypatch):
    monkeypatch.setattr(measure.timing, "_WALL_STEPS", 1)
    path = write(tmp_path, a={**SMALL, "dim": [8, 64]}, b={**SMALL, "pooling": "none"})
    arguments = [path, "--device", device, "--call", call]
    rows = [line.split()[0] for line in bench(*arguments).stdout.splitlines() if "×" in line]
    assert rows == [*timed, "geometric", "worst"]

    def look_up(module, batch, right=measure.look_up, factors=iter([1.5, 1])):  # noqa: B008
        output = right(module, batch)
        if call != "weight-gradients":
            return output * next(factors)
        return output + (batch.weights - batch.weights.detach()).sum() * next(factors)

    monkeypatch.setattr(measure, "look_up", look_up)
    wrong = "weights' gradients" if call == "weight-gradients" else "outputs"
    assert f"our {wrong} and FBGEMM's differ" in bench(*arguments).stderr


def test_a_dynamic_step_has_one_new_id_in_a_hundred(tmp_path):
    (workload,) = load_workloads(write(tmp_path, a={**SMALL, "rows": 9000, "bag": 25}), [])
    batches, seen = make_batches(workload, CPU), set(range(9000))
    new_ids, module = dynamic.NewIds(workload, batches), mock.Mock()
    for number in range(9):
        new_ids.step(module, number)
        ids = set(module.call_args.args[0].tolist())
        assert len(ids - seen) == 3 * 16
        seen |= ids


def test_wrong_results_are_not_timed(tmp_path):
    (workload,) = load_workloads(write(tmp_path, small=SMALL), [])
    batch = make_batches(workload, CPU)[0]
    ours = measure.build(TableBatchedEmbeddingBags, workload, CPU, learning_rate=0.0101)
    theirs = measure.build(measure.SplitTableBatchedEmbeddingBagsCodegen, workload, CPU)
    with pytest.raises(UserError, match="our tables and FBGEMM's differ"):
        measure.check_agreement(workload, ours, theirs, batch)


def each_optimizer_and_output(device):
    optimizers, outputs = fbgemm_choices(device)
    marks = [pytest.mark.gpu] if device == "cuda" else []
    pairs = zip(optimizers, itertools.cycle(outputs))
    return [pytest.param(device, a.value, b.value, marks=marks) for a, b in pairs]


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize(
    ("device", "optimizer", "output"),
    [*each_optimizer_and_output("cpu"), *each_optimizer_and_output("cuda")],
)
def test_the_check_passes_the_same_update_and_no_other(device, optimizer, output, pooling):
    shape = {**SMALL, "optimizer": optimizer, "output": output, "pooling": pooling}
    if (optimizer, pooling) == ("adam", "sum"):
        shape["precision"] = "fp16"  # FBGEMM needs another setting for it.
    (workload,) = load_workloads({"small": shape}, [])
    device = current_device(device)
    batch = make_batches(workload, device)[0]

    def check(factor):
        ours = measure.build(TableBatchedEmbeddingBags, workload, device)
        ours.register_forward_hook(lambda _, __, out: out.detach() + factor * (out - out.detach()))
        theirs = measure.build(measure.SplitTableBatchedEmbeddingBagsCodegen, workload, device)
        measure.check_agreement(workload, ours, theirs, batch)

    check(factor=1)
    with pytest.raises(UserError, match=r"our (tables|optimizer states) and FBGEMM's differ"):
        check(factor=-1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", [{"weighted": True}, {"pooling": "mean"}], ids=str)
def test_outputs_too_wide_for_fbgemm_are_still_checked(device, form):
    (workload,) = load_workloads({"wide": {**SMALL, "dim": [8, 1200], "ragged": True, **form}}, [])
    device = current_device(device)
    batch = make_batches(workload, device)[0]

    def check(factor):
        ours = measure.build(TableBatchedEmbeddingBags, workload, device)
        ours.register_forward_hook(lambda _, __, out: out + (factor - 1) * out.detach())
        theirs = measure.build(measure.SplitTableBatchedEmbeddingBagsCodegen, workload, device)
        measure.check_agreement(workload, ours, theirs, batch)

    check(factor=1)
    with pytest.raises(UserError, match="our outputs"):
        check(factor=1.01)


def test_options_replace_each_workloads_optimizer_and_output(tmp_path):
    path = write(tmp_path, mine={**SMALL, "optimizer": "adam", "output": "bf16"})
    result = bench(
        path, "--device", "cpu", "--optimizer", "exact_sgd", "--output", "fp16", "--json"
    )
    shape = json.loads(result.stdout)["workloads"][0]["shape"]
    assert (shape["optimizer"], shape["output"]) == ("exact_sgd", "fp16")


def test_it_times_random_shapes_and_gives_the_worst():
    arguments = ["--random", 9, "--seed", 3, "--only", "random-2", "--only", "random-5"]
    summary = json.loads(bench(*arguments, "--device", "cpu", "--json").stdout)
    shapes = draw_shapes(5, 3, "cpu")
    batches = [entry["shape"]["batch"] for entry in summary["workloads"]]
    assert batches == [shapes["random-2"]["batch"], shapes["random-5"]["batch"]]
    low, high = sorted(entry["speedup"]["wall"] for entry in summary["workloads"])
    assert summary["worst_speedup"] == {"wall": low}
    assert summary["geometric_mean_speedup"]["wall"] == pytest.approx((low * high) ** 0.5)


def test_random_shapes_cover_the_range_and_fit_a_gpu():
    shapes = draw_shapes(300, 0, "cuda")
    assert shapes["random-1"] != draw_shapes(1, 1, "cuda")["random-1"]
    drawn = load_workloads(shapes, [])
    assert {each.optimizer for each in drawn} == set(Optimizer)
    assert len({(each.precision, each.output, each.pooling) for each in drawn}) == 2 * 3 * 3
    assert len({(each.ragged, each.weighted, each.zipf > 0) for each in drawn}) == 2 * 2 * 2
    for values, low, high in [
        ([len(each.rows) for each in drawn], 1, 300),
        ([rows for each in drawn for rows in each.rows], 8, 50_000_000),
        ([dim for each in drawn for dim in each.dims], 4, 2048),
        ([bag for each in drawn for bag in each.bags], 1, 250),
        ([each.batch for each in drawn], 300, 100_000),
    ]:
        assert min(values) <= low
        assert max(values) >= high
    meta = torch.device("meta")
    for each in drawn:
        specs = list(zip(each.rows, each.dims, strict=True))
        options = {"optimizer": each.optimizer, "weights_precision": each.precision}
        module = TableBatchedEmbeddingBags(specs, device=meta, **options)
        states = itertools.chain(*module.split_optimizer_states())
        assert sum(t.nbytes for t in (*module.split_embedding_weights(), *states)) <= 12 << 30


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["--random", 2], "either a file of workloads or --random"),
        ({}, ["--accumulate", 2, "--chart", "a.svg"], "not with --accumulate"),
        ({"pooling": "mean"}, ["--call", "weight-gradients"], "one of sum as its pooling"),
        ({}, ["--call", "sharded", "--dynamic"], "--call does not go with"),
        ({}, ["--seed", 2], "--seed chooses the workloads of --random"),
        ({"optimizer": "adam"}, [], "no adam optimizer on a CPU; pass --optimizer"),
        ({}, ["--output", "bf16"], "no bf16 output on a CPU; pass --output with one of fp32, fp16"),
        ({"weighted": True, "pooling": "mean"}, [], "weighted mean is wrong on a CPU"),
    ],
)
def test_what_cannot_be_timed_gets_one_line(tmp_path, changes, arguments, message):
    result = bench(write(tmp_path, mine={**SMALL, **changes}), "--device", "cpu", *arguments)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert message in line


def test_batches_follow_the_power_law_and_differ(tmp_path):
    shapes = {"tables": 1, "rows": 4, "dim": 4, "batch": 5000, "bag": 2, "zipf": 1}
    (workload,) = load_workloads(write(tmp_path, small=shapes), [])
    first, second, *_ = make_batches(workload, CPU)
    shares = first.indices.bincount().sort().values / 10_000
    assert shares.tolist() == pytest.approx([0.12, 0.16, 0.24, 0.48], abs=0.02)
    assert not torch.equal(first.indices, second.indices)
    assert compulsory_bytes(workload, first) == 10_000 * 8 + 2 * 5000 * 16 + 3 * 4 * 16


def test_the_built_in_suite_loads():
    workloads = load_workloads(SUITE, [])
    assert len(workloads) == 9
    assert sum(workloads[0].bags) == 214


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 6}, "multiple of 4"),
        ({"rows": [5, 0]}, "rows must be a whole number"),
        ({"rows": [5] * 4}, "4 values for 3 tables"),
        ({"batch": 10**9}, "more than 2,000,000,000 ids"),
        ({"zipf": "steep"}, "zipf must be a number"),
        ({"pooling": "max"}, "pooling must be one of"),
        ({"optimizer": "sgd"}, "optimizer must be one of"),
        ({"bags": 3}, "'bags' is not one of"),
    ],
)
def test_a_bad_workload_gets_one_line(tmp_path, changes, message):
    result = bench(write(tmp_path, mine={**SMALL, **changes}))
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert "shapes.json: workload 'mine'" in line
    assert message in line


@pytest.mark.parametrize(
    ("text", "message"), [("{\n,", "line 2"), ("[]", "expected"), (None, "No")]
)
def test_a_bad_file_gets_one_line(tmp_path, text, message):
    path = tmp_path / "shapes.json"
    if text is not None:
        path.write_text(text)
    (line,) = bench(path).stderr.splitlines()
    assert f"{path}: " in line
    assert message in line


ON_HOST = {**SMALL, "rows": 5000, "ragged": True, "location": "managed_caching"}


@pytest.mark.gpu
def test_it_times_tables_in_host_memory_only_if_their_rows_come_back(tmp_path, monkeypatch):
    uncached = {**ON_HOST, "location": "managed", "pooling": "none"}
    path = write(tmp_path, cached={**ON_HOST, "precision": "fp16"}, uncached=uncached)
    entries = json.loads(bench(path, "--json").stdout)["workloads"]
    assert [list(entry["fbgemm_settings"]) for entry in entries] == [["LRU", "LFU"], ["uncached"]]
    assert "device MB" in bench(path, "--only", "uncached").stdout
    monkeypatch.setattr("recsys_kernels._triton.host.slots.Slots.write_back", lambda *_: None)
    assert "our tables and FBGEMM's differ" in bench(path).stderr


def test_tables_in_host_memory_are_timed_apart_and_on_a_gpu(tmp_path):
    path = write(tmp_path, here=SMALL, there=ON_HOST)
    assert "timed apart" in bench(path, "--device", "cpu").stderr
    assert "on a GPU" in bench("--host", "--only", "wide-cached", "--device", "cpu").stderr
    assert "a suite of its own" in bench(path, "--host").stderr
