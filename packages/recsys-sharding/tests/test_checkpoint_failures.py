"""Kills, signals, full disks and damage lose no intact checkpoint, on a disk or on an S3 server."""

import contextlib
import errno
import itertools
import os
import pathlib
import resource
import signal
import sys
import threading
from datetime import timedelta
from unittest import mock

import fsspec
import pytest
import torch.distributed as dist
from torchrec.distributed import sharding_plan

from recsys_sharding import CheckpointManager, load_checkpoint, save_checkpoint
from recsys_sharding._checkpoint import manager as manager_module
from recsys_sharding._checkpoint import shield
from recsys_sharding._checkpoint.files import writing
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from testkit.ranks import Ranks

from . import kit


def small_model(kind, s3_options=()):
    """A model with one table, which `save` fills with the step."""
    fsspec.config.conf["s3"] = dict(s3_options)
    sharding = sharding_plan.row_wise(compute_kernel="fused")
    return kit.build_bags(kind, [4000], dist.get_world_size(), sharding)


def save(manager, model, step):
    kit.local_tensors(model)[0].data.fill_(step)
    manager.save(step)


def restored_step(model, path):
    step = CheckpointManager(model, path).restore()
    assert step is None or (kit.local_tensors(model)[0] == step).all()
    return step


def stopping_everywhere(kind, path, s3_options):
    model, last, outcomes = small_model(kind, s3_options), None, []
    for step in range(1, 40):
        manager = CheckpointManager(model, path, keep=1)
        with kit.no_changes_after(step - 1), contextlib.suppress(OSError):
            save(manager, model, step)
            last = step
        with kit.logged_messages() as messages:
            assert restored_step(model, path) == last
        assert not messages
        outcomes.append(last == step)
        if sum(outcomes) == 3:
            break
    save(CheckpointManager(model, path, keep=1), model, 50)
    assert restored_step(model, path) == 50
    return outcomes, CheckpointPath(path).names()


def test_a_save_that_stops_at_any_file_change_loses_no_checkpoint(three, store):
    for outcomes, names in three.run(stopping_everywhere, *store):
        assert outcomes.count(False) >= 6
        assert outcomes.count(True) == 3
        assert names == {"step-000000050"}


def damaged(kind, path, s3_options):
    model = small_model(kind, s3_options)
    manager = CheckpointManager(model, path, keep=3, background=True)
    for step in (1, 2, 3):
        save(manager, model, step)
    manager.wait()

    def on_one_rank(change, step, *arguments):
        if dist.get_rank() == 0:
            change(CheckpointPath(path) / f"step-{step:09d}", *arguments)
        dist.barrier()

    on_one_rank(CheckpointPath.write, 3, "__2_0.distcp", b"other bytes")
    on_one_rank(CheckpointPath.remove, 2, ".metadata")
    with kit.logged_messages() as messages:
        assert manager.restore() == 1
    assert ["'__2_0.distcp' has changed" in messages[0], "is missing" in messages[1]] == [True] * 2
    save(manager, model, 2)
    manager.wait()
    assert CheckpointPath(path).names() == {"step-000000001", "step-000000002"}
    assert restored_step(model, path) == 2
    on_one_rank(CheckpointPath.write, 2, "checkpoint.json", b'{"format_version": 2, "step": 1}')
    on_one_rank(CheckpointPath.remove, 1, "checksums.json")
    with pytest.raises(ValueError, match="is missing, and there is no earlier one"):
        manager.restore()


def test_every_rank_falls_back_from_a_damaged_checkpoint_to_an_earlier_one(gloo, store):
    gloo.run(damaged, *store)


def full_disk(kind, path, background):
    model, limits = small_model(kind), resource.getrlimit(resource.RLIMIT_FSIZE)
    manager = CheckpointManager(model, path, keep=1, background=background)
    save(manager, model, 1)
    manager.wait()
    if dist.get_rank() == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        if background:
            save(manager, model, 2)
        with pytest.raises(OSError, match=r"step-000000002' \(File too large") as raised:
            save(manager, model, 2 + background)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert os.listdir(path) == ["step-000000001"]
    assert restored_step(model, path) == 1
    save(manager, model, 3)
    assert manager.restore() == 3


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_on_one_rank_raises_on_all_and_loses_no_checkpoint(gloo, tmp_path, background):
    gloo.run(full_disk, tmp_path, background)


def emptied(kind, path):
    model = small_model(kind)
    manager = CheckpointManager(model, path)
    for step in (1, 2):
        save(manager, model, step)
    for step in (2, 1):
        if dist.get_rank() == 0:
            for file in (path / f"step-{step:09d}").iterdir():
                file.unlink()
        dist.barrier()
        if step == 2:
            with kit.logged_messages() as messages:
                assert restored_step(model, path) == 1
            assert "its files are gone" in messages[0]
    with pytest.raises(ValueError, match="its files are gone, and there is no earlier one"):
        restored_step(model, path)
    with pytest.raises(FileNotFoundError, match="leads nowhere"):
        restored_step(model, path / "unmounted/run")


def test_lost_files_and_broken_links_raise_instead_of_starting_afresh(gloo, tmp_path):
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    gloo.run(emptied, tmp_path)


class StorePath:
    """Like cloudpathlib's paths, whose `__fspath__` is a local cache."""

    def __init__(self, url):
        self.url = url

    def __str__(self):
        return self.url

    def __fspath__(self):
        return "/a/cache"


def on_s3(kind, s3_options):
    model, is_first = small_model(kind, s3_options), dist.get_rank() == 0
    s3 = fsspec.filesystem("s3")
    for call in (restored_step, load_checkpoint, save_checkpoint):
        with pytest.raises(FileNotFoundError, match="no bucket 'mistyped'"):
            call(model, "s3://mistyped/run")
        url = pathlib.Path("s3://bucket/run")
        for path in (url, url.absolute(), pathlib.Path("unknown://bucket/run")):
            with pytest.raises(ValueError, match="Pass the URL as a string"):
                call(model, path)
    others = ["other/step-000000001/__0_0.distcp", "run/step-000000001/notes"]
    if is_first:  # What a killed save leaves, beside uploads that are not its own.
        s3.touch("bucket/run/step-000000001/unfinished")
        for key in ("run/step-000000001/__3_0.distcp", *others):
            s3.call_s3("create_multipart_upload", Bucket="bucket", Key=key)
    with mock.patch.multiple(writing, BLOCK_BYTES=16_000, FILE_BYTES=16_000):
        save(CheckpointManager(model, StorePath("s3://bucket//run")), model, 2)
    assert sorted(upload["Key"] for upload in s3.list_multipart_uploads("bucket")) == others
    assert "mistyped" not in s3.ls("", refresh=True)
    assert "__3_1.distcp" in CheckpointPath("s3://bucket/run/step-000000002").names()
    kit.local_tensors(model)[0].data.zero_()
    assert restored_step(model, "s3://bucket/run") == 2


def test_buckets_path_objects_killed_uploads_and_large_files_on_s3(gloo, s3_options):
    gloo.run(on_s3, s3_options)


class Preempted(BaseException):
    pass


@contextlib.contextmanager
def signalled_in(owner, name, handler):
    """The first call of that function gets a SIGUSR1, and goes on once its handler has begun."""
    original, has_begun = getattr(owner, name), threading.Event()

    def call(*arguments):
        if not has_begun.is_set():
            os.kill(os.getpid(), signal.SIGUSR1)
            assert has_begun.wait(60)
        return original(*arguments)

    before = signal.signal(signal.SIGUSR1, lambda *_: (has_begun.set(), handler()))
    with mock.patch.object(owner, name, call), pytest.raises(Preempted):
        yield
    signal.signal(signal.SIGUSR1, before)


def signalled(kind, path):
    model, steps = small_model(kind), itertools.count(1)

    def leave():
        raise Preempted

    def save_and_leave():
        manager.save(step)
        manager.wait()
        raise Preempted

    functions = (
        (manager_module, "collect_state"),
        (writing, "_host_copy"),
        (CheckpointPath, "create"),
    )
    for background, (owner, name) in itertools.product((False, True), functions):
        manager, step = CheckpointManager(model, path, keep=1, background=background), next(steps)
        handler = leave if step % 2 else save_and_leave
        if dist.get_rank() == 1:
            with signalled_in(owner, name, handler):
                save(manager, model, step)
                manager.wait()
            assert not (path / f"step-{step:09d}/unfinished").exists()
            manager.save(step)  # As a program does that cannot know how far it had come.
        else:
            save(manager, model, step)
        manager.wait()
        assert restored_step(model, path) == step


def test_a_signal_on_one_rank_lets_the_save_finish_on_all(gloo, tmp_path):
    gloo.run(signalled, tmp_path)


def test_an_exception_at_any_line_of_the_wait_leaves_the_work_undone_or_done_once():
    def interrupt_line(count):
        lines, done = itertools.count(), []

        def trace(frame, event, _):
            if frame.f_code is shield.run_shielded.__code__ or frame.f_code.co_name == "wait":
                if event == "line" and next(lines) == count:
                    raise Preempted
                return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            shield.run_shielded(lambda _: done.append(threading.Event().wait(0.002)))
        except Preempted:
            return len(done)
        finally:
            sys.settrace(before)

    runs = list(itertools.takewhile(lambda n: n is not None, map(interrupt_line, range(99))))
    assert runs == sorted(runs)
    assert set(runs) == {0, 1}


def stuck(kind, path):
    model, may_write = small_model(kind), threading.Event()
    options = dist.group.WORLD._get_backend(model.device).options
    before, options._timeout = options._timeout, timedelta(seconds=77)
    manager = CheckpointManager(model, path, background=True)
    options._timeout = before
    assert manager._writers._peers.timeout == timedelta(seconds=77)
    with mock.patch.object(os, "fsync", side_effect=lambda _: may_write.wait(60)):
        save(manager, model, 1)
        may_write.set()
        manager.wait()
    assert restored_step(model, path) == 1


def test_a_background_save_has_the_jobs_timeout(gloo, tmp_path):
    gloo.run(stuck, tmp_path)


def killed(kind, path):
    model = small_model(kind)
    manager = CheckpointManager(model, path, keep=1, background=True)
    save(manager, model, 1)
    manager.wait()
    if dist.get_rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    save(manager, model, 2)
    manager.wait()


def after_the_kill(kind, path):
    return restored_step(small_model(kind), path)


def test_the_other_ranks_raise_if_one_is_killed_in_a_save(gloo, tmp_path):
    with Ranks("cpu", 2) as two:
        survivor, _ = two.submit(killed, tmp_path)
        with pytest.raises(Exception, match=r"Connection (closed|reset) by peer"):
            survivor.result(60)
    assert (tmp_path / "step-000000002/unfinished").exists()
    assert gloo.run(after_the_kill, tmp_path) == [1] * 4
