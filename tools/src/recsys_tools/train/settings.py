"""The options of `recsys train`, and their defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recsys_tools.data.chunks import TextOptions
from recsys_tools.errors import UserError

GivenSettings = dict[str, Any]  # The fields of `Settings` that the user passed, by name.


@dataclass(frozen=True)
class Settings:
    """The options that decide a run's result. A run stores them, and resumes with the same.

    Each field holds the value of the command-line option that `flag_of` names.
    """

    files: list[str] = field(default_factory=list)
    test_files: list[str] = field(default_factory=list)
    from_run: str | None = None
    labels: list[str] = field(default_factory=list)
    weight: str | None = None
    group: str | None = None
    dense: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    multi_hot: list[str] = field(default_factory=list)
    time: list[str] = field(default_factory=list)
    share: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    keep_case: bool | None = None  # None guesses it for each column.
    allow_rounded_ids: bool = False
    day_first: bool | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quotes: bool | None = None
    split: str = "tail"
    test_fraction: float = 0.2
    epochs: int = 1
    batch_size: int = 0  # Over all ranks; 0 until it is chosen from the number of rows.
    accumulate: int = 1
    learning_rate: float = 0.003
    embedding_learning_rate: float = 0.1
    embedding_dim: int = 16
    hash_ids: bool = False
    table_rows: int | None = None
    seed: int = 0

    @property
    def step_rows(self) -> int:
        """The number of rows in one optimizer step, over all ranks."""
        return self.batch_size * self.accumulate

    @property
    def text_options(self) -> TextOptions:
        """The options that say how text files are written."""
        return TextOptions(self.header, self.delimiter, self.decimal, self.encoding, self.quotes)


def flag_of(setting: str) -> str:
    """Return the command-line flag of a field of `Settings`."""
    others = {"test_files": "test", "from_run": "from", "labels": "label"}
    return "--" + others.get(setting, setting.replace("_", "-"))


@dataclass(frozen=True)
class Request:
    """What to train on, and the values of `--out`, `--resume` and `--cache`."""

    given: GivenSettings
    out: str | None = None
    resume: bool = False
    cache: Path | None = None


@dataclass(frozen=True)
class Execution:
    """The options that say where and how a run executes. They may change when it resumes."""

    device: str = "auto"
    kernel: str = "triton"
    ranks: int | None = None
    sharding_group_size: int | None = None
    fully_sharded: bool = False
    checkpoint_every: int | None = None
    compile: bool = False

    def check_groups(self, ranks: int) -> None:
        """Raise unless `ranks` ranks can form the sharding groups that were asked for."""
        size = self.sharding_group_size
        if size and ranks % size:
            raise UserError(
                f"--sharding-group-size {size} does not divide the {ranks} rank(s) into equal "
                "groups"
            )
        if self.fully_sharded and (size or ranks) == ranks:
            raise UserError(
                "--fully-sharded needs at least two groups, such as --ranks 4 "
                "--sharding-group-size 2"
            )

    def check_accumulate(self, accumulate: int) -> None:
        """Raise unless the chosen kernel can accumulate gradients over so many micro-batches."""
        if accumulate > 1 and self.kernel == "fbgemm":
            raise UserError(
                "--accumulate needs --kernel triton, since FBGEMM updates its tables at every batch"
            )
