import functools
import json
import os
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from typer.testing import CliRunner

from recsys_tools.bench import app
from recsys_tools.bench.common import dlrm, dlrm_shape
from recsys_tools.bench.pipeline import command, jobs, measure, meters, processes, report, results
from recsys_tools.bench.pipeline.results import Job, Model
from recsys_tools.errors import UserError
from recsys_tools.ranks import single_rank_group
from testkit import simulated_graphs

SMALL = ["pipeline", "--batch-size=8", "--max-rows=50", "--steps=2", "--rounds=1"]
NAMES = ["plain", "stock", "ours", "+in-place", "+kernels"]
CPU = torch.device("cpu")


def result(variant, ms):
    return results.Result("plain", 8, variant, ms, ms, ms, ms, 2**30, None, None, None, 0.0)


def settings(device="cpu"):
    return results.Settings(device, 1, (Job(Model.plain, 8),) * 3, (8,), 1000, True, 2, 1, None)


@pytest.fixture
def one_rank():
    with single_rank_group("cpu"):
        yield


@pytest.mark.parametrize("model", ["cross", "sequence"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_breakdown(device, model, tmp_path):
    arguments = [*SMALL, f"--device={device}", "--ragged", f"--trace={tmp_path}", "--json"]
    arguments += [f"--model={model}", f"--chart={tmp_path}/chart.svg"]
    run = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert run.exit_code == 0, run.output
    rows = json.loads(run.stdout)["results"]
    assert [row["variant"] for row in rows] == NAMES + ["+graphs"] * (device == "cuda")
    for row in rows:
        assert 0 < row["p50_ms"] <= row["p90_ms"]
        assert row["peak_rss_bytes"] > 2**26
        assert (row["gpu_busy_ms"] is None) == (device == "cpu")
        assert (row["peak_allocated_bytes"] is None) == (device == "cpu")
        assert row["model"] == model
    assert device == "cpu" or 0 < rows[-1]["launches"] < rows[1]["launches"]
    assert f"{rows[-1]['speedup']:.1f}×" in (tmp_path / "chart.svg").read_text()
    assert len(list(tmp_path.glob("*.json"))) == len(rows)
    assert json.loads((tmp_path / f"{model}-ours-batch8-rank0.json").read_text())["traceEvents"]


def test_the_planners_job_on_two_ranks():
    run = CliRunner().invoke(app, [*SMALL, "--device=cpu", "--ranks=2", "--model=mixed-plan"])
    assert run.exit_code == 0, run.output
    assert "Gain over 1 of 1 job(s)" in run.stdout


@pytest.mark.parametrize(
    "model",
    [each for each in command._default_models("cpu", 1) if each not in results.LARGE_MODELS],
)
def test_a_job_trains_alike_on_both_sides(model, one_rank):
    memory, _, (_, rows) = measure.stages(settings(), Job(model, 8))
    assert memory.needed > 2 * jobs.table_bytes(model, 1000)
    assert [row.variant for row in rows] == ["stock", "+kernels"]
    assert rows[1].loss_error < 1e-5
    assert rows[1].speedup == rows[0].step_ms / rows[1].step_ms


def test_mlperfs_model_is_timed_beside_compiled_stock(one_rank, monkeypatch, capsys):
    compiled = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module: compiled.append(type(module)))
    monkeypatch.setattr(dlrm, "_TOP", [8, 1])
    monkeypatch.setattr(dlrm, "_CROSS_RANK", 4)
    job = Job(Model.mlperf, 8)
    with simulated_graphs.without_inductor():
        _, _, (_, rows) = measure.stages(settings(), job)
    assert [row.variant for row in rows] == ["stock", "stock-compiled", "+kernels", "+compile"]
    assert {"DenseArch", "InteractionDCNArch", "OverArch"} < {each.__name__ for each in compiled}
    assert results.sides(rows)[0].step_ms == min(rows[0].step_ms, rows[1].step_ms)
    assert rows[-1].start_seconds > rows[-2].start_seconds
    report.print_results("a CPU", {job: rows}, settings())
    speed, gain = 8000 / rows[-1].step_ms, rows[-2].step_ms / rows[-1].step_ms
    assert f"batch 8 {speed:,.0f} 0.0 {gain:.2f}×" in " ".join(capsys.readouterr().out.split())


def test_the_compiled_baseline_compiles_plain_layers(one_rank):
    model, _ = jobs.build(Job(Model.plain, 8), 50, CPU)
    jobs.compile_dense_modules(model.module)
    counter = CompileCounter()
    with torch.compiler.set_stance(force_backend=counter):
        model(jobs.make_batches(Job(Model.plain, 8), 50, CPU, True)[0])
    assert (counter.frame_count, counter.op_count) == (1, 5)


def test_mlperfs_tables_are_as_large_as_fit():
    assert jobs.most_rows_within(Model.mlperf, 130 * 10**9) == 40_000_000
    assert jobs.table_bytes(Model.mlperf, 40_000_000) == 204_184_588 * 129 * 4
    assert jobs.most_rows_within(Model.mlperf, 70 * 10**9) == 26_000_000


@pytest.mark.parametrize("model", results.GPU_MODELS)
def test_raw_ids_are_remapped_row_wise(model, one_rank):
    sharded, _ = jobs.build(Job(model, 8), 50, CPU)
    assert {each.sharding_type for each in sharded.plan.plan["tables"].values()} == {"row_wise"}
    assert jobs.make_batches(Job(model, 8), 50, CPU, True)[0].sparse_features.values().max() > 2**32


def test_the_dynamic_job_has_full_tables_and_new_ids(one_rank):
    job = Job(Model.raw_ids_dynamic, 32)
    model, _ = jobs.build_on_full_tables(job, 500, CPU, is_dynamic=True)
    known = torch.cat([ids for key, ids in model.state_dict().items() if key.endswith(".ids")])
    assert len(known) == 8 * 500
    assert known.min() >= 0
    ids = torch.cat(
        [each.sparse_features.values() for each in jobs.make_batches(job, 500, CPU, True)]
    )
    assert len(ids[~torch.isin(ids, known)].unique()) == pytest.approx(len(ids) / 100, rel=0.1)


def test_samples_share_the_bags_of_user_features(one_rank):
    batches = jobs.make_batches(Job(Model.shared_user_features, 64), 50, CPU, True)
    sparse = [batch.sparse_features for batch in batches[:2]]
    assert [each.stride_per_key()[:2] for each in sparse] == [[64, 8], [64, 9]]
    assert sparse[1].inverse_indices()[1][1].unique().tolist() == list(range(9))


def test_the_planner_replicates_small_tables_on_ranks_that_share_a_gpu(one_rank, monkeypatch):
    job = Job(Model.mixed_plan, 4096)
    module = jobs._make_module(job.model, jobs._features(job.model, 10**6), 32, CPU)
    sharders = [jobs.EmbeddingBagCollectionSharder(), jobs.EmbeddingCollectionSharder()]
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "get_world_size", lambda *_: 4)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        plan = jobs._plan_with_planner(job, module, sharders, torch.device("cuda"))
    tables = {**plan.plan["tables"], **plan.plan["sequences"]}
    assert tables["f0"].sharding_type == "data_parallel"
    shards = [
        each for key in ("f22", "f23", "history") for each in tables[key].sharding_spec.shards
    ]
    assert {str(each.placement.device()) for each in shards} == {"cuda:0"}
    assert len({each.placement.rank() for each in shards}) > 1


def scripted_stages(log, name):
    """Log each stage on rank 0, and go wrong on rank 1 if the name says so."""
    rank = torch.distributed.get_rank()
    answers = {"start": processes.Memory(6 if name == "large" else 2, 10), "warm": None}
    for stage, answer in (answers | {"time": rank}).items():
        if rank == 0:
            with log.open("a") as file:
                print(stage, name, file=file)
        elif name == f"raises in {stage}":
            raise ValueError("on purpose")
        elif name == f"dies in {stage}":
            os._exit(1)
        elif name == f"hangs in {stage}":
            time.sleep(600)
        yield answer


def run_scripted(tmp_path, names):
    stages = functools.partial(scripted_stages, tmp_path / "log")
    found = processes.run_jobs(stages, names, ranks=2, device="cpu", at_once=4, timeout=120)
    return dict(found), (tmp_path / "log").read_text().splitlines()


def test_jobs_that_fit_warm_up_together_and_are_then_timed_in_order(tmp_path):
    outcomes, log = run_scripted(tmp_path, ["a", "b", "c", "large", "fifth"])
    assert list(outcomes.values()) == [[0, 1]] * 5
    assert [line.split()[0] for line in log[:7]] == ["start"] * 4 + ["warm"] * 3
    assert log[7:13] == ["time a", "time b", "time c", "warm large", "time large", "start fifth"]


def stages_that_trace(key):
    with mock.patch("multiprocessing.resource_tracker.register") as register:
        torch.fx.Interpreter(torch.fx.symbolic_trace(torch.nn.ReLU())).run(torch.ones(1))
    yield from [processes.Memory(0, 0), None, register.call_count]


def test_a_job_that_traces_has_no_semaphore_to_leak_when_it_is_killed():
    found = processes.run_jobs(
        stages_that_trace, [0], ranks=1, device="cpu", at_once=1, timeout=120
    )
    assert dict(found) == {0: [0]}


def test_a_job_that_goes_wrong_does_not_stop_the_others(tmp_path, monkeypatch):
    def run_stage(jobs, timeout, run=processes._run_stage):
        # Only the stage that hangs gets a short limit: a busy machine starts ranks slowly.
        run(jobs, 3 if [job.key for job in jobs] == ["hangs in time"] else timeout)

    monkeypatch.setattr(processes, "_run_stage", run_stage)
    names = ["raises in start", "dies in warm", "hangs in time", "fine"]
    outcomes, _ = run_scripted(tmp_path, names)
    assert outcomes["raises in start"].message.endswith("ValueError: on purpose")
    assert "rank 1 died" in outcomes["dies in warm"].message
    assert "rank 1 did not answer within 3 s" in outcomes["hangs in time"].message
    assert outcomes["fine"] == [0, 1]


def test_a_failed_job_is_reported_beside_the_others(monkeypatch):
    failure = Job(Model.experts, 8), processes.Failure("it broke")
    success = Job(Model.plain, 8), [("a CPU", [result("stock", 4), result("+kernels", 2)])]
    monkeypatch.setattr(command, "run_jobs", lambda *_, **__: [failure, success])
    run = CliRunner().invoke(app, [*SMALL, "--device=cpu", "--json"])
    assert run.exit_code == 1
    assert "experts, batch 8 failed: it broke" in run.stderr
    found = json.loads(run.stdout)
    assert (found["errors"], found["gain"]["worst"]) == ({"experts, batch 8": "it broke"}, 2)


def test_the_text_shows_what_a_graph_left_out(capsys):
    stock, ours = result("stock", 8), replace(result("+graphs", 2), gpu_busy_ms=1.6, padding=0.06)
    outside = replace(ours, step_ms=8, outside_graph={"tables": "it has a hook"})
    by_job = {Job(Model.plain, 8): [stock, ours], Job(Model.experts, 8): [stock, outside]}
    report.print_results("a GPU", by_job, settings("cuda"))
    text = " ".join(capsys.readouterr().out.split())
    assert "plain, batch 8 8.00 / 2.00 4.00× - / 1.60 1.25 - / - - / - - / - 6.0%" in text
    assert "experts, batch 8: tables is outside the graph: it has a hook" in text
    assert text.endswith(
        "2 of 3 job(s): mean 2.50×, geometric mean 2.00×, worst 1.00× (experts, batch 8)"
    )


def test_a_step_time_counts_work_that_few_steps_do():
    readings = measure._Readings([[0.7]], [meters.read_peaks(CPU)], [[1, 1, 7], [1, 7, 1], [9] * 3])
    assert (
        measure._summarize(
            settings(), Job(Model.plain, 8), results.VARIANTS[1], readings, [0.7]
        ).step_ms
        == 3
    )


def test_shares_add_up_to_the_gain():
    rows = [result(*each) for each in zip(NAMES, (12, 10, 8, 9, 2), strict=True)]
    results.compare_with_stock(rows)
    assert [row.share_of_gain for row in rows] == [None, None, 0.25, -0.125, 0.875]
    assert rows[-1].speedup == 5
    columns = {
        column.header: list(column.cells) for column in report._variants_table("", rows).columns
    }
    assert columns["share"] == ["-", "-", "25%", "-12%", "88%"]
    assert columns["RSS MB"] == ["1,024"] * 5


def test_without_a_gain_there_are_no_shares():
    rows = [result(name, 10) for name in NAMES]
    results.compare_with_stock(rows)
    assert {row.share_of_gain for row in rows} == {None}


def test_busy_time_counts_overlapping_streams_once():
    assert meters.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


@pytest.mark.parametrize("loss", [0.71, float("nan")])
def test_a_variant_with_other_losses_gets_no_time(loss):
    readings = measure._Readings([[0.7, 0.7], [0.7, loss]], [{}], [[1.0]])
    with pytest.raises(UserError, match=f"differ from the first variant's .* {loss:.5f} against"):
        measure._summarize(
            settings(), Job(Model.dlrm, 8), results.VARIANTS[2], readings, [0.7, 0.7]
        )


def test_batch_sizes_are_logged_and_ids_are_in_range(monkeypatch, capsys):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    batches = dlrm.make_batches(1000, 1024, CPU)[:2]
    features = batches[0].sparse_features.to_dict().values()
    for ids, rows in zip(features, dlrm_shape.capped_rows(1000), strict=True):
        assert 0 <= ids.values().min() < ids.values().max() < rows
    measure._log_sizes(batches, 1024)
    # 214 ids of 8 bytes; 26 lengths, 13 dense values and a label of 4.
    assert "rank 1: batches of 1,024 samples take 1.83 MB, 1.83 MB; 3.66 MB in total" in (
        capsys.readouterr().err
    )


def test_a_trace_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    run = CliRunner().invoke(app, [*SMALL, "--device=cpu", f"--trace={tmp_path}/file/traces"])
    assert run.exit_code == 1
    assert "cannot write traces" in run.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model=raw-ids-sorted"], "need a GPU"),
        (["--model=plain", "--host-cache=0.2"], "is for the models dlrm"),
        (["--host-cache=0.2"], "needs a GPU"),
        (["--host-cache=0.2", "--compile"], "cannot be combined"),
        (["--model=plain", "--bfloat16-lookups"], "is for dlrm"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    run = CliRunner().invoke(app, [*SMALL, "--device=cpu", *options])
    assert (run.exit_code, message in run.stderr) == (1, True)
