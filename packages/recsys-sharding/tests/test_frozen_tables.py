"""A table that needs no gradient keeps its weights and its optimizer state."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.embeddingbag import EmbeddingBagSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recsys_sharding import ModelParallel2D, load_checkpoint, save_checkpoint
from testkit.ranks import each_scenario, scenarios_in

from . import kit
from . import table_kit as tk

DECAYING = {"optimizer": "exact_row_wise_adagrad", "weight_decay": 0.1, "weight_decay_mode": "l2"}
PLACES = ["whole", "rows", "columns", "copies"]


def in_pairs(places, pooling="SUM", **options):
    """Two tables share each TBE. Those whose name ends in 2 are frozen."""
    module = tk.Tables(
        [name for place in places for name in (f"{place}2", place)], pooling, **options
    )
    for place in places:
        module.weight(f"{place}2").requires_grad_(False)
    return module


def with_momentum(model):
    parameters = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def train(model, optimizer=None, **options):
    """The tables whose weights or optimizer state change in two steps."""
    before = kit.whole_state(model)
    for _ in range(2):
        tk.step(model, tk.own_bags(), optimizer, **options)
    after = kit.whole_state(model)
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    return {key.split(".")[-2] for key in changed}


def check_frozen_before_sharding(kind):
    for fast in (False, True):
        for places, pooling, options in (
            ([*PLACES, "host", "grid"], "SUM", {"group": 4}),
            (PLACES, None, {}),
            (PLACES, "SUM", {"fully_sharded": True}),
        ):
            model = tk.shard(kind, in_pairs(places, pooling), fast=fast, fused=DECAYING, **options)
            assert train(model, with_momentum(model)) == set(places)
            assert not model.module.weight("rows2").requires_grad
            assert model.module.weight("rows").requires_grad


def check_the_others_train_as_if_none_were_frozen(kind):
    for fast in (False, True):
        frozen = tk.shard(kind, in_pairs(["rows"]), fast=fast, fused=DECAYING)
        plain = tk.shard(kind, tk.Tables(["rows2", "rows"]), fast=fast, fused=DECAYING)
        for model, rows in ((frozen, 4), (plain, 8)):
            tk.step(model, [*tk.own_bags(), [-1]], variable=True)
            assert model.sync().rows == rows
        torch.testing.assert_close(tk.tables_of(frozen)["rows"], tk.tables_of(plain)["rows"])
        assert not tk.trained_rows(tk.tables_of(frozen)["rows2"])


def check_freezing_and_unfreezing_between_steps(kind):
    names = ["whole", "rows", "rows2", "copies", "copies2"]
    for wrapper, group, fast in (("ours", 2, False), ("ours", 2, True), ("stock 1d", 4, True)):
        model = tk.shard(kind, tk.Tables(names), wrapper, group, fast, DECAYING)
        dense = with_momentum(model)
        assert train(model, dense) == set(names)
        model.requires_grad_(False)
        assert train(model, dense) == set()
        model.module.weight("rows").requires_grad = True
        model.module.weight("copies").requires_grad_()
        assert not model.module.weight("copies").grad.any()
        assert train(model, dense) == {"rows", "copies"}
        model.requires_grad_(True)
        assert train(model, dense) == set(names)


def check_per_sample_weights_still_get_their_gradient(kind):
    rows = tk.START[[row for bag in tk.own_bags() for row in bag] * 2, : tk.WIDTH]
    for fast in (False, True):
        model = tk.shard(kind, in_pairs(["whole"], weighted=True), group=1, fast=fast)
        batch = tk.batch_of(model.module.names, tk.own_bags(), torch.ones(3)).to(model.device)
        weights = batch.weights().requires_grad_()
        model.module.tables._lookups[0]._emb_modules[0](batch).sum().backward()
        torch.testing.assert_close(weights.grad.cpu(), rows.sum(1))


def check_checkpoints(kind):
    places = ["rows", "copies"]
    for source in (tk.Tables(in_pairs(places).names), in_pairs(places)):
        trained = tk.shard(kind, source, fused=DECAYING)
        model = tk.shard(kind, in_pairs(places), fast=True, fused=DECAYING)
        old, new = with_momentum(trained), with_momentum(model)
        train(trained, old)
        with tk.shared_folder() as folder:
            save_checkpoint(trained, folder, optimizer=old)
            load_checkpoint(model, folder, optimizer=new)
        torch.testing.assert_close(kit.whole_state(model), kit.whole_state(trained))
        assert train(model, new) == set(places)


def check_ranks_must_freeze_alike(kind):
    module = tk.Tables(["rows"]).requires_grad_(dist.get_rank() != 1)
    with pytest.raises(ValueError, match="disagree on the frozen tables"):
        tk.shard(kind, module)


def check_a_lone_bag(kind):
    device = kit.my_device(kind)
    for place in ("data_parallel", "column_wise"):
        bag = nn.EmbeddingBag(50, 8, mode="sum", device="meta").requires_grad_(False)
        model = ModelParallel2D(
            kit.LoneBag(bag),
            device=device,
            sharding_group_size=1,
            sharders=[EmbeddingBagSharder()],
            constraints={"weight": ParameterConstraints(sharding_types=[place], min_partition=8)},
        )
        ids, offsets = torch.tensor([3], device=device), torch.tensor([0, 1], device=device)
        outputs = []
        for _ in range(2):
            outputs.append(model(ids, offsets))
            outputs[-1].sum().backward()
        assert torch.equal(*outputs)
        assert all(weight.grad is None for weight in model.module.bag.parameters())


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(scenario)
