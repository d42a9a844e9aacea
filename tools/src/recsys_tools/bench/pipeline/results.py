"""What the benchmark is asked, and what it finds. Nothing here imports torch."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple


class Model(str, enum.Enum):
    plain = "plain"
    row_wise = "row-wise"
    small_tables_replicated = "small-tables-replicated"
    position_weights = "position-weights"
    experts = "experts"
    shared_user_features = "shared-user-features"
    longest_history = "longest-history"
    framework = "framework"
    raw_ids_sorted = "raw-ids-sorted"
    raw_ids_hashed = "raw-ids-hashed"
    raw_ids_dynamic = "raw-ids-dynamic"
    mixed_plan = "mixed-plan"
    dlrm = "dlrm"
    cross = "cross"
    sequence = "sequence"
    mlperf = "mlperf"


# These have the largest tables, run at two batch sizes, and by default in every variant.
LARGE_MODELS = (Model.dlrm, Model.cross, Model.sequence)
# FBGEMM cannot train managed collisions on a CPU.
GPU_MODELS = (Model.raw_ids_sorted, Model.raw_ids_hashed, Model.raw_ids_dynamic)


class Job(NamedTuple):
    model: Model
    batch_size: int

    def __str__(self) -> str:
        return f"{self.model.value}, batch {self.batch_size:,}"


@dataclass(frozen=True)
class Variant:
    name: str
    is_ours: bool = False
    inplace_copy: bool = False
    kernels: bool = False
    cuda_graphs: bool = False
    on_host: bool = False
    compiles: bool = False


# Each of ours adds one feature to the one before it, which gives each feature's share of the gain.
VARIANTS = (
    Variant("plain"),
    Variant("stock"),
    Variant("ours", True),
    Variant("+in-place", True, inplace_copy=True),
    Variant("+kernels", True, inplace_copy=True, kernels=True),
    Variant("+graphs", True, inplace_copy=True, kernels=True, cuda_graphs=True),
)
COMPILED_STOCK = Variant("stock-compiled", compiles=True)
HOST_VARIANTS = (
    replace(VARIANTS[-1], name="device"),
    replace(VARIANTS[1], on_host=True),
    replace(VARIANTS[-1], name="ours", on_host=True),
)


@dataclass(frozen=True)
class Settings:
    device: str
    ranks: int
    cases: tuple[Job, ...]
    batch_sizes: tuple[int, ...]
    max_rows: int  # 0 stands for each model's default.
    ragged: bool
    steps: int
    rounds: int
    trace: Path | None
    host_cache: float | None = None
    breakdown: bool | None = None
    compile: bool | None = None
    bfloat16: bool | None = None
    bfloat16_lookups: bool = False

    def autocasts(self, model: Model) -> bool:
        by_default = model is Model.mlperf or self.bfloat16_lookups
        return by_default if self.bfloat16 is None else self.bfloat16

    def variants(self, model: Model) -> list[Variant]:
        """Return the variants to time. The last is ours with every feature."""
        if self.host_cache:
            return list(HOST_VARIANTS)
        variants = [each for each in VARIANTS if self.device == "cuda" or not each.cuda_graphs]
        has_breakdown = model in LARGE_MODELS if self.breakdown is None else self.breakdown
        if model is Model.raw_ids_dynamic:
            # Stock's losses are no check of ours, so eager ones are.
            variants = [variants[1], *(each for each in variants if each.kernels)]
        elif not has_breakdown:
            variants = [variants[1], variants[-1]]
        if model is Model.mlperf if self.compile is None else self.compile:
            variants.insert(variants.index(VARIANTS[1]) + 1, COMPILED_STOCK)
            variants.append(replace(variants[-1], name="+compile", compiles=True))
        return variants


@dataclass
class Result:
    """One variant of one job. Device figures are None on a CPU.

    `step_ms` is the median of the rounds' mean step times. Unlike `p50_ms`, it counts work that
    only some steps do, such as evicting ids. `start_seconds` is the time of steps two to five at
    the first warm-up, which compile and capture. The fields from `why_no_graph` on are set for our
    pipeline only, and `replayed_share` is the share of the timed steps that ran from a graph.
    """

    model: str
    batch_size: int
    variant: str
    step_ms: float
    p50_ms: float
    p90_ms: float
    mean_ms: float
    peak_rss_bytes: int
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    allocation_retries: int | None
    loss_error: float
    table_bytes: int = 0
    start_seconds: float = 0.0
    gpu_busy_ms: float | None = None
    launches: float | None = None
    speedup: float | None = None
    share_of_gain: float | None = None
    why_no_graph: str | None = None
    outside_graph: dict[str, str] = field(default_factory=dict)
    graph_captures: int | None = None
    replayed_share: float | None = None
    padding: float | None = None
    skipped_tables: dict[str, str] = field(default_factory=dict)
    not_compiled: dict[str, str] = field(default_factory=dict)


def typical(jobs: Collection[Job]) -> list[Job]:
    """Return the jobs that the mean gain covers. Two have other options than the rest."""
    others = Model.mlperf, Model.raw_ids_dynamic
    return [job for job in jobs if job.model not in others] or list(jobs)


def sides(results: list[Result]) -> tuple[Result, Result]:
    """Return stock's faster result, and ours with every feature, out of one job's."""
    stock = [each for each in results if each.variant.startswith("stock")]
    return min(stock, key=lambda each: each.step_ms), results[-1]


def compare_with_stock(results: list[Result]) -> None:
    """Fill in the speed-ups and shares of one job's results, given in the variants' order."""
    stock, best = sides(results)
    for result in results:
        result.speedup = stock.step_ms / result.step_ms
    gain, later = stock.step_ms - best.step_ms, results[results.index(stock) + 1 :]
    ours = [each for each in later if each.variant != COMPILED_STOCK.name]
    if gain > 0:
        for before, result in zip([stock, *ours], ours, strict=False):
            result.share_of_gain = (before.step_ms - result.step_ms) / gain
