"""`recsys train` and `recsys predict`, from the options to the output."""

import contextlib
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recsys_pipeline._compat import dynamo
from recsys_tools.train import placement
from testkit import simulated_graphs
from testkit.ranks import KINDS

from .click_files import HEADER, as_text, click_rows, write
from .recsys_command import finish, predict, recsys, refusal, start, train

ROWS = click_rows(1503)
SCORES = ["auc", "log_loss", "normalized_entropy", "calibration"]
SHORT = "--batch-size", 128  # Ten steps, since a step on several ranks is slow.


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write(tmp_path_factory.mktemp("log") / "clicks.csv", as_text([HEADER, *ROWS]))


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(log, "--out", folder)


@pytest.fixture(scope="module")
def short_result(log):
    return train(log, *SHORT)


def assert_same_scores(result, expected, tolerance=1e-3):
    assert (result["train_rows"], result["test_rows"]) == (1202, 301)
    assert [result[name] for name in SCORES] == pytest.approx(
        [expected[name] for name in SCORES], abs=tolerance
    )


def test_the_reported_scores_are_those_of_the_predictions(log, run):
    from sklearn.metrics import log_loss, roc_auc_score  # Slow, and ranks import this file.

    folder, result = run
    scores = predict(folder, log)
    assert len(scores) == len(ROWS)
    labels, scores = [int(row[0]) for row in ROWS[1202:]], scores[1202:]
    loss = log_loss(labels, scores)
    expected = {
        "auc": roc_auc_score(labels, scores),
        "log_loss": loss,
        "normalized_entropy": loss / log_loss(labels, [sum(labels) / 301] * 301),
        "calibration": sum(scores) / sum(labels),
    }
    assert_same_scores(result, expected, 2e-4)
    assert result["auc"] > 0.85  # The price alone gives about 0.6.
    assert (result["device"], result["kernel"]) == ("cpu", "torch")
    assert 0 < result["samples_per_second"] < math.inf


def test_fbgemm_trains_the_same_model(log):
    result = train(log, *SHORT, "--kernel", "fbgemm")
    assert result["kernel"] == "fbgemm"
    assert_same_scores(result, train(log, *SHORT, "--hash-ids"))


def test_the_folder_keeps_settings_curves_statistics_and_results(run):
    folder, result = run
    assert json.loads((folder / "results.json").read_text()) == {"format_version": 1, **result}
    assert json.loads((folder / "settings.json").read_text())["settings"]["batch_size"] == 32
    curves = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [point.step for point in curves.Scalars("train/loss")] == list(range(1, 39))
    assert curves.Scalars("test/auc")[0].value == pytest.approx(result["auc"])
    events = map(json.loads, (folder / "tbe_stats.jsonl").read_text().splitlines())
    ids = {e["tables"][0] for e in events if e["name"] == "tbe.ids" and e["value"]}
    assert ids == {"t_city", "t_price", "t_tags", "t_user_id", "t_views"}


def test_the_generated_log_is_announced_and_learned():
    result = recsys("train", "--device", "cpu", "--batch-size", 1024)
    assert "generated click log" in result.stderr
    assert re.search(r"multi-hot +history, tags", result.stderr)
    assert float(re.search(r"^AUC +(\S+)$", result.stdout, re.MULTILINE)[1]) > 0.74
    assert "80,000 trained on, 20,000 tested on" in result.stdout


@pytest.mark.parametrize("ignored", ["price,views", "user_id,city,tags"])
def test_ids_alone_or_numbers_alone_suffice(ignored, log):
    assert train(log, "--ignore", ignored, "--split", "random")["auc"] > 0.55


def test_more_ranks_than_tables_train_the_same_model(log):
    command = log, *SHORT, "--ignore", "tags"
    assert_same_scores(train(*command, "--ranks", 3), train(*command))


def test_two_groups_learn_as_well_and_save_what_they_tested(log, short_result, tmp_path):
    options = ["--ranks", 4, "--sharding-group-size", 2, "--fully-sharded", "--out", tmp_path]
    result = train(log, *SHORT, *options, "--checkpoint-every", 5)
    assert result["auc"] == pytest.approx(short_result["auc"], abs=0.02)
    assert_same_scores(train("--resume", "--out", tmp_path), result, 1e-5)


def test_accumulated_batches_on_two_replicas_train_one_ranks_model_and_resume(log, tmp_path):
    options = ["--batch-size", 50, "--accumulate", 3, "--ranks", 2, "--sharding-group-size", 1]
    result = train(log, *options, "--out", tmp_path, "--checkpoint-every", 5)
    expected = train(log, "--batch-size", 150)
    assert result["steps"] == expected["steps"] == 9
    assert_same_scores(result, expected, 2e-4)
    shutil.rmtree(max((tmp_path / "checkpoints").glob("step-*")))
    assert "--accumulate needs" in refusal(
        "train", "--resume", "--out", tmp_path, "--kernel=fbgemm", "--accumulate", 3
    )
    assert_same_scores(train("--resume", "--out", tmp_path), expected, 2e-4)


@pytest.mark.parametrize("device", KINDS)
def test_compiled_layers_train_the_same_model(log, short_result, device):
    with (
        simulated_graphs.without_inductor() if device == "cpu" else contextlib.nullcontext(),
        mock.patch.object(dynamo, "inductor", wraps=dynamo.inductor) as inductor,
    ):
        result = train(log, *SHORT, "--compile", "--ranks", 1, device=device)
    inductor.assert_called()
    assert_same_scores(result, short_result)


def as_host(rank, port, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.chdir(folder)


def run_on_two_hosts(tmp_path, contents):
    """Start two ranks as torchrun would, each with its own file. Return statuses and logs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    hosts = [tmp_path / "first", tmp_path / "second"]
    command, processes = ["train", "clicks.csv", *SHORT, "--json", "--device", "cpu"], []
    for rank, (host, content) in enumerate(zip(hosts, contents, strict=True)):
        write(host / "clicks.csv", content)
        processes.append(start(host / "log", command, as_host, rank, port, host))
    return list(map(finish, processes)), [(host / "log").read_text() for host in hosts]


def test_the_same_command_runs_on_two_hosts(short_result, tmp_path):
    statuses, logs = run_on_two_hosts(tmp_path, [as_text([HEADER, *ROWS])] * 2)
    assert (statuses, logs[1]) == ([0, 0], "")
    assert_same_scores(json.loads(logs[0].splitlines()[-1]), short_result)


def test_hosts_with_different_rows_stop_together(tmp_path):
    contents = [as_text([HEADER, *ROWS]), as_text([HEADER, *ROWS[::-1]])]
    statuses, logs = run_on_two_hosts(tmp_path, contents)
    assert statuses == [1, 1]
    assert all("error: the hosts read different rows" in log for log in logs)


def test_scores_follow_the_rows_whatever_the_columns(log, run, tmp_path):
    scores = predict(run[0], log)
    reversed_rows = as_text([row[:0:-1] for row in [HEADER, *ROWS[::-1]]], ";")
    assert predict(run[0], write(tmp_path / "new.csv", reversed_rows)) == pytest.approx(
        scores[::-1], abs=1e-6
    )
    one_row = write(tmp_path / "one.csv", as_text([ROWS[7][1:]]))
    assert predict(run[0], one_row, "--output", tmp_path / "scores") == []
    assert float((tmp_path / "scores").read_text()) == pytest.approx(scores[7], abs=1e-6)


def test_predict_reads_text_as_the_run_did(tmp_path):
    log = write(tmp_path / "log", as_text([HEADER, *ROWS[:200]], "^"))
    train(log, "--delimiter", "^", "--batch-size", 2**22, "--out", tmp_path / "run")
    commas = write(tmp_path / "commas", as_text([HEADER, *ROWS[:200]]))
    assert predict(tmp_path / "run", log) == predict(tmp_path / "run", commas, "--delimiter", ",")


def test_predict_writes_all_scores_or_none(log, run, tmp_path):
    output = write(tmp_path / "scores", "earlier")
    ragged = write(tmp_path / "ragged.csv", as_text([HEADER, *ROWS, ["1", "2"]]))
    assert "ragged.csv: line 1505" in refusal("predict", run[0], ragged, "-o", output)
    assert (tmp_path / "scores").read_text() == "earlier"
    assert "is an input too" in refusal("predict", run[0], log, "-o", log)
    assert "not a folder made by" in refusal("predict", tmp_path, log)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("missing.tsv", "missing.tsv: no such file"),
        ("--ranks 3 --sharding-group-size 2", "does not divide"),
        ("--ranks 2 --fully-sharded", "needs at least two groups"),
        ("--resume", "needs --out"),
        ("--accumulate 2 --kernel fbgemm", "needs --kernel triton"),
        ("--accumulate 2 --batch-size 4194304", "at most 4,194,304"),
        ("--test-fraction nan", "between 0 and 1"),
        ("--embedding-dim 6", "multiple of 4"),
        ("--learning-rate 1e30 --device cpu", "diverged"),
    ],
)
def test_a_mistake_gets_one_line(options, message, log):
    assert message in refusal("train", log, *options.split())


@pytest.mark.parametrize("arguments", ["--help", "train --help", "train missing.csv"])
def test_help_and_bad_files_do_not_wait_for_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "recsys_tools", *arguments.split()]
    imports = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    assert re.search(r"\| +typer$", imports, re.MULTILINE)
    assert not re.search(r"\| +torch$", imports, re.MULTILINE)


def test_a_fresh_process_and_its_ranks_print_only_our_own_lines(log, tmp_path):
    command = [sys.executable, "-m", "recsys_tools", "train", log, "--json", "--device", "cpu"]
    command += ["--ranks", "2", "--sharding-group-size", "1", "--out", tmp_path, "--batch-size=256"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert json.loads(done.stdout)["test_rows"] == 301
    ours = r"Columns|  (label|dense|categorical|multi-hot) |Read|1,202 rows|Training: "
    assert [line for line in done.stderr.splitlines() if not re.match(ours, line)] == []


def with_free_memory(on_host, on_gpu):
    free = placement.FreeMemory("host", on_host, on_gpu)
    return mock.patch.object(placement, "measure_free_memory", return_value=[free])


def test_too_little_host_memory_is_refused_before_any_table_is_made(log):
    sharding = "recsys_tools.train.trainer.DistributedModelParallel"
    with with_free_memory(2**18, None), mock.patch(sharding) as shard:
        assert "of host memory, and 0.25 MB is free" in refusal("train", log, "--device", "cpu")
    shard.assert_not_called()


@pytest.mark.gpu
def test_tables_that_do_not_fit_the_gpu_train_in_host_memory(log, run, tmp_path):
    with with_free_memory(2**30, 2**19):
        done = recsys("train", log, "--json", "--out", tmp_path, "--device", "cuda")
        assert "go to host memory" in done.stderr
        result = json.loads(done.stdout)
        assert_same_scores(train("--resume", "--out", tmp_path, device="cuda"), result, 1e-6)
    assert_same_scores(result, run[1], 2e-3)
    assert "tbe.cache_hit_rate" in "".join(map(Path.read_text, tmp_path.rglob("*.jsonl")))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        *("", "--kernel fbgemm", "--ranks 2", "--ranks 4 --sharding-group-size 2 --fully-sharded"),
        "--ranks 2 --sharding-group-size 1 --batch-size 16 --accumulate 2",
    ],
)
def test_the_gpu_trains_the_model_of_the_cpu(options, log, run, tmp_path):
    result = train(log, *options.split(), "--out", tmp_path, device="cuda")
    kernel = "fbgemm" if "fbgemm" in options else "triton"
    assert (result["device"], result["kernel"]) == ("cuda", kernel)
    assert result["auc"] == pytest.approx(run[1]["auc"], abs=0.02 if "fully" in options else 0.002)
    assert_same_scores(train("--resume", "--out", tmp_path), result)
    assert predict(tmp_path, log, device="cuda") == pytest.approx(predict(tmp_path, log), abs=1e-4)
