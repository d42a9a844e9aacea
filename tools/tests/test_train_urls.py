"""Run folders on an S3 server, also when torchrun restarts the ranks. No URL becomes a folder."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import fsspec
import pytest
import torch.distributed as dist

from recsys_tools.errors import UserError
from recsys_tools.locations import locate
from recsys_tools.ranks import _agree_on_attempt
from recsys_tools.train import logs, run_folder
from recsys_tools.train.run_folder import RunFolder

from .click_files import HEADER, as_text, click_rows, write
from .recsys_command import evaluate, finish, predict, recsys, refusal, start, train

# Four steps, and only a number's table, since a program that hashes ids takes seconds to export.
OPTIONS = "--batch-size", 50, "--checkpoint-every", 2, "--ignore", "views,user_id,city,tags"


def hurry(assign):
    assign(run_folder, "_SECONDS_TO_SETTLE", 0)
    assign(run_folder, "_SECONDS_UNTIL_STALE", 0)


@pytest.fixture(scope="module")
def s3():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        hurry(patch.setattr)
        store = fsspec.filesystem("s3", use_listings_cache=False)
        store.mkdir("runs")
        yield store
        store.rm("runs", recursive=True)  # Moto's buckets outlive its server, in this process.
        store.clear_instance_cache()
    server.stop()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write(tmp_path_factory.mktemp("log") / "clicks.csv", as_text([HEADER, *click_rows(250)]))


@pytest.fixture(scope="module")
def on_disk(log, tmp_path_factory):
    train(log, *OPTIONS, "--out", folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.fixture(autouse=True)
def _nothing_is_written_locally(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("current"))
    yield
    assert not list(folder.iterdir())


def events(folder):
    lines = map(json.loads, (folder / "tbe_stats.jsonl").read_text().splitlines())
    return [
        (e["step"], e["tables"], e["value"], e["rank"]) for e in lines if e["name"] == "tbe.ids"
    ]


def losses(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curves = EventAccumulator(str(folder / "tensorboard")).Reload()
    return [point.value for point in curves.Scalars("train/loss")]


def test_every_command_works_on_s3_as_on_a_disk(s3, log, on_disk, tmp_path):
    run, expected = "s3://runs/day [0]", predict(on_disk, log)
    train(log, *OPTIONS, "--out", "s3://runs//day [0]/")
    s3.download("runs/", str(tmp_path), recursive=True)
    copy = tmp_path / "day [0]"
    assert set(os.listdir(copy)) == set(os.listdir(on_disk)) - {".lock"}
    assert (events(copy), losses(copy)) == (events(on_disk), losses(on_disk))

    predict(run, log, "--output", f"{run}/scores")
    assert list(map(float, s3.cat_file(f"{run}/scores").split())) == expected
    assert evaluate(run, log, "--plot", "s3://runs/a.svg") == evaluate(on_disk, log)
    assert b"</svg>" in s3.cat_file("runs/a.svg")

    result = train(log, "--from", run, "--out", "s3://runs/next")
    assert result["log_loss"] == train(log, "--from", f"file://{on_disk}")["log_loss"]
    lines = s3.cat_file("runs/next/tbe_stats.jsonl")
    s3.rm("runs/next/checkpoints", recursive=True)
    assert train("--out", "s3://runs/next", "--resume")["log_loss"] == result["log_loss"]
    assert s3.cat_file("runs/next/tbe_stats.jsonl")[:-1].startswith(lines)

    assert "already holds a run" in refusal("train", log, "--out", run)
    assert "is a file" in refusal("train", log, "--out", "s3://runs/a.svg")
    assert "is a folder" in refusal("predict", run, log, "-o", run)
    assert "part of the run" in refusal("predict", on_disk, log, "-o", f"{run}/checkpoints/x/y")

    s3.rm_file(f"{run}/checkpoints/step-000000004/.metadata")
    assert "damaged or missing" in refusal("export", run, "s3://runs/model.pt2")
    assert not s3.exists("runs/model.pt2")
    assert "using step 2" in recsys("export", run, "s3://runs/model.pt2", "--unfinished").stderr
    assert b"inputs.json" in s3.cat_file("runs/model.pt2")


def test_a_url_that_cannot_work_is_refused_before_any_work(s3, log, on_disk, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for url, message in [
        ("s3://typo/run", "no such bucket"),
        ("gs://runs/run", "install gcsfs"),
        ("s4://runs/run", "not known: s4"),
        ("memory://runs/run", "lost when the command ends"),
        ("s3:/runs/run", "write a URL as"),
        ("runs/s3://runs/run", "write a URL as"),
        ("simplecache::s3://runs/run", "write a URL as"),
    ]:
        for words in (
            ["train", log, "--out", url, "--resume"],
            ["train", log, "--from", url],
            ["predict", url, log],
            ["predict", on_disk, log, "-o", url],
            ["evaluate", on_disk, log, "--plot", f"{url}.png"],
            ["export", on_disk, f"{url}.pt2"],
        ):
            result = recsys(*words)
            assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1), words
            assert message in result.stderr
    assert not s3.exists("typo")
    for words in ("train --cache", "train", "bench checkpoint --folder", "bench pipeline --trace"):
        assert "not a URL" in refusal(*words.split(), "s3://runs/a"), words


def test_a_live_run_keeps_its_folder_and_a_killed_one_does_not(s3, monkeypatch):
    monkeypatch.setattr(run_folder, "_SECONDS_BETWEEN_RENEWALS", 0.01)
    folder, lease = RunFolder(locate("s3://runs/locked")), "runs/locked/.lock"

    def until_it_is_renewed(seconds):
        before = s3.cat_file(lease)
        while seconds and s3.cat_file(lease) == before:
            pass

    s3.pipe_file(lease, b"of a killed run")
    with folder.locked():
        monkeypatch.setattr(run_folder, "_SECONDS_UNTIL_STALE", 1)
        monkeypatch.setattr(run_folder, "time", type("Time", (), {"sleep": until_it_is_renewed}))
        with pytest.raises(UserError, match="still going"), folder.locked():
            pass
    assert not s3.exists(lease)


def as_host(environment, rank, port, restarts, dies):
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK="0")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT=str(restarts))
    hurry(setattr)
    if dies:
        from recsys_tools.train.checkpoints import Checkpoints

        def save_and_die(checkpoints, step, is_last, save=Checkpoints.save):
            save(checkpoints, step, is_last)
            checkpoints.wait()
            uploads[0].upload()
            dist.barrier()
            os._exit(9)

        def collect(self, collect=logs.UploadedLogs.gather_statistics):
            uploads.append(self)
            collect(self)

        uploads, Checkpoints.save, logs.UploadedLogs.gather_statistics = [], save_and_die, collect


def test_restarted_hosts_resume_their_own_run_without_being_told(s3, log, on_disk, tmp_path):
    """torchrun's store outlives the ranks, and its hosts count their restarts differently."""
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    command = ["train", log, *OPTIONS, "--out", "s3://runs/hosts", "--device", "cpu"]
    command += ["--sharding-group-size", 1]  # So that each host has a table to report on.

    def attempt(restarts, dies):
        hosts = [
            start(
                tmp_path / str(rank), command, as_host, environment, rank, agent.port, count, dies
            )
            for rank, count in enumerate(restarts)
        ]
        return list(map(finish, hosts))

    assert attempt([0, 0], dies=True) == [9, 9]
    assert attempt([0, 1], dies=False) == [0, 0], (tmp_path / "0").read_text()
    assert "Resuming after step 2 of 4" in (tmp_path / "0").read_text()
    s3.download("runs/hosts", str(copy := tmp_path / "run"), recursive=True)
    assert predict(copy, log) == pytest.approx(predict(on_disk, log), abs=1e-4)
    assert losses(copy) == pytest.approx(losses(on_disk), abs=1e-4)
    assert {rank for *_, rank in events(copy)} == {0, 1}


def test_a_rank_that_died_while_it_waited_does_not_count_for_the_next_attempt():
    store = dist.HashStore()
    store.set_timeout(timedelta(0))
    with pytest.raises(UserError, match="only 1 of 3 ranks"):
        _agree_on_attempt(store, 3)
    store.set_timeout(timedelta(seconds=60))
    with ThreadPoolExecutor(3) as pool:
        for arrivals in (4, 7):
            assert list(pool.map(_agree_on_attempt, [store] * 3, [3] * 3)) == [arrivals] * 3
