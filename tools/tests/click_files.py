"""Small click logs for the tests of the readers and the trainer."""

import math
import random

import pyarrow as pa

from recsys_tools.data import spool
from recsys_tools.train.job import prepare_job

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


def read(*files, **settings):
    """The schema, and every row as the model gets it: label, numbers and hashed ids."""
    with prepare_job({"files": list(map(str, files)), **settings}) as job:
        with job.train.spool.open() as file:
            table = pa.Table.from_batches(map(file.get_batch, range(file.num_record_batches)))
        rows = table.to_pylist()
        for row in rows:
            row["dense"] = [None if math.isnan(x) else x for x in row.get("dense", [])]
        return job.recipe.schema, rows


def numbered_spool(count):
    """A spool whose one id is each row's number."""
    numbers = pa.FixedSizeListArray.from_arrays(pa.array(range(count), pa.uint32()), 1)
    return spool.write_spool([pa.record_batch({"label": [False] * count, "ids": numbers})])
