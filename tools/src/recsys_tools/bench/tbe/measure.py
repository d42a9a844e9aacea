"""Checks that we and FBGEMM agree on a workload, then times both."""

import functools
import gc
import statistics
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, TypeAlias

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
    UserEnabledConfigDefinition,
)
from torch import Tensor
from torch.nn.functional import embedding_bag

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_tools.bench.common.timing import seconds_when_idle
from recsys_tools.bench.tbe import timing
from recsys_tools.bench.tbe.batches import DTYPES, Batch, compulsory_bytes, first_bags, make_batches
from recsys_tools.bench.tbe.sharded import ShardedTables
from recsys_tools.bench.tbe.workloads import Call, Workload
from recsys_tools.errors import UserError, quoted

TBE: TypeAlias = TableBatchedEmbeddingBags | SplitTableBatchedEmbeddingBagsCodegen

_FBGEMM_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "v2": {"bounds_check_mode": BoundsCheckMode.V2_WARNING},
    "v2+experimental": {
        "bounds_check_mode": BoundsCheckMode.V2_WARNING,
        "use_experimental_tbe": True,
    },
}
_COMPARED_AT_ONCE = 1 << 26
# These divide each element's gradient by its own size, so where a sum nearly cancels, its order
# decides the update's sign. A large eps prevents that, and changes no time.
_ELEMENT_WISE = ("exact_adagrad", "adam", "lamb")
_ELEMENT_WISE_EPS = 16.0
# With a wider table, FBGEMM 1.6 leaves out part of a pooled output on CUDA.
_WIDEST_THAT_FBGEMM_POOLS = 1024


@dataclass(frozen=True)
class Figures:
    """One TBE's measurements. A CPU and a sharded model have only a wall time."""

    wall_ms: float
    forward_ms: float | None = None
    step_ms: float | None = None
    scratch_bytes: int | None = None


@dataclass(frozen=True)
class Result:
    name: str
    shape: Workload
    ids: int
    floor_ms: float | None
    first_call_s: float  # Ours, with whatever it had to compile.
    ours: Figures
    fbgemm: Figures  # For each figure, the best of its settings.
    fbgemm_settings: dict[str, Figures]


def measure(workload: Workload, device: torch.device, copy_rate: float | None) -> Result:
    batches = make_batches(workload, device)
    ours = build(TableBatchedEmbeddingBags, workload, device)
    by_setting: dict[str, Figures] = {}
    our_walls = []
    for setting, options in _FBGEMM_SETTINGS.items():
        if by_setting and device.type == "cpu":
            break  # The other settings choose among CUDA kernels.
        theirs = build(SplitTableBatchedEmbeddingBagsCodegen, workload, device, **options)
        if not by_setting:
            first_call_s = check_agreement(workload, ours, theirs, batches[0])
        our_wall, their_wall = _wall_times([ours, theirs], batches)
        our_walls.append(our_wall)
        by_setting[setting] = _figures(theirs, batches, their_wall)
        del theirs
        gc.collect()  # Two copies of the tables may be all that fits.
    floor_ms = None
    if copy_rate and workload.call not in (Call.evaluation, Call.sharded):
        floor_ms = compulsory_bytes(workload, batches[0]) / copy_rate
    ids, figures = len(batches[0].indices), _figures(ours, batches, statistics.median(our_walls))
    best = best_of(by_setting.values())
    return Result(workload.name, workload, ids, floor_ms, first_call_s, figures, best, by_setting)


def best_of(figures: Iterable[Figures]) -> Figures:
    columns = zip(*map(astuple, figures), strict=True)
    return Figures(*(min(column, key=lambda figure: figure or 0) for column in columns))


def build(kind: type[TBE], workload: Workload, device: torch.device, **options: Any) -> TBE:
    """Build our TBE or FBGEMM's, from the same arguments and with the same tables."""
    location = (EmbeddingLocation[workload.location.upper()], ComputeDevice.CUDA)
    if device.type == "cpu":
        location = (EmbeddingLocation.HOST, ComputeDevice.CPU)
    if workload.optimizer in _ELEMENT_WISE:
        options["eps"] = _ELEMENT_WISE_EPS
    if workload.location != "device":
        options |= {"cache_load_factor": workload.cache_load_factor, "uvm_host_mapped": True}
    if _is_half_adam(workload) and kind is SplitTableBatchedEmbeddingBagsCodegen:
        # FBGEMM 1.6 raises an error without it. The first step is the same.
        per_row = UserEnabledConfigDefinition(use_rowwise_bias_correction=True)
        options["extra_optimizer_config"] = per_row
    options |= {
        "output_dtype": SparseType(workload.output),
        "optimizer": EmbOptimType(workload.optimizer),
    }
    module: TBE
    if workload.call is Call.sharded:
        module = ShardedTables(workload, device, kind is TableBatchedEmbeddingBags, options)
    else:
        module = kind(
            [(*shape, *location) for shape in zip(workload.rows, workload.dims, strict=True)],
            weights_precision=SparseType(workload.precision),
            pooling_mode=PoolingMode[workload.pooling.upper()],
            device=device,
            **options,
        ).train(workload.call is not Call.evaluation)
    generator = torch.Generator(device).manual_seed(1)
    for table in module.split_embedding_weights():
        table.uniform_(-0.1, 0.1, generator=generator)
    return module


def _is_half_adam(workload: Workload) -> bool:
    return (workload.optimizer, workload.precision) == ("adam", "fp16")


def check_agreement(workload: Workload, ours: TBE, theirs: TBE, batch: Batch) -> float:
    """Compare one step's output, tables and state. Returns the seconds that our step took."""
    start = time.perf_counter()
    output = take_step(ours, batch)
    seconds = seconds_when_idle(output.device.type) - start
    is_too_wide = workload.pooling != "none" and max(workload.dims) > _WIDEST_THAT_FBGEMM_POOLS
    by_torch = _pool_with_torch(workload, theirs, batch) if is_too_wide else None
    our_gradient = None if batch.weights is None else batch.weights.grad
    by_fbgemm = take_step(theirs, batch)
    if workload.call is Call.weight_gradients:
        assert our_gradient is not None
        assert batch.weights is not None
        assert batch.weights.grad is not None
        require_same(workload, "weights' gradients", our_gradient, batch.weights.grad)
    require_same(workload, "outputs", output, by_fbgemm if by_torch is None else by_torch)
    require_same_tables(workload, ours, theirs)
    return seconds


def require_same_tables(workload: Workload, ours: TBE, theirs: TBE, roundings: float = 1) -> None:
    """Raise unless tables and state agree. Several steps may differ by some `roundings`."""
    theirs.flush()
    for a, b in zip(ours.split_embedding_weights(), theirs.split_embedding_weights(), strict=True):
        if roundings == 1 or not _is_half_adam(workload):  # See `build`.
            require_same(workload, "tables", a, b, (roundings - 1) * torch.finfo(a.dtype).eps)
    for a, b in zip(ours.split_optimizer_states(), theirs.split_optimizer_states(), strict=True):
        for states in zip(a, b[:2], strict=True):
            require_same(workload, "optimizer states", *states)


def require_same(
    workload: Workload, what: str, ours: Tensor, theirs: Tensor, drift: float = 0
) -> None:
    # FBGEMM rounds a mean's gradient to the output's type, and on a CPU SGD's step to the table's.
    slack = 1e-4 + drift
    if workload.pooling == "mean":
        slack += torch.finfo(DTYPES[workload.output]).eps
    if workload.optimizer == "exact_sgd" and not ours.is_cuda:
        slack += torch.finfo(DTYPES[workload.precision]).eps
    if not _agree(ours, theirs, slack):
        raise UserError(f"workload {quoted(workload.name)}: our {what} and FBGEMM's differ")


def _pool_with_torch(workload: Workload, module: TBE, batch: Batch) -> Tensor:
    outputs, starts = [], first_bags(workload)
    for number, table in enumerate(module.split_embedding_weights()):
        offsets = batch.offsets[starts[number] : starts[number + 1] + 1]
        ids = slice(int(offsets[0]), int(offsets[-1]))
        rows, picks = batch.indices[ids].unique(return_inverse=True)
        weights = None if batch.weights is None else batch.weights[ids]
        bags = picks, table[rows].float(), offsets[:-1] - offsets[0]
        sums = embedding_bag(*bags, mode="sum", per_sample_weights=weights)
        lengths = offsets.diff().clamp(min=1)[:, None]
        outputs.append(sums / lengths if workload.pooling == "mean" else sums)
    return torch.cat([each.flatten() for each in outputs]) if batch.sizes else torch.cat(outputs, 1)


def _agree(ours: Tensor, theirs: Tensor, slack: float) -> bool:
    """Raise unless the tensors agree, up to the order of sums and stochastic rounding.

    `slack` is a share of the largest value, far below the effect of a missed or doubled update.
    """
    last_place = torch.finfo(ours.dtype).eps
    # Each piece is cloned, so that one in host memory crosses PCIe once.
    pieces = (tensor.detach().flatten().split(_COMPARED_AT_ONCE) for tensor in (ours, theirs))
    return ours.shape == theirs.shape and all(
        torch.allclose(a.float(), b.float(), 1e-4 + last_place, slack * float(b.abs().max()))
        for a, b in zip(*(map(torch.clone, each) for each in pieces), strict=True)
        if b.numel()
    )


def look_up(module: TBE, batch: Batch) -> Tensor:
    sizes = {"batch_size_per_feature_per_rank": batch.sizes} if batch.sizes else {}
    return module(batch.indices, batch.offsets, batch.weights, **sizes)


def take_step(module: TBE, batch: Batch) -> Tensor:
    if batch.grad is None:
        with torch.no_grad():
            return look_up(module, batch)
    if batch.weights is not None:
        batch.weights.grad = None
    output = look_up(module, batch)
    output.backward(batch.grad)
    return output


def _numbered_step(module: TBE, batches: list[Batch], number: int) -> Tensor:
    return take_step(module, batches[number % len(batches)])


def _wall_times(modules: list[TBE], batches: list[Batch]) -> list[float]:
    steps: list[timing.Step] = [functools.partial(_numbered_step, m, batches) for m in modules]
    for step in steps:
        for number in range(2 * len(batches)):
            step(number)
    return timing.wall_ms(steps, batches[0].indices.device)


def _figures(module: TBE, batches: list[Batch], wall_ms: float) -> Figures:
    def forward(number: int) -> Tensor:
        return look_up(module, batches[number % len(batches)])

    if not batches[0].indices.is_cuda or isinstance(module, ShardedTables):
        return Figures(wall_ms)
    step = functools.partial(_numbered_step, module, batches)
    forward_ms = None if batches[0].grad is None else timing.device_ms(forward)
    return Figures(wall_ms, forward_ms, timing.device_ms(step), timing.peak_bytes(step))
