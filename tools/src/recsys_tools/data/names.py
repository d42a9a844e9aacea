"""Column names, matched without regard to letter case, spaces or punctuation."""

import re
import unicodedata
from collections.abc import Sequence

CRITEO_DENSE = [f"I{number}" for number in range(1, 14)]
CRITEO_CATEGORICAL = [f"C{number}" for number in range(1, 27)]

LABEL_NAMES = frozenset(
    {"label", "labels", "target", "y", "click", "clicked", "isclick", "isclicked", "clk"}
    | {"conversion", "converted", "isattributed", "purchased"}
)
_DECLARED_TYPE = re.compile(r":\s*((?:token|float)(?:_seq)?)\s*$", re.IGNORECASE)


def declared_type(name: str) -> str:
    """As in RecBole's `genres:token_seq`, or empty."""
    return found[1].lower() if (found := _DECLARED_TYPE.search(name)) else ""


def name_key(name: str) -> str:
    """The same for `userId`, `USER_ID`, `User id` and `user_id:token`."""
    return _letters(_DECLARED_TYPE.sub("", name))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts `day_2` before `day_10`."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def find_name(names: Sequence[str], wanted: str) -> str | None:
    """The one name that `wanted` stands for; an exact spelling wins over a loose one."""
    for simplify in (str.strip, str.casefold, _letters, name_key):
        key = simplify(wanted)
        matches = [name for name in names if simplify(name) == key]
        if key and len(matches) == 1:
            return matches[0]
    return None


def listed(names: Sequence[str], limit: int = 12, width: int = 40) -> str:
    shown = ", ".join(name[:width] + "..." * (len(name) > width) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
