"""Errors that the user can fix, which are printed as one line, and helpers for such messages."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence


class UserError(Exception):
    """Bad input, bad options or a full disk."""


def quoted(text: object, limit: int = 40) -> str:
    """Return `text` in quotes, cut to `limit` characters."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def listed(names: Sequence[str], limit: int = 12, width: int = 40) -> str:
    """Join `names` for a message: at most `limit` of them, each cut to `width` characters."""
    shown = ", ".join(name[:width] + "..." * (len(name) > width) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def describe(error: BaseException) -> str:
    """Return the cause of `error` in a few words."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return " ".join(str(error).split())[:200] or type(error).__name__


def printable(text: str) -> str:
    """Return `text` with its newlines and other control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Print one line to standard error. Standard output is kept for results."""
    print(printable(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def naming_os_errors(what: str) -> Iterator[None]:
    """Turn an `OSError` into a `UserError` whose message is `what`, followed by the cause."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{what}: {describe(error)}") from None


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Print a `UserError` as one line, with no traceback, and exit with status 1."""
    try:
        yield
    except UserError as error:
        say(f"error: {error}")
        raise SystemExit(1) from None
