"""Prepare a job before its ranks train: settle the options, read the files and open the folder.

A job is a new run, a resumed one (`--resume`), or a new run that starts from the weights of a
finished one, its parent (`--from`).
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

from recsys_tools.data.choosing import by_name
from recsys_tools.data.chunks import Note, TextOptions
from recsys_tools.data.features import continue_features, fit_features
from recsys_tools.data.order import Split
from recsys_tools.errors import UserError, listed, quoted, say
from recsys_tools.locations import absolute, locate
from recsys_tools.train.dataset import Dataset, read_dataset
from recsys_tools.train.reading import SINGLE_HOST, Hosts, ReadOptions
from recsys_tools.train.record import Parent, RunRecord
from recsys_tools.train.run_folder import RunFolder
from recsys_tools.train.settings import GivenSettings, Request, Settings, flag_of
from recsys_tools.train.sizing import size_tables
from recsys_tools.train.tables import features_of

# The default batch size aims at this many steps, which one pass over a small file needs to learn.
_TARGET_STEPS = 500
MAX_LABELS = 32  # A row has a bit for each.
# A run adds its own values of these to its parent's.
_ROLES = "dense", "categorical", "multi_hot", "time", "ignore"
# These decide what the weights mean, so a run must keep its parent's.
_FIXED_BY_PARENT = "labels", "share", "keep_case", "embedding_dim", "hash_ids"
_NEEDS_HASHING = (
    "has dynamic tables, which FBGEMM lacks and which cannot become hashed ones; leave out "
    "--kernel fbgemm and --hash-ids, or start a new run with --hash-ids"
)


@dataclass(frozen=True)
class Job:
    """Everything that a rank needs to train. It is pickled and sent to the host's other ranks.

    Attributes:
        record: The run's options, columns and table sizes.
        train: The rows to train on.
        test: The rows to test on.
        folder: The folder of `--out`, if any.
        resumes: Whether the run was asked to resume.
        reading_seconds: How long the training files took to read.
    """

    record: RunRecord
    train: Split
    test: Split
    folder: RunFolder | None
    resumes: bool
    reading_seconds: float


@contextlib.contextmanager
def prepare_job(
    request: Request, hosts: Hosts = SINGLE_HOST, check_stack: Callable[[], object] = lambda: None
) -> Iterator[Job]:
    """Yield the job, and keep its encoded rows and its folder's lock until the block ends.

    One process on each host calls it. Only the first host prints notes and writes to the folder.

    Args:
        request: What the user asked for.
        hosts: The hosts of the job.
        check_stack: Exits if torch cannot run. It takes seconds, so it is called only once the
            input is read, or the reading has taken long.

    Raises:
        UserError: On every host, if any host finds a fault in the options or the files.
    """
    with contextlib.ExitStack() as stack:
        with hosts.failing_together():
            job = _prepare(request, ReadOptions(request.cache, hosts, check_stack), stack)
        yield job


def _prepare(request: Request, options: ReadOptions, stack: contextlib.ExitStack) -> Job:
    out, is_first_host = request.out, options.hosts.index == 0
    note: Note = say if is_first_host else lambda text: None
    folder = None if out is None else RunFolder(locate(out))
    resumed = parent_record = parent = None
    if folder and request.resume and folder.has_run():
        if is_first_host:
            stack.enter_context(folder.locked())
        resumed = folder.read_record()
        settings = _resumed_settings(resumed, request.given, folder)
        if "from_run" in request.given:
            _check_parent_unless_deleted(resumed, settings)
    elif request.resume and "files" not in request.given:
        raise UserError(f"{out} holds no run to resume; name FILE, or leave out --resume")
    else:
        settings = Settings(**request.given)
        if settings.from_run is not None:
            parent_record, parent = _open_parent(settings.from_run)
            settings = _inherited_settings(parent_record, request.given)
        if folder and is_first_host:
            folder.require_unused()
    if len(settings.labels) > (most := min(settings.embedding_dim, MAX_LABELS)):
        raise UserError(f"a run may have {most} labels: {MAX_LABELS}, and at most --embedding-dim")

    data = stack.enter_context(read_dataset(settings, resumed, parent_record, note, options))
    if resumed is None:
        record = replace(_new_record(settings, data), parent=parent)
        if parent_record:
            record = _with_parents_model(record, parent_record, data, note)
        table_rows = size_tables(record, data.train, parent_record, options.hosts, note)
        record = replace(record, features=replace(record.features, table_rows=table_rows))
    elif resumed.test_checksum in (None, data.test.spool.checksum):
        record = replace(resumed, settings=settings)
    else:
        raise UserError(
            "the rows of --test are not those that the run started with; give it the same ones, "
            f"and test on others with `recsys evaluate {out} FILE`"
        )
    if folder and is_first_host and resumed:
        folder.remove_scratch_folders()
    elif folder and is_first_host:
        stack.enter_context(folder.locked())
        folder.require_unused()  # Another run may have taken it during the reading.
        folder.write_record(record)
        try:
            options.check_stack()
        except SystemExit:
            folder.remove_record()  # So that the same command works once the stack is fixed.
            raise
    return Job(record, data.train, data.test, folder, request.resume, data.reading_seconds)


def _new_record(settings: Settings, data: Dataset) -> RunRecord:
    target_batch_size = data.train.rows / _TARGET_STEPS / settings.accumulate
    default_batch_size = min(max(2 ** round(math.log2(target_batch_size)), 32), 4096)
    settings = replace(
        settings,
        files=[os.path.abspath(path) for path in settings.files],
        test_files=[os.path.abspath(path) for path in settings.test_files],
        from_run=settings.from_run and absolute(locate(settings.from_run)),
        batch_size=settings.batch_size or default_batch_size,
    )
    return RunRecord(
        settings,
        data.schema,
        fit_features(data.train, len(data.schema.labels)),
        data.train.spool.rows,
        data.train.spool.checksum,
        test_checksum=data.test.spool.checksum if settings.test_files else None,
        # All of a row's ids move towards its label, so the more there are, the less each should.
        damping=math.sqrt(len(features_of(data.schema))),
    )


def _resumed_settings(resumed: RunRecord, given: GivenSettings, folder: RunFolder) -> Settings:
    """Return the stored settings updated with `given`. Raise if that would change the result."""
    stored = resumed.settings
    # Files may have moved or been converted; their rows are compared once they are read.
    may_change = ["files", *(field.name for field in fields(TextOptions))]
    may_change += [name for name in ("test_files", "from_run") if getattr(stored, name)]
    if given.get("hash_ids") and not stored.hash_ids:
        raise UserError(f"the run in {folder.path} {_NEEDS_HASHING}")
    given = dict(given)
    for name, value in list(given.items()):
        before = getattr(stored, name)
        if stored.from_run and name in _ROLES and before[-len(value) :] == value:
            del given[name]  # The stored flag starts with the parent's.
        elif name not in may_change and value != before:
            before = "its default" if before in (None, []) else before
            raise UserError(
                f"the run in {folder.path} has {flag_of(name)} set to {before}, "
                f"not {value}; leave the option out to resume, or start a run in another folder"
            )
    if stored.test_files and given.keys() & {"split", "test_fraction"}:
        raise UserError(
            f"the run in {folder.path} has --test; leave out --split and --test-fraction"
        )
    return replace(replace(stored, quotes=True) if resumed.strict_quotes else stored, **given)


def parent_folder(record: RunRecord) -> RunFolder:
    """Return the folder of `--from`. Raise unless it still has the run that `record` began from."""
    path, parent = record.settings.from_run, record.parent
    assert path is not None
    assert parent is not None
    _, found = _open_parent(path)
    if parent.fingerprint is None:
        is_same = (found.checksum, found.steps) == (parent.checksum, parent.steps)
        is_same &= parent.tables in ({}, found.tables)
    else:
        is_same = found.fingerprint == parent.fingerprint
    if not is_same:
        raise UserError(
            f"{path} is not the run that this one began from; name that with --from, or start a "
            "run in another folder"
        )
    return RunFolder(locate(path))


def _check_parent_unless_deleted(resumed: RunRecord, settings: Settings) -> None:
    """A scheduler repeats the full command, with `--from`, even after the parent is deleted."""
    folder = RunFolder(locate(str(settings.from_run)))
    if folder.has_run() or absolute(folder.path) != resumed.settings.from_run:
        parent_folder(replace(resumed, settings=settings))


def _open_parent(path: str) -> tuple[RunRecord, Parent]:
    folder = RunFolder(locate(path))
    record, results = folder.read_record(), folder.read_results()
    if results is None:
        raise UserError(f"the run in {path} has not finished; first run --out {path} --resume")
    tables = results.get("tables", {})
    return record, Parent(record.checksum, results["steps"], tables, folder.fingerprint())


def _inherited_settings(parent: RunRecord, given: GivenSettings) -> Settings:
    """Return the parent's settings updated with `given`. Raise if its weights would not fit."""
    if "files" not in given:
        raise UserError("--from needs FILE, the new rows to train on")
    if given.get("hash_ids") and not parent.settings.hash_ids:
        raise UserError(f"the run in {given['from_run']} {_NEEDS_HASHING}")
    for name in _FIXED_BY_PARENT:
        if name in given and given[name] != getattr(parent.settings, name):
            raise UserError(
                f"{flag_of(name)} differs from the run in {given['from_run']}, whose model this "
                "one keeps; leave the option out"
            )
    schema = parent.schema
    roles = {n: by_name(getattr(parent.settings, n), schema) + given.get(n, []) for n in _ROLES}
    inherited = replace(parent.settings, test_files=[], weight=schema.weight, group=schema.group)
    return replace(inherited, **given | roles)


def _with_parents_model(
    record: RunRecord, parent: RunRecord, data: Dataset, note: Note
) -> RunRecord:
    """Return `record`, which was fitted to the new rows, changed to suit the parent's weights."""
    schema, old = record.schema, parent.schema
    for first, *others in old.shared:  # A table has the name of its first column.
        if first not in schema.inputs and {*others} & {*schema.inputs}:
            raise UserError(
                f"--ignore can name {quoted(first)} only with the columns that share its table"
            )
    names = {feature[1:]: feature.name for feature in features_of(schema)}
    for name, kind, column in features_of(old):
        if names.get((kind, column), name) != name:
            raise UserError(
                f"the table of {quoted(column)} would get another name, since a column with a "
                "similar one has come or gone; rename that column"
            )
    note(f"Starting from the weights of {record.settings.from_run}")
    if new := [name for name in schema.inputs if name not in old.inputs]:
        note(f"Columns that are taken up: {listed(new, 200, 80)}")
    columns = [old.dense.index(name) if name in old.dense else None for name in schema.dense]
    dates = [column for column, name in enumerate(schema.dense) if name in schema.times]
    features, drifted = continue_features(
        parent.features, record.features, columns, data.train, dates
    )
    if drifted:
        numbers = listed([schema.dense[column] for column in drifted], 200, 80)
        note(f"Numbers that have drifted, and are scaled to the new rows: {numbers}")
    return replace(
        record,
        features=features,
        has_shortcuts=parent.has_shortcuts,
        adagrad_eps=parent.adagrad_eps,
    )
