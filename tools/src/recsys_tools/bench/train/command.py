"""The `recsys bench train` command."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from recsys_tools.bench.common import machine, options, output
from recsys_tools.errors import UserError, describe, one_line_errors
from recsys_tools.ranks import single_rank_group
from recsys_tools.stack import start_torch

_ROWS = {"cuda": 7_200_000, "cpu": 500_000}


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", show_default="generated, like Criteo's", help="Input."),
    ] = None,
    label: Annotated[str | None, typer.Option(help="As for recsys train.")] = None,
    rows: Annotated[
        int | None,
        typer.Option(min=100, show_default="7.2 million; 500,000 on a CPU", help="To generate."),
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=2**22, help="Rows a step.")] = 4096,
    steps: Annotated[int, typer.Option(min=1, help="Steps that stock is timed over.")] = 200,
    hash_ids: Annotated[
        bool, typer.Option("--hash-ids", help="Hash our ids too, as stock must.")
    ] = False,
    device: options.TrainingDevice = None,
    as_json: options.AsJson = False,
) -> None:
    """Reading, training and the whole of `recsys train`, beside stock TorchRec's training."""
    with one_line_errors(), contextlib.ExitStack() as stack:
        if files and rows:
            raise UserError("--rows is the size of the generated file; leave it out with FILE")
        kind = start_torch(device.value if device else "auto")
        if not files:
            files = [_generated(stack, rows or _ROWS[kind])]
        result = _measure(files, label, batch_size, steps, hash_ids, kind)
    if as_json:
        output.print_json(result)
        return
    table = output.make_table(f"{result['rows']:,} rows, batch {batch_size:,}", ["ours", "stock"])
    table.add_row("Reading, rows a second", f"{result['rows_read_per_second']:,.0f}")
    ours, stock = result["samples_per_second"], result["stock_samples_per_second"]
    table.add_row("Training, samples a second", f"{ours:,.0f}", f"{stock:,.0f}")
    table.add_row("Speed-up", f"{result['speedup']:.2f}×")
    table.add_row("The whole command, seconds", f"{result['command_seconds']:.1f}")
    note = "Stock is TrainPipelineSparseDist on FBGEMM. Its first losses matched ours."
    output.print_text(result["machine"], table, note)


def _generated(stack: contextlib.ExitStack, rows: int) -> str:
    from recsys_tools.bench.train.log import write_log

    try:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "clicks.tsv")
        write_log(path, rows)
    except OSError as error:
        raise UserError(f"cannot write the file ({describe(error)}); set TMPDIR") from None
    return str(path)


def _measure(
    files: list[str], label: str | None, batch_size: int, steps: int, hash_ids: bool, kind: str
) -> dict[str, Any]:
    from recsys_tools.bench.train.stock import stock_samples_per_second
    from recsys_tools.train.job import prepare_job
    from recsys_tools.train.settings import Request

    if any(Path(file).is_fifo() for file in files):
        raise UserError("the benchmark reads its input twice, so it cannot be a pipe")
    given = {"files": files, "labels": [label] if label else [], "batch_size": batch_size}
    with prepare_job(Request(given | {"hash_ids": True})) as job, single_rank_group(kind):
        stock = stock_samples_per_second(job, kind, steps)
    call = [sys.executable, "-m", "recsys_tools", "train", "--json", "--device", kind]
    call += ["--hash-ids"] if hash_ids else []
    call += ["--batch-size", str(batch_size), *(["--label", label] if label else []), "--", *files]
    start = time.perf_counter()
    done = subprocess.run(call, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise UserError(f"recsys train failed: {done.stderr[-300:]}")
    ours = json.loads(done.stdout)["samples_per_second"]
    gpu = f"{machine.gpus(1)}, " if kind == "cuda" else ""
    return {
        "machine": f"{gpu}{machine.cores()}, {machine.versions()}",
        "rows": job.record.rows,
        "batch_size": batch_size,
        "rows_read_per_second": job.record.rows / job.reading_seconds,
        "samples_per_second": ours,
        "stock_samples_per_second": stock,
        "speedup": ours / stock,
        "command_seconds": seconds,
    }
