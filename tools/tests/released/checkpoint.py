"""A small sharded model for two ranks, whose losses do not depend on its plan.

Stored checkpoints fit this model and these batches, so never change them.
"""

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from recsys_sharding import ModelParallel2D, fused_params, load_checkpoint, save_checkpoint

from .pickles import ramp

TABLES = ("users", "shops")
# The sharding group's size, and the table that is split by rows.
PLANS = {"as_saved": (2, "users"), "other_split": (2, "shops"), "two_replicas": (1, None)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tables = [EmbeddingBagConfig(8, 4, name, feature_names=[name]) for name in TABLES]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = torch.nn.Linear(8, 1)

    def forward(self, ids):
        return (self.head(self.bags(ids).values()) - 1).square().mean()


def save_and_go_on(path):
    """The losses of the steps after the checkpoint."""
    model, optimizer = build("as_saved", Model())
    train(model, optimizer, range(3))
    save_checkpoint(model, path, optimizer=optimizer)
    return train(model, optimizer, range(3, 7))


def load_and_go_on(path, plan):
    model, optimizer = build(plan, Model())
    load_checkpoint(model, path, optimizer=optimizer)
    return train(model, optimizer, range(3, 7))


def build(plan, module):
    size, split = PLANS[plan]
    params = fused_params(optimizer="exact_row_wise_adagrad", learning_rate=0.1, eps=1e-3)
    sharder = EmbeddingBagCollectionSharder(fused_params=params)
    tables = dict.fromkeys(TABLES, sharding_plan.table_wise(size - 1, compute_kernel="fused"))
    if split:
        tables[split] = sharding_plan.row_wise(compute_kernel="fused")
    bags = sharding_plan.construct_module_sharding_plan(
        module.bags, tables, sharder, size, size, "cpu"
    )
    model = ModelParallel2D(
        module,
        device="cpu",
        sharding_group_size=size,
        plan=ShardingPlan({"bags": bags}),
        sharders=[sharder],
    )
    return model, torch.optim.Adam(module.head.parameters(), lr=0.05)


def train(model, optimizer, steps):
    """Every rank takes the same batch, so that replicas stay equal."""
    losses = []
    for step in steps:
        ids = (ramp(12, 7 * step) * 8).long()
        optimizer.zero_grad()
        loss = model(KeyedJaggedTensor(list(TABLES), ids, lengths=torch.full((6,), 2)))
        loss.backward()
        optimizer.step()
        model.maybe_sync()
        losses.append(loss.item())
    return losses
