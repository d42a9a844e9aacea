"""The training steps that statistics are timed in."""

import itertools
from collections.abc import Callable

import torch

from recsys_kernels import TableBatchedEmbeddingBags, accelerate
from recsys_monitoring import StatsReporterConfig
from recsys_tools.bench.common.timing import current_device

ROWS, DIM = 100_000, 64
DLRM_ROWS = {"cuda": 1_000_000, "cpu": 1_000}
_STEPS_TO_CAPTURE = 4

Step = Callable[[], object]
MakeStep = Callable[[StatsReporterConfig | None], Step]


def lookup_alone(device: str, batch_size: int, tables: int, bag: int) -> MakeStep:
    """The shortest step that a report could be a share of."""
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(ROWS, (tables * batch_size * bag,), generator=generator).to(device)
    offsets = torch.arange(0, len(indices) + 1, bag, device=device)
    gradient = torch.randn(batch_size, tables * DIM, generator=generator).to(device)
    weights = torch.zeros(tables * ROWS * DIM, device=device)

    def make(config: StatsReporterConfig | None) -> Step:
        module = TableBatchedEmbeddingBags(
            [(ROWS, DIM)] * tables,
            optimizer="exact_row_wise_adagrad",
            device=device,
            stats_reporter_config=config,
        )
        module.weights = weights  # the same memory, so that only the reports differ
        return lambda: module(indices, offsets).backward(gradient)

    return make


def whole_dlrm(device: str, batch_size: int, cuda_graphs: bool) -> MakeStep:
    """The model of `recsys bench pipeline`. It needs a process group."""
    from recsys_pipeline import TrainPipeline
    from recsys_tools.bench.common import dlrm

    place = current_device(device)
    dlrm.use_tf32_on_a_gpu(place)
    batches = dlrm.make_batches(DLRM_ROWS[device], batch_size, place)

    def make(config: StatsReporterConfig | None) -> Step:
        model, optimizer = dlrm.build(DLRM_ROWS[device], place, stats_reporter_config=config)
        accelerate(model)
        pipeline = TrainPipeline(model, optimizer, place, cuda_graphs=cuda_graphs)
        iterator = itertools.cycle(batches)
        if cuda_graphs:
            for _ in range(_STEPS_TO_CAPTURE):
                pipeline.progress(iterator)
            if (report := pipeline.report()).why_no_graph:
                raise RuntimeError(f"the DLRM was not captured: {report.why_no_graph}")
        return lambda: pipeline.progress(iterator)

    return make
