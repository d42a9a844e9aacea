"""The command's model and batches in TorchRec's own pipeline, on FBGEMM."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.optim import CombinedOptimizer
from torchrec.streamable import Pipelineable

from recsys_kernels import accelerate
from recsys_pipeline import TrainPipeline
from recsys_tools.bench.common.timing import current_device, synchronize
from recsys_tools.errors import UserError
from recsys_tools.train.batches import Batcher
from recsys_tools.train.job import Job
from recsys_tools.train.settings import Execution
from recsys_tools.train.trainer import make_dense_optimizer, shard_model

_WARM_UP_STEPS = 10
_LOSS_TOLERANCE = 1e-3


@dataclass
class _Batch(Pipelineable):
    dense: torch.Tensor
    sparse: KeyedJaggedTensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "_Batch":
        return _Batch(*(each.to(device, non_blocking=non_blocking) for each in vars(self).values()))

    def record_stream(self, stream: torch.Stream) -> None:
        for each in vars(self).values():
            each.record_stream(stream)


def stock_samples_per_second(job: Job, kind: str, steps: int) -> float:
    """Time stock TorchRec, after checking that its first losses equal ours.

    That check also compiles our kernels, if need be.
    """
    device = current_device(kind)
    ours, stock = (_losses(job, device, is_ours) for is_ours in (True, False))
    first = [torch.stack(list(itertools.islice(each, _WARM_UP_STEPS))) for each in (ours, stock)]
    if not (error := float((first[0] / first[1] - 1).abs().max())) <= _LOSS_TOLERANCE:
        raise UserError(f"our losses differ from stock's by {error:.2%}, so no time is reported")
    del ours
    synchronize(kind)
    start = time.perf_counter()
    for _ in range(steps):
        next(stock)
    synchronize(kind)
    step_rows = job.train.rows / job.train.steps(job.record.settings.batch_size)
    return steps * step_rows / (time.perf_counter() - start)


def _losses(job: Job, device: torch.device, is_ours: bool) -> Iterator[torch.Tensor]:
    settings = job.record.settings
    model = shard_model(job, Execution(), device, None)
    dense = make_dense_optimizer(model, settings.learning_rate)
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    if is_ours:
        accelerate(model)
        pipeline: Any = TrainPipeline(model, optimizer, device, cuda_graphs=device.type == "cuda")
    else:
        pipeline = TrainPipelineSparseDist(model, optimizer, device)
    shares = job.train.rank_rows(settings.batch_size, epochs=2**30)
    batches = itertools.starmap(_Batch, Batcher(job.record, device)(shares))
    while True:
        yield pipeline.progress(batches)
