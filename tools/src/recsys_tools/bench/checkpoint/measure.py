"""Times saves between the steps of a training loop."""

import functools
import itertools
import shutil
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from recsys_kernels import accelerate
from recsys_pipeline import TrainPipeline
from recsys_sharding import CheckpointManager
from recsys_tools.bench.checkpoint.changed_rows import fingerprint, measure_changed_rows
from recsys_tools.bench.common import dlrm
from recsys_tools.bench.common.timing import highest, milliseconds, my_device, require_on_every_rank
from recsys_tools.errors import UserError, describe


class Settings(NamedTuple):
    folder: str
    max_rows: int
    batch_size: int
    steps: int
    repeats: int


def measure(settings: Settings) -> dict[str, float]:
    """Return the median of the slowest rank's times, for each figure."""
    try:
        times = _times(settings)
    except (OSError, dcp.CheckpointException) as error:
        raise UserError(
            f"a save failed ({describe(error)}); give a --folder with more free space"
        ) from None
    return {name: statistics.median(highest(each).tolist()) for name, each in times.items()}


def _times(settings: Settings) -> dict[str, list[float]]:
    dlrm.use_tf32_on_a_gpu(device := my_device())
    model, optimizer = dlrm.build(settings.max_rows, device)
    accelerate(model)
    pipeline = TrainPipeline(model, optimizer, device, cuda_graphs=device.type == "cuda")
    batches = itertools.cycle(dlrm.make_batches(settings.max_rows, settings.batch_size, device))

    def train() -> None:
        for _ in range(settings.steps):
            pipeline.progress(batches)

    def save_with_dcp() -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        dcp.save(state, checkpoint_id=f"{settings.folder}/dcp")

    blocking, background = (
        CheckpointManager(
            model, f"{settings.folder}/full", optimizer=optimizer, keep=1, background=each
        )
        for each in (False, True)
    )
    times, steps = defaultdict(list), itertools.count()
    train()
    for repeat in range(settings.repeats + 1):
        if repeat:
            times["dcp_ms"].append(milliseconds(save_with_dcp))
            if dist.get_rank() == 0:
                shutil.rmtree(f"{settings.folder}/dcp")
            times["blocking_ms"].append(milliseconds(functools.partial(blocking.save, next(steps))))
            times["step_ms"].append(milliseconds(train) / settings.steps)
        saved = fingerprint(model)
        pause = milliseconds(functools.partial(background.save, next(steps)))
        training, rest = milliseconds(train), milliseconds(background.wait)
        times["background_ms" if repeat else "first_background_ms"].append(pause)
        times["step_while_saving_ms"].append(training / settings.steps)
        times["until_whole_ms"].append(pause + training + rest)
    has_moved_on = fingerprint(model) != saved
    times["restore_ms"].append(milliseconds(background.restore))
    require_on_every_rank(has_moved_on and fingerprint(model) == saved, "the checkpoint")
    if dist.get_rank() == 0:
        shutil.rmtree(f"{settings.folder}/full")
    folder = Path(settings.folder, "changes")
    return times | measure_changed_rows(model, optimizer, folder, settings.repeats)
