"""Small models and batches, and the plain loop that the pipeline is compared with."""

import contextlib
import dataclasses
from dataclasses import dataclass

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recsys_pipeline import TrainPipeline
from testkit import simulated_graphs

ROWS, WIDTH, DENSE = 64, 8, 5
KEYS = ["c", "a", "s", "b"]  # not the tables' order, so that TorchRec permutes them


@dataclass
class Batch:
    dense: torch.Tensor
    ids: KeyedJaggedTensor
    labels: torch.Tensor
    tag: torch.Tensor

    def to(self, device, non_blocking=False):
        return Batch(*(part.to(device, non_blocking=non_blocking) for part in vars(self).values()))

    def record_stream(self, stream):
        for part in vars(self).values():
            part.record_stream(stream)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def make_batch(tag, size=6):
    generator = torch.Generator().manual_seed(1000 * tag + rank())
    lengths = torch.randint(0, 4, (len(KEYS) * size,), generator=generator, dtype=torch.int32)
    values = torch.randint(0, ROWS, (int(lengths.sum()),), generator=generator)
    return Batch(
        torch.randn(size, DENSE, generator=generator),
        KeyedJaggedTensor(KEYS, values, lengths=lengths),
        torch.rand(size, generator=generator),
        torch.tensor([tag]),
    )


def make_batches(count, first=0, size=6):
    return [make_batch(tag, size) for tag in range(first, first + count)]


def with_values(ids, values):
    return KeyedJaggedTensor(ids.keys(), values, lengths=ids.lengths())


class Model(nn.Module):
    """Subclasses override `embed`, which gives `3 * WIDTH` values for each sample."""

    def __init__(self):
        super().__init__()
        pooling = {"a": PoolingType.SUM, "b": PoolingType.SUM, "c": PoolingType.MEAN}
        tables = [
            EmbeddingBagConfig(ROWS, WIDTH, key, feature_names=[key], pooling=kind)
            for key, kind in pooling.items()
        ]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.bottom = nn.Linear(DENSE, WIDTH)
        self.top = nn.Sequential(nn.Linear(4 * WIDTH, 16), nn.ReLU(), nn.Linear(16, 1))

    def embed(self, batch):
        return self.bags(batch.ids).values()

    def forward(self, batch):
        features = torch.cat([self.embed(batch), self.bottom(batch.dense)], 1)
        logits = self.top(features).squeeze(1).float()
        loss = (logits - batch.labels).square().mean()
        return loss, {"loss": loss.detach(), "logits": logits.detach(), "tag": batch.tag}


class WithSequence(Model):
    def __init__(self):
        super().__init__()
        table = EmbeddingConfig(ROWS, WIDTH, "s", feature_names=["s"])
        self.sequence = EmbeddingCollection([table], device=torch.device("meta"))

    def embed(self, batch):
        rows = self.sequence(batch.ids)["s"].values()
        return super().embed(batch) + rows.tanh().sum(0).repeat(3)


def make_sharders(**fused_params):
    fused_params = {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": 0.1,
        "eps": 1e-3,
        **fused_params,
    }
    return [
        EmbeddingBagCollectionSharder(fused_params=fused_params),
        EmbeddingCollectionSharder(fused_params=fused_params),
    ]


def make_plan(module, ranks, device, **overrides):
    fused = {"compute_kernel": "fused"}
    places = {
        "a": sharding_plan.table_wise(ranks - 1, **fused),
        "b": sharding_plan.row_wise(**fused),
        "c": sharding_plan.table_wise(0, **fused),
        "s": sharding_plan.row_wise(**fused),
        **overrides,
    }
    tables = {
        "bags": {name: place for name, place in places.items() if name in "abc"},
        "sequence": {name: place for name, place in places.items() if name not in "abc"},
    }
    return ShardingPlan(
        {
            name: plan_for(getattr(module, name), tables[name], sharder, ranks, device)
            for name, sharder in zip(tables, make_sharders(), strict=True)
            if hasattr(module, name)
        }
    )


def plan_for(module, places, sharder, ranks, device):
    # Ranks may outnumber the GPUs, and the plan puts rank r on GPU r % local_size.
    local_size = torch.cuda.device_count() if device.type == "cuda" else ranks
    return sharding_plan.construct_module_sharding_plan(
        module, places, sharder, local_size, ranks, device.type
    )


def dense_optimizer(model):
    parameters = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5)


@dataclass
class Setup:
    """Where a scenario runs, and the pipeline options that it runs with."""

    device: torch.device
    options: dict = dataclasses.field(default_factory=dict)

    def build(self, kind=Model, fused_params=None, **places):
        """Return a sharded model and its optimizer. Every call gives the same weights."""
        torch.manual_seed(rank())
        module = kind()
        plan = make_plan(module, dist.get_world_size(), self.device, **places)
        model = DistributedModelParallel(
            module, device=self.device, plan=plan, sharders=make_sharders(**(fused_params or {}))
        )
        return model, dense_optimizer(model)

    def pair(self, kind=Model, places=None, **options):
        """Return a pipeline, its model, and a plain loop over an identical model."""
        model, optimizer = self.build(kind, **(places or {}))
        pipeline = TrainPipeline(model, optimizer, self.device, **{**self.options, **options})
        return pipeline, model, PlainLoop(*self.build(kind, **(places or {})), self.device)


def run_scenario(kind, scenario, options):
    """For `Ranks.run`: call `scenario` with this rank's `Setup`."""
    device = torch.device(kind, torch.cuda.current_device() if kind == "cuda" else None)
    is_simulated = kind == "cpu" and options.get("cuda_graphs")
    with simulated_graphs.simulating() if is_simulated else contextlib.nullcontext():
        scenario(Setup(device, options))


def run_compiled(kind, scenario, cuda_graphs):
    """Like `run_scenario`, for one that compiles. On a CPU, Inductor would take minutes."""
    torch.compiler.reset()
    with simulated_graphs.without_inductor() if kind == "cpu" else contextlib.nullcontext():
        run_scenario(kind, scenario, {"cuda_graphs": cuda_graphs})


class PlainLoop:
    def __init__(self, model, optimizer, device):
        self.model, self.optimizer, self.device = model, optimizer, device

    def train(self, batches, autocast=None, before_step=None, after_step=None):
        outputs = []
        for batch in batches:
            self.optimizer.zero_grad()
            with torch.autocast(self.device.type, autocast, enabled=autocast is not None):
                loss, output = self.model(batch.to(self.device))
            loss.backward()
            if before_step:
                before_step()
            self.optimizer.step()
            if after_step:
                after_step()
            outputs.append(output)
        return outputs

    def evaluate(self, batches):
        self.model.eval()
        with torch.no_grad():
            outputs = [self.model(batch.to(self.device))[1] for batch in batches]
        self.model.train()
        return outputs


def assert_same(outputs, expected):
    """Compare outputs: exactly on a CPU, and closely on a GPU or with a graph's fused kernels."""
    outputs = list(outputs)
    assert tags(outputs) == tags(expected)
    is_cuda = bool(outputs) and outputs[0]["loss"].is_cuda
    tolerance = 1e-5 if is_cuda or simulated_graphs.is_in_use() else 0
    torch.testing.assert_close(outputs, expected, rtol=tolerance, atol=tolerance)


def tags(outputs):
    return [int(output["tag"]) for output in outputs]
