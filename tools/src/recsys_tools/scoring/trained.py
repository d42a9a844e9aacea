"""A run's model in one process, and other files' rows as that model reads them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recsys_tools.data.order import Part
from recsys_tools.data.spool import Spool
from recsys_tools.errors import UserError, say
from recsys_tools.stack import start_torch
from recsys_tools.train.reading import Input, find_sources, read_sources
from recsys_tools.train.run_folder import RunFolder

if TYPE_CHECKING:
    from torch import Tensor

    from recsys_tools.train.model import ClickModel

_BATCH_SIZE = 4096


class TrainedRun:
    """Importing torch takes seconds, so faults in the files are looked for first."""

    def __init__(self, path: Path) -> None:
        self._folder = RunFolder(path)
        self.recipe = self._folder.read_recipe()
        if not any(self._folder.checkpoints.glob("step-*")):
            raise UserError(f"{path} has no checkpoint yet; continue its run with --resume")

    def read(
        self,
        files: list[str],
        text: dict[str, Any],
        allows_rounded: bool | None,
        labelled: bool,
        output: Path | None,
    ) -> AbstractContextManager[Input]:
        """`text` has the text options that replace the run's, unless they are None."""
        given = {name: value for name, value in text.items() if value is not None}
        sources = find_sources(files, replace(self.recipe.settings.text_options, **given), say)
        if output and output.is_file() and any(output.samefile(each.name) for each in sources):
            raise UserError(f"{output} is an input too; write to another file")
        schema = self.recipe.schema
        schema = replace(schema, allow_rounded_ids=True) if allows_rounded else schema
        return read_sources(sources, schema, say, labelled=labelled)

    def load(self, device_type: str) -> "ClickModel":
        device_type = start_torch(device_type)
        import torch

        from recsys_sharding import load_checkpoint
        from recsys_tools.train.checkpoints import loading
        from recsys_tools.train.model import ClickModel

        try:
            model = ClickModel(self.recipe, torch.device(device_type)).to(device_type).eval()
        except torch.OutOfMemoryError:
            raise UserError("the tables do not fit the GPU; pass --device cpu") from None
        with loading():
            step = load_checkpoint(model, self._folder.checkpoints).step
        if step != (self._folder.read_results() or {}).get("steps"):
            say(f"The run is unfinished: using step {step:,}")
        return model

    def outputs(self, model: "ClickModel", spool: Spool) -> Iterator["Tensor"]:
        """For each batch, in the rows' order: a row of logits, one of labels and one of weights."""
        import torch

        from recsys_tools.train.batches import Batcher
        from recsys_tools.train.model import Batch

        device = model.means.device
        for batch in Batcher(self.recipe, device)(Part(spool, True, 1).shares(_BATCH_SIZE)):
            with torch.no_grad():
                _, output = model(Batch(*(part.to(device) for part in batch)))
            yield output[:, output[2] > 0]
