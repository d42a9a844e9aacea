"""Running a sharded module's `input_dist`, the all-to-all of ids, apart from its forward."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.distributed.embedding_sharding import (
    FusedKJTListSplitsAwaitable,
    KJTListSplitsAwaitable,
    KJTSplitsAllToAllMeta,
)
from torchrec.distributed.train_pipeline.runtime_forwards import KJTAllToAllForward
from torchrec.distributed.types import ShardedModule

from recsys_pipeline._compat.nn_modules import children
from recsys_pipeline._patching import overriding


def why_not_splittable(module: ShardedModule) -> str | None:
    """Why `input_dist` cannot run a step early, apart from the rest of `forward`."""
    if "forward" in vars(module) or type(module).forward is not ShardedModule.forward:
        return "its forward is overridden (is another pipeline attached to the model?)"
    if getattr(module, "_row_wise_sharded", False):
        return "its row-wise feature processors apply trained weights before the all-to-all"
    return None


def id_exchanges(module: nn.Module) -> list[KJTAllToAll]:
    """The multi-rank all-to-alls that `module.input_dist` uses. They exist after its first call."""
    found = [getattr(each, "_dist", None) for each in getattr(module, "_input_dists", ())]
    own = [each for each in found if isinstance(each, KJTAllToAll) and each._pg.size() > 1]
    return own + [each for _, child in children(module) for each in id_exchanges(child)]


def deferring_sizes(exchanges: Sequence[KJTAllToAll]) -> contextlib.AbstractContextManager[None]:
    """Make `input_dist` leave its all-to-all of sizes to `exchange_sizes`."""
    return overriding(
        "forward",
        [(each, KJTAllToAllForward(each._pg, each._splits, each._stagger)) for each in exchanges],
    )


def exchange_sizes(requests: Sequence[Any], contexts: Sequence[Any]) -> Callable[[], list[Any]]:
    """Start one all-to-all of sizes per process group, for all of `requests`.

    The result waits for the sizes, starts the all-to-alls of ids, and returns their awaitables.
    """
    members: dict[dist.ProcessGroup, list[int]] = {}
    for index, request in enumerate(requests):
        parts = request.awaitables if isinstance(request, KJTListSplitsAwaitable) else ()
        if groups := [part.pg for part in parts if isinstance(part, KJTSplitsAllToAllMeta)]:
            members.setdefault(groups[0], []).append(index)
    fused = [
        FusedKJTListSplitsAwaitable([requests[i] for i in own], [contexts[i] for i in own], group)
        for group, own in members.items()
    ]

    def send_ids() -> list[Any]:
        sent: dict[int, Any] = {}
        for own, sizes in zip(members.values(), fused, strict=True):
            sent.update(zip(own, sizes.wait(), strict=True))
        return [sent[i] if i in sent else request.wait() for i, request in enumerate(requests)]

    return send_ids
