"""A run's record, which is stored as its `settings.json`, and the migration of older formats.

Only this module looks at a format number. Other code reads the fields of `RunRecord`.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from recsys_tools import stored
from recsys_tools.data.features import Features
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, describe
from recsys_tools.locations import Location
from recsys_tools.train.settings import Settings

FORMAT_VERSION = 4


class TableUsage(TypedDict):
    """How full a table is, as a run's results report it."""

    rows: int
    full: float  # The fraction of rows that are trained.
    ids: int  # Those that have a row. In a hashed table, an estimate of all that it has seen.


@dataclass(frozen=True)
class Parent:
    """Identifies the finished run that `--from` named.

    Attributes:
        checksum: The checksum of its rows.
        steps: The step of its last checkpoint.
        tables: The usage of its tables, as in its results. Empty if they do not report it.
        fingerprint: Its `RunFolder.fingerprint`. If None, the other fields identify it.
    """

    checksum: int
    steps: int
    tables: dict[str, TableUsage]
    fingerprint: int | None = None


@dataclass(frozen=True)
class RunRecord:
    """Everything that turns rows into the model's inputs, and which rows the run started on.

    Attributes:
        settings: The options of the command.
        schema: The role of each column.
        features: The scale of each numeric column and the size of each table.
        rows: The number of rows in the training files.
        checksum: The checksum of those rows.
        parent: The run that this one started from, if any.
        test_checksum: The checksum of the rows of `--test`. If None, a resume cannot check them.
        damping: Multiplies the tables' epsilon, unless `adagrad_eps` is set.
        checksum_kind: How `checksum` is computed: `Spool.checksum` or `Spool.crc32()`.
        selects_files_by_name: Whether a resume picks a folder's files by their names alone, and
            trains on every one of them, even duplicates and test files.
        strict_quotes: Whether a resume reads text as with `--quotes`.
        has_shortcuts: Whether the model has linear shortcuts beside the DLRM.
        adagrad_eps: The tables' epsilon. If None, it follows from the rows of a step.

    The last five differ from their defaults only if an earlier release began the run, or its model.
    """

    settings: Settings
    schema: Schema
    features: Features
    rows: int
    checksum: int
    parent: Parent | None = None
    test_checksum: int | None = None
    damping: float = 1.0
    checksum_kind: Literal["digest", "crc32"] = "digest"
    selects_files_by_name: bool = False
    strict_quotes: bool = False
    has_shortcuts: bool = True
    adagrad_eps: float | None = None

    def embedding_eps(self, train_rows: int) -> float:
        """Return the tables' epsilon. A tiny one makes a full step of an id's first gradient."""
        return self.adagrad_eps or 0.05 * self.damping / min(self.settings.step_rows, train_rows)


def read_record(path: Location) -> RunRecord:
    """Read a `settings.json` of any known format, or raise `UserError`. The file is not changed."""
    saved = read_verified(path)
    try:
        fields = _migrate(saved)
        return RunRecord(
            Settings(**fields.pop("settings")),
            Schema.from_json(fields.pop("schema")),
            Features(**fields.pop("features")),
            parent=Parent(**parent) if (parent := fields.pop("parent", None)) else None,
            **fields,
        )
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or was edited ({error})") from None


def read_verified(path: Location) -> dict[str, Any]:
    """Return the JSON as stored. Raise `UserError` if it was edited or its format is too new."""
    try:
        saved = json.loads(path.read_bytes())
        version = int(saved["format_version"])
        # Format 1 has no checksum. If a file has one, its version may be what was edited.
        if version <= FORMAT_VERSION and (version > 1 or stored.CHECKSUM_KEY in saved):
            saved = stored.verified(saved)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({describe(error)})") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade recsys-tools"
        )
    return saved


def _migrate(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `RunRecord` that behaves as the stored run did in its own release."""
    fields = dict(saved)
    version = fields.pop("format_version")
    if version < 4:
        settings, schema, features = (
            dict(fields[key]) for key in ("settings", "schema", "features")
        )
        label = settings.pop("label", None)
        settings |= {"labels": [] if label is None else [label], "hash_ids": True}
        schema["labels"] = [schema.pop("label")]
        features["positive_rates"] = [features.pop("positive_rate")]
        fields |= {"settings": settings, "schema": schema, "features": features}
    if version < 3:
        fields["selects_files_by_name"] = True
    if version < 2:
        fields |= {"checksum_kind": "crc32", "strict_quotes": True}
    # `--from` passes on the model and the schema, so a later format may hold those of format 1.
    if fields.pop("model_version", version) < 2:
        fields |= {"has_shortcuts": False, "adagrad_eps": 1e-8}
    separators = [separator or "|,;" for separator in fields["schema"]["separators"]]
    fields["schema"] = fields["schema"] | {"separators": separators}
    return fields
