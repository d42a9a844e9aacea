"""The options and the summary of `recsys train`. Heavy imports wait until options are checked."""

import codecs
import json
import math
import re
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption
from typer.models import OptionInfo

from recsys_tools.errors import UserError, one_line_errors, printable, quoted, say
from recsys_tools.locations import require_local

_MAX_STEP_ROWS = 2**22


class SplitKind(str, Enum):
    tail = "tail"
    random = "random"


class Device(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Kernel(str, Enum):
    triton = "triton"
    fbgemm = "fbgemm"


def _option(panel: str, text: str, *names: str, default: str = "", **options: Any) -> OptionInfo:
    return typer.Option(
        *names, help=text, rich_help_panel=panel, show_default=default or False, **options
    )


def _columns(text: str) -> OptionInfo:
    return _option("Columns", text, metavar="COLUMNS")


Header = Annotated[
    bool | None, _option("Text files", "Whether a line names the columns.", "--header/--no-header")
]
Delimiter = Annotated[
    str | None, _option("Text files", "The separator of cells, such as ';', '::' or 'tab'.")
]
Decimal = Annotated[str | None, _option("Text files", "The decimal mark: '.' or ','.")]
Encoding = Annotated[str | None, _option("Text files", "Such as cp1252, if not UTF-8 or UTF-16.")]
Quotes = Annotated[
    bool | None, _option("Text files", "Whether quotes enclose cells.", "--quotes/--no-quotes")
]
AllowRoundedIds = Annotated[
    bool | None, _option("Columns", "Accept ids such as 1.23457E+15.", "--allow-rounded-ids")
]
DayFirst = Annotated[
    bool | None, _option("Columns", "How to read 03/04/2027.", "--day-first/--month-first")
]
Weight = Annotated[
    str | None,
    _option("Columns", "The rows' weights in the loss and the scores.", metavar="COLUMN"),
]
Group = Annotated[
    str | None, _option("Columns", "Also score each user's rows by themselves.", metavar="COLUMN")
]


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="Criteo TSV, CSV, TSV or Parquet files, or folders of them. Text may be "
            "compressed. Without any, a click log is generated.",
            show_default=False,
        ),
    ] = None,
    label: Annotated[
        list[str] | None,
        _option("Columns", "A column of 0 and 1, or a test such as 'rating>=4'. May be repeated."),
    ] = None,
    weight: Weight = None,
    group: Group = None,
    dense: Annotated[
        list[str] | None, _columns("Numbers. Give names, positions or patterns: price,4,'I*'.")
    ] = None,
    categorical: Annotated[list[str] | None, _columns("Columns with one id a row.")] = None,
    multi_hot: Annotated[list[str] | None, _columns("Columns with lists, such as a|b|c.")] = None,
    time: Annotated[list[str] | None, _columns("Times, which give the hour and weekday.")] = None,
    share: Annotated[list[str] | None, _columns("Columns with one table: item,history.")] = None,
    ignore: Annotated[list[str] | None, _columns("Row ids and others to leave out.")] = None,
    keep_case: Annotated[
        bool | None,
        _option(
            "Columns",
            "Whether 'aB' and 'Ab' are different ids.",
            "--keep-case/--no-keep-case",
            default="guessed for each column",
        ),
    ] = None,
    allow_rounded_ids: AllowRoundedIds = None,
    day_first: DayFirst = None,
    header: Header = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    quotes: Quotes = None,
    test: Annotated[
        list[str] | None,
        _option(
            "Training", "Test on these files or folders, and train on all rows.", metavar="FILE..."
        ),
    ] = None,
    from_run: Annotated[
        str | None,
        _option(
            "Training", "Start from a finished run's weights and settings.", "--from", metavar="RUN"
        ),
    ] = None,
    split: Annotated[
        SplitKind | None,
        _option("Training", "Test on the last rows or random ones.", default="tail"),
    ] = None,
    test_fraction: Annotated[
        float | None, _option("Training", "The fraction of rows to test on.", default="0.2")
    ] = None,
    epochs: Annotated[
        int | None, _option("Training", "Passes over the rows.", default="1", min=1, max=10_000)
    ] = None,
    batch_size: Annotated[
        int | None,
        _option(
            "Training",
            "Rows in a batch, over all ranks.",
            default="32 to 4096",
            min=1,
            max=_MAX_STEP_ROWS,
        ),
    ] = None,
    accumulate: Annotated[
        int | None,
        _option("Training", "Batches in one update.", default="1", metavar="K", min=1, max=1024),
    ] = None,
    learning_rate: Annotated[
        float | None,
        _option("Training", "Adam's initial rate, for the dense layers.", default="0.003"),
    ] = None,
    embedding_learning_rate: Annotated[
        float | None, _option("Training", "Row-wise Adagrad's rate, for the tables.", default="0.1")
    ] = None,
    embedding_dim: Annotated[
        int | None,
        _option(
            "Training", "The width of the tables, a multiple of 4.", default="16", min=4, max=1024
        ),
    ] = None,
    table_rows: Annotated[
        int | None,
        _option(
            "Training", "The maximum rows of one table.", default="by the memory", min=64, max=2**30
        ),
    ] = None,
    hash_ids: Annotated[
        bool,
        _option("Training", "Let ids share rows, as --kernel fbgemm needs.", "--hash-ids"),
    ] = False,
    seed: Annotated[
        int | None,
        _option(
            "Training",
            "Seeds the weights, the shuffle and the split.",
            default="0",
            min=0,
            max=2**32 - 1,
        ),
    ] = None,
    device: Annotated[Device, _option("Hardware", "auto takes a GPU if there is one.")] = (
        Device.auto
    ),
    kernel: Annotated[
        Kernel,
        _option("Hardware", "Our kernels (plain PyTorch on a CPU) or FBGEMM's.", default="triton"),
    ] = Kernel.triton,
    ranks: Annotated[
        int | None, _option("Hardware", "Local ranks to start.", default="1", min=1, max=256)
    ] = None,
    sharding_group_size: Annotated[
        int | None, _option("Hardware", "Ranks that share one copy of the tables.", min=1)
    ] = None,
    fully_sharded: Annotated[
        bool,
        _option(
            "Hardware", "Shard each table over its replicas too, to save memory.", "--fully-sharded"
        ),
    ] = False,
    compile: Annotated[
        bool,
        _option("Hardware", "Compile the dense layers. That pays in long runs.", "--compile"),
    ] = False,
    out: Annotated[
        str | None,
        _option("Output", "Keep the run in this folder, or at a URL: s3://...", metavar="DIR"),
    ] = None,
    cache: Annotated[
        Path | None,
        _option("Output", "Keep the parsed rows for later runs and other hosts.", metavar="DIR"),
    ] = None,
    resume: Annotated[
        bool, _option("Output", "Continue the run in --out, with its settings.", "--resume")
    ] = False,
    checkpoint_every: Annotated[
        int | None,
        _option("Output", "Steps between checkpoints.", default="a fifth of the run", min=1),
    ] = None,
    as_json: Annotated[bool, _option("Output", "Print one JSON object.", "--json")] = False,
) -> None:
    """Train a DLRM on a click log, and test it on rows that were held out or on other files."""
    given = {
        "files": files or None,
        "test_files": test or None,
        "from_run": from_run,
        "labels": label or None,
        "weight": weight,
        "group": group,
        "dense": dense or None,
        "categorical": categorical or None,
        "multi_hot": multi_hot or None,
        "time": time or None,
        "share": share or None,
        "ignore": ignore or None,
        "keep_case": keep_case,
        "allow_rounded_ids": allow_rounded_ids or None,
        "day_first": day_first,
        "split": split and split.value,
        "test_fraction": test_fraction,
        "epochs": epochs,
        "batch_size": batch_size,
        "accumulate": accumulate,
        "learning_rate": learning_rate,
        "embedding_learning_rate": embedding_learning_rate,
        "embedding_dim": embedding_dim,
        "hash_ids": hash_ids or kernel is Kernel.fbgemm or None,
        "table_rows": table_rows,
        "seed": seed,
    }
    with one_line_errors():
        given |= text_options(header, delimiter, decimal, encoding, quotes)
        given = {name: value for name, value in given.items() if value is not None}
        _check_values(given)
        require_local(cache, "--cache")
        if test and not (files or resume):
            raise UserError("--test needs FILE too, the rows to train on")
        if out is None and (resume or checkpoint_every):
            raise UserError(f"{'--resume' if resume else '--checkpoint-every'} needs --out DIR")

        from recsys_tools.train.launch import launch
        from recsys_tools.train.settings import Execution, Request

        execution = Execution(
            device.value,
            kernel.value,
            ranks,
            sharding_group_size,
            fully_sharded,
            checkpoint_every,
            compile,
        )
        execution.check_accumulate(accumulate or 1)
        result = launch(Request(given, out, resume, cache), execution)
    if result is not None:
        print(json.dumps(result) if as_json else _summary(result))
        _warn_of_full_tables(result["tables"], result["hashed_ids"])


def _warn_of_full_tables(tables: dict[str, dict[str, float]], are_hashed: bool) -> None:
    problem, most = "are full, so the least recently used ids have lost their rows", 0.999
    if are_hashed:
        problem, most = "have fewer than two rows for each id, so many ids share one", 0.5
    if full := [name for name, table in tables.items() if table["ids"] > most * table["rows"]]:
        say(
            f"warning: {len(full):,} table(s), such as {quoted(full[0])}, {problem}; "
            "raise --table-rows"
        )


class TrainCommand(TyperCommand):
    """Lets `--test` take several files, as the shell expands `--test day_2/*`.

    Click gives an option one value, and would add the others to the files to train on.
    """

    # The context is click's or typer's own, depending on typer's version.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Make each file right after `--test` a `--test` of its own. Refuse an ambiguous order."""
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        takes_value = {name for option in options if not option.is_flag for name in option.opts}
        # The positions in `args` of the files that come:
        training: list[int] = []  # before any --test, or after "--";
        after_test: list[int] = []  # right after the value of a --test;
        later: list[int] = []  # after a --test and then another option.
        files, words = training, enumerate(args)
        for index, word in words:
            if word == "--":
                training += [index for index, _ in words]
            elif word == "-" or not word.startswith("-"):
                files.append(index)
            else:
                if word.partition("=")[0] == "--test":
                    files = after_test
                elif files is after_test:
                    files = later
                if word in takes_value:
                    next(words, None)
        if training:
            ambiguous = later
            args = [
                f"--test={word}" if index in after_test else word for index, word in enumerate(args)
            ]
        else:  # `--test FILE` may come first if only one reading leaves files to train on.
            ambiguous = after_test if len(after_test + later) > 1 else []
        if ambiguous:
            ctx.fail(
                f"is {quoted(args[ambiguous[0]])} to train on or to test on? Name the files to "
                "train on first, and those to test on right after --test"
            )
        return super().parse_args(ctx, args)


def text_options(
    header: bool | None,
    delimiter: str | None,
    decimal: str | None,
    encoding: str | None,
    quotes: bool | None,
) -> dict[str, Any]:
    """Check the values of the flags of the same names, and return them as `TextOptions` fields."""
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter or "", delimiter)
    if delimiter is not None and not re.fullmatch('[^\0\r\n"\ud800-\udfff]{1,8}', delimiter):
        raise UserError(
            f"--delimiter takes 'tab', 'space' or up to 8 characters, not {quoted(delimiter)}"
        )
    if decimal not in (None, ".", ","):
        raise UserError(f"--decimal takes '.' or ',', not {quoted(decimal)}")
    if encoding is not None:
        try:
            "".encode(encoding)
            codecs.getincrementaldecoder(encoding)
        except (LookupError, ValueError):
            raise UserError(f"--encoding: {quoted(encoding)} is not a text encoding") from None
    return {
        "header": header,
        "delimiter": delimiter,
        "decimal": decimal,
        "encoding": encoding,
        "quotes": quotes,
    }


def _check_values(given: dict[str, Any]) -> None:
    if "test_files" in given and given.keys() & {"split", "test_fraction"}:
        raise UserError(
            "with --test all rows are trained on; leave out --split and --test-fraction"
        )
    if not 0 < given.get("test_fraction", 0.5) < 1:
        raise UserError("--test-fraction must lie between 0 and 1, such as 0.2")
    for name in ("learning_rate", "embedding_learning_rate"):
        if not 0 <= given.get(name, 0) < math.inf:
            raise UserError(f"--{name.replace('_', '-')} must be a finite number, 0 or more")
    if given.get("batch_size", 1) * given.get("accumulate", 1) > _MAX_STEP_ROWS:
        raise UserError(f"--batch-size times --accumulate must be at most {_MAX_STEP_ROWS:,}")
    if given.get("embedding_dim", 4) % 4:
        raise UserError("--embedding-dim must be a multiple of 4, as FBGEMM's tables are")


def score_lines(scores: dict[str, Any]) -> list[str]:
    """Return the lines of a summary that show the test `scores`, with a column for each label."""
    names = {
        "auc": "AUC",
        "log_loss": "Log loss",
        "normalized_entropy": "Normalised entropy",
        "calibration": "Calibration",
        "group_auc": "AUC by group",
        "group_ndcg": "NDCG@10 by group",
    }
    by_label = scores.get("labels", {"": scores})
    rows = {"Label": [printable(label)[:80] for label in by_label]} if len(by_label) > 1 else {}
    for key in (key for key in names if key in scores):
        values = (own[key] for own in by_label.values())
        rows[names[key]] = ["none" if value is None else f"{value:.4f}" for value in values]
    width = max(len(cell) for cells in rows.values() for cell in cells)
    lines = (
        f"{name:<19} {'  '.join(cell.ljust(width) for cell in cells)}"
        for name, cells in rows.items()
    )
    return [line.rstrip() for line in lines]


def _summary(result: dict[str, Any]) -> str:
    ranks = f"{result['ranks']} rank{'s' * (result['ranks'] > 1)}"
    facts = {
        "Samples per second": f"{result['samples_per_second']:,.0f}",
        "Rows": f"{result['train_rows']:,} trained on, {result['test_rows']:,} tested on",
        "Ran on": f"{result['device']}, {result['kernel']} kernel, {ranks}",
    }
    lines = [*score_lines(result), *(f"{name:<19} {value}" for name, value in facts.items())]
    if result["tables"]:
        lines.append("Tables")
    for column, table in result["tables"].items():
        ids = f"{'about ' * result['hashed_ids']}{table['ids']:,} ids"
        use = f"{table['full']:6.1%} of {table['rows']:,} rows in use, by {ids}"
        lines.append(f"  {printable(column)[:80]:<16} {use}")
    return "\n".join(lines)
