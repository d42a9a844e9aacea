"""The plan that ModelParallel2D makes itself."""

import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.embeddingbag import EmbeddingBagSharder
from torchrec.distributed.planner import ParameterConstraints

from recsys_sharding import ModelParallel2D, load_checkpoint, save_checkpoint
from recsys_sharding._placement import plans
from testkit.ranks import each_scenario, scenarios_in

from . import kit
from . import table_kit as tk

WIDTHS = {"one": 1, "ten": 10, "eight": 8}


def assert_checkpoint_passes(source, target):
    with tk.shared_folder() as folder:
        save_checkpoint(source, folder)
        load_checkpoint(target, folder)
    torch.testing.assert_close(*(kit.whole_tensors(m.state_dict()) for m in (target, source)))


def check_any_width(kind):
    bags = [*tk.own_bags(), [-1, 1]]
    for pooling, options, batch in (
        ("SUM", {"fully_sharded": True}, {"weights": torch.arange(1.0, 6.0)}),
        ("MEAN", {"fast": True}, {"dtype": torch.int32}),
        (None, {}, {}),
    ):
        widths = WIDTHS if pooling else {"one": 10, "ten": 10}
        modules = [tk.Tables([*widths], pooling, "weights" in batch, widths) for _ in range(2)]
        with kit.logged_messages() as said:
            model = tk.shard(kind, modules[0], "planned", **options)
        told = sum("['tables.one', 'tables.ten'] are data-parallel" in each for each in said)
        assert told == (dist.get_rank() == 0)
        for name, rows in tk.step(model, bags, kit.dense_optimizer(model), **batch).items():
            wanted = tk.expected(bags, pooling, batch.get("weights"), widths[name])
            torch.testing.assert_close(rows, wanted, rtol=1e-5, atol=1e-5)
        for table in tk.tables_of(model).values():
            assert tk.trained_rows(table) == tk.OWN_ROWS
        assert_checkpoint_passes(model, tk.shard(kind, modules[1], "planned", group=4))


def check_a_deep_table_stays_fused_beside_a_wide_table_of_the_same_name(kind):
    module = nn.ModuleDict({"wide": tk.Tables(["t"], widths={"t": 1}), "deep": tk.Tables(["t"])})
    plan = ModelParallel2D(module, device=kit.my_device(kind), sharding_group_size=2).plan.plan
    kernels = [plan[f"{half}.tables"]["t"].compute_kernel for half in ("wide", "deep")]
    assert kernels == ["dense", "fused"]


def check_odd_widths_in_a_variable_batch(kind):
    model = tk.shard(kind, tk.Tables([*WIDTHS], widths=WIDTHS), "planned")
    batch = tk.batch_of([*WIDTHS], tk.own_bags(), variable=True)
    picks = torch.tensor([[2, 0, 0, 1], [0, 1, 2, 2], [1, 2, 0, 0]])
    batch._inverse_indices = [*WIDTHS], picks
    found = model(batch.to(model.device))
    sum(rows.sum() for rows in found.values()).backward()
    for (name, width), pick in zip(WIDTHS.items(), picks, strict=True):
        wanted = tk.expected(tk.own_bags(), "SUM", width=width)[pick].float()
        torch.testing.assert_close(found[name].detach().cpu(), wanted, rtol=1e-5, atol=1e-5)


def check_a_lone_bag(kind):
    device = kit.my_device(kind)

    def build(group, width):
        bag = nn.EmbeddingBag(50, width, mode="sum", device="meta")
        options = {"device": device, "sharding_group_size": group}
        return ModelParallel2D(kit.LoneBag(bag), sharders=[EmbeddingBagSharder()], **options)

    for group, width in ((1, 8), (2, 1)):
        model = build(group, width)
        (before,) = (t.clone() for key, t in model.state_dict().items() if "bag" in key)
        ids = torch.tensor([dist.get_rank(), 9], device=device)
        output = model(ids, torch.tensor([0, 2], device=device))
        torch.testing.assert_close(output[0], before[ids].sum(0))
        output.sum().backward()
        kit.dense_optimizer(model).step()
        model.sync()
        moved = (model.state_dict()["bag.weight"] != before).any(1).nonzero().flatten()
        assert moved.tolist() == [0, 1, 2, 3, 9]
        assert_checkpoint_passes(model, build(4, width))
        model.load_state_dict(model.state_dict() | {"bag.weight": before})
        assert torch.equal(model.state_dict()["bag.weight"], before)


def check_constraints_and_batch_size(kind):
    constraints = {
        "a": ParameterConstraints(sharding_types=["column_wise"], min_partition=4),
        "b": ParameterConstraints(sharding_types=["data_parallel"]),
        "c": ParameterConstraints(pooling_factors=[50.0]),
    }
    stock = plans.EmbeddingShardingPlanner
    with (
        mock.patch.object(plans, "EmbeddingShardingPlanner", wraps=stock) as spy,
        kit.logged_messages() as said,
    ):
        model = tk.shard(
            kind, tk.Tables([*"abc"]), "planned", constraints=constraints, batch_size=7
        )
    a, b, c = (model.plan.plan["tables"][name] for name in "abc")
    assert (a.sharding_type, len(a.ranks), b.sharding_type) == ("column_wise", 2, "data_parallel")
    assert c.sharding_type in ("table_wise", "row_wise")
    assert constraints["c"].sharding_types is None
    assert not said
    if dist.get_rank() == 0:
        assert spy.call_args.kwargs["batch_size"] == 7
        assert spy.call_args.kwargs["constraints"]["c"].pooling_factors == [50.0]


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(scenario)
