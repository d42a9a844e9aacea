"""The rows to train on and the rows to test on, each with both classes of the label."""

from recsys_tools.data.labels import Label
from recsys_tools.data.order import Split
from recsys_tools.errors import UserError
from recsys_tools.train.reading import Input
from recsys_tools.train.settings import Settings


def parts(
    read: Input, tested: Input | None, settings: Settings, label: Label
) -> tuple[Split, Split]:
    require_both_classes(read, label, "training")
    if tested:
        require_both_classes(tested, label, "testing")
        return Split(read.spool, False, 0, seed=settings.seed), Split(tested.spool, True, 1)
    train, test = (
        Split(
            read.spool, is_test, settings.test_fraction, settings.split == "random", settings.seed
        )
        for is_test in (False, True)
    )
    for name, part in (("training", train), ("test", test)):
        if not _has_both_classes(part):
            advice = "--split random, " if settings.split == "tail" and part.rows > 1 else ""
            raise UserError(
                f"{read.extent}: the {part.rows:,} {name} row(s) have at most a single class of "
                f"the label {label}; try {advice}another --test-fraction or more rows"
            )
    return train, test


def require_both_classes(read: Input, label: Label, purpose: str) -> None:
    spool = read.spool
    if spool.positives in (0, spool.rows):
        raise UserError(
            f"{read.extent}: the label {label} has a single class: it is "
            f"{int(spool.positives > 0)} in all {spool.rows:,} row(s), and {purpose} needs both 0 "
            "and 1"
        )


def _has_both_classes(part: Split) -> bool:
    seen: set[int] = set()
    for rows in part.sample():
        seen |= {int(rows.labels.min()), int(rows.labels.max())}
        if len(seen) == 2:
            return True
    return False
