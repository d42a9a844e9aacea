"""A made-up file in the shape of Criteo's click logs."""

from pathlib import Path

import numpy as np

_DISTINCT_ROWS = 20_000
_NUMBERS, _IDS = 13, 26


def write_log(path: Path, rows: int) -> None:
    """Write rows of a label, counts and power-law hexadecimal ids, some missing. Rows repeat."""
    random, count = np.random.default_rng(0), min(rows, _DISTINCT_ROWS)
    numbers = random.lognormal(np.linspace(0, 5, _NUMBERS), 1.5, (count, _NUMBERS)).astype(int)
    ranks = random.zipf(np.linspace(1.1, 2, _IDS), (count, _IDS)) % 2**24
    labels = random.random(count) < 0.1 + 0.3 * (ranks[:, -1] % 2) * (numbers[:, 0] > 0)
    ids = np.char.mod("%08x", (ranks * 2_654_435_761 + np.arange(_IDS)) % 2**32)
    cells = np.hstack([numbers.astype(str), ids])
    cells[random.random(cells.shape) < 0.12] = ""
    lines = [
        "\t".join([str(int(label)), *row]).encode() + b"\n"
        for label, row in zip(labels, cells.tolist(), strict=True)
    ]
    whole = b"".join(lines)
    with open(path, "wb") as file:
        file.writelines([whole] * (rows // count) + lines[: rows % count])
