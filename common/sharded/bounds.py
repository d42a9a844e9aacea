"""Makes padding (-1) and out-of-range ids read zeros and train nothing on FBGEMM's TBEs.

Unpatched, FBGEMM reads the row before the table for -1. For any other out-of-range id, its fused
TBE reads and trains row 0, and its dense TBE checks nothing.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    DenseTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.functional import pad
from torchrec.distributed.embedding_kernel import BaseEmbedding

from ..patching import overriding

BatchSizes = list[list[int]] | None
FbgemmTBE: TypeAlias = SplitTableBatchedEmbeddingBagsCodegen | DenseTableBatchedEmbeddingBagsCodegen

_UNCHECKED = BoundsCheckMode.NONE.value
_NO_MOMENTUM = (
    EmbOptimType.EXACT_SGD,
    EmbOptimType.EXACT_ADAGRAD,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    EmbOptimType.NONE,
)


def guard_if_fbgemm(wrapper: BaseEmbedding) -> None:
    """Check the ids of the wrapper's TBE before each forward, if it runs FBGEMM's kernels."""
    tbe = wrapper.emb_module
    if not _is_fbgemm(tbe):
        return
    tbe.forward = guard = _Guard(tbe, wrapper._feature_table_map)
    _end_row_offsets(tbe)
    if guard.is_fused:
        tbe.prefetch = guard.prefetch
    else:
        mode = (wrapper.config.fused_params or {}).get("bounds_check_mode")
        name = "WARNING" if mode is None else BoundsCheckMode(mode).name.removeprefix("V2_")
        tbe.bounds_check_mode_int, tbe.bounds_check_version = BoundsCheckMode[name].value, 1
        tbe.bounds_check_warning = tbe.hash_size_cumsum.new_zeros(1)


def _end_row_offsets(tbe: FbgemmTBE) -> None:
    """Put a larger number in the memory right after the TBE's row offsets.

    FBGEMM's CPU backward finds a table's size by scanning for the next larger offset. If the last
    table is an empty shard, that scan runs past the end and fails or not by chance.
    """
    offsets = tbe.hash_size_cumsum
    tbe.hash_size_cumsum = torch.cat([offsets, offsets[-1:] + 1])[:-1]


def _is_fbgemm(tbe: FbgemmTBE) -> bool:
    if isinstance(tbe, DenseTableBatchedEmbeddingBagsCodegen):
        return "after_replay" not in vars(type(tbe))  # recsys-kernels' subclass defines it.
    return type(tbe) is SplitTableBatchedEmbeddingBagsCodegen


class _Checked(NamedTuple):
    """A batch after the bounds check. A run is a feature's bags, or one bag of a variable batch."""

    ids: Tensor  # With 0 in place of each out-of-range id.
    offsets: Tensor
    in_range: Tensor | None  # For each id. None if all are known to be in range.
    tables: Tensor  # The table of each run. All runs have the same number of bags.

    def run_starts(self) -> Tensor:
        return self.offsets[:: (len(self.offsets) - 1) // len(self.tables)]

    def without_out_of_range(self) -> tuple[Tensor, Tensor]:
        if self.in_range is None:
            return self.ids, self.offsets
        return self.ids[self.in_range], _count_before(self.in_range, self.offsets)


def _count_before(flags: Tensor, positions: Tensor) -> Tensor:
    """Count the true `flags` before each of `positions`."""
    return pad(flags.cumsum(0, dtype=positions.dtype), (1, 0))[positions]


class _Guard:
    """Replaces a TBE's `forward`, and runs FBGEMM's bounds check first, on a copy of the ids.

    On a CPU it removes out-of-range ids. On a GPU that would make the host wait for their count, so
    it masks them: they look up row 0 with a weight of 0.
    """

    hides_padding = True  # recsys-sharding syncs no row for them.

    def __init__(self, tbe: FbgemmTBE, feature_tables: list[int]) -> None:
        self._tbe = tbe
        self.is_fused = isinstance(tbe, SplitTableBatchedEmbeddingBagsCodegen)
        rows, device = [spec[0] for spec in tbe.embedding_specs], tbe.D_offsets.device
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
        tbe, weights, sizes = self._tbe, per_sample_weights, batch_size_per_feature_per_rank

        def forward(
            ids: Tensor,
            offsets: Tensor,
            weights: Tensor | None,
            wanted: Tensor | None = feature_requires_grad,
        ) -> Tensor:
            return type(tbe).forward(tbe, ids, offsets, weights, wanted, sizes, *args, **kwargs)

        if not _is_fbgemm(tbe):  # `accelerate` has switched it since, and needs no guard.
            for name in ("forward", "prefetch"):
                vars(tbe).pop(name, None)
            return forward(indices, offsets, weights)
        is_evaluation = self.is_fused and not torch.is_grad_enabled()
        with _keeping_optimizer_step(tbe) if is_evaluation else nullcontext():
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
        tbe, masks = self._tbe, self._masks(indices)
        checked = self._check(indices, offsets, sizes, tbe.bounds_check_mode_int, masks)
        (ids, offsets, in_range, _), pooling = checked, tbe.pooling_mode
        # FBGEMM's weighted mean is wrong on a CPU, and so is its weights' gradient on a GPU.
        if pooling == PoolingMode.MEAN and not (weights is None and in_range is None):
            lengths, pooling = offsets.diff(), PoolingMode.SUM
            by_id = lengths.repeat_interleave(lengths, output_size=len(ids))
            weights = (1 if weights is None else weights.float()) / by_id
        is_sequence = pooling == PoolingMode.NONE

        with overriding([(tbe, {"pooling_mode": pooling, "bounds_check_mode_int": _UNCHECKED})]):
            if in_range is None:
                return forward(ids, offsets, weights)
            if not masks:
                kept = None if weights is None else weights[in_range]
                rows = forward(*checked.without_out_of_range(), kept)
                if is_sequence:
                    return rows.new_zeros(len(ids), rows.shape[1]).index_put((in_range,), rows)
                return rows
            if not is_sequence:
                weights = in_range.float() if weights is None else weights.where(in_range, 0)
            if weights is None or weights.requires_grad:
                rows = forward(ids, offsets, weights)
            else:  # Unless told that no feature wants it, FBGEMM computes the weights' gradient.
                rows = forward(ids, offsets, weights, self._no_features)
        if rows.grad_fn is not None and self._moves_on_zero_gradient():
            self._first_rows.keep_unless_read(rows.grad_fn, indices, checked)
        return rows.where(in_range[:, None], 0) if is_sequence else rows

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes = None,
    ) -> None:
        """Prefetch the ids that forward will use, since FBGEMM notes each one's cache slot."""
        sizes, masks = batch_size_per_feature_per_rank, self._masks(indices)
        if indices.numel():
            checked = self._check(indices, offsets, sizes, BoundsCheckMode.IGNORE.value, masks)
            indices, offsets = checked[:2] if masks else checked.without_out_of_range()
        type(self._tbe).prefetch(self._tbe, indices, offsets, forward_stream, sizes)

    def _masks(self, ids: Tensor) -> bool:
        """Whether to mask out-of-range ids with row 0, instead of removing them."""
        # An empty table has no row 0, and a cached table's cannot be restored after the update.
        if ids.is_cpu or self._has_empty_table:
            return False
        return not (self._moves_on_zero_gradient() and self._tbe.lxu_cache_weights.numel())

    def _moves_on_zero_gradient(self) -> bool:
        """Whether the optimizer changes a row whose gradient is 0, as momentum and decay do."""
        if not self.is_fused:
            return False
        args = self._tbe.optimizer_args
        is_plain = args.eps and not (args.weight_decay_mode or args.max_norm)
        return not (is_plain and self._tbe.optimizer in _NO_MOMENTUM)

    def _check(
        self, given: Tensor, offsets: Tensor, sizes: BatchSizes, mode: int, masks: bool
    ) -> _Checked:
        tbe, tables, rows = self._tbe, self._tables, self._rows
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
            tbe.bounds_check_warning,
            bounds_check_version=tbe.bounds_check_version,
        )
        in_range = ids.clamp_(min=0) == given  # The check sets the others to 0, and lets -1 pass.
        checked = _Checked(ids, offsets, in_range, tables)
        if self._has_empty_table:
            in_range &= (rows > 0).repeat_interleave(checked.run_starts().diff())
        return checked if masks or not in_range.all() else checked._replace(in_range=None)

    @functools.cached_property
    def _first_rows(self) -> "_FirstRows":
        return _FirstRows(self._tbe)


@contextmanager
def _keeping_optimizer_step(tbe: FbgemmTBE) -> Iterator[None]:
    """Undo the Adam step that FBGEMM counts in forward, even when no backward follows."""
    before = int(tbe.iter_cpu)
    yield
    if int(tbe.iter_cpu) != before:
        tbe.iter_cpu.sub_(1)
        tbe.iter.sub_(1)


class _FirstRows:
    """Row 0 of each table, with its optimizer state.

    Masked ids give it a gradient of 0, on which momentum and weight decay would still move it.
    """

    def __init__(self, tbe: FbgemmTBE) -> None:
        weights = tbe.split_embedding_weights()
        self._count = len(weights)
        by_dtype: dict[torch.dtype, list[tuple[int, Tensor]]] = {}
        for table, states in enumerate(tbe.split_optimizer_states()):
            for tensor in (weights[table], *states):
                # Through .data, so that neither autograd nor the sync takes it for a change.
                by_dtype.setdefault(tensor.dtype, []).append((table, tensor.data[0].view(-1)))
        self._groups = []  # For each dtype: the rows, their sizes, and each element's table.
        for pairs in by_dtype.values():
            rows = [row for _, row in pairs]
            owners = [table for table, row in pairs for _ in range(len(row))]
            tables = torch.tensor(owners, device="cpu").to(rows[0].device, non_blocking=True)
            self._groups.append((rows, list(map(len, rows)), tables))

    def keep_unless_read(self, update: Node, ids: Tensor, checked: _Checked) -> None:
        """Restore each row 0 that `ids` did not read, after the TBE's backward node `update`."""
        reads = _count_before(ids == 0, checked.run_starts()).diff()
        was_read = reads.new_zeros(self._count).index_add_(0, checked.tables, reads) > 0
        copies: list[Tensor] = []

        def copy(*_: object) -> None:
            copies[:] = [torch.cat(rows) for rows, _, _ in self._groups]

        def restore(*_: object) -> None:
            for before, (rows, sizes, tables) in zip(copies, self._groups, strict=True):
                kept = torch.cat(rows).where(was_read[tables], before)
                torch.split_with_sizes_copy(kept, sizes, out=rows)

        update.register_prehook(copy)
        update.register_hook(restore)
