"""One rank's training run, with all five libraries. Start here to copy it into your own code."""

import os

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
from recsys_tools.train import placement
from recsys_tools.train.batches import Batcher
from recsys_tools.train.checkpoints import Checkpoints
from recsys_tools.train.job import Job
from recsys_tools.train.logs import Logs, Tracker, steps_between_reports
from recsys_tools.train.metrics import compute_scores, table_usage
from recsys_tools.train.model import COLLECTION_PATH, ClickModel, dynamic_ids
from recsys_tools.train.parents import load_parent
from recsys_tools.train.run_folder import Results
from recsys_tools.train.settings import Execution
from recsys_tools.train.tables import tables_of


def train(job: Job, execution: Execution, logs: Logs | None) -> Results:
    """Train `job` as `execution` says, save checkpoints, test, and return the results.

    Every rank of the default process group calls this. Curves and statistics go to `logs`.
    """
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
        report = accelerate(model, dynamic_ids=dynamic_ids(job.record))
        for table, reason in report.skipped.items():
            raise UserError(f"our kernels cannot run table {table}: {reason}; use --kernel fbgemm")

    dense_optimizer = make_dense_optimizer(model, settings.learning_rate)
    optimizer = CombinedOptimizer([model.fused_optimizer, dense_optimizer])

    def decay_learning_rate(steps_done: int) -> None:
        dense_optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - steps_done / steps)

    checkpoints = Checkpoints(job, model, optimizer)
    first_step = checkpoints.restore()
    if job.record.parent and not first_step:
        load_parent(job.record, model, optimizer)
    decay_learning_rate(first_step)
    set_statistics_step(model, first_step * accumulate)
    tracker = Tracker(job, logs, first_step, steps)

    pipeline = TrainPipeline(
        model,
        optimizer,
        device,
        cuda_graphs=on_gpu,
        compile=execution.compile,
        accumulate=accumulate,
    )
    batcher = Batcher(job.record, device, ranks)
    save_every = execution.checkpoint_every or -(-steps // 5)
    train_rows = job.train.rank_rows(
        settings.step_rows, rank, ranks, settings.epochs, first_step, accumulate
    )
    # The pipeline yields a loss for each micro-batch, so `accumulate` of them make one step.
    losses_by_step = zip(*[pipeline.train(batcher(train_rows))] * accumulate, strict=True)
    try:
        with tracker:
            for step, losses in enumerate(losses_by_step, first_step + 1):
                decay_learning_rate(step)
                saving = logs is not None and (step % save_every == 0 or step == steps)
                tracker.add(step, losses, report_now=saving)  # A diverged model is never saved.
                if saving and logs:
                    logs.gather_statistics()
                    checkpoints.save(step, is_last=step == steps)
        tables = table_usage(job.record, model)
        test_rows = job.test.rank_rows(settings.batch_size, rank, ranks)
        scores = compute_scores(pipeline.evaluate(batcher(test_rows)), job.record.schema, device)
    finally:
        checkpoints.wait()
    tracker.add_test_scores(scores)
    if stats and logs:
        stats.flush()
        logs.gather_statistics()
    our_kernel = "triton" if on_gpu else "torch"
    return scores | {
        "test_rows": job.test.rows,
        "train_rows": job.train.rows,
        "samples_per_second": tracker.samples_per_second,
        "device": device.type,
        "kernel": our_kernel if execution.kernel == "triton" else "fbgemm",
        "ranks": ranks,
        "steps": steps,
        "tables": tables,
        "hashed_ids": job.record.schema.hash_ids,
    }


def make_dense_optimizer(model: torch.nn.Module, learning_rate: float) -> KeyedOptimizerWrapper:
    """Return Adam for every parameter of `model` but the tables, which have a fused optimizer."""
    return KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.Adam(parameters, learning_rate, fused=True),
    )


def shard_model(
    job: Job, execution: Execution, device: torch.device, stats: StatsReporterConfig | None
) -> DistributedModelParallel:
    """Build `job`'s model on `device`, sharded table-wise and reporting to `stats`. Collective."""
    record, settings, ranks = job.record, job.record.settings, dist.get_world_size()
    group_size = execution.sharding_group_size or ranks
    model = ClickModel(record, table_device=torch.device("meta"))
    memory, may_spill = placement.measure_free_memory(device), not execution.fully_sharded
    layout = placement.place_tables(
        tables_of(record), settings.embedding_dim, group_size, memory, may_spill
    )
    if layout.notice and dist.get_rank() == 0:
        say(layout.notice)
    sharder = EmbeddingBagCollectionSharder(
        fused_params=fused_params(
            optimizer="exact_rowwise_adagrad",
            learning_rate=settings.embedding_learning_rate,
            eps=record.embedding_eps(job.train.rows),
            stats_reporter_config=stats,
            cache_load_factor=layout.cache_load_factor,
            uvm_host_mapped=True,  # Pinned memory instead of FBGEMM's default, managed memory.
        )
    )
    shardings = {
        name: table_wise(
            rank, compute_kernel="fused_uvm_caching" if name in layout.on_host else "fused"
        )
        for name, rank in layout.owners.items()
    }
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    collection_plan = construct_module_sharding_plan(
        model.get_submodule(COLLECTION_PATH),
        shardings,
        sharder,
        local_size=min(local_ranks, torch.cuda.device_count() or local_ranks),
        world_size=group_size,
        device_type=device.type,
    )
    plan = ShardingPlan({COLLECTION_PATH: collection_plan})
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
