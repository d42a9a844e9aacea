"""Gives every 2D replica the ids of all, so that their maps stay equal."""

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from recsys_kernels._common.channel import Channel
from recsys_kernels._common.gloo import timeout_of
from recsys_kernels._id_layout import NO_ID, Features, RawBatch, feature_starts


class Replicas:
    """The ranks of `group`, which hold the same shards."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.count = group, group.size()
        self._channel: Channel | None = None

    def join(self, batch: RawBatch, pinned: int, features: Features) -> tuple[RawBatch, int, int]:
        """Join the replicas' batches. Collective, but the host does not wait for the device.

        Args:
            batch: This replica's.
            pinned: How many earlier steps' rows it must keep.
            features: For each replica, one feature of no table and then those of `batch`.

        Returns:
            One batch with a bag for each of `features`, where this replica's ids start in it, and
            the highest `pinned`.
        """
        if self._channel is None:
            ranks = dist.get_process_group_ranks(self._group)
            self._channel = Channel(ranks, timeout_of(self._group))
        ids, starts = batch.ids.long(), feature_starts(batch)
        most, pinned = self._channel.wait(self._channel.start_reduce([len(ids), pinned], max))
        own = torch.cat([starts, pad(ids, (0, most - len(ids)), value=NO_ID)])
        joined = own.new_empty(self.count, len(own))
        dist.all_gather(list(joined), own, self._group)
        firsts = torch.arange(self.count, device=own.device)[:, None] * len(own)
        offsets = firsts + pad(joined[:, : len(starts)] + len(starts), (1, 0))
        offsets = pad(offsets.view(-1), (0, 1), value=joined.numel())
        first_id = self._group.rank() * len(own) + len(starts)
        return RawBatch(joined.view(-1), offsets, None, 1, features), first_id, pinned
