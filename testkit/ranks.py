"""The one way in which tests start ranks: real processes on loopback, with a timeout."""

import warnings

import pytest
import torch
import torch.distributed as dist

from recsys_tools.ranks import LocalRanks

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
            self._world = LocalRanks(self.size, self.kind, self._timeout)
            if self._prepare is not None:
                self.run(self._prepare)
        return self._world


def run_once(kind, size, function, *args):
    """`Ranks.run`, on processes that no other test has used."""
    with Ranks(kind, size, timeout=240) as ranks:
        return ranks.run(function, *args)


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
