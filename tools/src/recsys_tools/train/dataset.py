"""A run's files as a schema, rows to train on and rows to test on."""

import contextlib
import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from recsys_tools.data.chunks import Note
from recsys_tools.data.leaks import find_leaks
from recsys_tools.data.order import Split
from recsys_tools.data.roles import (
    CATEGORICAL,
    DENSE,
    IGNORE,
    MULTI_HOT,
    guess_schema,
    named_columns,
)
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import Source, take_sample
from recsys_tools.data.spool import temporary_file
from recsys_tools.errors import UserError, listed, quoted
from recsys_tools.train import splits
from recsys_tools.train.reading import Input, find_sources, read_sources
from recsys_tools.train.record import RunRecord
from recsys_tools.train.settings import Settings

File = TypeVar("File")


class Dataset(NamedTuple):
    schema: Schema
    train: Split
    test: Split
    seconds: float  # Of reading the training files.


@contextlib.contextmanager
def read_dataset(
    settings: Settings,
    resumed: RunRecord | None,
    parent: RunRecord | None,
    note: Note,
    **options: Any,
) -> Iterator[Dataset]:
    """Read with the schema of the resumed or parent run, if any. `options` are `read_sources`'."""
    # A resumed run needs the rows that it began with.
    by_name = resumed is not None and resumed.selects_files_by_name
    sources = find_sources(settings.files, settings.text_options, note, by_name)
    tested: list[Source] = []
    if settings.test_files:
        tested = find_sources(settings.test_files, settings.text_options, note, by_name)
    if settings.files and not by_name:
        sources, tested = _each_once(sources, note), _each_once(tested, note)
        identities = set(map(_identity, tested))
        is_test = [_identity(source) in identities for source in sources]
        sources = _without_tests(sources, [source.name for source in sources], is_test, note)
    wanted: Collection[str]  # Even if they give the label away.
    if resumed:
        schema, wanted = resumed.schema, resumed.schema.inputs
    elif parent:
        schema, wanted = parent.schema, named_columns(parent.schema, _roles(settings))
    else:
        schema, wanted = _guess(sources, settings)
    schema = replace(schema, allow_rounded_ids=settings.allow_rounded_ids)
    _note_schema(schema, note)
    with contextlib.ExitStack() as stack:
        read = stack.enter_context(read_sources(sources, schema, note, **options))
        if (schema := _without_leaks(read, wanted, settings.from_run, note)) != read.schema:
            read = read.narrowed(schema, stack.enter_context(temporary_file()))
        held = None
        if tested:
            held = stack.enter_context(read_sources(tested, schema, note, **options))
            read = _without_copies(read, held, by_name, note)
        if resumed:
            _require_same_rows(resumed, read)
        train, test = splits.parts(read, held, settings, schema.label)
        where = (
            "from --test" if held else "drawn at random" if test.random_split else "the last ones"
        )
        note(f"{train.rows:,} rows to train on, {test.rows:,} to test on ({where})")
        yield Dataset(schema, train, test, read.seconds)


def _identity(source: Source) -> tuple[int, int]:
    with source.naming_os_errors():
        status = os.stat(source.name)
    return status.st_dev, status.st_ino


def _each_once(sources: list[Source], note: Note) -> list[Source]:
    """A file that is read twice, as through a link named `latest`, would be in both splits."""
    first: dict[tuple[int, int], Source] = {}
    again = [each.name for each in sources if first.setdefault(_identity(each), each) is not each]
    if again:
        note(f"not read a second time: {listed(again, 5, 200)}")
    return list(first.values())


def _without_tests(
    files: list[File], names: list[str], is_test: list[bool], note: Note
) -> list[File]:
    tests = listed(list(itertools.compress(names, is_test)), 5, 200)
    if all(is_test):
        raise UserError(
            f"{tests}: --test has the same rows, so none is left to train on; test on other files, "
            "or leave out --test to hold out the last rows"
        )
    if tests:
        note(f"not trained on, since --test has the same rows: {tests}")
    return [file for file, skipped in zip(files, is_test, strict=True) if not skipped]


def _without_copies(read: Input, held: Input, by_name: bool, note: Note) -> Input:
    """`read`, less the files that hold a test file's rows under another name or format."""
    checksums = set(held.checksums())
    names, is_test = [name for name, _ in read.files], [c in checksums for c in read.checksums()]
    if not by_name:
        return replace(read, files=_without_tests(read.files, names, is_test, note))
    if both := listed(list(itertools.compress(names, is_test)), 3, 200):
        note(f"warning: it has trained on {both} too, so the scores are too good; start a new run")
    return read


def _without_leaks(read: Input, wanted: Collection[str], parent: str | None, note: Note) -> Schema:
    """The schema, less the columns that give the label away and are not `wanted`."""
    reasons = {}
    for name, sign in find_leaks(read.spool, read.schema).items():
        if name in wanted:
            note(
                f"warning: {quoted(name)} {sign}. If it is not known until the label is, the "
                "scores mean nothing: leave it out of a new run with --ignore"
            )
            continue
        role = MULTI_HOT if name in read.schema.multi_hot else CATEGORICAL
        finding = (
            f"{quoted(name)}, which gives the label away: it {sign}. If it is known before the "
            f"label, name it in --{DENSE if name in read.schema.dense else role}"
        )
        if parent:  # Its model cannot lose a column.
            raise UserError(f"the run in {parent} uses {finding}; if not, start without --from")
        reasons[name] = "gives the label away"
        note(f"Left out {finding}")
    schema = read.schema.without(reasons)
    if not schema.inputs:
        raise UserError(
            f"{read.extent}: no column is left to learn from, since {listed(list(reasons))} gives "
            "the label away; name it in --dense, --categorical or --multi-hot to use it anyway"
        )
    return schema


def _roles(settings: Settings) -> dict[str, list[str]]:
    return {DENSE: settings.dense, CATEGORICAL: settings.categorical, MULTI_HOT: settings.multi_hot}


def _guess(sources: list[Source], settings: Settings) -> tuple[Schema, Collection[str]]:
    """A new run's schema, and the columns whose role the user gave."""
    flags = _roles(settings) | {IGNORE: settings.ignore}
    partitions = [source.partition for source in sources]
    schema, chosen = guess_schema(take_sample(sources), partitions, settings.label, flags)
    if settings.keep_case is not None:
        schema = replace(schema, keep_case=settings.keep_case, cased=[])
    return schema, chosen


def _note_schema(schema: Schema, note: Note) -> None:
    ignored = [f"{name} ({reason})" for name, reason in schema.ignored.items()]
    roles = {
        "label": [str(schema.label)],
        "dense": schema.dense,
        "categorical": schema.categorical,
        "multi-hot": schema.multi_hot,
        "keep case": schema.cased,
        "ignored": ignored,
    }
    note("Columns (change with --label, --dense, --categorical, --multi-hot, --ignore):")
    for role, names in roles.items():
        if names:
            note(f"  {role:<12} {listed(names, 200, 80)}")


def _require_same_rows(saved: RunRecord, read: Input) -> None:
    spool = read.spool
    checksum = spool.crc32() if saved.checksum_kind == "crc32" else spool.checksum
    if (spool.rows, checksum) != (saved.rows, saved.checksum):
        raise UserError(
            f"{read.extent}: these {spool.rows:,} rows are not the {saved.rows:,} that the run "
            "started on; give it the same data, or start a run in another folder"
        )
