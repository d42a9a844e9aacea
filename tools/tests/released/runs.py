"""Run folders of `recsys train`: a finished one, one stopped halfway, and one about to go on."""

import json
import random
import shutil
from pathlib import Path

from ..recsys_command import predict, recsys, train
from .pickles import HERE

_ITEMS = ["a0Bx", "a0BX", "k9Qz", "k9qz", "Zz71", "zZ71"]
_CITIES = ["Oslo", "OSLO", "oslo", "Tromsø", "TROMSØ", "Straße", "STRASSE", "東京", "Ｏｓｌｏ", ""]  # noqa: RUF001
_SMALL = "--embedding-dim", 4, "--table-rows", 64, "--batch-size", 16


def write_runs():
    """Into the working directory. Returns the scores of `day_1.csv` that each run leads to."""
    for day in range(2):
        _write_log(Path(f"day_{day}.csv"), random.Random(day))
    steps = train(f"{HERE}/day_0.csv", "--out", "run", "--checkpoint-every", 8, *_SMALL)["steps"]
    train(f"{HERE}/day_1.csv", "--from", f"{HERE}/run", "--out", "next")
    for run in "run", "next":
        (curves,) = Path(run, "tensorboard").iterdir()
        curves.rename(curves.with_name("events.out.tfevents.0"))  # Its name had the host's.
    _stop(shutil.copytree("run", "halfway"), f"step-*{steps}")
    scores = {run: predict(run, "day_1.csv") for run in ("run", "halfway", "next")}
    _stop("next", "*")
    description = json.loads(recsys("export", "run", "model.pt2").stdout)
    Path("model.pt2").unlink()
    Path("inputs.json").write_text(json.dumps(description))
    return scores


def _stop(run, unwritten):
    Path(run, "results.json").unlink()
    for checkpoint in Path(run, "checkpoints").glob(unwritten):
        shutil.rmtree(checkpoint)


def _write_log(path, rng):
    lines = ["click,price,views,item,city,tags"]
    for _ in range(320):
        item, city, price = rng.choice(_ITEMS), rng.choice(_CITIES), rng.uniform(1, 99)
        chance = 0.2 + 0.3 * (item in _ITEMS[::2]) + 0.4 * (city in _CITIES[:3]) - price / 1000
        views = rng.choice(["", rng.randrange(5000)])
        tags = "|".join(rng.sample(["new", "Sale", "SALE", "rød", "b7Kq"], rng.randrange(4)))
        lines.append(f"{rng.random() < chance:d},{price:.2f},{views},{item},{city},{tags}")
    path.write_text("\n".join(lines) + "\n", "utf-8")
