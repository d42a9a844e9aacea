"""The options of `recsys train`, and their defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recsys_tools.data.chunks import TextOptions
from recsys_tools.errors import UserError


@dataclass(frozen=True)
class Settings:
    """What decides a run's result. A run folder keeps these, and a resumed run uses the same."""

    files: list[str] = field(default_factory=list)
    test_files: list[str] = field(default_factory=list)
    from_run: str | None = None
    label: str | None = None
    dense: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    multi_hot: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    keep_case: bool | None = None  # None guesses it for each column.
    allow_rounded_ids: bool = False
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
    table_rows: int = 1 << 18
    seed: int = 0

    @property
    def step_rows(self) -> int:
        """Of one update, over all ranks."""
        return self.batch_size * self.accumulate

    @property
    def text_options(self) -> TextOptions:
        return TextOptions(self.header, self.delimiter, self.decimal, self.encoding, self.quotes)


def option_of(setting: str) -> str:
    return "--" + {"test_files": "test", "from_run": "from"}.get(setting, setting.replace("_", "-"))


@dataclass(frozen=True)
class Request:
    """What to train on, and where to keep it."""

    given: dict[str, Any]  # The `Settings` that the user passed.
    out: str | None = None
    resume: bool = False
    cache: Path | None = None


@dataclass(frozen=True)
class Execution:
    """Where and how a run executes. These may change when it resumes."""

    device: str = "auto"
    kernel: str = "triton"
    ranks: int | None = None
    sharding_group_size: int | None = None
    fully_sharded: bool = False
    checkpoint_every: int | None = None

    def check_accumulate(self, accumulate: int) -> None:
        if accumulate > 1 and self.kernel == "fbgemm":
            raise UserError(
                "--accumulate needs --kernel triton, since FBGEMM updates its tables at every batch"
            )
