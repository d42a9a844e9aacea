"""What is known of a file, or of a piece of it, once its rows are in a spool's file."""

from dataclasses import dataclass, field, replace
from typing import Any

from recsys_tools.data.chunk import Oddities
from recsys_tools.data.spool import Segment


@dataclass
class Encoded:
    path: str  # of the file that holds the segments
    segments: list[Segment] = field(default_factory=list)
    oddities: Oddities = field(default_factory=Oddities)
    unit: str = "line"
    first_line: int = 0
    last_line: int = 0
    cannot_end: str = ""  # Why its last row must not be the file's last.
    is_cached: bool = False  # Whether it was found in the cache, and not parsed.
    cache_damage: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Encoded":
        segments = [Segment(*each) for each in fields["segments"]]
        return replace(cls(**fields), segments=segments, oddities=Oddities(**fields["oddities"]))

    def extend(self, later: "Encoded", lines_before: int = 0) -> None:
        self.oddities.merge(later.oddities, lines_before)
        if later.segments:
            self.segments += later.segments
            self.first_line = self.first_line or later.first_line + lines_before
            self.unit, self.last_line = later.unit, later.last_line + lines_before
            self.cannot_end = later.cannot_end
