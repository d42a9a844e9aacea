"""`accelerate` under DistributedModelParallel, beside stock TorchRec on real ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import WarmupOptimizer, WarmupPolicy, WarmupStage

from recsys_kernels import accelerate
from testkit.ranks import run_once
from testkit.training import plan_for

ROWS = 50
FEATURES = ["table", "table2", "mean", "rows", "columns", "replicated"]
SEQUENCES = ["table", "rows", "columns"]
# Two of a rank's modules share one variable-batch output, which FBGEMM allows on CUDA only.
MEAN_RANK = {"cuda": 0, "cpu": 1}


class Model(nn.Module):
    def __init__(self):
        super().__init__()

        def config(kind, name, features, **options):
            return kind(ROWS, 16, name, feature_names=features, **options)

        pooled = [
            config(EmbeddingBagConfig, "table", ["table", "table2"]),
            config(EmbeddingBagConfig, "mean", ["mean"], pooling=PoolingType.MEAN),
            *(config(EmbeddingBagConfig, name, [name]) for name in FEATURES[3:]),
        ]
        sequences = [config(EmbeddingConfig, f"{name}_sequence", [name]) for name in SEQUENCES]
        self.pooled = EmbeddingBagCollection(pooled, device=torch.device("meta"))
        self.sequences = EmbeddingCollection(sequences, device=torch.device("meta"))

    def forward(self, batch, pooled_batch):
        outputs = [self.pooled(pooled_batch).values()]
        outputs += [rows.values() for rows in self.sequences(batch).values()]
        return sum((output + 1).square().sum() for output in outputs)


def shard(device, replicate):
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    options = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    model, fused = Model(), {"compute_kernel": "fused"}
    sharders = [
        EmbeddingBagCollectionSharder(fused_params=options),
        EmbeddingCollectionSharder(fused_params=options),
    ]
    splits = {
        "table": plans.table_wise(rank=0, **fused),
        "rows": plans.row_wise(**fused),
        "columns": plans.column_wise(ranks=[0, 1], **fused),
    }
    pooled = {
        **splits,
        "mean": plans.table_wise(rank=MEAN_RANK[device.type], **fused),
        "replicated": plans.data_parallel() if replicate else splits["rows"],
    }
    sequences = {f"{name}_sequence": split for name, split in splits.items()}
    plan = {
        name: plan_for(getattr(model, name), tables, sharder, 2, device)
        for name, tables, sharder in zip(
            ("pooled", "sequences"), (pooled, sequences), sharders, strict=True
        )
    }
    torch.manual_seed(dist.get_rank())
    return DistributedModelParallel(
        model, device=device, plan=ShardingPlan(plan), sharders=sharders
    )


def make_batch(generator, sizes):
    lengths = torch.randint(1, 4, (sum(sizes),), generator=generator)
    values = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    if len(set(sizes)) == 1:
        return KeyedJaggedTensor(FEATURES, values, lengths=lengths)
    picks = torch.stack([torch.arange(max(sizes)) % size for size in sizes])
    return KeyedJaggedTensor(
        FEATURES,
        values,
        lengths=lengths,
        stride_per_key_per_rank=[[size] for size in sizes],
        inverse_indices=(FEATURES, picks),
    )


def local_tensors(state):
    if isinstance(state, dict):
        return {key: local_tensors(value) for key, value in state.items()}
    if hasattr(state, "local_shards"):
        return [shard.tensor.cpu().clone() for shard in state.local_shards()]
    return state.cpu().clone()


def snapshot(model):
    return local_tensors({"model": model.state_dict(), **model.fused_optimizer.state_dict()})


def train_both(device_type, pooled_sizes):
    device = torch.device(
        device_type, torch.cuda.current_device() if device_type == "cuda" else None
    )
    # Stock TorchRec cannot join a replicated table's variable batches to the others on CPU.
    replicate = len(set(pooled_sizes)) == 1
    stock, ours = shard(device, replicate), shard(device, replicate)
    before = snapshot(stock)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = accelerate(ours)
    results = []
    for model in (stock, ours):
        generator = torch.Generator().manual_seed(dist.get_rank())
        stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=4, value=0.1)]
        optimizer, losses = WarmupOptimizer(model.fused_optimizer, stages, lr=0.5), []
        for _ in range(4):
            batches = [make_batch(generator, sizes) for sizes in ([4] * 6, pooled_sizes)]
            optimizer.zero_grad()
            loss = model(*(batch.to(device) for batch in batches))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        results.append((losses, snapshot(model)))
    return report, before, *results


def train_on_fixed_and_variable_batches(device_type):
    return [train_both(device_type, sizes) for sizes in ([4] * 6, [2, 3, 1, 4, 2, 3])]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_sharding_trains_like_stock_under_a_schedule(device):
    ranks = run_once(device, 2, train_on_fixed_and_variable_batches)
    for rank, report, before, stock, ours in [(r, *run) for r in (0, 1) for run in ranks[r]]:
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(ours[1], before, rtol=1e-4, atol=1e-5)
        split = {"rows", "columns", "rows_sequence", "columns_sequence"}
        table_wise = {"table", "table_sequence"} if rank == 0 else set()
        table_wise |= {"mean"} if rank == MEAN_RANK[device] else set()
        assert set(report.switched) == split | table_wise | {"replicated"}
        assert not report.skipped


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_that_is_not_sharded_is_told_so():
    scripted = torch.jit.script(nn.Sequential(nn.ReLU()))  # Its `_modules` is not a dict.
    report = accelerate(nn.ModuleList([Model(), scripted]))
    assert not report.switched
    assert "not sharded" in report.skipped["mean"]
    assert "not sharded" in report.skipped["rows_sequence"]
