"""Ranks that outlive one test, since starting them costs more than most tests do."""

import contextlib
import functools
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from recsys_sharding._layout import Layout
from recsys_tools.ranks import choose_gpu, process_context


class Ranks:
    """Processes in one gloo ("cpu") or NCCL ("cuda") world. A failed call replaces them."""

    def __init__(self, kind, size, timeout=120):
        self.kind, self.size, self.timeout = kind, size, timeout
        self.processes, self.pipes = [], []

    def run(self, function, *args):
        """Each rank's result of `function(kind, *args)`."""
        self.send(function, *args)
        results = {}
        deadline = time.monotonic() + self.timeout
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                assert ready, f"ranks {[*map(self.pipes.index, waiting)]} did not finish"
                for pipe in ready:
                    error, results[pipe] = pipe.recv()
                    assert error is None, f"rank {self.pipes.index(pipe)} failed:\n{error}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def send(self, function, *args):
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args))

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        context = process_context(self.kind)
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            setup = (self.kind, rank, self.size, f"{self._folder.name}/store", self.timeout)
            process = context.Process(target=_serve, args=(theirs, *setup), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)


def _serve(pipe, kind, rank, size, store, timeout):
    warnings.simplefilter("ignore", FutureWarning)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    if kind == "cuda":
        choose_gpu(rank, rank, size, size)
        # NCCL is slow to connect a new group, so models of one layout share theirs.
        Layout.make_mesh = functools.cache(Layout.make_mesh)
    dist.init_process_group(
        "nccl" if kind == "cuda" else "gloo",
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    with contextlib.suppress(EOFError):
        while True:
            function, args = pipe.recv()
            try:
                result = function(kind, *args)
                dist.barrier()
                for group in list(dist.distributed_c10d._world.pg_map):
                    if kind == "cpu" and group is not dist.group.WORLD:
                        dist.destroy_process_group(group)
                pipe.send((None, result))
            except BaseException:
                pipe.send((traceback.format_exc(), None))
