"""`strict=False` loads what fits, and an unsharded model loads without a process group."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import sharding_plan
from torchrec.distributed.types import ShardingPlan

from recsys_sharding import ModelParallel2D, load_checkpoint, save_checkpoint
from testkit.ranks import run_once

from . import kit

FUSED = {"compute_kernel": "fused"}
SHARDINGS = {
    "rows": sharding_plan.row_wise(**FUSED),
    "columns": sharding_plan.column_wise(ranks=[0, 1], **FUSED),
    "copied": sharding_plan.data_parallel(),
}
YESTERDAY = {"same": 20, "rows": 31, "columns": 17, "copied": 5, "shrunk": 9, "gone": 7}
TODAY = {"same": 20, "rows": 100, "columns": 40, "copied": 6, "shrunk": 8, "added": 11}


def key(table):
    return f"bags.embedding_bags.{table}.weight"


class Model(nn.Module):
    def __init__(self, sizes, outputs, device="meta"):
        super().__init__()
        tables = [EmbeddingBagConfig(n, 8, name, feature_names=[name]) for name, n in sizes.items()]
        self.bags = EmbeddingBagCollection(tables, device=torch.device(device))
        self.body, self.head = nn.Linear(48, 4), nn.Linear(4, outputs, bias=False)

    def forward(self, ids):
        return self.head(self.body(self.bags(ids).values())).square().sum()


def trained(kind, sizes, outputs, optimizer="exact_row_wise_adagrad", dense=torch.optim.Adam):
    module, sharder = Model(sizes, outputs), kit.make_sharders(optimizer)[0]
    shardings = {name: SHARDINGS.get(name, sharding_plan.table_wise(1, **FUSED)) for name in sizes}
    plan = sharding_plan.construct_module_sharding_plan(module.bags, shardings, sharder, 2, 2, kind)
    model = ModelParallel2D(
        module,
        device=kit.my_device(kind),
        sharding_group_size=2,
        plan=ShardingPlan({"bags": plan}),
        sharders=[sharder],
    )
    train(model, dense := kit.dense_optimizer(model, dense), sizes)
    return model, dense


def train(model, optimizer, sizes):
    ids = torch.cat([torch.randint(rows, (30,)) for rows in sizes.values()])
    model(
        KeyedJaggedTensor(list(sizes), ids, lengths=torch.ones_like(ids)).to(model.device)
    ).backward()
    optimizer.step()


def moments(model, optimizer):
    states = {name: optimizer.state.get(each) for name, each in model.named_parameters()}
    return {name: state["exp_avg"].clone() for name, state in states.items() if state}


def warm_start(kind, path, fused):
    old, old_optimizer = trained(kind, YESTERDAY, 1, fused)
    save_checkpoint(old, path, optimizer=old_optimizer)
    model, optimizer = trained(kind, TODAY, 2, fused)
    saved, expected = kit.whole_state(old), kit.whole_state(model)
    kept = {name: each for name, each in moments(old, old_optimizer).items() if "body" in name}
    expected_moments = moments(model, optimizer) | kept
    with pytest.raises(ValueError, match="Pass strict=False"):
        load_checkpoint(model, path, optimizer=optimizer)
    with kit.logged_messages() as messages:
        report = load_checkpoint(model, path, optimizer=optimizer, strict=False)

    for name, value in expected.items():
        if name == "columns.momentum1" and value.dim() == 1:
            value.view(2, 40)[:, :17] = saved[name].view(2, 17)
        elif not any(word in name for word in ("shrunk", "added", "head")):
            value[: len(saved[name])] = saved[name]
    torch.testing.assert_close(kit.whole_state(model), expected, rtol=0, atol=0)
    torch.testing.assert_close(moments(model, optimizer), expected_moments, rtol=0, atol=0)
    train(model, optimizer, TODAY)
    kit.assert_sync_gives_dense_average(model)
    return report, messages


@pytest.mark.parametrize("fused", ["exact_row_wise_adagrad", "exact_adagrad"])
def test_what_fits_is_loaded_and_the_rest_is_named(ranks, tmp_path, fused):
    (report, (logged,)), *others = ranks.run(warm_start, tmp_path, fused)
    assert others == [(report, [])] * 3
    assert sorted(report.loaded) == [key("same"), "body.bias", "body.weight"]
    assert report.grown == {key("rows"): (31, 100), key("columns"): (17, 40), key("copied"): (5, 6)}
    assert (report.new, report.dropped) == ([key("added")], [key("gone")])
    assert report.mismatched.keys() == {key("shrunk"), "head.weight"}
    assert report.state_left.keys() == {key("copied")}
    for name in ("rows", "columns", "copied", "added", "gone", "shrunk", "head"):
        assert f"{name}.weight'" in logged


def other_optimizers(kind, path):
    old, old_optimizer = trained(kind, TODAY, 1)
    save_checkpoint(old, path, optimizer=old_optimizer)
    model, optimizer = trained(kind, TODAY, 1, "exact_adagrad", torch.optim.AdamW)
    expected = kit.whole_state(model) | kit.whole_tensors(old.state_dict())
    before = moments(model, optimizer)
    report = load_checkpoint(model, path, optimizer=[optimizer], strict=False)
    actual = kit.whole_state(model), moments(model, optimizer)
    torch.testing.assert_close(actual, (expected, before), rtol=0, atol=0)
    assert report.state_left.keys() == set(report.loaded)
    with pytest.raises(ValueError, match="nothing in the checkpoint fits"):
        load_checkpoint(kit.build_bags(kind, [8]), path, strict=False)
    return kit.whole_tensors(old.state_dict())


def test_other_optimizers_start_afresh_and_an_unsharded_model_needs_no_group(ranks, tmp_path):
    saved = ranks.run(other_optimizers, tmp_path)[0]
    assert not dist.is_initialized()
    plain = Model(TODAY, 1, ranks.kind)
    assert sorted(load_checkpoint(plain, tmp_path).loaded) == sorted(saved)
    torch.testing.assert_close(plain.cpu().state_dict(), saved, rtol=0, atol=0, check_device=False)
    larger = Model(TODAY | {"rows": 101}, 1, "cpu")
    assert load_checkpoint(larger, tmp_path, strict=False).grown == {key("rows"): (100, 101)}
    assert torch.equal(larger.state_dict()[key("rows")][:100], saved[key("rows")])
    with pytest.raises(ValueError, match="on the meta device"):
        load_checkpoint(Model(TODAY, 1), tmp_path)


def narrowing(kind, path):
    def build(data_type, dtype, count_type):
        sharding, table = sharding_plan.row_wise(**FUSED), {"data_type": data_type}
        model = kit.build_bags(kind, [8], 4, sharding, table=table)
        model.module.scale = nn.Parameter(torch.ones(1, dtype=dtype))
        model.module.register_buffer("count", torch.ones(1, dtype=count_type))
        return model, torch.optim.SGD([model.module.scale], momentum=0.9)

    old, old_optimizer = build(DataType.FP32, torch.float32, torch.int64)
    new, optimizer = build(DataType.FP16, torch.float16, torch.int16)
    old_optimizer.state[old.module.scale]["momentum_buffer"] = momentum = torch.ones(1)
    on_one_rank = kit.local_tensors(old)[0].data[: dist.get_rank() == 2]
    before = kit.flat(new)
    for at, values in enumerate((on_one_rank, momentum, old.module.count)):
        values.fill_(-70_000)
        save_checkpoint(old, path / f"{at}", optimizer=old_optimizer)
        with pytest.raises(ValueError, match=r"value -70000 .* torch\.(float|int)16 cannot hold"):
            load_checkpoint(new, path / f"{at}", optimizer=optimizer, strict=bool(at))
        assert torch.equal(kit.flat(new), before)
        values.fill_(30_000)
    save_checkpoint(old, path / "fits", optimizer=old_optimizer)
    load_checkpoint(new, path / "fits", optimizer=optimizer)
    assert torch.equal(kit.local_tensors(new)[0], kit.local_tensors(old)[0].half())
    torch.testing.assert_close(
        optimizer.state[new.module.scale]["momentum_buffer"], momentum.half()
    )


def test_a_value_that_a_narrower_type_cannot_hold_is_refused_first(gloo, tmp_path):
    gloo.run(narrowing, tmp_path)


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peaks(kind, path):
    """The peak memory that a save and a load add, for one table of 512 MB."""
    model, plain = kit.build_bags(kind, [16_000_000]), kit.Bags([16_000_000]).to_empty(device="cpu")
    next(plain.parameters()).data.zero_()
    for call in (lambda: save_checkpoint(model, path), lambda: load_checkpoint(plain, path)):
        Path("/proc/self/clear_refs").write_text("5")
        before = megabytes("VmRSS")
        call()
        assert megabytes("VmHWM") - before < 256  # The threads' allocators keep 100 to 170.
    assert torch.equal(next(plain.parameters()), kit.local_tensors(model)[0])


def test_neither_a_save_nor_a_load_copies_a_full_table(tmp_path):
    run_once("cpu", 1, peaks, tmp_path)
