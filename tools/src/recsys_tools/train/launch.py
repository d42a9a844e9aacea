"""Start the trainer: in this process, on local ranks, or as one of torchrun's."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

from recsys_tools.errors import UserError, say
from recsys_tools.locations import locate
from recsys_tools.ranks import (
    run_ranks,
    single_rank_group,
    torchrun_group,
    torchrun_world_size,
    under_torchrun,
)
from recsys_tools.stack import gc_paused, start_torch
from recsys_tools.train.hosts import Hosts
from recsys_tools.train.job import Job, prepare_job
from recsys_tools.train.run_folder import RunFolder
from recsys_tools.train.settings import Execution, Request

Result = dict[str, Any]


def launch(request: Request, execution: Execution) -> Result | None:
    """The run's result; under torchrun, None on all ranks but the first."""
    if under_torchrun():
        return _train_under_torchrun(request, execution)
    ranks = execution.ranks or 1
    _check_groups(execution, ranks)
    # Importing torch takes seconds, so faults in a file are looked for first.
    find_device = functools.cache(lambda: start_torch(execution.device))
    with prepare_job(request, check_stack=find_device) as job:
        execution = replace(execution, device=find_device())
        if ranks == 1:
            with single_rank_group(execution.device):
                return _train(job, execution)
        return run_ranks(_train, ranks, job, execution, device=execution.device, timeout=None)[0]


def _train(job: Job, execution: Execution) -> Result:
    start_torch(execution.device)
    with gc_paused():
        import torch.distributed as dist

        from recsys_tools.train.logs import open_logs
        from recsys_tools.train.trainer import train

    try:
        with open_logs(job.folder) as logs:
            result = train(job, execution, logs)
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory", str(error)):
            raise
        raise UserError(
            f"the {execution.device} device is out of memory; lower --batch-size, --table-rows or "
            "--embedding-dim, or spread the tables over more ranks"
        ) from None
    if job.folder and dist.get_rank() == 0:
        job.folder.write_results(result)
    return result


def _check_groups(execution: Execution, ranks: int) -> None:
    size = execution.sharding_group_size
    if size and ranks % size:
        raise UserError(
            f"--sharding-group-size {size} does not divide the {ranks} rank(s) into equal groups"
        )
    if execution.fully_sharded and (size or ranks) == ranks:
        raise UserError(
            "--fully-sharded needs at least two groups, such as --ranks 4 --sharding-group-size 2"
        )


def _train_under_torchrun(request: Request, execution: Execution) -> Result | None:
    ranks = torchrun_world_size(execution.ranks)
    _check_groups(execution, ranks)
    execution = replace(execution, device=start_torch(execution.device))
    out = request.out
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    with torchrun_group(execution.device) as store, contextlib.ExitStack() as stack:
        # The first rank of each host reads the files, which may outlast any collective's timeout.
        exchange = _patient_exchange(list(range(ranks)))
        readers = [other for other, local in enumerate(exchange(local_rank)) if local == 0]
        among_readers = _patient_exchange(readers)
        mine: Job | UserError | None = None
        if local_rank == 0:
            hosts = Hosts(readers.index(rank), len(readers), among_readers)
            try:
                with hosts.failing_together():
                    restarts = hosts.exchange(rank == 0 and _began_the_run(out, store))[0]
                request = replace(request, resume=request.resume or restarts)
                mine = stack.enter_context(prepare_job(request, hosts))
            except UserError as error:
                mine = error
        jobs = exchange(mine)
        problem = _disagreement([job for job in jobs if job is not None])
        if len(set(exchange(execution))) > 1:
            problem = "the ranks have different devices or options; give each the same command"
        if not problem and out and not all(exchange(_sees(jobs[0].folder))):
            problem = f"{out} is not visible on every host; --out needs a shared folder or a URL"
        if not problem:
            result = _train(jobs[rank - local_rank], execution)
        elif local_rank == 0:
            say(f"error: {problem}")
        # The encoded rows must outlive every rank that reads them. And torchrun ends every rank
        # once one exits, so each host's first rank must have spoken before that.
        exchange(None)
    if problem:
        raise SystemExit(1)
    return result if rank == 0 else None


def _began_the_run(out: str | None, store: Any) -> bool:
    """Whether `out` holds a run that this job began before torchrun restarted it."""
    if out is not None and RunFolder(locate(out)).has_run():
        return store.check(["found no run"])
    store.set("found no run", "")
    return False


def _sees(folder: RunFolder) -> bool:
    with contextlib.suppress(UserError):
        return folder.has_run()
    return False


def _patient_exchange(ranks: list[int]) -> Callable[[Any], list[Any]]:
    """Every rank makes it, and those in `ranks` call it to get each other's values."""
    import torch.distributed as dist

    group: Any = dist.new_group(ranks, timedelta(days=2), "gloo")

    def exchange(value: object) -> list[Any]:
        values: list[Any] = [None] * len(ranks)
        dist.all_gather_object(values, value, group=group)
        return values

    return exchange


def _disagreement(jobs: list[Job | UserError]) -> str | None:
    """Why the hosts cannot train together, if so."""
    seen = set()
    for job in jobs:
        if isinstance(job, UserError):
            return str(job)
        settings = replace(job.record.settings, files=[], test_files=[], from_run=None)
        rows = job.record.rows, job.record.checksum, job.test.spool.checksum
        seen.add(repr((settings, rows, job.record.parent, job.folder)))
    if len(seen) > 1:
        return "the hosts read different rows or options; each needs the same"
    return None
