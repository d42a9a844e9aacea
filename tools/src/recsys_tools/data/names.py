"""Column names, matched without regard to letter case, spaces or punctuation."""

import re
import unicodedata
from collections.abc import Collection, Sequence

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


def _letters_and_signs(name: str) -> str:
    return _letters(name) + _signs(name)


def _signs(name: str) -> str:
    """Those that may be all that tells two columns apart, as in `price_$` and `price_€`."""
    return "".join(c for c in name if c in "%#" or unicodedata.category(c) in ("Sc", "Sm"))


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts `day_2` before `day_10`."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def find_name(names: Sequence[str], wanted: str) -> str | None:
    """The one name that `wanted` stands for; an exact spelling wins over a loose one."""
    for simplify in (str.strip, str.casefold, _letters_and_signs, _letters, name_key):
        key = simplify(wanted)
        matches = [name for name in names if simplify(name) == key]
        if key and len(matches) == 1:
            return matches[0]
    return None


def match_column(names: Sequence[str], wanted: str, siblings: Collection[str]) -> str | None:
    """Which of a file's `names` is the column that another file has as `wanted`, among `siblings`.

    It is never a namesake: one that a sibling matches as well, or that has another unit.
    """
    found = wanted if wanted in names else find_name(names, wanted)
    if found is None or found == wanted:
        return found
    signs = _signs(found), _signs(wanted)
    is_other_unit = signs[0] != signs[1] and (all(signs) or "%" in "".join(signs))
    is_mutual = find_name(list({*siblings, wanted}), found) == wanted
    return found if is_mutual and not is_other_unit else None


def listed(names: Sequence[str], limit: int = 12, width: int = 40) -> str:
    shown = ", ".join(name[:width] + "..." * (len(name) > width) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
