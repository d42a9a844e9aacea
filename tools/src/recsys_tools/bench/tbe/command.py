"""The `recsys bench tbe` command."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from recsys_tools.bench.common.chart import ChartOption, check_chart
from recsys_tools.bench.common.options import AsJson, Device
from recsys_tools.bench.common.output import print_json
from recsys_tools.bench.tbe.report import draw_chart, print_table, summarise
from recsys_tools.bench.tbe.workloads import Workload, load_workloads
from recsys_tools.doctor import require_working_stack
from recsys_tools.errors import UserError, one_line_errors, quoted, say


def command(
    file: Annotated[
        Path | None,
        typer.Argument(show_default="the built-in suite", help="A JSON file of workloads."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One workload; may be repeated.")
    ] = None,
    batch_scale: Annotated[int, typer.Option(min=1, help="Multiply each batch size.")] = 1,
    device: Annotated[Device, typer.Option(help="cpu gives wall times only.")] = Device.cuda,
    chart: ChartOption = None,
    as_json: AsJson = False,
) -> None:
    """Time the embedding kernels beside FBGEMM's, after checking that their results agree."""
    with one_line_errors():
        workloads = load_workloads(file, only or [], batch_scale)
        if chart is not None:
            check_chart(chart)
        require_working_stack(device.value)
        summary = _run(workloads, device.value)
        if as_json:
            print_json(summary)
        else:
            print_table(summary)
        if chart is not None:
            draw_chart(summary, chart)


def _run(workloads: list[Workload], device_type: str) -> dict[str, Any]:
    import fbgemm_gpu
    import torch
    import triton

    from recsys_tools.bench.common.timing import current_device
    from recsys_tools.bench.tbe.measure import measure
    from recsys_tools.bench.tbe.timing import copy_bytes_per_ms

    warnings.filterwarnings("ignore", "TBE B200 optimization")  # FBGEMM says so on any GPU.
    on_gpu = device_type == "cuda"
    device = current_device(device_type)
    copy_rate = copy_bytes_per_ms(device) if on_gpu else None
    results = []
    for workload in workloads:
        say(f"Timing {quoted(workload.name)}")
        try:
            results.append(measure(workload, device, copy_rate))
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
            raise UserError(
                f"workload {quoted(workload.name)} does not fit in memory: "
                "it needs room for two copies of its tables, and four batches"
            ) from None
        if on_gpu:
            torch.cuda.empty_cache()
    setup = {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "torch": torch.__version__,
        "triton": triton.__version__,
        "fbgemm": fbgemm_gpu.__version__,
        "copy_bytes_per_ms": copy_rate,
    }
    return summarise(setup, results)
