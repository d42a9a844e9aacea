"""The `recsys bench tbe` command."""

import contextlib
import dataclasses
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from recsys_tools.bench.common.options import AsJson, Device
from recsys_tools.bench.common.output import ChartOption, check_chart, print_json
from recsys_tools.bench.tbe.random_shapes import draw_shapes
from recsys_tools.bench.tbe.report import (
    describe_shape,
    draw_chart,
    print_accumulation,
    print_dynamic,
    print_table,
    summarise,
)
from recsys_tools.bench.tbe.workloads import (
    DYNAMIC_SUITE,
    HOST_SUITE,
    SUITE,
    Call,
    Optimizer,
    Output,
    Workload,
    fbgemm_choices,
    load_workloads,
)
from recsys_tools.doctor import require_working_stack
from recsys_tools.errors import UserError, one_line_errors, quoted, say
from recsys_tools.ranks import single_rank_group

# What FBGEMM offers for a call, where that is not everything.
_NEEDS = {
    Call.variable_batch: {
        "pooling": ["sum", "mean"],
        "optimizer": ["exact_sgd", "exact_row_wise_adagrad", "adam"],
    },
    Call.weight_gradients: {"pooling": ["sum"]},
}


def command(
    file: Annotated[
        Path | None,
        typer.Argument(show_default="the built-in suite", help="A JSON file of workloads."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One workload; may be repeated.")
    ] = None,
    random: Annotated[
        int | None, typer.Option(min=1, max=1000, metavar="N", help="Draw N workloads at random.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, show_default="0", help="For --random.")] = None,
    optimizer: Annotated[
        Optimizer | None, typer.Option(show_default="each workload's", help="Use it in all.")
    ] = None,
    output: Annotated[
        Output | None, typer.Option(show_default="each workload's", help="The output's type.")
    ] = None,
    call: Annotated[Call, typer.Option(help="How the program calls the tables.")] = Call.step,
    batch_scale: Annotated[int, typer.Option(min=1, help="Multiply each batch size.")] = 1,
    accumulate: Annotated[
        int | None,
        typer.Option(min=1, max=64, metavar="K", help="Time K deferred passes beside K steps."),
    ] = None,
    device: Annotated[Device, typer.Option(help="cpu gives wall times only.")] = Device.cuda,
    chart: ChartOption = None,
    as_json: AsJson = False,
    host: Annotated[
        bool, typer.Option("--host", help="The built-in suite of tables in host memory.")
    ] = False,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Time dynamic tables beside static ones.")
    ] = False,
) -> None:
    """Time the embedding kernels beside FBGEMM's, after checking that their results agree."""
    with one_line_errors():
        if host and (file or random):
            raise UserError("--host is a suite of its own; a file's workloads take a location")
        if dynamic and (host or accumulate or chart):
            raise UserError("--dynamic does not go with --host, --accumulate or --chart")
        if call is not Call.step and (accumulate or dynamic):
            raise UserError("--call does not go with --accumulate or --dynamic")
        suite = HOST_SUITE if host else DYNAMIC_SUITE if dynamic else SUITE
        source = _drawn(file, random, seed, device.value) or file or suite
        workloads = [
            _adapted(workload, optimizer, output, device.value)
            for workload in load_workloads(source, only or [], batch_scale)
        ]
        workloads = _called(workloads, call)
        is_plain = call is Call.step and not (accumulate or dynamic)
        _check_locations(workloads, device.value == "cuda" and is_plain)
        if chart is not None:
            if accumulate:
                raise UserError("--chart draws our times beside FBGEMM's, so not with --accumulate")
            check_chart(chart)
        require_working_stack(device.value)
        with single_rank_group(device.value) if call is Call.sharded else contextlib.nullcontext():
            summary = _run(workloads, device.value, accumulate, dynamic)
        if as_json:
            print_json(summary)
        elif accumulate:
            print_accumulation(summary)
        elif dynamic:
            print_dynamic(summary)
        else:
            print_table(summary)
        if chart is not None:
            draw_chart(summary, chart)


def _drawn(
    file: Path | None, count: int | None, seed: int | None, device_type: str
) -> dict[str, Any] | None:
    if count is None:
        if seed is not None:
            raise UserError("--seed chooses the workloads of --random N; pass that too")
        return None
    if file is not None:
        raise UserError("pass either a file of workloads or --random")
    return draw_shapes(count, seed or 0, device_type)


def _called(workloads: list[Workload], call: Call) -> list[Workload]:
    """Return the workloads that can be called in this way."""
    needs = _NEEDS.get(call, {})
    fitting = [w for w in workloads if all(getattr(w, key) in needs[key] for key in needs)]
    if not fitting:
        choices = (f"one of {', '.join(values)} as its {key}" for key, values in needs.items())
        raise UserError(f"--call {call.value} needs a workload with {' and '.join(choices)}")
    weighted = call is Call.weight_gradients
    return [dataclasses.replace(w, call=call, weighted=w.weighted or weighted) for w in fitting]


def _adapted(
    workload: Workload, optimizer: Optimizer | None, output: Output | None, device_type: str
) -> Workload:
    workload = dataclasses.replace(
        workload,
        optimizer=optimizer.value if optimizer else workload.optimizer,
        output=output.value if output else workload.output,
    )
    optimizers, outputs = fbgemm_choices(device_type)
    for key, offered in (("optimizer", optimizers), ("output", outputs)):
        if (value := getattr(workload, key)) not in offered:
            raise UserError(
                f"workload {quoted(workload.name)}: FBGEMM has no {value} {key} on a CPU; "
                f"pass --{key} with one of {', '.join(offered)}"
            )
    if device_type == "cpu" and workload.weighted and workload.pooling == "mean":
        raise UserError(
            f"workload {quoted(workload.name)}: FBGEMM's weighted mean is wrong on a CPU, "
            "so there is nothing to compare with"
        )
    return workload


def _check_locations(workloads: list[Workload], may_be_on_host: bool) -> None:
    on_host = {workload.location != "device" for workload in workloads}
    if len(on_host) > 1:
        raise UserError("tables on the device and on the host are timed apart; choose with --only")
    if any(on_host) and not may_be_on_host:
        raise UserError(
            "tables in host memory are timed on a GPU, without --accumulate, --dynamic or --call"
        )


def _run(
    workloads: list[Workload], device_type: str, accumulate: int | None, dynamic: bool
) -> dict[str, Any]:
    import fbgemm_gpu
    import torch
    import triton

    from recsys_tools.bench.common.timing import current_device
    from recsys_tools.bench.tbe.accumulation import measure_accumulation
    from recsys_tools.bench.tbe.dynamic import measure_dynamic
    from recsys_tools.bench.tbe.host_memory import measure_on_host
    from recsys_tools.bench.tbe.measure import measure
    from recsys_tools.bench.tbe.timing import copy_bytes_per_ms

    warnings.filterwarnings("ignore", "TBE B200 optimization")  # FBGEMM says so on any GPU.
    on_gpu = device_type == "cuda"
    device = current_device(device_type)
    copy_rate = copy_bytes_per_ms(device) if on_gpu else None
    results: list[Any] = []
    for workload in workloads:
        say(f"Timing {quoted(workload.name)}: {describe_shape(workload)}")
        try:
            if accumulate:
                results.append(measure_accumulation(workload, device, accumulate))
            elif dynamic:
                results.append(measure_dynamic(workload, device))
            elif workload.location != "device":
                results.append(measure_on_host(workload, device))
            else:
                results.append(measure(workload, device, copy_rate))
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
            raise UserError(
                f"workload {quoted(workload.name)} does not fit in memory: "
                "it needs memory for two copies of its tables, and its batches"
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
    if accumulate or dynamic:
        return {**setup, "accumulate": accumulate, "workloads": [*map(dataclasses.asdict, results)]}
    return summarise(setup, results)
