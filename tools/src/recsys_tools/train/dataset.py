"""A run's files as a schema, rows to train on and rows to test on."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from recsys_tools.data.chunk import Note
from recsys_tools.data.guess import guess_schema
from recsys_tools.data.leaks import telling_columns
from recsys_tools.data.names import listed
from recsys_tools.data.order import Part
from recsys_tools.data.roles import CATEGORICAL, DENSE, IGNORE, MULTI_HOT
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import Source, take_sample
from recsys_tools.errors import UserError, quoted
from recsys_tools.train import splits
from recsys_tools.train.reading import Input, find_sources, read_sources
from recsys_tools.train.run_folder import Recipe
from recsys_tools.train.settings import Settings


class Dataset(NamedTuple):
    schema: Schema
    train: Part
    test: Part
    seconds: float  # Of reading the training files.


@contextlib.contextmanager
def read_dataset(
    settings: Settings, resumed: Recipe | None, parent: Recipe | None, note: Note, **options: Any
) -> Iterator[Dataset]:
    """Read with the schema of the resumed or parent run, if any. `options` are `read_sources`'."""
    sources = find_sources(settings.files, settings.text_options, note)
    tested: list[Source] = []
    if settings.test_files:
        tested = find_sources(settings.test_files, settings.text_options, note)
    if known := resumed or parent:
        schema = replace(known.schema, allow_rounded_ids=settings.allow_rounded_ids)
    else:
        schema = _new_schema(sources, settings)
    _note_schema(schema, note)
    with contextlib.ExitStack() as stack:
        read = stack.enter_context(read_sources(sources, schema, note, **options))
        if resumed:
            _require_same_rows(resumed, read)
        held = (
            stack.enter_context(read_sources(tested, schema, note, **options)) if tested else None
        )
        train, test = splits.parts(read, held, settings, schema.label)
        _note_parts(train, test, sources, tested, note)
        for name, auc in telling_columns(train, schema).items():
            note(
                f"warning: {quoted(name)} alone predicts the label, with an AUC of {auc:.3f}. If "
                "it is not known until the label is, the scores mean nothing: leave it out with "
                "--ignore"
            )
        yield Dataset(schema, train, test, read.seconds)


def _new_schema(sources: list[Source], settings: Settings) -> Schema:
    flags = {
        DENSE: settings.dense,
        CATEGORICAL: settings.categorical,
        MULTI_HOT: settings.multi_hot,
        IGNORE: settings.ignore,
    }
    schema = guess_schema(take_sample(sources), settings.label, flags)
    return replace(
        schema, keep_case=bool(settings.keep_case), allow_rounded_ids=settings.allow_rounded_ids
    )


def _note_schema(schema: Schema, note: Note) -> None:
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


def _note_parts(
    train: Part, test: Part, sources: list[Source], tested: list[Source], note: Note
) -> None:
    where = "from --test" if tested else "drawn at random" if test.random_split else "the last ones"
    note(f"{train.rows:,} rows to train on, {test.rows:,} to test on ({where})")
    trained_on = {os.path.realpath(each.name) for each in sources}
    if both := [each.name for each in tested if os.path.realpath(each.name) in trained_on]:
        note(f"warning: it trains on {listed(both, 3, 200)} too, so the scores are too good")


def _require_same_rows(saved: Recipe, read: Input) -> None:
    spool = read.spool
    checksum = spool.format_1_checksum() if saved.format_version == 1 else spool.checksum
    if (spool.rows, checksum) != (saved.rows, saved.checksum):
        raise UserError(
            f"{read.extent}: these {spool.rows:,} rows are not the {saved.rows:,} that the run "
            "started on; give it the same data, or start a run in another folder"
        )
