"""Everything before the ranks start: read the files, check them, and open the run folder."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from recsys_tools.data.chunk import Note, TextOptions
from recsys_tools.data.features import fit_features
from recsys_tools.data.guess import guess_schema
from recsys_tools.data.leaks import telling_columns
from recsys_tools.data.names import listed
from recsys_tools.data.order import Part
from recsys_tools.data.roles import CATEGORICAL, DENSE, IGNORE, MULTI_HOT
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import Source, take_sample
from recsys_tools.errors import UserError, quoted, say
from recsys_tools.train import lineage, splits
from recsys_tools.train.hosts import ALONE, Hosts
from recsys_tools.train.reading import Input, find_sources, read_sources
from recsys_tools.train.run_folder import Recipe, RunFolder
from recsys_tools.train.settings import Request, Settings, option_of

# One pass over a small file still needs some hundreds of steps to learn from it.
_WANTED_STEPS = 500


@dataclass(frozen=True)
class Job:
    """What each rank needs."""

    recipe: Recipe
    train: Part
    test: Part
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
    folder = RunFolder(out) if out else None
    saved = earlier = parent = None
    if folder and request.resume and folder.has_run():
        if leader:
            stack.enter_context(folder.locked())
        saved = folder.read_recipe()
        settings = _resumed_settings(saved, request, folder)
    elif request.resume and "files" not in request.given:
        raise UserError(f"{out} holds no run to resume; name FILE, or leave out --resume")
    else:
        settings = Settings(**request.given)
        if settings.from_run is not None:
            earlier, parent = lineage.open_parent(settings.from_run)
            settings = lineage.inherited_settings(earlier.settings, request.given)
        if folder and leader:
            folder.refuse_overwrite()

    def read_rows(sources: list[Source]) -> Input:
        options: dict[str, Any] = {
            "cache": request.cache,
            "hosts": hosts,
            "check_stack": check_stack,
        }
        return stack.enter_context(read_sources(sources, schema, note, **options))

    sources = find_sources(settings.files, settings.text_options, note)
    tested: list[Source] = []
    if settings.test_files:
        tested = find_sources(settings.test_files, settings.text_options, note)
    if known := saved or earlier:
        schema = replace(known.schema, allow_rounded_ids=settings.allow_rounded_ids)
    else:
        schema = new_schema(sources, settings)
    _note_schema(schema, note)
    read = read_rows(sources)
    if saved:
        _require_same_rows(saved, read)
    train, test = splits.parts(read, read_rows(tested) if tested else None, settings, schema.label)
    recipe = replace(saved, settings=settings) if saved else _new_recipe(settings, schema, train)
    _note_parts(train, test, sources, tested, note)
    if earlier and parent:
        recipe = lineage.going_on(recipe, earlier, parent, note)
    for name, auc in telling_columns(train, schema).items() if leader else ():
        note(
            f"warning: {quoted(name)} alone predicts the label, with an AUC of {auc:.3f}. If it is "
            "not known until the label is, the scores mean nothing: leave it out with --ignore"
        )
    if folder and leader and not saved:
        stack.enter_context(folder.locked())
        folder.refuse_overwrite()
        folder.write_recipe(recipe)
        try:
            check_stack()
        except SystemExit:
            folder.remove_recipe()  # Or the mended command would find a run in its way.
            raise
    return Job(recipe, train, test, folder, request.resume, read.seconds)


def new_schema(sources: list[Source], settings: Settings) -> Schema:
    flags = {
        DENSE: settings.dense,
        CATEGORICAL: settings.categorical,
        MULTI_HOT: settings.multi_hot,
        IGNORE: settings.ignore,
    }
    schema = guess_schema(take_sample(sources), settings.label, flags)
    return replace(
        schema, keep_case=settings.keep_case, allow_rounded_ids=settings.allow_rounded_ids
    )


def _note_schema(schema: Schema, note: Note) -> None:
    ignored = [f"{name} ({reason})" for name, reason in schema.ignored.items()]
    roles = {
        "label": [str(schema.label)],
        "dense": schema.dense,
        "categorical": schema.categorical,
        "multi-hot": schema.multi_hot,
        "ignored": ignored,
    }
    note("Columns (change with --label, --dense, --categorical, --multi-hot, --ignore):")
    for role, names in roles.items():
        if names:
            note(f"  {role:<12} {listed(names, 200, 80)}")


def _note_parts(
    train: Part, test: Part, sources: list[Source], tested: list[Source], note: Note
) -> None:
    where = "from --test" if tested else "drawn at random" if test.random_split else "the last ones"
    note(f"{train.rows:,} rows to train on, {test.rows:,} to test on ({where})")
    trained_on = {os.path.realpath(each.name) for each in sources}
    if both := [each.name for each in tested if os.path.realpath(each.name) in trained_on]:
        note(f"warning: it trains on {listed(both, 3, 200)} too, so the scores are too good")


def _resumed_settings(saved: Recipe, request: Request, folder: RunFolder) -> Settings:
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
    # Runs of format 1 took no quote for a stray one.
    earlier: dict[str, Any] = {"quotes": True} if saved.format_version == 1 else {}
    return replace(saved.settings, **earlier | request.given)


def _require_same_rows(saved: Recipe, read: Input) -> None:
    spool = read.spool
    checksum = spool.format_1_checksum() if saved.format_version == 1 else spool.checksum
    if (spool.rows, checksum) != (saved.rows, saved.checksum):
        raise UserError(
            f"{read.extent}: these {spool.rows:,} rows are not the {saved.rows:,} that the run "
            "started on; give it the same data, or start a run in another folder"
        )


def _new_recipe(settings: Settings, schema: Schema, train: Part) -> Recipe:
    wanted = train.rows / _WANTED_STEPS / settings.accumulate
    batch_size = min(max(2 ** round(math.log2(wanted)), 32), 4096)
    settings = replace(
        settings,
        files=[os.path.abspath(path) for path in settings.files],
        test_files=[os.path.abspath(path) for path in settings.test_files],
        from_run=settings.from_run and os.path.abspath(settings.from_run),
        batch_size=settings.batch_size or batch_size,
    )
    features = fit_features(train, settings.table_rows)
    return Recipe(settings, schema, features, train.spool.rows, train.spool.checksum)
