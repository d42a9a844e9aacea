"""What the benchmark is asked, and what it finds. Nothing here imports torch."""

import enum
from dataclasses import dataclass, replace
from pathlib import Path


class Model(str, enum.Enum):
    dlrm = "dlrm"
    cross = "cross"
    sequence = "sequence"


@dataclass(frozen=True)
class Settings:
    device: str
    ranks: int
    cases: tuple[tuple[Model, int], ...]  # each with its batch size
    batch_sizes: tuple[int, ...]
    max_rows: int
    ragged: bool
    steps: int
    rounds: int
    trace: Path | None
    host_cache: float | None = None


@dataclass(frozen=True)
class Variant:
    name: str
    is_ours: bool = False
    inplace_copy: bool = False
    kernels: bool = False
    cuda_graphs: bool = False
    on_host: bool = False


# Each of ours adds one feature to the one before it, which gives each feature's share of the gain.
VARIANTS = (
    Variant("plain"),
    Variant("stock"),
    Variant("ours", True),
    Variant("+in-place", True, inplace_copy=True),
    Variant("+kernels", True, inplace_copy=True, kernels=True),
    Variant("+graphs", True, inplace_copy=True, kernels=True, cuda_graphs=True),
)
HOST_VARIANTS = (
    replace(VARIANTS[-1], name="device"),
    replace(VARIANTS[1], on_host=True),
    replace(VARIANTS[-1], name="ours", on_host=True),
)


@dataclass
class Result:
    """One variant of one model at one batch size. Device figures are None on a CPU."""

    batch_size: int
    variant: str
    p50_ms: float
    p90_ms: float
    mean_ms: float
    peak_rss_bytes: int
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    allocation_retries: int | None
    loss_error: float
    model: str = Model.dlrm.value
    gpu_busy_ms: float | None = None
    launches: float | None = None
    speedup: float | None = None
    share_of_gain: float | None = None


def compare_with_stock(results: list[Result]) -> None:
    """Fill in the speed-ups and shares of one case's results, given in `VARIANTS`' order."""
    _, stock, *ours = results
    for result in results:
        result.speedup = stock.p50_ms / result.p50_ms
    gain = stock.p50_ms - ours[-1].p50_ms
    if gain > 0:
        for before, result in zip([stock, *ours], ours, strict=False):
            result.share_of_gain = (before.p50_ms - result.p50_ms) / gain
