"""What a run takes over from the finished run that it goes on from."""

from dataclasses import replace
from typing import Any

from recsys_tools.data.chunks import Note
from recsys_tools.data.features import rescale_drifted, table_rows_for
from recsys_tools.data.order import Split
from recsys_tools.data.roles import CATEGORICAL, DENSE, MULTI_HOT, named_columns
from recsys_tools.errors import UserError, listed
from recsys_tools.locations import locate
from recsys_tools.train.record import Parent, RunRecord
from recsys_tools.train.run_folder import RunFolder
from recsys_tools.train.settings import Settings, option_of

_ROLES = {"dense": DENSE, "categorical": CATEGORICAL, "multi_hot": MULTI_HOT}
# These decide what the weights mean.
_FIXED = "label", *_ROLES, "ignore", "keep_case", "embedding_dim"


def open_parent(path: str) -> tuple[RunRecord, Parent]:
    folder = RunFolder(locate(path))
    record, results = folder.read_record(), folder.read_results()
    if results is None:
        raise UserError(f"the run in {path} has not finished; first run --out {path} --resume")
    tables = results.get("tables", {})
    return record, Parent(record.checksum, results["steps"], tables, folder.fingerprint())


def require_parent(record: RunRecord) -> RunFolder:
    """The folder of `record`'s --from, which must still hold the run that it began from."""
    path, parent = record.settings.from_run, record.parent
    assert path is not None
    assert parent is not None
    found = open_parent(path)[1]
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


def inherited_settings(record: RunRecord, given: dict[str, Any]) -> Settings:
    earlier = record.settings
    if "files" not in given:
        raise UserError("--from needs FILE, the rows to go on with")
    for name in _FIXED:
        if given.get(name, getattr(earlier, name)) == getattr(earlier, name):
            continue
        # A column may be named in the role that it has, which keeps it if it gives the label away.
        if name not in _ROLES or not named_columns(
            record.schema, {_ROLES[name]: given[name]}
        ).issubset(getattr(record.schema, name)):
            raise UserError(
                f"{option_of(name)} is not that of the run in {given['from_run']}, whose columns "
                "and model this one keeps; leave the option out"
            )
    return replace(replace(earlier, test_files=[]), **given)


def going_on(
    record: RunRecord, earlier: RunRecord, parent: Parent, train: Split, note: Note
) -> RunRecord:
    """`record`, which fits today's rows, with the parent's model, and its scales where they fit.

    A table doubles until it has room for the ids so far or for today's, whichever are more.
    """
    sizes, notes = [], []
    columns = earlier.schema.sparse, earlier.features.table_rows, record.features.table_rows
    for column, before, for_today in zip(*columns, strict=True):
        rows = before
        if column in parent.tables:  # Or its ids would be counted among the copied rows.
            wanted = max(for_today, table_rows_for(parent.tables[column]["ids"]))
            while rows < wanted and 2 * rows <= record.settings.table_rows:
                rows *= 2
        sizes.append(rows)
        notes += [f"{column} ({before:,} to {rows:,} rows)"] * (rows > before)
    note(f"Going on from {record.settings.from_run}")
    if notes:
        note(f"Tables that grow: {listed(notes, 200, 120)}")
    features, drifted = rescale_drifted(earlier.features, record.features, train)
    if drifted:
        names = [earlier.schema.dense[column] for column in drifted]
        note(f"Numbers that have drifted, and are scaled to the new rows: {listed(names, 200, 80)}")
    features = replace(features, table_rows=sizes)
    return replace(
        record,
        features=features,
        has_shortcuts=earlier.has_shortcuts,
        adagrad_eps=earlier.adagrad_eps,
        parent=parent,
    )
