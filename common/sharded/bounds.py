"""Keeps padding (-1), and any other id outside its table, from FBGEMM's kernels.

They read the row before the table for -1. For the rest, the fused one reads and trains row 0 and
the dense one checks nothing.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    DenseTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torch.nn.functional import pad

BatchSizes = list[list[int]] | None

_UNCHECKED = BoundsCheckMode.NONE.value
_NO_MOMENTUM = (
    EmbOptimType.EXACT_SGD,
    EmbOptimType.EXACT_ADAGRAD,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    EmbOptimType.NONE,
)


def guard_if_fbgemm(group: Any) -> None:
    """`group` is TorchRec's wrapper of a kernel."""
    kernel = group.emb_module
    if not _is_fbgemm(kernel):
        return
    kernel.forward = guard = _Guard(kernel, group._feature_table_map)
    if guard.is_fused:
        kernel.prefetch = guard.prefetch
    else:
        mode = (group.config.fused_params or {}).get("bounds_check_mode")
        name = "WARNING" if mode is None else BoundsCheckMode(mode).name.removeprefix("V2_")
        kernel.bounds_check_mode_int, kernel.bounds_check_version = BoundsCheckMode[name].value, 1
        kernel.bounds_check_warning = kernel.hash_size_cumsum.new_zeros(1)


def _is_fbgemm(kernel: Any) -> bool:
    is_fused = type(kernel) is SplitTableBatchedEmbeddingBagsCodegen
    return is_fused or isinstance(kernel, DenseTableBatchedEmbeddingBagsCodegen)


class _Checked(NamedTuple):
    ids: Tensor  # With 0 for each that is not real.
    offsets: Tensor
    is_real: Tensor | None  # None if all are known to be.
    tables: Tensor  # The table of each run of bags. The runs are of one length.

    def run_starts(self) -> Tensor:
        return self.offsets[:: (len(self.offsets) - 1) // len(self.tables)]

    def real_ids_and_offsets(self) -> tuple[Tensor, Tensor]:
        if self.is_real is None:
            return self.ids, self.offsets
        return self.ids[self.is_real], _count_before(self.is_real, self.offsets)


def _count_before(flags: Tensor, positions: Tensor) -> Tensor:
    return pad(flags.cumsum(0, dtype=positions.dtype), (1, 0))[positions]


class _Guard:
    """Stands in for a kernel's `forward`, and runs its bounds check early, on a copy of the ids.

    On a CPU, ids that are no rows are taken out. A GPU would have to be asked how many are left,
    so there they look up row 0 with a weight of 0. An evaluation takes no optimizer step.
    """

    hides_padding = True  # recsys-sharding syncs no row for them.

    def __init__(self, kernel: Any, feature_tables: list[int]) -> None:
        self._kernel = kernel
        self.is_fused = isinstance(kernel, SplitTableBatchedEmbeddingBagsCodegen)
        rows, device = [spec[0] for spec in kernel.embedding_specs], kernel.D_offsets.device
        self._has_empty_table = 0 in rows
        self._tables = torch.tensor(feature_tables, device=device)
        self._rows = torch.tensor([rows[table] for table in feature_tables], device=device)
        self._no_features = torch.zeros_like(self._tables, dtype=torch.int32)

    def __call__(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: BatchSizes = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        kernel, weights, sizes = self._kernel, per_sample_weights, batch_size_per_feature_per_rank

        def forward(
            ids: Tensor,
            offsets: Tensor,
            weights: Tensor | None,
            wanted: Any = feature_requires_grad,
        ) -> Tensor:
            return type(kernel).forward(
                kernel, ids, offsets, weights, wanted, sizes, *args, **kwargs
            )

        if not _is_fbgemm(kernel):  # Accelerated since.
            for name in ("forward", "prefetch"):
                vars(kernel).pop(name, None)
            return forward(indices, offsets, weights)
        is_evaluation = self.is_fused and not torch.is_grad_enabled()
        with _keeping_optimizer_step(kernel) if is_evaluation else nullcontext():
            if not indices.numel():
                return forward(indices, offsets, weights)
            return self._look_up(forward, indices, offsets, weights, sizes)

    def _look_up(
        self,
        forward: Callable[..., Tensor],
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        sizes: BatchSizes,
    ) -> Tensor:
        kernel, masks = self._kernel, self._masks(indices)
        checked = self._check(indices, offsets, sizes, kernel.bounds_check_mode_int, masks)
        (ids, offsets, is_real, _), pooling = checked, kernel.pooling_mode
        # FBGEMM's weighted mean is wrong on a CPU, and so is its weights' gradient on a GPU.
        if pooling == PoolingMode.MEAN and not (weights is None and is_real is None):
            lengths, pooling = offsets.diff(), PoolingMode.SUM
            by_id = lengths.repeat_interleave(lengths, output_size=len(ids))
            weights = (1 if weights is None else weights.float()) / by_id
        is_sequence = pooling == PoolingMode.NONE

        with _setting(kernel, pooling_mode=pooling, bounds_check_mode_int=_UNCHECKED):
            if is_real is None:
                return forward(ids, offsets, weights)
            if not masks:
                kept = None if weights is None else weights[is_real]
                rows = forward(*checked.real_ids_and_offsets(), kept)
                if is_sequence:
                    return rows.new_zeros(len(ids), rows.shape[1]).index_put((is_real,), rows)
                return rows
            if not is_sequence:
                weights = is_real.float() if weights is None else weights.where(is_real, 0)
            if weights is None or weights.requires_grad:
                rows = forward(ids, offsets, weights)
            else:  # Unless told that no feature wants it, FBGEMM computes the weights' gradient.
                rows = forward(ids, offsets, weights, self._no_features)
        if rows.grad_fn is not None and self._moves_on_zero_gradient():
            self._first_rows.keep_unless_read(rows.grad_fn, indices, checked)
        return rows.where(is_real[:, None], 0) if is_sequence else rows

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes = None,
    ) -> None:
        """FBGEMM notes where each id's row is cached, so it must see the ids of the forward."""
        sizes, masks = batch_size_per_feature_per_rank, self._masks(indices)
        if indices.numel():
            checked = self._check(indices, offsets, sizes, BoundsCheckMode.IGNORE.value, masks)
            indices, offsets = checked[:2] if masks else checked.real_ids_and_offsets()
        type(self._kernel).prefetch(self._kernel, indices, offsets, forward_stream, sizes)

    def _masks(self, ids: Tensor) -> bool:
        """Whether to use row 0. An empty table has none, and a cached one's cannot be put back."""
        if ids.is_cpu or self._has_empty_table:
            return False
        return not (self._moves_on_zero_gradient() and self._kernel.lxu_cache_weights.numel())

    def _moves_on_zero_gradient(self) -> bool:
        if not self.is_fused:
            return False
        args = self._kernel.optimizer_args
        is_plain = args.eps and not (args.weight_decay_mode or args.max_norm)
        return not (is_plain and self._kernel.optimizer in _NO_MOMENTUM)

    def _check(
        self, given: Tensor, offsets: Tensor, sizes: BatchSizes, mode: int, masks: bool
    ) -> _Checked:
        kernel, tables, rows = self._kernel, self._tables, self._rows
        ids, offsets = given.clone(), offsets.to(given.dtype)
        if sizes is not None:  # Each bag of a variable batch is a run of its own.
            bags = torch.tensor(list(map(sum, sizes)), device="cpu")
            features = torch.repeat_interleave(bags).to(ids.device, non_blocking=True)
            tables, rows = tables[features], rows[features]
        if mode == _UNCHECKED:
            mode = BoundsCheckMode.IGNORE.value
        torch.ops.fbgemm.bounds_check_indices(
            rows,
            ids,
            offsets,
            mode,
            kernel.bounds_check_warning,
            bounds_check_version=kernel.bounds_check_version,
        )
        is_real = ids.clamp_(min=0) == given  # The check sets the others to 0, and lets -1 pass.
        checked = _Checked(ids, offsets, is_real, tables)
        if self._has_empty_table:
            is_real &= (rows > 0).repeat_interleave(checked.run_starts().diff())
        return checked if masks or not is_real.all() else checked._replace(is_real=None)

    @functools.cached_property
    def _first_rows(self) -> "_FirstRows":
        return _FirstRows(self._kernel)


@contextmanager
def _setting(kernel: Any, **values: Any) -> Iterator[None]:
    attributes = vars(kernel)
    before = {name: attributes[name] for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        attributes.update(before)


@contextmanager
def _keeping_optimizer_step(kernel: Any) -> Iterator[None]:
    """FBGEMM counts Adam's steps in forward, whether or not a backward follows."""
    before = int(kernel.iter_cpu)
    yield
    if int(kernel.iter_cpu) != before:
        kernel.iter_cpu.sub_(1)
        kernel.iter.sub_(1)


class _FirstRows:
    """Row 0 of each table, with its optimizer state. Momentum and weight decay move a row whose
    gradient is 0, so the rows that no real id read are put back after the update."""

    def __init__(self, kernel: Any) -> None:
        weights = kernel.split_embedding_weights()
        self._count = len(weights)
        by_dtype: dict[torch.dtype, list[tuple[int, Tensor]]] = {}
        for table, states in enumerate(kernel.split_optimizer_states()):
            for tensor in (weights[table], *states):
                # Through .data, so that neither autograd nor the sync takes it for a change.
                by_dtype.setdefault(tensor.dtype, []).append((table, tensor.data[0].view(-1)))
        self._groups = []  # For each dtype: the rows, their sizes, and each element's table.
        for pairs in by_dtype.values():
            rows = [row for _, row in pairs]
            owners = [table for table, row in pairs for _ in range(len(row))]
            tables = torch.tensor(owners, device="cpu").to(rows[0].device, non_blocking=True)
            self._groups.append((rows, list(map(len, rows)), tables))

    def keep_unless_read(self, update: Any, ids: Tensor, checked: _Checked) -> None:
        """`update` is the lookup's node in the autograd graph."""
        reads = _count_before(ids == 0, checked.run_starts()).diff()
        was_read = reads.new_zeros(self._count).index_add_(0, checked.tables, reads) > 0
        copies: list[Tensor] = []

        def copy(*_: Any) -> None:
            copies[:] = [torch.cat(rows) for rows, _, _ in self._groups]

        def put_back(*_: Any) -> None:
            for before, (rows, sizes, tables) in zip(copies, self._groups, strict=True):
                kept = torch.cat(rows).where(was_read[tables], before)
                torch.split_with_sizes_copy(kept, sizes, out=rows)

        update.register_prehook(copy)
        update.register_hook(put_back)
