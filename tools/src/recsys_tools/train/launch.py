"""Run the trainer in this process, on new local ranks, or as one of torchrun's ranks."""

import contextlib
import functools
import os
import re
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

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
from recsys_tools.train.job import Job, prepare_job
from recsys_tools.train.reading import AllGather, Hosts
from recsys_tools.train.run_folder import Results, RunFolder
from recsys_tools.train.settings import Execution, Request

if TYPE_CHECKING:
    from torch.distributed import Store


def launch(request: Request, execution: Execution) -> Results | None:
    """Train as requested and return the results. Under torchrun, ranks other than 0 return None."""
    if under_torchrun():
        return _train_under_torchrun(request, execution)
    ranks = execution.ranks or 1
    execution.check_groups(ranks)
    # This process reads the files, not a rank: it has the user's pipes, and it can report a bad
    # file without the seconds that importing torch takes.
    find_device = functools.cache(lambda: start_torch(execution.device))
    with prepare_job(request, check_stack=find_device) as job:
        execution = replace(execution, device=find_device())
        if ranks == 1:  # Another process would have to import torch again.
            with single_rank_group(execution.device):
                return _train_rank(job, execution)
        results = run_ranks(
            _train_rank, ranks, job, execution, device=execution.device, timeout=None
        )
        return results[0]


def _train_rank(job: Job, execution: Execution) -> Results:
    start_torch(execution.device)
    with gc_paused():
        import torch.distributed as dist

        from recsys_tools.train.logs import open_logs
        from recsys_tools.train.trainer import train

    try:
        with open_logs(job.folder) as logs:
            results = train(job, execution, logs)
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory", str(error)):
            raise
        raise UserError(
            f"the {execution.device} device is out of memory; lower --batch-size, --table-rows or "
            "--embedding-dim, or spread the tables over more ranks"
        ) from None
    if job.folder and dist.get_rank() == 0:
        job.folder.write_results(results)
    return results


def _train_under_torchrun(request: Request, execution: Execution) -> Results | None:
    """The first rank of each host prepares the job. All ranks train if the hosts agree on it."""
    ranks = torchrun_world_size(execution.ranks)
    execution.check_groups(ranks)
    execution = replace(execution, device=start_torch(execution.device))
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    out = request.out
    with torchrun_group(execution.device) as store, contextlib.ExitStack() as stack:
        all_gather = _make_all_gather(list(range(ranks)))
        readers = [other for other, local in enumerate(all_gather(local_rank)) if local == 0]
        outcome: Job | UserError | None = None
        if local_rank == 0:
            hosts = Hosts(readers.index(rank), len(readers), _make_all_gather(readers))
            try:
                with hosts.failing_together():
                    is_restart = hosts.exchange(rank == 0 and _is_restart(out, store))[0]
                request = replace(request, resume=request.resume or is_restart)
                outcome = stack.enter_context(prepare_job(request, hosts))
            except UserError as error:
                outcome = error
        outcomes = all_gather(outcome)
        jobs = {reader: job for reader, job in enumerate(outcomes) if isinstance(job, Job)}
        problem = next((str(error) for error in outcomes if isinstance(error, UserError)), None)
        if not problem and len(set(map(_comparison_key, jobs.values()))) > 1:
            problem = "the hosts read different rows or options; each needs the same"
        if len(set(all_gather(execution))) > 1:
            problem = "the ranks have different devices or options; give each the same command"
        if not problem and (folder := jobs[0].folder) and not all(all_gather(_sees_run(folder))):
            problem = f"{out} is not visible on every host; --out needs a shared folder or a URL"
        if not problem:
            results = _train_rank(jobs[rank - local_rank], execution)
        elif local_rank == 0:
            say(f"error: {problem}")
        # A barrier. The encoded rows must outlive every rank that reads them. And torchrun ends
        # all ranks once one exits, so every host must have printed its error by then.
        all_gather(None)
    if problem:
        raise SystemExit(1)
    return results if rank == 0 else None


def _is_restart(out: str | None, store: "Store") -> bool:
    """Return whether `out` has a run that this job began before torchrun restarted its ranks."""
    if out is not None and RunFolder(locate(out)).has_run():
        return store.check(["found no run"])
    store.set("found no run", "")
    return False


def _sees_run(folder: RunFolder) -> bool:
    with contextlib.suppress(UserError):
        return folder.has_run()
    return False


def _make_all_gather(ranks: list[int]) -> AllGather:
    """Return an all-gather of objects among `ranks`, all of which must call this.

    It has a long timeout, since reading the files may outlast the default one.
    """
    from recsys_tools._common.channel import Channel

    return Channel(ranks, timedelta(days=2)).gather


def _comparison_key(job: Job) -> str:
    """Return what all hosts must have in common. Their input paths may differ."""
    settings = replace(job.record.settings, files=[], test_files=[], from_run=None)
    rows = job.record.rows, job.record.checksum, job.test.spool.checksum
    return repr((settings, rows, job.record.parent, job.folder))
