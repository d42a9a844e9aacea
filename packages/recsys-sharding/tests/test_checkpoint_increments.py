"""Incremental checkpoints restore bit for bit, are small, and survive what full ones survive."""

import contextlib
import json
import shutil
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed import sharding_plan

from recsys_sharding import CheckpointManager, load_checkpoint, save_checkpoint
from recsys_sharding._checkpoint.files import chains, folders, shards, writing
from recsys_sharding._checkpoint.files.paths import CheckpointPath

from . import kit

EXACT = {"rtol": 0, "atol": 0}
ROWS = 60_000


@contextlib.contextmanager
def tiny_patches():
    """Have even the kit's small tables saved as several blocks, each with several patches."""
    with (
        mock.patch.multiple(writing, BLOCK_BYTES=2000, PATCH_BYTES=300),
        mock.patch.object(shards, "TRACKED_BYTES", 1000),
        mock.patch.object(chains, "MAX_SHARE", 1000),
    ):
        yield


def on_one_rank(action, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*arguments)
    dist.barrier()


def folder(path, step):
    return CheckpointPath(path) / f"step-{step:09d}"


def is_incremental(path, step):
    return json.loads(folder(path, step).read("checkpoint.json"))["format_version"] == 3


def steps_in(path):
    return sorted(int(name.removeprefix("step-")) for name in CheckpointPath(path).names())


def a_varied_run(kind, path):
    model = kit.build(kind, optimizer="exact_adagrad")
    optimizer = kit.dense_optimizer(model, torch.optim.Adam)
    options = {"optimizer": optimizer, "keep": 1, "incremental": True, "background": True}
    manager = CheckpointManager(model, path / "run", **options)
    save_checkpoint(model, path / "start")
    with tiny_patches():
        for step in range(1, 6):
            kit.train_step(model, optimizer, step)
            if step == 3:
                load_checkpoint(model, path / "start", weights_only=True)
            if step == 4 and dist.get_rank() == 1:  # On one replica, and hidden from torch.
                for tensor in kit.local_tensors(model):
                    tensor.data[-1:] += 1
            manager.save(step)
        save_checkpoint(model, path / "full", optimizer=optimizer)
        kit.train_step(model, optimizer, 6)  # While the last save is being written.
        manager.wait()
    assert [is_incremental(path / "run", step) for step in range(1, 6)] == [False, *[True] * 4]


def equals_the_full_one(kind, path, group_size):
    states = []
    for name in ("run", "full"):
        model = kit.build(kind, group_size, "exact_adagrad", {"column_shards": 4}, seed=len(name))
        optimizer = kit.dense_optimizer(model, torch.optim.Adam)
        load_checkpoint(model, path / name, optimizer=optimizer)
        states.append((kit.whole_state(model), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*states, **EXACT)


def test_a_restore_equals_a_full_checkpoints_in_every_kind_of_load(ranks, three, tmp_path):
    ranks.run(a_varied_run, tmp_path)
    ranks.run(equals_the_full_one, tmp_path, 4)
    three.run(equals_the_full_one, tmp_path, 3)
    grown = kit.POOLED | {"rows": (500, *kit.POOLED["rows"][1:])}
    for tables, strict in ((kit.POOLED, True), (grown, False)):
        states = []
        for name in ("run", "full"):
            torch.manual_seed(0)
            load_checkpoint(model := kit.Model(tables, "cpu"), tmp_path / name, strict=strict)
            states.append(model.state_dict())
        torch.testing.assert_close(*states, **EXACT)
    with pytest.raises(FileNotFoundError):  # It would read the blocks without their patches.
        dcp.FileSystemReader(tmp_path / "run/step-000000005").read_metadata()


class Run:
    """One table, of which each save changes other rows."""

    def __init__(self, kind, path, s3_options=(), **options):
        fsspec.config.conf["s3"] = dict(s3_options)
        sharding = sharding_plan.row_wise(compute_kernel="fused")
        self.model = kit.build_bags(kind, [ROWS], dist.get_world_size(), sharding)
        self.table, self.path, self.options = kit.local_tensors(self.model)[0].data, path, options
        self.saved = {}
        self.restart()

    def restart(self):
        self.manager = CheckpointManager(self.model, self.path, incremental=True, **self.options)

    def save(self, *steps, every=100):
        for step in steps:
            self.table[step % every :: every] = step + dist.get_rank() / 10
            self.saved[step] = self.table.clone()
            self.manager.save(step)

    def restored_step(self, manager=None):
        now = self.table.clone()
        self.table.zero_()
        step = (manager or CheckpointManager(self.model, self.path)).restore()
        assert torch.equal(self.table, self.saved[step])
        if manager is None:
            self.table.copy_(now)
        return step

    def kinds(self):
        dist.barrier()
        return "".join("fi"[is_incremental(self.path, step)] for step in steps_in(self.path))


def sizes_and_chains(kind, path):
    run = Run(kind, path, keep=None)
    run.save(1, 2)
    data = sum(file.stat().st_size for file in path.glob("step-000000002/*.distcp"))
    assert 0 < data - ROWS // 100 * (8 * 4 + 4) < 20_000  # The header and the archives.
    run.restart()
    assert run.restored_step(run.manager) == 2
    with mock.patch.object(chains, "MAX_LINKS", 3):
        run.save(3, 4, 5)
    run.save(6, every=1)
    run.save(7, 8, 9, every=5)  # The third of these would take the chain past half of a full save.
    run.restart()  # With no restore, it knows nothing of the last checkpoint's rows.
    run.save(10)
    run.manager.save(11, full=True)
    run.save(12)
    assert run.kinds() == "fiiiffiifffi"
    assert run.restored_step() == 12


def test_a_save_is_full_only_when_it_has_to_be(ranks, tmp_path):
    ranks.run(sizes_and_chains, tmp_path)


@mock.patch.object(chains, "MAX_LINKS", 2)
def retention(kind, path):
    for keep, expected in ((1, [7, 8]), (2, [4, 7, 8]), (3, [4, 5, 6, 7, 8])):
        run = Run(kind, path / str(keep), keep=keep)
        run.save(*range(1, 9))
        assert steps_in(run.path) == expected
        assert run.restored_step() == 8
    # A user's copy needs its chain too, and a link to a checkpoint finds it.
    on_one_rank(shutil.copytree, run.path / "step-000000005", run.path / "5")
    on_one_rank((path / "link").symlink_to, run.path / "5")
    run.save(*range(9, 15))
    for kept in (run.path / "5", path / "link"):
        load_checkpoint(run.model, kept)
        assert torch.equal(run.table, run.saved[5])
    on_one_rank(shutil.copytree, run.path / "5", path / "alone")
    with pytest.raises(ValueError, match=r"step-000000004/.* is missing.* folders that it builds"):
        load_checkpoint(run.model, path / "alone")


def test_keep_leaves_what_is_needed_and_a_second_full_checkpoint(three, tmp_path):
    three.run(retention, tmp_path)


def damaged_links(kind, path, s3_options):
    run = Run(kind, path, s3_options, keep=5)
    run.save(1, 2, 3, 4)
    on_one_rank(folder(path, 2).remove, ".incremental")  # The later ones need only its data.
    assert run.restored_step() == 4
    data = bytearray(folder(path, 3).read("__1_0.distcp"))
    data[len(data) // 2] ^= 1
    on_one_rank(folder(path, 3).write, "__1_0.distcp", bytes(data))
    with mock.patch.object(folders, "_has_checksum", wraps=folders._has_checksum) as compare:
        assert run.restored_step(run.manager) == 1
    shared = json.loads(folder(path, 1).read("checksums.json"))[f"__{dist.get_rank()}_0.distcp"]
    assert [call.args[1] for call in compare.call_args_list].count(shared) == 1
    run.save(2)
    assert (run.kinds(), run.restored_step()) == ("fi", 2)
    on_one_rank(folder(path, 1).remove, "__2_0.distcp")  # As when someone frees space.
    run.save(3)
    assert (run.kinds()[-1], run.restored_step()) == ("f", 3)


def test_a_damaged_link_is_neither_restored_nor_built_on(three, store):
    three.run(damaged_links, *store)


@mock.patch.object(chains, "MAX_LINKS", 2)
def stopping_everywhere(kind, path):
    run, outcomes = Run(kind, path, keep=1), []
    run.save(last := 1)
    for step in range(2, 40):
        with kit.no_changes_after(step - 2), contextlib.suppress(OSError):
            run.save(step)
            last = step
            outcomes.append(is_incremental(path, step))
        with kit.logged_messages() as messages:
            assert run.restored_step() == last
        assert not messages
        if len(outcomes) == 9:
            return outcomes


def test_a_save_that_stops_at_any_file_change_loses_no_row(three, tmp_path):
    assert three.run(stopping_everywhere, tmp_path) == [[True, True, False] * 3] * 3
