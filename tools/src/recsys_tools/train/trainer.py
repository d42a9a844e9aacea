"""One rank's training run, with all five libraries. Start here to copy it into your own code."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recsys_kernels import accelerate
from recsys_monitoring import JsonLinesSink, StatsReporterConfig, set_statistics_step
from recsys_pipeline import TrainPipeline
from recsys_sharding import ModelParallel2D, fused_params
from recsys_tools.errors import UserError, say
from recsys_tools.train import placement, quality, table_use
from recsys_tools.train.batches import Batcher
from recsys_tools.train.checkpoints import Checkpoints
from recsys_tools.train.job import Job
from recsys_tools.train.logs import Logs
from recsys_tools.train.model import BAGS, ClickModel, table_sizes
from recsys_tools.train.settings import Execution
from recsys_tools.train.tracker import Tracker, steps_between_reports


def train(job: Job, execution: Execution, logs: Logs | None) -> dict[str, Any]:
    """Train, save and test. Every rank of the default process group calls this."""
    settings, rank, ranks = job.record.settings, dist.get_rank(), dist.get_world_size()
    on_gpu = execution.device == "cuda"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    execution.check_accumulate(accumulate := settings.accumulate)
    steps = job.train.steps(settings.step_rows, settings.epochs)

    stats = None
    if logs:
        sinks = [JsonLinesSink(logs.statistics_path)]
        stats = StatsReporterConfig(steps_between_reports(steps) * accumulate, sinks)
    model = shard_model(job, execution, device, stats)
    if execution.kernel == "triton":
        for table, reason in accelerate(model).skipped.items():
            raise UserError(f"our kernels cannot run table {table}: {reason}; use --kernel fbgemm")

    dense_optimizer = make_dense_optimizer(model, settings.learning_rate)
    optimizer = CombinedOptimizer([model.fused_optimizer, dense_optimizer])

    def decay_learning_rate(steps_done: int) -> None:
        dense_optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - steps_done / steps)

    checkpoints = Checkpoints(job, model, optimizer)
    first_step = checkpoints.restore()
    if job.record.parent and not first_step:
        table_use.load_parent(job.record, model, optimizer)
    decay_learning_rate(first_step)
    set_statistics_step(model, first_step * accumulate)
    tracker = Tracker(job, logs, first_step, steps)

    pipeline = TrainPipeline(model, optimizer, device, cuda_graphs=on_gpu, accumulate=accumulate)
    batcher = Batcher(job.record, device, ranks)
    save_every = execution.checkpoint_every or -(-steps // 5)
    shares = job.train.rank_rows(
        settings.step_rows, rank, ranks, settings.epochs, first_step, accumulate
    )
    groups = zip(*[pipeline.train(batcher(shares))] * accumulate, strict=True)
    try:
        with tracker:
            for step, losses in enumerate(groups, first_step + 1):
                decay_learning_rate(step)
                saving = logs is not None and (step % save_every == 0 or step == steps)
                tracker.add(step, losses, check_now=saving)
                if saving and logs:
                    logs.collect_statistics()
                    checkpoints.save(step)
        tables = table_use.measure(job.record, model)
        shares = job.test.rank_rows(settings.batch_size, rank, ranks)
        scores = quality.measure(pipeline.evaluate(batcher(shares)), device)
    finally:
        checkpoints.wait()
    tracker.add_test_scores(scores)
    if stats and logs:
        stats.flush()
        logs.collect_statistics()
    our_kernel = "triton" if on_gpu else "torch"
    return scores | {
        "train_rows": job.train.rows,
        "samples_per_second": tracker.samples_per_second,
        "device": device.type,
        "kernel": our_kernel if execution.kernel == "triton" else "fbgemm",
        "ranks": ranks,
        "steps": steps,
        "tables": tables,
    }


def make_dense_optimizer(model: torch.nn.Module, learning_rate: float) -> KeyedOptimizerWrapper:
    return KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.Adam(parameters, learning_rate, fused=True),
    )


def shard_model(
    job: Job, execution: Execution, device: torch.device, stats: StatsReporterConfig | None
) -> DistributedModelParallel:
    ranks = dist.get_world_size()
    group_size = execution.sharding_group_size or ranks
    model = ClickModel(job.record, table_device=torch.device("meta"))
    settings, rooms = job.record.settings, placement.measure_rooms(device)
    shape = table_sizes(job.record), settings.embedding_dim
    places = placement.place_tables(*shape, group_size, rooms, not execution.fully_sharded)
    if places.notice and dist.get_rank() == 0:
        say(places.notice)
    sharder = EmbeddingBagCollectionSharder(
        fused_params=fused_params(
            optimizer="exact_rowwise_adagrad",
            learning_rate=settings.embedding_learning_rate,
            # A rare id's first small gradients then move it a little, not a whole step.
            eps=job.record.adagrad_eps or 0.05 / min(settings.step_rows, job.train.rows),
            stats_reporter_config=stats,
            cache_load_factor=places.cache_share,
            uvm_host_mapped=True,  # Pinned memory, where FBGEMM's default is CUDA's managed.
        )
    )
    owners = {
        name: table_wise(
            rank, compute_kernel="fused_uvm_caching" if name in places.on_host else "fused"
        )
        for name, rank in places.owners.items()
    }
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    tables = construct_module_sharding_plan(
        model.dlrm.sparse_arch.embedding_bag_collection,
        owners,
        sharder,
        local_size=min(local_ranks, torch.cuda.device_count() or local_ranks),
        world_size=group_size,
        device_type=device.type,
    )
    plan = ShardingPlan({BAGS: tables})
    if group_size == ranks:
        return DistributedModelParallel(model, device=device, plan=plan, sharders=[sharder])
    return ModelParallel2D(
        model,
        device=device,
        sharding_group_size=group_size,
        plan=plan,
        sharders=[sharder],
        fully_sharded=execution.fully_sharded,
    )
