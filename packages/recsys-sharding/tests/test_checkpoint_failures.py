"""Kills, full disks and damage lose no whole checkpoint, on a disk or on an S3 server."""

import contextlib
import errno
import itertools
import os
import resource
import signal
from unittest import mock

import fsspec
import pytest
import torch.distributed as dist
from torchrec.distributed import sharding_plan

from recsys_sharding import CheckpointManager
from recsys_sharding._checkpoint.place import Place
from testkit.ranks import Ranks

from . import kit


@pytest.fixture(scope="module")
def s3_options():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    yield {"endpoint_url": endpoint, "key": "test", "secret": "test"}
    server.stop()


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    """A path, and the options that s3fs needs for it."""
    if request.param == "disk":
        return str(tmp_path), {}
    return f"s3://bucket/{tmp_path.name} [1]", request.getfixturevalue("s3_options")


def small_model(kind, s3_options=()):
    """Its table has the number of the step."""
    fsspec.config.conf["s3"] = dict(s3_options)
    place = sharding_plan.row_wise(compute_kernel="fused")
    return kit.build_bags(kind, [4000], dist.get_world_size(), place)


def save(manager, model, step):
    kit.local_tensors(model)[0].data.fill_(step)
    manager.save(step)


def restored_step(model, path):
    step = CheckpointManager(model, path).restore()
    assert step is None or (kit.local_tensors(model)[0] == step).all()
    return step


class Stop(Exception):
    pass


@contextlib.contextmanager
def no_changes_after(count):
    """As if the first rank had died there: the clean-up after the error has no effect either."""
    changes = itertools.count()

    def guarded(method):
        def call(*arguments):
            if dist.get_rank() == 0 and next(changes) >= count:
                raise Stop
            return method(*arguments)

        return call

    names = "create", "remove", "remove_if_empty"
    with mock.patch.multiple(Place, **{name: guarded(getattr(Place, name)) for name in names}):
        yield


def stopping_everywhere(kind, path, s3_options):
    model, last, outcomes = small_model(kind, s3_options), None, []
    for step in range(1, 40):
        manager = CheckpointManager(model, path, keep=1)
        with no_changes_after(step - 1), contextlib.suppress(OSError):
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
    return outcomes, Place(path).names()


def test_a_save_may_stop_before_any_change(gloo, store):
    for outcomes, names in gloo.run(stopping_everywhere, *store):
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
            change(Place(path) / f"step-{step:09d}", *arguments)
        dist.barrier()

    on_one_rank(Place.write, 3, "__2_0.distcp", b"other bytes")
    on_one_rank(Place.remove, 2, ".metadata")
    with kit.logged_messages() as messages:
        assert manager.restore() == 1
    assert ["'__2_0.distcp' has changed" in messages[0], "is missing" in messages[1]] == [True] * 2
    save(manager, model, 2)
    manager.wait()
    assert Place(path).names() == {"step-000000001", "step-000000002"}
    assert restored_step(model, path) == 2
    on_one_rank(Place.write, 2, "checkpoint.json", b'{"format_version": 2, "step": 1}')
    on_one_rank(Place.remove, 1, "checksums.json")
    with pytest.raises(ValueError, match="is missing, and there is no earlier one"):
        manager.restore()


def test_damage_gives_way_to_the_checkpoint_before_on_every_rank(gloo, store):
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
def test_a_full_disk_on_one_rank_raises_on_all_and_costs_nothing(gloo, tmp_path, background):
    gloo.run(full_disk, tmp_path, background)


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


def test_the_other_ranks_hear_of_one_that_is_killed_in_a_save(gloo, tmp_path):
    with Ranks("cpu", 2) as two:
        survivor, _ = two.submit(killed, tmp_path)
        with pytest.raises(Exception, match=r"Connection (closed|reset) by peer"):
            survivor.result(60)
    assert (tmp_path / "step-000000002/unfinished").exists()
    assert gloo.run(after_the_kill, tmp_path) == [1] * 4
