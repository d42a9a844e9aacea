"""Damaged checkpoints, and checkpoints at URLs."""

import collections
import contextlib
import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from recsys_sharding import load_checkpoint, save_checkpoint
from recsys_sharding._checkpoint.folder import Folder
from testkit.ranks import run_once

from . import kit

DATA = "__2_0.distcp"


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def zero_a_block(data):
    return data[:-3000] + bytes(2000) + data[-1000:] if len(data) > 3000 else bytes(len(data))


@contextlib.contextmanager
def on_the_first_rank():
    dist.barrier()
    yield dist.get_rank() == 0
    dist.barrier()


def damage(kind, path):
    good, older, bad = path / "good", path / "older", path / "bad"
    model = kit.build(kind)
    for step, folder in enumerate((older, good)):
        kit.train_step(model, kit.dense_optimizer(model), step)
        save_checkpoint(model, folder)
    target = kit.build(kind, seed=9)
    before = kit.flat(target)
    for name in (DATA, ".metadata", "checksums.json"):
        data = (good / name).read_bytes()
        versions = [flip_a_bit(data), zero_a_block(data), data[:-1], (older / name).read_bytes()]
        for version in [*versions, (good / "__0_0.distcp").read_bytes(), None]:
            with on_the_first_rank() as is_first:
                if is_first:
                    shutil.copytree(good, bad, dirs_exist_ok=True)
                    (bad / name).unlink() if version is None else (bad / name).write_bytes(version)
            with pytest.raises((ValueError, FileNotFoundError), match=r"damaged|no complete"):
                load_checkpoint(target, bad)
    assert torch.equal(kit.flat(target), before)

    with mock.patch.object(Folder, "_compare", autospec=True) as compare:
        load_checkpoint(target, good)
    assert torch.equal(kit.flat(target), kit.flat(model))
    return [call.args[1] for call in compare.call_args_list]


def test_damage_is_found_on_every_rank_before_anything_changes(gloo, tmp_path):
    checked = collections.Counter(name for part in gloo.run(damage, tmp_path) for name in part)
    assert checked == {".metadata": 4} | {f"__{rank}_0.distcp": 1 for rank in range(4)}
    folder = tmp_path / "good"
    assert json.loads((folder / "checksums.json").read_text()) == {
        name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in checked
    }


def failed_save(kind, path):
    model = kit.build_bags(kind, [8])
    full = mock.patch.object(Path, "rename", side_effect=OSError("the disk is full"))
    with full, pytest.raises((OSError, ValueError), match="the disk is full"):
        save_checkpoint(model, path)
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load_checkpoint(model, path)
    save_checkpoint(model, path)
    load_checkpoint(model, path)


def test_a_save_that_fails_at_its_last_step_can_be_repeated(gloo, tmp_path):
    gloo.run(failed_save, tmp_path)


def at_a_url(kind, url):
    group_size = min(2, dist.get_world_size())
    model, other = (kit.build_bags(kind, [50, 9], group_size) for _ in range(2))
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load_checkpoint(other, url)
    kit.look_up(model, [[1], [2]]).backward()
    save_checkpoint(model, url)
    with pytest.raises(FileExistsError, match="holds a checkpoint"):
        save_checkpoint(other, url)
    load_checkpoint(other, url)
    torch.testing.assert_close(kit.whole_state(other), kit.whole_state(model), rtol=0, atol=0)


def test_a_file_url(ranks, tmp_path):
    ranks.run(at_a_url, f"file://{tmp_path}/checkpoint")


def test_a_file_system_without_folders_or_descriptors():
    run_once("cpu", 1, at_a_url, "memory://bucket/checkpoint")
