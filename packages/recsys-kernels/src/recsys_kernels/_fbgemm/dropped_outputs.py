"""Frees a forward's autograd graph as soon as its output is dropped.

A dynamic table keeps the rows of every forward whose graph is alive. TorchRec's collectives put
that graph in a reference cycle until backward, so after a skipped batch, what may be evicted would
depend on when Python next collects garbage. And NCCL keeps the input of a collective that nobody
has waited for until its watchdog comes by.
"""

import weakref
from typing import Any

import torch
from torch import nn
from torchrec.distributed.comm_ops import Request


class BreakCycles:
    """An output dist's hook, which makes the node that starts a collective hold it weakly.

    The awaitable, and then the node that waits, hold it for as long as a backward can reach it.
    """

    is_replayable = True  # recsys-pipeline may put it in a CUDA graph.

    def __call__(self, _output_dist: nn.Module, _args: object, awaitable: Any) -> None:
        if torch.compiler.is_compiling():
            return
        request = getattr(awaitable, "_tensor_awaitable", None)
        if not isinstance(request, Request):
            return
        weakref.finalize(awaitable, _finish, request).atexit = False
        pending, seen = [request.dummy_tensor.grad_fn], set[object]()
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            _hold_weakly(node)


def _finish(request: Request[Any]) -> None:
    if isinstance(request.req, torch.distributed.Work):
        request.req.wait()


def _hold_weakly(node: Any) -> None:
    request: Any = getattr(node, "myreq", None)
    is_start = type(request) is Request and getattr(request.dummy_tensor, "grad_fn", None) is node
    if is_start:
        node.myreq = weakref.proxy(request)
