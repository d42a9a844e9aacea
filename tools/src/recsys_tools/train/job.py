"""Everything before the ranks start: read the files, check them, and open the run folder."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recsys_tools.data import generated
from recsys_tools.data.chunk import Chunk, Note
from recsys_tools.data.features import fit_features
from recsys_tools.data.guess import CATEGORICAL, DENSE, IGNORE, MULTI_HOT, guess_schema, take_sample
from recsys_tools.data.names import listed
from recsys_tools.data.order import Part
from recsys_tools.data.reader import list_files, read_files
from recsys_tools.data.schema import Schema
from recsys_tools.data.spool import Spool, labels, write_spool
from recsys_tools.errors import UserError, say
from recsys_tools.progress import Progress
from recsys_tools.train.run_folder import Checkpoint, Recipe, RunFolder
from recsys_tools.train.settings import Settings


@dataclass(frozen=True)
class Job:
    """What each rank needs."""

    recipe: Recipe
    train: Part
    test: Part
    folder: RunFolder | None
    checkpoint: Checkpoint | None


@contextlib.contextmanager
def prepare_job(
    given: dict[str, Any],
    out: Path | None = None,
    resume: bool = False,
    leader: bool = True,
    check_stack: Callable[[], object] = lambda: None,
) -> Iterator[Job]:
    """`given` holds the settings that the user passed. Only the `leader` speaks and writes.

    `check_stack` exits if torch cannot run. It is slow, so it waits for the input, up to a point.
    """
    note: Note = say if leader else lambda text: None
    folder = RunFolder(out) if out else None
    with contextlib.ExitStack() as stack:
        saved = checkpoint = None
        if folder and resume and folder.has_run():
            if leader:
                stack.enter_context(folder.locked())
            saved = folder.read_recipe()
            settings = _resumed_settings(saved.settings, given, folder)
            checkpoint = folder.latest_checkpoint(note)
        elif resume and "files" not in given:
            raise UserError(f"{out} holds no run to resume; name FILE, or leave out --resume")
        else:
            settings = Settings(**given)
            if folder and leader:
                folder.refuse_overwrite()
        if resume and out and checkpoint is None:
            note(f"{out} has no checkpoint yet, so training starts from the beginning")

        schema, chunks = _open_input(settings, saved, note)
        note_schema(schema, note)
        extent = _Extent()
        with Progress("Reading", "rows", shown=leader) as progress:
            watched = extent.watch(chunks, progress, check_stack)
            spool = stack.enter_context(write_spool(map(schema.encode, watched)))
        if progress.seconds > 2:
            note(f"Read {spool.rows:,} rows in {progress.seconds:.1f} s")
        train, test = (
            Part(spool, is_test, settings.test_fraction, settings.split == "random", settings.seed)
            for is_test in (False, True)
        )
        if saved:
            _require_same_rows(saved, spool, extent)
        recipe = saved or _new_recipe(settings, schema, train, test, extent)
        where = "drawn at random" if settings.split == "random" else "the last ones"
        note(f"{train.rows:,} rows to train on, {test.rows:,} to test on ({where})")
        if folder and leader and not saved:
            stack.enter_context(folder.locked())
            folder.refuse_overwrite()
            folder.write_recipe(recipe)
            try:
                check_stack()
            except SystemExit:
                folder.remove_recipe()  # Or the mended command would find a run in its way.
                raise
        yield Job(recipe, train, test, folder, checkpoint)


def note_schema(schema: Schema, note: Note) -> None:
    ignored = [f"{name} ({reason})" for name, reason in schema.ignored.items()]
    roles = {
        "label": [str(schema.label)],
        "dense": schema.dense,
        "categorical": schema.categorical,
        "multi-hot": schema.multi_hot,
        "ignored": ignored,
    }
    note("Columns (change with --label, --dense, --categorical, --multi-hot, --ignore):")
    for role, names in roles.items():
        if names:
            note(f"  {role:<12} {listed(names, 200, 80)}")


class _Extent:
    """The first and the last row read, for messages about the input as a whole."""

    def watch(
        self, chunks: Iterator[Chunk], progress: Progress, check_stack: Callable[[], object]
    ) -> Iterator[Chunk]:
        rows, warned = 0, False
        for chunk in chunks:
            if not rows:
                self.source, self.start = chunk.source, chunk.place(0)
            self.end = str(chunk.positions[-1]) if chunk.source == self.source else chunk.place(-1)
            yield chunk
            rows += len(chunk)
            progress.update(rows)
            if progress.seconds > 10 and not warned:
                warned = True
                check_stack()

    def __str__(self) -> str:
        return f"{self.start} to {self.end}"


def _open_input(
    settings: Settings, saved: Recipe | None, note: Note
) -> tuple[Schema, Iterator[Chunk]]:
    if settings.files:
        names = [saved.schema.columns] if saved else []
        chunks = read_files(list_files(settings.files, note), settings.text_options, note, names)
    else:
        note("No FILE given: training on a generated click log")
        chunks = generated.click_log()
    if saved:
        return saved.schema, chunks
    sample, chunks = take_sample(chunks)
    flags = {
        DENSE: settings.dense,
        CATEGORICAL: settings.categorical,
        MULTI_HOT: settings.multi_hot,
        IGNORE: settings.ignore,
    }
    return guess_schema(sample, settings.label, flags, settings.keep_case), chunks


def _resumed_settings(saved: Settings, given: dict[str, Any], folder: RunFolder) -> Settings:
    for name, value in given.items():
        # Files may have moved or been converted; their rows are compared once they are read.
        if name not in ("files", "header", "delimiter", "decimal", "encoding"):
            before = getattr(saved, name)
            if value != before:
                before = "its default" if before in (None, []) else before
                raise UserError(
                    f"the run in {folder.path} has --{name.replace('_', '-')} set to {before}, "
                    f"not {value}; leave the option out to resume, or start a run in another folder"
                )
    return replace(saved, **given)


def _require_same_rows(saved: Recipe, spool: Spool, extent: _Extent) -> None:
    if (spool.rows, spool.checksum) != (saved.rows, saved.checksum):
        raise UserError(
            f"{extent}: these {spool.rows:,} rows are not the {saved.rows:,} that the run started "
            "on; give it the same data, or start a run in another folder"
        )


def _new_recipe(
    settings: Settings, schema: Schema, train: Part, test: Part, extent: _Extent
) -> Recipe:
    positives = [
        sum(int(labels(rows).sum()) for rows in part.read(part.blocks())) for part in (train, test)
    ]
    rows = train.spool.rows
    if sum(positives) in (0, rows):
        raise UserError(
            f"{extent}: the label {schema.label} has a single class: it is "
            f"{int(sum(positives) > 0)} in all {rows:,} row(s), and training needs both 0 and 1"
        )
    for name, part, count in zip(("training", "test"), (train, test), positives, strict=True):
        if count in (0, part.rows):
            advice = "--split random, " if settings.split == "tail" and part.rows > 1 else ""
            raise UserError(
                f"{extent}: the {part.rows:,} {name} row(s) have at most a single class of the "
                f"label {schema.label}; try {advice}another --test-fraction or more rows"
            )
    # One pass over a small file still needs a couple of hundred steps to learn from it.
    batch_size = min(max(2 ** round(math.log2(train.rows / 200)), 32), 4096)
    settings = replace(
        settings,
        files=[os.path.abspath(path) for path in settings.files],
        batch_size=settings.batch_size or batch_size,
    )
    features = fit_features(train, positives[0] / train.rows, settings.table_rows)
    return Recipe(settings, schema, features, rows, train.spool.checksum)
