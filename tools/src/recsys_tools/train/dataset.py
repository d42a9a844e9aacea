"""Turn a run's files into a schema, rows to train on and rows to test on."""

import contextlib
import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from recsys_tools.data.choosing import Choices, continue_schema, guess_schema, roles_in
from recsys_tools.data.chunks import Note
from recsys_tools.data.labels import Label
from recsys_tools.data.leaks import find_leaks
from recsys_tools.data.order import Split
from recsys_tools.data.roles import CATEGORICAL, DENSE, IGNORE, MULTI_HOT, TIME
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import Source, take_sample
from recsys_tools.data.spool import has_class, temporary_file
from recsys_tools.errors import UserError, listed, quoted
from recsys_tools.train.reading import EncodedInput, ReadOptions, find_sources, read_sources
from recsys_tools.train.record import RunRecord
from recsys_tools.train.settings import Settings

File = TypeVar("File")


class Dataset(NamedTuple):
    """A run's encoded rows. `reading_seconds` covers the training files only."""

    schema: Schema
    train: Split
    test: Split
    reading_seconds: float


@contextlib.contextmanager
def read_dataset(
    settings: Settings,
    resumed: RunRecord | None,
    parent: RunRecord | None,
    note: Note,
    options: ReadOptions,
) -> Iterator[Dataset]:
    """Read a run's files, and keep their encoded rows until the block ends.

    Duplicate files, test files and columns that leak the label are left out of training.

    Args:
        settings: The files, and the options that describe them.
        resumed: The run that is being resumed, if any. The rows must be the ones it started on.
        parent: The run of `--from`, if any. With neither run's schema, the roles are guessed.
        note: Receives each finding for the user.
        options: How to read.
    """
    by_name = resumed is not None and resumed.selects_files_by_name
    sources = find_sources(settings.files, settings.text_options, note, by_name)
    test_sources: list[Source] = []
    if settings.test_files:
        test_sources = find_sources(settings.test_files, settings.text_options, note, by_name)
    if settings.files and not by_name:
        sources, test_sources = _deduplicated(sources, note), _deduplicated(test_sources, note)
        test_inodes = set(map(_inode, test_sources))
        is_test = [_inode(source) in test_inodes for source in sources]
        sources = _without_tests(sources, [source.name for source in sources], is_test, note)
    kept_columns: Collection[str]  # Even if they leak the label.
    if resumed:
        schema, kept_columns = resumed.schema, resumed.schema.inputs
    else:
        schema, kept_columns = _choose_schema(sources, settings, parent.schema if parent else None)
    schema = replace(schema, allow_rounded_ids=settings.allow_rounded_ids)
    if settings.day_first is not None:
        schema = replace(schema, day_first=settings.day_first)
    _note_schema(schema, note)
    with contextlib.ExitStack() as stack:
        encoded = stack.enter_context(read_sources(sources, schema, note, options))
        inherited = parent.schema.inputs if parent else []
        schema = _without_leaks(encoded, kept_columns, inherited, note)
        if schema != encoded.schema:
            encoded = encoded.narrowed(schema, stack.enter_context(temporary_file()))
        encoded_test = None
        if test_sources:
            encoded_test = stack.enter_context(read_sources(test_sources, schema, note, options))
            encoded = _without_test_copies(encoded, encoded_test, by_name, note)
        if resumed:
            _require_same_rows(resumed, encoded)
        train, test = _split(encoded, encoded_test, settings)
        which = "drawn at random" if test.random_split else "the last ones"
        which = "from --test" if encoded_test else which
        note(f"{train.rows:,} rows to train on, {test.rows:,} to test on ({which})")
        yield Dataset(schema, train, test, encoded.seconds)


def require_both_classes(encoded: EncodedInput, purpose: str) -> None:
    """Raise if a label is the same in all rows. `purpose` is "training" or "testing"."""
    spool, schema = encoded.spool, encoded.schema
    if not spool.classes:
        raise UserError(f"{encoded.line_range}: every row has the weight 0")
    if label := _single_class(spool.classes, schema):
        value = int(has_class(spool.classes, schema.labels.index(label), 1))
        rows = f"{spool.rows:,} row(s)" if schema.weight is None else "rows that have any weight"
        raise UserError(
            f"{encoded.line_range}: the label {label} has a single class: it is {value} in all "
            f"{rows}, and {purpose} needs both 0 and 1"
        )


def _single_class(classes: int, schema: Schema) -> Label | None:
    """Return the first label that lacks a class."""
    lacking = (
        label
        for number, label in enumerate(schema.labels)
        if not (has_class(classes, number, 0) and has_class(classes, number, 1))
    )
    return next(lacking, None)


def _inode(source: Source) -> tuple[int, int]:
    with source.naming_os_errors():
        status = os.stat(source.name)
    return status.st_dev, status.st_ino


def _deduplicated(sources: list[Source], note: Note) -> list[Source]:
    """Keep each file once. Read twice, as through a link named `latest`, it is in both splits."""
    first: dict[tuple[int, int], Source] = {}
    repeats = [
        source.name for source in sources if first.setdefault(_inode(source), source) is not source
    ]
    if repeats:
        note(f"not read a second time: {listed(repeats, 5, 200)}")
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


def _without_test_copies(
    train: EncodedInput, test: EncodedInput, only_warn: bool, note: Note
) -> EncodedInput:
    """Drop the files that have a test file's rows under another name or in another format."""
    test_checksums = set(test.checksums())
    names = [name for name, _ in train.files]
    is_test = [checksum in test_checksums for checksum in train.checksums()]
    if not only_warn:
        return replace(train, files=_without_tests(train.files, names, is_test, note))
    if copies := listed(list(itertools.compress(names, is_test)), 3, 200):
        note(
            f"warning: this run has trained on the test rows in {copies}, so its scores are too "
            "good; start a new run"
        )
    return train


def _without_leaks(
    encoded: EncodedInput, kept_columns: Collection[str], inherited: Collection[str], note: Note
) -> Schema:
    """Return the schema without the columns that leak the label, except `kept_columns`.

    A column that is `inherited` from a parent is left out only on request.
    """
    reasons = {}
    for name, evidence in find_leaks(encoded.spool, encoded.schema).items():
        if name in kept_columns:
            note(
                f"warning: {quoted(name)} {evidence}. If it is not known until the label is, the "
                "scores mean nothing: leave it out of a new run with --ignore"
            )
            continue
        finding = (
            f"{quoted(name)}, which gives the label away: it {evidence}. If it is known before the "
            f"label, name it in --{roles_in(encoded.schema, name)[0]}"
        )
        if name in inherited:
            raise UserError(f"the run of --from uses {finding}; if not, name it in --ignore")
        reasons[name] = "gives the label away"
        note(f"Left out {finding}")
    schema = encoded.schema.without(reasons)
    if not schema.inputs:
        raise UserError(
            f"{encoded.line_range}: no column is left to learn from, since {listed(list(reasons))} "
            "gives the label away; name it in --dense, --categorical or --multi-hot to use it "
            "anyway"
        )
    return schema


def _choose_schema(
    sources: list[Source], settings: Settings, parent: Schema | None
) -> tuple[Schema, Collection[str]]:
    """Return a new run's schema, and the columns whose role the user gave."""
    roles = {
        DENSE: settings.dense,
        CATEGORICAL: settings.categorical,
        MULTI_HOT: settings.multi_hot,
    }
    roles |= {TIME: settings.time, IGNORE: settings.ignore}
    choices = Choices(settings.labels, roles, settings.share, settings.weight, settings.group)
    partitions = [source.partition for source in sources]
    if parent:
        schema, chosen = continue_schema(
            parent, take_sample(sources, [parent.columns]), partitions, choices
        )
    else:
        schema, chosen = guess_schema(take_sample(sources), partitions, choices)
    if settings.keep_case is not None:
        schema = replace(schema, keep_case=settings.keep_case, cased=[])
    return replace(schema, hash_ids=settings.hash_ids), chosen


def _note_schema(schema: Schema, note: Note) -> None:
    ignored = [f"{name} ({reason})" for name, reason in schema.ignored.items()]
    roles = {
        "label": list(map(str, schema.labels)),
        "weight": [schema.weight] if schema.weight else [],
        "group": [schema.group] if schema.group else [],
        "dense": schema.dense,
        "categorical": schema.categorical,
        "multi-hot": schema.multi_hot,
        "time": schema.times,
        "shared": [",".join(names) for names in schema.shared],
        "keep case": schema.cased,
        "ignored": ignored,
    }
    note("Columns (change with --label, --dense, --categorical, --multi-hot, --time, --ignore):")
    for role, names in roles.items():
        if names:
            note(f"  {role:<12} {listed(names, 200, 80)}")


def _require_same_rows(resumed: RunRecord, encoded: EncodedInput) -> None:
    spool = encoded.spool
    checksum = spool.crc32() if resumed.checksum_kind == "crc32" else spool.checksum
    if (spool.rows, checksum) != (resumed.rows, resumed.checksum):
        raise UserError(
            f"{encoded.line_range}: these {spool.rows:,} rows are not the {resumed.rows:,} that "
            "the run started on; give it the same data, or start a run in another folder"
        )


def _split(
    encoded: EncodedInput, encoded_test: EncodedInput | None, settings: Settings
) -> tuple[Split, Split]:
    """Return the training rows and the test rows. Raise unless each has both classes."""
    spool = encoded.spool
    require_both_classes(encoded, "training")
    if encoded_test:
        require_both_classes(encoded_test, "testing")
        return Split(spool, False, 0, seed=settings.seed), Split(encoded_test.spool, True, 1)
    train, test = (
        Split(spool, is_test, settings.test_fraction, settings.split == "random", settings.seed)
        for is_test in (False, True)
    )
    for name, split in (("training", train), ("test", test)):
        if label := _single_class_in(split, encoded.schema):
            advice = "--split random, " if settings.split == "tail" and split.rows > 1 else ""
            raise UserError(
                f"{encoded.line_range}: the {split.rows:,} {name} row(s) have at most a single "
                f"class of the label {label}; try {advice}another --test-fraction or more rows"
            )
    return train, test


def _single_class_in(split: Split, schema: Schema) -> Label | None:
    classes = 0
    for rows in split.sample():
        if not _single_class(classes := classes | rows.classes(), schema):
            break
    return _single_class(classes, schema)
