"""Small click logs for the tests of the readers and the trainer."""

import contextlib
import itertools
import math
import random

import numpy as np

from recsys_tools.data import spool
from recsys_tools.data.spool import Rows
from recsys_tools.train.job import prepare_job
from recsys_tools.train.settings import Request

HEADER = ["click", "price", "views", "user_id", "city", "tags"]
CITIES = ["oslo", "lima", "são paulo", "kyiv", "pune"]


def click_rows(count=300, seed=0):
    """Rows of text cells, in which the user and the price decide most clicks."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        user, price = rng.randrange(1, 41), rng.uniform(1, 90)
        logit = (2 if user % 2 else -2) - (price - 45) / 30
        click = rng.random() < 1 / (1 + math.exp(-logit))
        views = "" if rng.random() < 0.1 else str(rng.randrange(3000))
        tags = "|".join(rng.sample(["red", "new", "sale", "big"], rng.randrange(4)))
        rows.append([str(int(click)), f"{price:.2f}", views, str(user), rng.choice(CITIES), tags])
    return rows


def criteo_rows(count=200, seed=0):
    rng = random.Random(seed)

    def sometimes(cell):
        return cell if rng.random() < 0.8 else ""

    return [
        [str(int(rng.random() < 0.3))]
        + [sometimes(str(rng.randrange(-2, 5000))) for _ in range(13)]
        + [sometimes(f"{rng.randrange(50) * 0x3A5B7C1:08x}") for _ in range(26)]
        for _ in range(count)
    ]


def as_text(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def read(*files, cache=None, label=None, **settings):
    """The schema, and every row as the model gets it: label, numbers and hashed ids."""
    settings |= {"labels": [label]} if label else {}
    with prepare_job(Request({"files": list(map(str, files)), **settings}, cache=cache)) as job:
        whole = job.train.spool
        rows = whole.read(np.arange(len(whole.block_edges()) - 1))
    columns = {
        "label": (rows.labels == 1).tolist(),
        "dense": np.where(np.isnan(rows.dense), None, rows.dense).tolist(),
        "ids": rows.ids.tolist(),
    }
    columns |= {"times": rows.times.tolist()} if rows.widths.times else {}
    for bag in range(rows.widths.bags):
        items = iter(rows.bag(bag).tolist())
        columns[f"bag{bag}"] = [list(itertools.islice(items, n)) for n in rows.lengths[:, bag]]
    by_row = zip(*columns.values(), strict=True)
    return job.record.schema, [dict(zip(columns, row, strict=True)) for row in by_row]


@contextlib.contextmanager
def numbered_spool(count, segment_rows=700):
    """A spool whose one id is each row's number, with a bag of up to two more of it."""
    with spool.temporary_file() as path:
        segments = []
        for first in range(0, count, segment_rows):
            numbers = np.arange(first, min(first + segment_rows, count))
            bag = numbers % 3, numbers.repeat(numbers % 3)
            rows = Rows.of(numbers % 2, np.empty((0, len(numbers)), "f4"), numbers[None], [bag])
            segments.append(spool.append(path, rows))
        yield spool.Spool(rows.widths, [(path, segments)])
