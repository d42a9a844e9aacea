"""The one way in which tests start ranks: real processes on loopback, with a timeout."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, ProcessPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from recsys_tools.ranks import LocalGroup, RankFailure, process_context

KINDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Ranks:
    """A gloo ("cpu") or NCCL ("cuda") world that serves many calls, since it is slow to start.

    It starts at the first call and after each failure, and then runs `prepare(kind)`.
    """

    def __init__(self, kind, size, timeout=120, prepare=None):
        self.kind, self.size = kind, size
        self._timeout, self._prepare = timeout, prepare
        self._world = None

    def run(self, function, *args):
        """Each rank's result of `function(kind, *args)`. Raises `RankFailure` if one fails."""
        try:
            return self._started().run(_call, function, self.kind, *args)
        except BaseException:
            self.close()
            raise

    def submit(self, function, *args):
        """Each rank's future of that call, for a test of what happens after a failure."""
        return self._started().submit(_call, function, self.kind, *args)

    @property
    def processes(self):
        return self._started().processes

    def close(self):
        if self._world is not None:
            self._world.kill()
            self._world = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _started(self):
        if self._world is None:
            self._world = _World(self.size, self.kind, self._timeout)
            if self._prepare is not None:
                self.run(self._prepare)
        return self._world


class _World:
    """Ranks that outlive a call, and each other, unlike those of torch's launcher.

    Each is the one worker of its own executor, which carries its calls and notices its death.
    """

    def __init__(self, size, kind, timeout):
        self.processes, self._timeout = [], timeout
        self._folder = tempfile.TemporaryDirectory()
        self._executors = [ProcessPoolExecutor(1, process_context(kind)) for _ in range(size)]
        group = LocalGroup(size, kind, Path(self._folder.name), dict(os.environ), timeout)
        try:
            joined = []
            for rank, executor in enumerate(self._executors):
                others = set(multiprocessing.active_children())
                joined.append(executor.submit(_call_pickled, pickle.dumps((group.join, (rank,)))))
                self.processes += set(multiprocessing.active_children()) - others
            self._collect(joined)
        except BaseException:
            self.kill()
            raise

    def submit(self, function, *args):
        call = pickle.dumps((function, args))
        return [executor.submit(_call_pickled, call) for executor in self._executors]

    def run(self, function, *args):
        return self._collect(self.submit(function, *args))

    def kill(self):
        for process in self.processes:
            process.kill()
        for executor in self._executors:
            executor.shutdown()
        self._folder.cleanup()

    def _collect(self, calls):
        done, waiting = wait(calls, self._timeout, FIRST_EXCEPTION)
        if failures := [error for call in calls if call in done and (error := call.exception())]:
            wait(waiting, 0.3)  # A killed rank's peers may fail just before its death is known.
            for rank, call in enumerate(calls):
                if call.done() and isinstance(call.exception(), BrokenExecutor):
                    raise RankFailure(f"rank {rank} died without a result")
            raise failures[0] from None
        if waiting:
            stuck = [rank for rank, call in enumerate(calls) if call in waiting]
            raise RankFailure(f"ranks {stuck} did not finish within {self._timeout} s")
        return [pickle.loads(call.result()) for call in calls]


def _call_pickled(call):
    """Plain pickles go in and out, since an executor's would put tensors in shared memory."""
    try:
        function, args = pickle.loads(call)
        return pickle.dumps(function(*args))
    except BaseException:
        raise RankFailure(f"rank {os.environ['RANK']} failed:\n{traceback.format_exc()}") from None


def run_once(kind, size, function, *args):
    """`Ranks.run`, on processes that no other test has used."""
    with Ranks(kind, size, timeout=240) as ranks:
        return ranks.run(function, *args)


def ranks_fixture(worlds, **options):
    """A fixture whose `Ranks` a file's tests share, for each kind and size in `worlds`."""

    @pytest.fixture(scope="module", params=worlds, ids=lambda world: "{}{}".format(*world))
    def ranks(request):
        with Ranks(*request.param, **options) as started:
            yield started

    return ranks


def scenarios_in(*modules):
    """The modules' `check_` functions, each of which is written to run on every rank."""
    members = [member for module in modules for member in vars(module).items()]
    return [value for name, value in members if name.startswith("check_")]


def each_scenario(scenarios):
    return pytest.mark.parametrize("scenario", scenarios, ids=lambda scenario: scenario.__name__)


def _call(function, kind, *args):
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    result = function(kind, *args)
    dist.barrier()
    if kind == "cpu":  # Each gloo group holds threads and sockets, which would pile up.
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
    return result
