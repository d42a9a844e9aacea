"""MLPerf DLRMv2's tables and bag lengths. Needs no torch."""

MOST_ROWS = 40_000_000
USUAL_CAP = 10_000_000  # With it the tables take 27 GB, instead of 104 GB.
# fmt: off
ROWS = (
    MOST_ROWS, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, MOST_ROWS, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, MOST_ROWS, MOST_ROWS, MOST_ROWS, 590152, 12973, 108, 36,
)
# fmt: on
BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
WIDTH = 128


def capped_rows(max_rows: int) -> list[int]:
    return [min(rows, max_rows) for rows in ROWS]
