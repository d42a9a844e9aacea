"""The results as JSON, as a table and as a chart."""

import statistics
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from recsys_tools.bench.common import output
from recsys_tools.bench.common.output import make_table, print_text
from recsys_tools.bench.tbe.workloads import Call, Workload
from recsys_tools.errors import printable

if TYPE_CHECKING:
    from recsys_tools.bench.tbe.measure import Result

_TIMES = {"forward": "forward_ms", "step": "step_ms", "wall": "wall_ms"}


def summarise(setup: dict[str, Any], results: list["Result"]) -> dict[str, Any]:
    """Build the report. A speed-up is FBGEMM's time over ours.

    The scratch ratio is our bytes over FBGEMM's.
    """
    workloads = []
    for result in results:
        entry = asdict(result)
        ours, fbgemm = entry["ours"], entry["fbgemm"]
        entry["speedup"] = {k: fbgemm[ms] / ours[ms] for k, ms in _TIMES.items() if ours[ms]}
        scratch = ours["scratch_bytes"]
        entry["scratch_ratio"] = scratch and scratch / fbgemm["scratch_bytes"]
        workloads.append(entry)
    speedups = {
        kind: [entry["speedup"][kind] for entry in workloads] for kind in workloads[0]["speedup"]
    }
    return {
        **setup,
        "workloads": workloads,
        "geometric_mean_speedup": {k: statistics.geometric_mean(v) for k, v in speedups.items()},
        "worst_speedup": {kind: min(values) for kind, values in speedups.items()},
    }


def describe_shape(workload: Workload) -> str:
    widths = ", ".join(map(str, sorted(set(workload.dims))))
    return (
        f"{len(workload.rows):,} {workload.precision} table(s) of up to {max(workload.rows):,} "
        f"rows, width {widths}, batch {workload.batch:,}, {sum(workload.bags):,} ids a sample, "
        f"zipf {workload.zipf}, {'weighted ' * workload.weighted}pooling {workload.pooling}, "
        f"{workload.output} output, {workload.optimizer}"
        + {"device": "", "managed": ", on the host"}.get(
            workload.location, f", on the host with a {workload.cache_load_factor:.0%} cache"
        )
    )


def print_table(summary: dict[str, Any]) -> None:
    means, first = summary["geometric_mean_speedup"], summary["workloads"][0]
    headings = [each for kind in means for each in (f"{kind} ms\nFBGEMM / ours", "\nspeed-up")]
    if first["floor_ms"]:
        headings += ["floor\nms"]
    if first["scratch_ratio"]:
        headings += [f"{'scratch' if 'step' in means else 'device'} MB\nFBGEMM / ours"]
    table = make_table("workload", headings)
    for entry in summary["workloads"]:
        ours, fbgemm, cells = entry["ours"], entry["fbgemm"], []
        for kind, speedup in entry["speedup"].items():
            cells += [f"{fbgemm[_TIMES[kind]]:.3f} / {ours[_TIMES[kind]]:.3f}", f"{speedup:.2f}×"]
        if first["floor_ms"]:
            cells += [f"{entry['floor_ms']:.3f}"]
        if first["scratch_ratio"]:
            cells += [" / ".join(f"{side['scratch_bytes'] / 1e6:.1f}" for side in (fbgemm, ours))]
        table.add_row(Text(printable(entry["name"])), *cells)
    for title, speedups in (("geometric mean", means), ("worst", summary["worst_speedup"])):
        table.add_row(title, *(cell for each in speedups.values() for cell in ("", f"{each:.2f}×")))
    _print_under_setup(summary, table)


def print_accumulation(summary: dict[str, Any]) -> None:
    headings = [f"{summary['accumulate']} steps ms", "deferred ms", "÷ steps", "with a clip"]
    table = make_table("workload", [*headings, "speed-up on\nFBGEMM's steps", "peak MB"])
    for entry in summary["workloads"]:
        steps, deferred, clipped = entry["ordinary_ms"], entry["deferred_ms"], entry["clipped_ms"]
        peak = "" if entry["peak_bytes"] is None else f"{entry['peak_bytes'] / 1e6:,.1f}"
        cells = (
            f"{steps:.3f}",
            f"{deferred:.3f}",
            f"{deferred / steps:.2f}",
            f"{clipped / steps:.2f}",
            f"{entry['fbgemm_ms'] / deferred:.2f}×",
        )
        table.add_row(Text(printable(entry["name"])), *cells, peak)
    _print_under_setup(summary, table)


def print_dynamic(summary: dict[str, Any]) -> None:
    kinds = ["step", "wall"] if summary["copy_bytes_per_ms"] else ["wall"]
    headings = [
        each
        for kind in kinds
        for each in (f"{kind} ms\nFBGEMM / static / dynamic", "speed-up\non FBGEMM", "÷\nstatic")
    ]
    table = make_table("workload", [*headings, "map's bytes\na row"])
    for entry in summary["workloads"]:
        cells = []
        for kind in kinds:
            fbgemm, static, dynamic = (
                entry[side][_TIMES[kind]] for side in ("fbgemm", "static", "dynamic")
            )
            cells += [f"{fbgemm:.3f} / {static:.3f} / {dynamic:.3f}"]
            cells += [f"{fbgemm / dynamic:.2f}×", f"{dynamic / static:.2f}"]
        table.add_row(Text(printable(entry["name"])), *cells, f"{entry['map_bytes_per_row']:.1f}")
    _print_under_setup(summary, table)


def _print_under_setup(summary: dict[str, Any], table: Table) -> None:
    versions = ", ".join(
        f"{name} {summary[name.lower()]}" for name in ("torch", "Triton", "FBGEMM")
    )
    print_text(f"{summary['device']}; {versions}", table, width=max(Console().width, 140))


def draw_chart(summary: dict[str, Any], path: Path) -> None:
    ms = _TIMES["step" if "step" in summary["geometric_mean_speedup"] else "wall"]
    rows = [(each["name"], each["fbgemm"][ms], each["ours"][ms]) for each in summary["workloads"]]
    is_evaluation = summary["workloads"][0]["shape"]["call"] == Call.evaluation
    work = "Evaluation" if is_evaluation else "Forward, backward and update"
    measure = f"{work} on {summary['device']}"
    output.draw_chart(path, rows, ("FBGEMM", "recsys-kernels"), measure)
