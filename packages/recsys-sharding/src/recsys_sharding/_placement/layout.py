"""Arrange the world's ranks into sharding groups and groups of replicas."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torchrec.distributed.comm import get_local_size

from recsys_sharding._adapters import torch_core


@dataclass(frozen=True)
class Layout:
    """One of the two rank layouts of `DMPCollection`. An invalid `group_size` raises ValueError.

    With `inter_host`, the ranks of a sharding group are consecutive. Otherwise the ranks that hold
    the same shard are.
    """

    world_size: int
    group_size: int
    inter_host: bool

    def __post_init__(self) -> None:
        size = self.group_size
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(f"sharding_group_size must be a positive integer, not {size!r}")
        if self.world_size % size:
            fits = [n for n in range(1, self.world_size + 1) if self.world_size % n == 0]
            raise ValueError(
                f"sharding_group_size {size} does not divide the world size {self.world_size}; "
                f"choose from {fits}"
            )

    @property
    def replicas(self) -> int:
        return self.world_size // self.group_size

    @property
    def ranks(self) -> torch.Tensor:
        """Global ranks, with one sharding group in each row."""
        ranks = torch.arange(self.world_size, device="cpu")
        return ranks.view(self.replicas, -1) if self.inter_host else ranks.view(-1, self.replicas).T

    def ranks_per_host(self) -> int:
        """Return how many ranks of one sharding group share a host."""
        local = get_local_size(self.world_size)
        count = min(local, self.group_size) if self.inter_host else max(local // self.replicas, 1)
        return count if self.group_size % count == 0 else 1

    def make_mesh(self, device: torch.device) -> DeviceMesh:
        """Create the process groups, with the world's timeout. Collective."""
        timeout = torch_core.world_timeout(device)

        def own_group(rows: torch.Tensor, description: str) -> dist.ProcessGroup:
            """Create a group for each row of ranks, and return this rank's."""
            group, _ = dist.new_subgroups_by_enumeration(
                rows.tolist(), timeout=timeout, group_desc=description
            )
            assert isinstance(group, dist.ProcessGroup)  # Every rank is in some row.
            return group

        replica_group = own_group(self.ranks.T, "replicas")
        is_one_group = self.replicas == 1
        sharding_group = dist.group.WORLD if is_one_group else own_group(self.ranks, "sharding")
        assert sharding_group is not None
        return DeviceMesh.from_group(
            [replica_group, sharding_group],
            device.type,
            self.ranks.contiguous(),
            mesh_dim_names=("replicate", "shard"),
        )
