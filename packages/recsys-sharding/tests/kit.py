"""A small model, its batches and plans, and ways to inspect ranks without the library."""

import contextlib
import functools
import itertools
import logging
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recsys_sharding import ModelParallel2D, fused_params
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._placement.layout import Layout
from testkit.stock import stock_collection

LEARNING_RATE = 0.1
EPS = 1e-3
BATCH = 4
# name: rows, width, features
POOLED = {
    "whole": (301, 8, ["a", "b"]),
    "also_whole": (203, 8, ["c"]),
    "narrow": (157, 4, ["d"]),
    "rows": (403, 8, ["e"]),
    "columns": (251, 16, ["f"]),
    "tiny": (5, 8, ["g"]),
}
SEQUENCE = {"seq_whole": (211, 8, ["h"]), "seq_rows": (307, 8, ["i"])}
TABLES = POOLED | SEQUENCE
ROWS_OF_FEATURE = {feature: rows for rows, _, features in TABLES.values() for feature in features}
WIDTH = sum(width * len(features) for _, width, features in TABLES.values())


def weight_key(table):
    return (
        f"bags.embedding_bags.{table}.weight"
        if table in POOLED
        else f"seq.embeddings.{table}.weight"
    )


class Model(nn.Module):
    def __init__(self, pooled=POOLED, device="meta", **table_options):
        super().__init__()
        device = torch.device(device)
        self.bags = EmbeddingBagCollection(
            [
                EmbeddingBagConfig(rows, width, name, feature_names=features, **table_options)
                for name, (rows, width, features) in pooled.items()
            ],
            device=device,
        )
        self.seq = EmbeddingCollection(
            [
                EmbeddingConfig(rows, width, name, feature_names=features)
                for name, (rows, width, features) in SEQUENCE.items()
            ],
            device=device,
        )
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, batch):
        pooled, sequences = self.bags(batch), self.seq(batch)
        parts = [pooled[feature] for _, _, features in POOLED.values() for feature in features]
        for _, _, (feature,) in SEQUENCE.values():
            parts.append(sum_bags(sequences[feature].values().tanh(), sequences[feature].lengths()))
        return (self.head(torch.cat(parts, 1)) - 1).square().mean()


def sum_bags(rows, lengths):
    bag = torch.repeat_interleave(lengths.long())
    return rows.new_zeros(len(lengths), rows.shape[1]).index_add(0, bag, rows)


def make_batch(step, rank, empty=False, out_of_range=False, longest_bag=3):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    lengths = torch.randint(
        0, 1 if empty else longest_bag + 1, (len(ROWS_OF_FEATURE), BATCH), generator=generator
    )
    values = []
    for rows, count in zip(ROWS_OF_FEATURE.values(), lengths.sum(1).tolist(), strict=True):
        ids = torch.randint(1, rows, (count,), generator=generator)
        if out_of_range:
            ids[::2] += 10 * rows
        values.append(ids)
    return KeyedJaggedTensor(list(ROWS_OF_FEATURE), torch.cat(values), lengths=lengths.view(-1))


def my_device(kind):
    return (
        torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    )


def make_sharders(optimizer="exact_row_wise_adagrad", **options):
    params = fused_params(optimizer=optimizer, learning_rate=LEARNING_RATE, eps=EPS, **options)
    return [
        EmbeddingBagCollectionSharder(fused_params=params),
        EmbeddingCollectionSharder(fused_params=params),
    ]


def make_plan(module, group_size, kind="cpu", column_shards=2, local_size=None, **overrides):
    """Table-, row- and column-wise at once. The last rank holds no table-wise sequence table."""
    fused = {"compute_kernel": "fused"}
    last = group_size - 1
    placements = {
        "whole": sharding_plan.table_wise(0, **fused),
        "also_whole": sharding_plan.table_wise(0, **fused),
        "narrow": sharding_plan.table_wise(0, **fused),
        "tiny": sharding_plan.table_wise(last, **fused),
        "rows": sharding_plan.row_wise(**fused),
        "columns": sharding_plan.column_wise(
            ranks=[shard % group_size for shard in range(column_shards)], **fused
        ),
        "seq_whole": sharding_plan.table_wise(0, **fused),
        "seq_rows": sharding_plan.row_wise(**fused),
    } | overrides
    plan = ShardingPlan(
        {
            path: sharding_plan.construct_module_sharding_plan(
                getattr(module, path),
                {name: placements[name] for name in tables},
                sharder=sharder,
                local_size=local_size or group_size,
                world_size=group_size,
                device_type=kind,
            )
            for path, tables, sharder in zip(
                ("bags", "seq"), (POOLED, SEQUENCE), make_sharders(), strict=True
            )
        }
    )
    for table in plan.plan["bags"].values():
        if table.sharding_type == "table_row_wise":  # its helper takes no compute_kernel
            table.compute_kernel = "fused"
    return plan


def build(kind, group_size=2, optimizer="exact_row_wise_adagrad", plan=(), seed=0, **options):
    """`plan` is arguments for `make_plan`, or None to let the library plan."""
    torch.manual_seed(seed + dist.get_rank())
    module = Model()
    return ModelParallel2D(
        module,
        device=my_device(kind),
        sharding_group_size=group_size,
        plan=None if plan is None else make_plan(module, group_size, kind, **dict(plan)),
        sharders=make_sharders(optimizer),
        **options,
    )


def share_meshes(_kind):
    """NCCL is slow to connect a new group, so models of one layout share theirs."""
    Layout.make_mesh = functools.cache(Layout.make_mesh)


def build_stock(kind, optimizer="exact_row_wise_adagrad", seed=0, plan=(), **options):
    torch.manual_seed(seed + dist.get_rank())
    module = Model()
    return stock_collection(
        module,
        device=my_device(kind),
        plan=make_plan(module, 2, kind, **dict(plan)),
        sharding_group_size=2,
        sharders=make_sharders(optimizer),
        **options,
    )


def build_1d(kind, optimizer="exact_row_wise_adagrad", seed=0):
    torch.manual_seed(seed + dist.get_rank())
    module = Model()
    gpus = torch.cuda.device_count() if kind == "cuda" else None
    plan = make_plan(module, dist.get_world_size(), kind, local_size=gpus)
    return DistributedModelParallel(
        module, device=my_device(kind), plan=plan, sharders=make_sharders(optimizer)
    )


class Bags(nn.Module):
    def __init__(self, sizes, **options):
        super().__init__()
        configs = [
            EmbeddingBagConfig(rows, 8, f"t{i}", feature_names=[f"f{i}"], **options)
            for i, rows in enumerate(sizes)
        ]
        self.bags = EmbeddingBagCollection(configs, device=torch.device("meta"))

    def forward(self, batch):
        return (self.bags(batch).values() - 1).square().sum()


class LoneBag(nn.Module):
    def __init__(self, bag):
        super().__init__()
        self.bag, self.scale = bag, nn.Parameter(torch.ones(()))

    def forward(self, ids, offsets):
        return torch.mul(self.bag(ids, offsets), self.scale)


def build_bags(kind, sizes, group_size=1, place=None, fused=(), table=(), **options):
    module = Bags(sizes, **dict(table))
    sharder = make_sharders(**dict(fused))[0]
    place = place or sharding_plan.table_wise(0, compute_kernel="fused")
    tables = {f"t{i}": place for i in range(len(sizes))}
    plan = sharding_plan.construct_module_sharding_plan(
        module.bags, tables, sharder, group_size, group_size, kind
    )
    return ModelParallel2D(
        module,
        device=my_device(kind),
        sharding_group_size=group_size,
        plan=ShardingPlan({"bags": plan}),
        sharders=[sharder],
        **options,
    )


def look_up(model, ids, dtype=torch.int64):
    """The loss of a bag for each id; `ids` has a row for each table."""
    ids = torch.as_tensor(ids)
    keys = [f"f{i}" for i in range(len(ids))]
    lengths = torch.ones(ids.numel(), dtype=dtype)
    batch = KeyedJaggedTensor(keys, ids.flatten().to(dtype), lengths=lengths)
    return model(batch.to(model.device))


def dense_optimizer(model, kind=torch.optim.SGD):
    parameters = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    return kind(parameters, lr=LEARNING_RATE)


def train_step(model, optimizer, step, **batch_options):
    optimizer.zero_grad()
    loss = model(make_batch(step, dist.get_rank(), **batch_options).to(model.device))
    loss.backward()
    optimizer.step()
    return loss.item()


def embedding_modules(model):
    return [
        wrapper.emb_module
        for child in model.module.children()
        for lookup in getattr(child, "_lookups", [])
        for wrapper in getattr(lookup, "_emb_modules", [])
    ]


def local_tensors(model):
    """This rank's weights and optimizer states, read from FBGEMM so that nothing syncs."""
    tensors = []
    for module in embedding_modules(model):
        module.flush()
        tensors += module.split_embedding_weights()
        tensors += [state for states in module.split_optimizer_states() for state in states]
    return tensors


def flat(model):
    return torch.cat([tensor.double().flatten() for tensor in local_tensors(model)])


def replica_group(model):
    return model.device_mesh.get_group("replicate")


def dense_average(model):
    group = replica_group(model)
    total = flat(model)
    dist.all_reduce(total, group=group)
    return total / group.size()


def assert_sync_gives_dense_average(model, sync=None, rtol=1e-6):
    """Sync, compare with a float64 average of every row, and return what the sync returned."""
    expected = dense_average(model)
    stats = (sync or model.sync)()
    torch.testing.assert_close(flat(model), expected, rtol=rtol, atol=rtol / 10)
    first = flat(model)
    dist.broadcast(first, group=replica_group(model), group_src=0)
    assert torch.equal(first, flat(model))
    return stats


def whole_tensors(state):
    """A state dict's tensors in full and on the CPU, put together from all ranks' shards."""
    mine = {}
    for key, value in state.items():
        if isinstance(value, ShardedTensor):
            parts = [(s.metadata.shard_offsets, s.tensor) for s in value.local_shards()]
        elif isinstance(value, DTensor):
            local = value.to_local()
            parts = list(zip(local.local_offsets(), local.local_shards(), strict=False))
        else:
            parts = [([0] * value.dim(), value)]
        mine[key] = (list(value.size()), [(list(at), t.detach().cpu().clone()) for at, t in parts])
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    whole = {}
    for of_one_rank in everyone:
        for key, (size, parts) in of_one_rank.items():
            tensor = whole.setdefault(key, torch.full(size, torch.nan))
            for at, part in parts:
                tensor[tuple(slice(a, a + n) for a, n in zip(at, part.shape, strict=True))] = part
    return whole


def whole_state(model):
    """Weights and fused optimizer state."""
    state = dict(model.state_dict())
    for of_table in model.fused_optimizer.state_dict()["state"].values():
        state |= of_table
    return whole_tensors(state)


@dataclass
class Collective:
    name: str
    ranks: list
    nbytes: int
    work: object


class Collectives(TorchDispatchMode):
    """Records every collective that reaches torch's dispatcher, whoever issues it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(boxed))
            nbytes = sum(t.nbytes for t in torch.utils._pytree.tree_leaves(args[0]))
            work = result[-1] if isinstance(result, tuple) else result
            self.calls.append(Collective(func.__name__, ranks, nbytes, work))
        return result

    def among(self, group):
        ranks = dist.get_process_group_ranks(group)
        return [call for call in self.calls if call.ranks == ranks]


@contextlib.contextmanager
def logged_messages():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("recsys_sharding").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("recsys_sharding").removeHandler(handler)


class Stop(Exception):
    pass


@contextlib.contextmanager
def no_changes_after(count):
    """Fail all of rank 0's file changes after `count`, even the clean-up, as if it had died."""
    changes = itertools.count()

    def guarded(method):
        def call(*arguments):
            if dist.get_rank() == 0 and next(changes) >= count:
                raise Stop
            return method(*arguments)

        return call

    with contextlib.ExitStack() as stack:  # `patch.multiple` has an option named "create".
        for name in ("create", "remove", "remove_if_empty"):
            method = guarded(getattr(CheckpointPath, name))
            stack.enter_context(mock.patch.object(CheckpointPath, name, method))
        yield
