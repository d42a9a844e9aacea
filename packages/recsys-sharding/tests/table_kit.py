"""Equal tables that get equal ids under different placements, and what they should give."""

import contextlib
import tempfile

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan

from recsys_kernels import accelerate
from recsys_sharding import ModelParallel2D, fused_params
from testkit.stock import stock_collection

from . import kit

ROWS, WIDTH, GRID_WIDTH = 203, 8, 256
START = torch.rand(ROWS, GRID_WIDTH, generator=torch.Generator().manual_seed(0)) + 1
# A table's name is its placement, then any digit.
PLACEMENTS = {
    "whole": plans.table_wise(0, compute_kernel="fused"),
    "rows": plans.row_wise(compute_kernel="fused"),
    "columns": plans.column_wise(ranks=[0, 0], compute_kernel="fused"),
    "host": plans.table_row_wise(host_index=1),
    "grid": plans.grid_shard(host_indexes=[0, 1]),
    "copies": plans.data_parallel(),
}


class Tables(nn.Module):
    """Each table reads the feature of its name. `pooling` is "SUM", "MEAN" or None."""

    def __init__(self, names, pooling="SUM", weighted=False, widths=()):
        super().__init__()
        self.names, self.pooling, meta = names, pooling, torch.device("meta")
        widths = {"grid": GRID_WIDTH, "grid2": GRID_WIDTH} | dict(widths)
        shapes = [(ROWS, widths.get(name, WIDTH), name) for name in names]
        if pooling is None:
            configs = [torchrec.EmbeddingConfig(*s, feature_names=[s[2]]) for s in shapes]
            self.tables = torchrec.EmbeddingCollection(configs, meta, need_indices=True)
        else:
            how = torchrec.PoolingType[pooling]
            configs = [
                torchrec.EmbeddingBagConfig(*s, feature_names=[s[2]], pooling=how) for s in shapes
            ]
            self.tables = torchrec.EmbeddingBagCollection(configs, weighted, meta)

    def weight(self, name):
        holder = self.tables.embedding_bags if self.pooling else self.tables.embeddings
        return holder[name].weight

    def forward(self, batch):
        found = self.tables(batch)
        return {n: found[n] if self.pooling else found[n].values() for n in self.names}


def shard(kind, module, wrapper="ours", group=2, fast=False, fused=(), dedup=False, **options):
    """`wrapper` is "ours", "planned" (ours, with no plan), "stock 1d" or "stock 2d"."""
    params = fused_params(learning_rate=0.1, **dict(fused))
    sharder = EmbeddingCollectionSharder(params, use_index_dedup=dedup)
    if module.pooling:
        sharder = EmbeddingBagCollectionSharder(params)
    options.update(device=kit.my_device(kind), sharders=[sharder])
    if wrapper != "planned":
        placed = {name: PLACEMENTS[name.rstrip("0123456789")] for name in module.names}
        one_gpu = wrapper == "stock 1d" and kind == "cuda"
        local = torch.cuda.device_count() if one_gpu else min(group, 2)
        plan = plans.construct_module_sharding_plan(
            module.tables, placed, sharder, local, group, kind
        )
        for table in plan.values():
            if table.sharding_type != "data_parallel":
                table.compute_kernel = "fused"
        options["plan"] = ShardingPlan({"tables": plan})
    if wrapper == "stock 1d":
        model = DistributedModelParallel(module, **options)
    else:
        build = stock_collection if wrapper == "stock 2d" else ModelParallel2D
        model = build(module, sharding_group_size=group, **options)
    state = model.state_dict()
    model.load_state_dict({key: START[:, : t.size(1)].to(model.device) for key, t in state.items()})
    if hasattr(model, "sync"):
        model.sync()
    if fast:
        accelerate(model)
    return model


def batch_of(names, bags, weights=None, dtype=torch.int64, variable=False):
    ids = torch.tensor([row for bag in bags for row in bag], dtype=dtype)
    options = {}
    if variable:
        picks = torch.arange(len(bags)).repeat(len(names), 1)
        sizes = [[len(bags)]] * len(names)
        options = {"stride_per_key_per_rank": sizes, "inverse_indices": (names, picks)}
    return torchrec.KeyedJaggedTensor(
        names,
        ids.repeat(len(names)),
        None if weights is None else weights.repeat(len(names)),
        lengths=torch.tensor([len(bag) for bag in bags] * len(names), dtype=torch.int32),
        **options,
    )


def expected(bags, pooling, weights=None, width=WIDTH, table=START):
    """In float64. An id outside the table gives zeros, and counts in a mean's length."""
    ids = torch.tensor([row for bag in bags for row in bag])
    is_real = (ids >= 0) & (ids < len(table))
    rows = table.double()[ids * is_real, :width] * is_real[:, None]
    if pooling is None:
        return rows
    rows = rows if weights is None else rows * weights[:, None]
    parts = rows.split([len(bag) for bag in bags])
    return torch.stack([p.sum(0) / (max(len(p), 1) if pooling == "MEAN" else 1) for p in parts])


def step(model, bags, optimizer=None, **options):
    """Train on these bags of every table, and return the outputs."""
    found = model(batch_of(model.module.names, bags, **options).to(model.device))
    sum(rows.sum() for rows in found.values()).backward()
    if optimizer is not None:
        optimizer.step()
        optimizer.zero_grad()
    return {name: rows.detach().cpu().double() for name, rows in found.items()}


def tables_of(model):
    return {key.split(".")[-2]: t for key, t in kit.whole_tensors(model.state_dict()).items()}


def trained_rows(table):
    return set((table != START[:, : table.shape[1]]).any(1).nonzero().flatten().tolist())


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as mine:
        folders = [mine]
        dist.broadcast_object_list(folders)
        yield folders[0]
        dist.barrier()


def own_bags():
    """Each rank has rows of its own, from the first shard and the last."""
    rank = dist.get_rank()
    return [[1 + rank, 200 - rank], [], [1 + rank]]


OWN_ROWS = {1, 2, 3, 4, 197, 198, 199, 200}
