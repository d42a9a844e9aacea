"""Stores a release's samples in a new folder here, and its documented names in `names.json`.

Run it on the floor stack:

    python -m tools.tests.released.store FOLDER_NAME

Never make a folder anew: it stands for the files that users keep.
"""

import json
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

from recsys_monitoring import JsonLinesSink
from recsys_tools.ranks import run_ranks
from testkit import ROOT

from . import checkpoint, job_state
from .compare import assert_holds
from .names import documented, list_names, store_names
from .pickles import EVENTS, SAMPLES, working_in
from .runs import write_runs


def store(release):
    release.mkdir()
    store_names(documented(list_names(inherited=False), ROOT))
    with tempfile.TemporaryDirectory() as folder, working_in(folder):
        write_samples()
        with tarfile.open(release / "samples.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=without_owner)


def without_owner(file):
    return file.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_samples():
    """Into the working directory: a checkpoint records its path, which must name no machine."""
    Path("pickles").mkdir()
    for name, sample in SAMPLES.items():
        original = in_an_empty_folder(sample.make)
        Path(f"pickles/{name}.pickle").write_bytes(pickle.dumps(original))
        values = in_an_empty_folder(sample.use, original)
        if sample.reference is not None:
            assert_holds(values, sample.use(sample.reference()))
        Path(f"pickles/{name}.json").write_text(json.dumps(values))
    losses, _ = run_ranks(checkpoint.save_and_go_on, 2, "checkpoint")
    Path("checkpoint_losses.json").write_text(json.dumps(losses))
    jobs = {
        "manager": run_ranks(job_state.manage_and_go_on, 2, "manager"),
        "notes": run_ranks(job_state.save_notes_and_go_on, 2, "notes"),
    }
    Path("jobs.json").write_text(json.dumps(jobs))
    Path("scores.json").write_text(json.dumps(write_runs()))
    for event in EVENTS:
        JsonLinesSink("events.jsonl")(event)


def in_an_empty_folder(function, *arguments):
    with tempfile.TemporaryDirectory() as folder, working_in(folder):
        return function(*arguments)


if __name__ == "__main__":
    store(Path(__file__).with_name(sys.argv[1]))
