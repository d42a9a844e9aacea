"""Serves a dynamic table from one of torch's modules, in a model that is not sharded."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from recsys_kernels._cpu import maps as cpu_maps
from recsys_kernels._dynamic.maps import IdMaps, LookUp
from recsys_kernels._dynamic.table import DynamicTable
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import Shard
from recsys_kernels._options.dynamic_ids import DynamicIds
from recsys_kernels._triton.dynamic import mapping


def serve(module: nn.EmbeddingBag | nn.Embedding, name: str, options: DynamicIds) -> None:
    """Make `module` look up raw ids, in a map that a load fills."""
    (rows, dim), device = module.weight.shape, module.weight.device
    shards = {0: Shard(options, name, (0.0, 0.0))}
    module.id_maps = maps = IdMaps(Geometry.of([(rows, dim)], None), shards, device)
    module.dynamic_ids = table = DynamicTable(name, options, [rows], [0], device)
    table.add_shard(maps, 0, 0)
    is_pooled = isinstance(module, nn.EmbeddingBag)
    module.__class__ = DynamicEmbeddingBag if is_pooled else DynamicEmbedding


class _Served(nn.Module):
    id_maps: IdMaps
    dynamic_ids: DynamicTable
    weight: Tensor

    @torch.compiler.disable
    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each id's row or 0, and whether it has one."""
        if self.training and torch.is_grad_enabled() and self.weight.requires_grad:
            raise RuntimeError(
                f"the dynamic table {self.dynamic_ids.name!r} trains only in a sharded model; call "
                "eval() to serve it, or shard the model before accelerate"
            )
        batch = self.id_maps.batch(ids.reshape(-1).contiguous(), ids.new_zeros(2), None, 1)
        look_up: LookUp = mapping.look_up if ids.is_cuda else cpu_maps.look_up
        with torch.cuda.device_of(ids):
            rows = self.id_maps.look_up(batch, look_up)
        return rows.clamp(min=0).view(ids.shape).to(ids.dtype), rows.view(ids.shape) >= 0


class DynamicEmbedding(_Served, nn.Embedding):
    """An `Embedding` of raw ids. One that has no row reads zeros."""

    def forward(self, input: Tensor) -> Tensor:
        rows, is_known = self._rows(input)
        return super().forward(rows).where(is_known[..., None], 0)


class DynamicEmbeddingBag(_Served, nn.EmbeddingBag):
    """TorchRec's `EmbeddingBag`, whose offsets end with the count of ids, for raw ids."""

    def forward(  # type: ignore[override]
        self, input: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, is_known = self._rows(input)
        weights = is_known.to(self.weight.dtype)
        weights = weights if per_sample_weights is None else per_sample_weights.where(is_known, 0)
        options = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": True}
        sums = functional.embedding_bag(rows, self.weight, offsets, **options)  # type: ignore[arg-type]
        return sums / offsets.diff().clamp(min=1)[:, None] if self.mode == "mean" else sums
