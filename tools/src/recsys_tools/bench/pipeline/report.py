"""Prints the results: each job's variants, the jobs side by side, and the gain over all of them."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.table import Table

from recsys_tools.bench.common import output
from recsys_tools.bench.pipeline.results import (
    COMPILED_STOCK,
    Job,
    Result,
    Settings,
    sides,
    typical,
)

_WIDTH = 160
_MB = 2**20


@dataclass(frozen=True)
class Gain:
    """Our speed-up over stock, across the jobs that finished."""

    mean: float
    geometric_mean: float
    worst: float
    worst_job: str


def overall_gain(by_job: dict[Job, list[Result]]) -> Gain | None:
    if not by_job:
        return None
    gains = {str(job): _gain(by_job[job]) for job in typical(by_job)}
    worst = min(gains, key=gains.__getitem__)
    values = gains.values()
    return Gain(statistics.mean(values), statistics.geometric_mean(values), gains[worst], worst)


def _gain(results: list[Result]) -> float:
    stock, ours = sides(results)
    return stock.step_ms / ours.step_ms


def progress_line(job: Job, results: list[Result]) -> str:
    stock, ours = sides(results)
    return f"{job}: stock {stock.step_ms:.2f} ms, ours {ours.step_ms:.2f} ms"


def print_results(ran_on: str, by_job: dict[Job, list[Result]], settings: Settings) -> None:
    if (gain := overall_gain(by_job)) is None:
        return
    parts: list[str | Table] = [ran_on]
    if detailed := {job: results for job, results in by_job.items() if len(results) > 2}:
        parts += [_variants_table(str(job), results) for job, results in detailed.items()]
        parts.append(
            "The first row is ours with every table on the device."
            if settings.host_cache
            else "Each + row adds a feature to the row above; share is its part of the gain."
        )
    parts.append(_jobs_table(by_job, settings.device))
    if compiled := {job: own for job, own in by_job.items() if own[-1].variant == "+compile"}:
        parts.append(_compile_table(compiled, settings.ranks))
    if settings.device == "cuda":
        parts += [f"{job}: {gap}" for job, results in by_job.items() for gap in _gaps(results[-1])]
    parts += [
        "Pairs are stock's, then ours. Times are rank 0's, and memory is the highest rank's peak."
        " The first losses agreed.",
        f"Gain over {len(typical(by_job))} of {len(typical(settings.cases))} job(s):"
        f" mean {gain.mean:.2f}×, geometric mean {gain.geometric_mean:.2f}×,"
        f" worst {gain.worst:.2f}× ({gain.worst_job})",
    ]
    output.print_text(*parts, width=_WIDTH)


def _gaps(ours: Result) -> Iterator[str]:
    """Describe what did not run from a CUDA graph, or on our kernels."""
    if ours.why_no_graph is not None:
        yield f"no graph: {ours.why_no_graph}"
    if ours.graph_captures and ours.replayed_share is not None and ours.replayed_share < 1:
        yield f"in one round only {ours.replayed_share:.0%} of the steps ran from a graph"
    for name, why in ours.outside_graph.items():
        yield f"{name} is outside the graph: {why}"
    for where, why in ours.not_compiled.items():
        yield f"{where} is not compiled: {why}"
    for why, count in Counter(ours.skipped_tables.values()).items():
        yield f"recsys-kernels skipped {count} table(s): {why}"


def _cell(value: float | None, form: str, unit: int = 1) -> str:
    return "-" if value is None else form.format(value / unit)


def _jobs_table(by_job: dict[Job, list[Result]], device: str) -> Table:
    rows = {str(job): _job_cells(results, device) for job, results in by_job.items()}
    table = output.make_table("job", next(iter(rows.values())))
    for name, cells in rows.items():
        table.add_row(name, *cells.values())
    return table


def _job_cells(results: list[Result], device: str) -> dict[str, str]:
    stock, ours = sides(results)

    def pair(name: str, form: str, unit: int = 1) -> str:
        return " / ".join(_cell(getattr(side, name), form, unit) for side in (stock, ours))

    cells = {"step ms": pair("step_ms", "{:.2f}"), "gain": f"{_gain(results):.2f}×"}
    if device == "cpu":
        return cells | {"RSS MB": pair("peak_rss_bytes", "{:,.0f}", _MB)}
    return cells | {
        "GPU work ms": pair("gpu_busy_ms", "{:.2f}"),
        "step/work": f"{ours.step_ms / ours.gpu_busy_ms:.2f}" if ours.gpu_busy_ms else "-",
        "launches": pair("launches", "{:.0f}"),
        "allocated MB": pair("peak_allocated_bytes", "{:,.0f}", _MB),
        "reserved MB": pair("peak_reserved_bytes", "{:,.0f}", _MB),
        "padding": _cell(ours.padding, "{:.1%}"),
    }


def _compile_table(by_job: dict[Job, list[Result]], ranks: int) -> Table:
    headings = (
        "samples/s",
        "tables GB",
        "gain",
        "GPU work gain over stock-compiled",
        "extra start s",
    )
    table = output.make_table("job", headings)
    table.title = "With compile=True, beside our step without it"
    for job, (*others, eager, ours) in by_job.items():
        stock = next(each for each in others if each.variant == COMPILED_STOCK.name)
        work = stock.gpu_busy_ms and ours.gpu_busy_ms and stock.gpu_busy_ms / ours.gpu_busy_ms
        table.add_row(
            str(job),
            f"{1000 * ranks * job.batch_size / ours.step_ms:,.0f}",
            f"{ours.table_bytes / 1e9:.1f}",
            f"{eager.step_ms / ours.step_ms:.2f}×",
            _cell(work, "{:.2f}×"),
            f"{ours.start_seconds - eager.start_seconds:.0f}",
        )
    return table


def _variants_table(title: str, results: list[Result]) -> Table:
    columns = (
        ("step ms", "step_ms", "{:.2f}", 1),
        ("P50 ms", "p50_ms", "{:.2f}", 1),
        ("P90 ms", "p90_ms", "{:.2f}", 1),
        ("GPU work ms", "gpu_busy_ms", "{:.2f}", 1),
        ("launches", "launches", "{:.0f}", 1),
        ("gain", "speedup", "{:.2f}×", 1),
        ("share", "share_of_gain", "{:.0%}", 1),
        ("allocated MB", "peak_allocated_bytes", "{:,.0f}", _MB),
        ("reserved MB", "peak_reserved_bytes", "{:,.0f}", _MB),
        ("retries", "allocation_retries", "{:.0f}", 1),
        ("RSS MB", "peak_rss_bytes", "{:,.0f}", _MB),
    )
    table = output.make_table("", (heading for heading, *_ in columns), compact=True)
    table.title = title
    for result in results:
        cells = (_cell(getattr(result, name), form, unit) for _, name, form, unit in columns)
        table.add_row(result.variant, *cells)
    return table
