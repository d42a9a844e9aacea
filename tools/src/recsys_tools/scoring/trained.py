"""Loading a run's model in one process, and scoring other files with it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recsys_tools.data.order import Split
from recsys_tools.data.sources import Source
from recsys_tools.data.spool import Spool
from recsys_tools.errors import UserError, say
from recsys_tools.locations import locate
from recsys_tools.stack import start_torch
from recsys_tools.train.reading import EncodedInput, ReadOptions, find_sources, read_sources
from recsys_tools.train.run_folder import OWN_NAMES, RunFolder, require_outside_runs

if TYPE_CHECKING:
    from torch import Tensor

    from recsys_tools.train.model import ClickModel

_BATCH_SIZE = 4096


class TrainedRun:
    """The run in the folder or at the URL `name`.

    Only `load` and `outputs` import torch. That takes seconds, so the commands check the files
    first.
    """

    def __init__(self, name: str) -> None:
        self._folder = RunFolder(locate(name))
        self.record = self._folder.read_record()
        self.last_step = (self._folder.read_results() or {}).get("steps")  # None if unfinished.
        if not self._folder.has_checkpoints():
            raise UserError(f"{name} has no checkpoint yet; continue its run with --resume")

    def check_output(self, name: str, sources: Sequence[Source] = ()) -> None:
        """Raise if writing `name` would replace part of any run, a source, or this run's data."""
        require_outside_runs(output := locate(name))
        if not isinstance(output, Path) or not os.path.isfile(output):
            return
        settings, inputs = self.record.settings, list(sources)
        for path in (*settings.files, *settings.test_files):
            with suppress(UserError):  # They may have moved.
                inputs += find_sources([path], settings.text_options, lambda note: None)
        if any(output.samefile(source.name) for source in inputs):
            raise UserError(f"{output} is an input too; write to another file")
        if isinstance(folder := self._folder.path, Path):  # Its parts may be links.
            for part in OWN_NAMES:
                if output.resolve().is_relative_to((folder / part).resolve()):
                    raise UserError(f"{output} is the run's {part}; write somewhere else")

    def read(
        self,
        files: list[str],
        text: dict[str, Any],
        columns: dict[str, Any],
        labelled: bool,
        output: str | None,
    ) -> AbstractContextManager[EncodedInput]:
        """Return a context that encodes `files` with the run's schema, and yields their rows.

        Args:
            files: The files and folders to read.
            text: Text options. Those that are not None replace the run's.
            columns: Fields of the schema, likewise. A weight or group may be empty, for none.
            labelled: Whether the files must have the label.
            output: The file that the command will write, if any. It goes through `check_output`.
        """
        given = {name: value for name, value in text.items() if value is not None}
        sources = find_sources(files, replace(self.record.settings.text_options, **given), say)
        if output is not None:
            self.check_output(output, sources)
        given = {name: value for name, value in columns.items() if value is not None}
        given |= {name: None for name, value in given.items() if value == ""}
        return read_sources(
            sources, replace(self.record.schema, **given), say, ReadOptions(), labelled
        )

    def load(self, device_type: str, any_step: bool = False) -> "ClickModel":
        """Return the model of the newest intact checkpoint, on "auto", "cpu" or "cuda".

        Raises `UserError` if the run finished at a later step, unless `any_step` is set.
        """
        device_type = start_torch(device_type)
        import torch

        from recsys_kernels import accelerate
        from recsys_sharding import load_checkpoint
        from recsys_tools.train.checkpoints import reporting_load_errors
        from recsys_tools.train.model import ClickModel, dynamic_ids

        try:
            model = ClickModel(self.record, torch.device(device_type)).to(device_type).eval()
            if tables := dynamic_ids(self.record):
                accelerate(model, dynamic_ids=tables)
        except torch.OutOfMemoryError:
            raise UserError("the tables do not fit the GPU; pass --device cpu") from None
        with reporting_load_errors():
            step = load_checkpoint(model, str(self._folder.checkpoints)).step
        if self.last_step not in (None, step) and not any_step:
            raise UserError(
                f"the run's last checkpoint, of step {self.last_step:,}, is damaged or missing; "
                f"`recsys train --out {self._folder.path} --resume` rebuilds it"
            )
        if step != self.last_step:
            say(f"The run is unfinished: using step {step:,}")
        return model

    def outputs(self, model: "ClickModel", spool: Spool) -> Iterator["Tensor"]:
        """Yield the model's output for each batch, in the rows' order. See `split_output`."""
        import torch

        from recsys_tools.train.batches import Batcher
        from recsys_tools.train.model import Batch
        from recsys_tools.train.targets import split_output

        device = model.means.device
        for batch in Batcher(self.record, device)(
            Split(spool, test=True, test_fraction=1).rank_rows(_BATCH_SIZE)
        ):
            with torch.no_grad():
                _, output = model(Batch(*(part.to(device) for part in batch)))
            yield output[split_output(output, len(self.record.schema.labels))[1].weights > 0]
