"""Everything before the ranks start: read the files, check them, and open the run folder."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from recsys_tools.data.chunks import Note, TextOptions
from recsys_tools.data.features import fit_features
from recsys_tools.data.order import Split
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, say
from recsys_tools.locations import absolute, locate
from recsys_tools.train import lineage
from recsys_tools.train.dataset import read_dataset
from recsys_tools.train.hosts import ALONE, Hosts
from recsys_tools.train.record import RunRecord
from recsys_tools.train.run_folder import RunFolder
from recsys_tools.train.settings import Request, Settings, option_of

# One pass over a small file still needs some hundreds of steps to learn from it.
_WANTED_STEPS = 500


@dataclass(frozen=True)
class Job:
    """What each rank needs."""

    record: RunRecord
    train: Split
    test: Split
    folder: RunFolder | None
    resumes: bool
    reading_seconds: float


@contextlib.contextmanager
def prepare_job(
    request: Request, hosts: Hosts = ALONE, check_stack: Callable[[], object] = lambda: None
) -> Iterator[Job]:
    """One process on each host calls it. Only the first host's speaks and writes.

    `check_stack` exits if torch cannot run. It is slow, so it waits for the input, up to a point.
    """
    with contextlib.ExitStack() as stack:
        with hosts.failing_together():
            job = _prepare(request, hosts, check_stack, stack)
        yield job


def _prepare(
    request: Request, hosts: Hosts, check_stack: Callable[[], object], stack: contextlib.ExitStack
) -> Job:
    out, leader = request.out, hosts.index == 0
    note: Note = say if leader else lambda text: None
    folder = None if out is None else RunFolder(locate(out))
    saved = earlier = parent = None
    if folder and request.resume and folder.has_run():
        if leader:
            stack.enter_context(folder.locked())
        saved = folder.read_record()
        settings = _resumed_settings(saved, request, folder)
        if "from_run" in request.given:
            _require_same_parent(saved, settings)
    elif request.resume and "files" not in request.given:
        raise UserError(f"{out} holds no run to resume; name FILE, or leave out --resume")
    else:
        settings = Settings(**request.given)
        if settings.from_run is not None:
            earlier, parent = lineage.open_parent(settings.from_run)
            settings = lineage.inherited_settings(earlier, request.given)
        if folder and leader:
            folder.refuse_overwrite()

    options: dict[str, Any] = {"cache": request.cache, "hosts": hosts, "check_stack": check_stack}
    schema, train, test, seconds = stack.enter_context(
        read_dataset(settings, saved, earlier, note, **options)
    )
    if saved is None:
        record = _new_record(settings, schema, train, test)
    elif saved.test_checksum in (None, test.spool.checksum):
        record = replace(saved, settings=settings)
    else:
        raise UserError(
            "the rows of --test are not those that the run started with; give it the same ones, "
            f"and test on others with `recsys evaluate {out} FILE`"
        )
    if earlier and parent:
        record = lineage.going_on(record, earlier, parent, train, note)
    if folder and leader and saved:
        folder.remove_scratch_folders()
    elif folder and leader:
        stack.enter_context(folder.locked())
        folder.refuse_overwrite()
        folder.write_record(record)
        try:
            check_stack()
        except SystemExit:
            folder.remove_record()  # Or the mended command would find a run in its way.
            raise
    return Job(record, train, test, folder, request.resume, seconds)


def _resumed_settings(saved: RunRecord, request: Request, folder: RunFolder) -> Settings:
    # Files may have moved or been converted; their rows are compared once they are read.
    may_change = ["files", *(field.name for field in fields(TextOptions))]
    may_change += [name for name in ("test_files", "from_run") if getattr(saved.settings, name)]
    for name, value in request.given.items():
        if name not in may_change and value != (before := getattr(saved.settings, name)):
            before = "its default" if before in (None, []) else before
            raise UserError(
                f"the run in {folder.path} has {option_of(name)} set to {before}, "
                f"not {value}; leave the option out to resume, or start a run in another folder"
            )
    if saved.settings.test_files and request.given.keys() & {"split", "test_fraction"}:
        raise UserError(
            f"the run in {folder.path} has --test; leave out --split and --test-fraction"
        )
    earlier: dict[str, Any] = {"quotes": True} if saved.strict_quotes else {}
    return replace(saved.settings, **earlier | request.given)


def _require_same_parent(saved: RunRecord, settings: Settings) -> None:
    """A scheduler repeats the whole command, though the parent may have been deleted since."""
    parent = RunFolder(locate(str(settings.from_run)))
    if parent.has_run() or absolute(parent.path) != saved.settings.from_run:
        lineage.require_parent(replace(saved, settings=settings))


def _new_record(settings: Settings, schema: Schema, train: Split, test: Split) -> RunRecord:
    wanted = train.rows / _WANTED_STEPS / settings.accumulate
    batch_size = min(max(2 ** round(math.log2(wanted)), 32), 4096)
    settings = replace(
        settings,
        files=[os.path.abspath(path) for path in settings.files],
        test_files=[os.path.abspath(path) for path in settings.test_files],
        from_run=settings.from_run and absolute(locate(settings.from_run)),
        batch_size=settings.batch_size or batch_size,
    )
    features = fit_features(train, settings.table_rows)
    tested = test.spool.checksum if settings.test_files else None
    rows = train.spool.rows, train.spool.checksum
    return RunRecord(settings, schema, features, *rows, test_checksum=tested)
