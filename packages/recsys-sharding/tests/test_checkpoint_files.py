"""Damaged checkpoints, and checkpoints at URLs."""

import collections
import contextlib
import hashlib
import json
import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from recsys_sharding import CheckpointManager, load_checkpoint, save_checkpoint
from recsys_sharding._adapters.serialization import user_allows_a_container
from recsys_sharding._checkpoint.files import folders, reading, writing
from testkit.pickles import MakesFolder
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
            if version == data:  # The index of one model is always the same.
                continue
            with on_the_first_rank() as is_first:
                if is_first:
                    shutil.copytree(good, bad, dirs_exist_ok=True)
                    (bad / name).unlink() if version is None else (bad / name).write_bytes(version)
            with pytest.raises((ValueError, FileNotFoundError), match=r"damaged|no complete"):
                load_checkpoint(target, bad)
    assert torch.equal(kit.flat(target), before)

    with mock.patch.object(folders, "_has_checksum", wraps=folders._has_checksum) as compare:
        load_checkpoint(target, good)
    assert torch.equal(kit.flat(target), kit.flat(model))
    names = {v: k for k, v in json.loads((good / "checksums.json").read_text()).items()}
    return [names[call.args[1]] for call in compare.call_args_list]


def test_damage_is_found_on_every_rank_before_anything_changes(gloo, tmp_path):
    checked = collections.Counter(name for part in gloo.run(damage, tmp_path) for name in part)
    assert checked == {".metadata": 4} | {f"__{rank}_0.distcp": 1 for rank in range(4)}
    folder = tmp_path / "good"
    assert json.loads((folder / "checksums.json").read_text()) == {
        name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in checked
    }


def failed_save(kind, path):
    model = kit.build_bags(kind, [8])
    (path / "checkpoint.json").write_text("the user's own")
    full = mock.patch("pickle.dumps", side_effect=OSError("the disk is full"))
    with full, pytest.raises(OSError, match="the disk is full"):
        save_checkpoint(model, path)
    assert [file.name for file in path.iterdir()] == ["checkpoint.json"]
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


def in_blocks(kind, path):
    model, other = kit.build(kind), kit.build(kind, 4, seed=9)
    with mock.patch.object(writing, "BLOCK_BYTES", 1000):
        save_checkpoint(model, path)
    index = dcp.FileSystemReader(path).read_metadata()
    assert len(index.state_dict_metadata["model." + kit.weight_key("whole")].chunks) == 10
    by_torch = {"model": {key: torch.zeros(v.size()) for key, v in model.state_dict().items()}}
    dcp.load(by_torch, checkpoint_id=path)
    with mock.patch.object(reading, "BLOCK_BYTES", 1000):  # Then some count as full shards.
        load_checkpoint(other, path)
    for loaded in (by_torch["model"], kit.whole_tensors(other.state_dict())):
        torch.testing.assert_close(loaded, kit.whole_tensors(model.state_dict()), rtol=0, atol=0)


def test_tables_are_cut_into_blocks_that_torch_reads_too(ranks, tmp_path):
    ranks.run(in_blocks, tmp_path)


def with_code(kind, path):
    model = kit.build_bags(kind, [8])
    model.module.scale = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([model.module.scale])
    optimizer.state[model.module.scale]["projector"] = MakesFolder(path / "ran")
    save_checkpoint(model, path / "step-1", optimizer=optimizer)
    manager = CheckpointManager(model, path, optimizer=optimizer)
    loads = [manager.restore, lambda: load_checkpoint(model, path / "step-1", optimizer=optimizer)]
    for call in (*loads, lambda: manager.save(2)):
        with pytest.raises(ValueError, match=r"projector.* without running code"):
            call()
    with on_the_first_rank() as is_first:
        if is_first:
            (path / "evil").mkdir()
            (path / "evil/.metadata").write_bytes(pickle.dumps(MakesFolder(path / "ran")))
    with pytest.raises(ValueError, match=r"names posix\.mkdir"):
        load_checkpoint(model, path / "evil")
    assert not (path / "ran").exists()

    optimizer.state[model.module.scale]["projector"] = range(3)
    save_checkpoint(model, path / "trusted", optimizer=optimizer)
    optimizer.state.clear()
    with pytest.raises(ValueError, match=r"projector.* holds .*range.*safe_globals"):
        load_checkpoint(model, path / "trusted", optimizer=optimizer)
    with torch.serialization.safe_globals([range]):
        load_checkpoint(model, path / "trusted", optimizer=optimizer)
    assert optimizer.state[model.module.scale]["projector"] == range(3)

    assert not user_allows_a_container()  # So by default, torch's reader alone decides.
    # It refuses these containers, whatever is allowed.
    value = collections.deque([collections.defaultdict(int, a=torch.ones(1))])
    for name, items in (("containers", value), ("hidden", (value, MakesFolder(path / "ran")))):
        optimizer.state[model.module.scale]["projector"] = items
        save_checkpoint(model, path / name, optimizer=optimizer)
    with torch.serialization.safe_globals([collections.deque, collections.defaultdict, int]):
        load_checkpoint(model, path / "containers", optimizer=optimizer)
        assert optimizer.state[model.module.scale]["projector"] == value
        with pytest.raises(ValueError, match=r"holds \['posix\.mkdir'\]"):
            load_checkpoint(model, path / "hidden", optimizer=optimizer)
    assert not (path / "ran").exists()


def test_a_load_builds_only_the_classes_that_the_user_allows(gloo, tmp_path):
    gloo.run(with_code, tmp_path)
