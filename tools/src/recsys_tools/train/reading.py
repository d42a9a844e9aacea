"""Reading a command's files into a spool, with notes on what was found."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from recsys_tools.data import generated
from recsys_tools.data.cache import Cache
from recsys_tools.data.chunk import Note, TextOptions
from recsys_tools.data.encoded import Encoded
from recsys_tools.data.encoder import Encoder
from recsys_tools.data.folders import list_files
from recsys_tools.data.names import listed
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import Source, no_rows
from recsys_tools.data.spool import Spool, temporary_file
from recsys_tools.progress import Progress
from recsys_tools.train.hosts import ALONE, Hosts, encode_together

# A longer reading stops for a moment to start torch, so that a broken stack is found early.
_SECONDS_BEFORE_STACK_CHECK = 30


class Input(NamedTuple):
    spool: Spool
    extent: str  # Its first and last row, for messages about it as a whole.
    seconds: float


def find_sources(files: Sequence[str], options: TextOptions, note: Note) -> list[Source]:
    if not files:
        note("No FILE given: training on a generated click log")
        return [Source(generated.NAME, None)]
    return [Source(path, options) for path in list_files(files, note)]


@contextlib.contextmanager
def read_sources(
    sources: list[Source],
    schema: Schema,
    note: Note,
    *,
    labelled: bool = True,
    cache: Path | None = None,
    hosts: Hosts = ALONE,
    check_stack: Callable[[], object] = lambda: None,
) -> Iterator[Input]:
    names = [schema.columns]
    if not labelled:
        names.append([name for name in schema.columns if name != schema.label.column])
    encoding = repr((replace(schema, ignored={}, binned=[]), sources[0].options, labelled))
    with temporary_file() as temporary:
        kept = Cache(cache, encoding) if cache else None
        encoder = Encoder(schema, names, temporary, kept, labelled)
        with Progress("Reading", "rows", shown=hosts.index == 0) as progress:

            def report(rows: int) -> None:
                progress.update(rows)
                if progress.seconds > _SECONDS_BEFORE_STACK_CHECK:
                    check_stack()

            files = encode_together(hosts, sources, encoder, encoding, report)
        named = [(source.name, file) for source, file in zip(sources, files, strict=True)]
        if not (filled := [(name, file) for name, file in named if file.segments]):
            raise no_rows(sources)
        _note_findings(named, note)
        spool = Spool(schema.widths, [(file.path, file.segments) for file in files])
        if cache:
            found = sum(file.is_cached for file in files)
            note(f"{cache}: found the rows of {found:,} of {len(files):,} file(s) in the cache")
        if progress.seconds > 2:
            note(f"Read {spool.rows:,} rows in {progress.seconds:.1f} s")
        (name, first), (last_name, last) = filled[0], filled[-1]
        end = last.last_line if last is first else f"{last_name}: {last.unit} {last.last_line}"
        yield Input(spool, f"{name}: {first.unit} {first.first_line} to {end}", progress.seconds)


def _note_findings(files: list[tuple[str, Encoded]], note: Note) -> None:
    for name, file in files:
        if file.cache_damage:
            note(f"{name}: parsed again, since its cached rows were damaged ({file.cache_damage})")
        for what, (count, line) in file.oddities.found.items():
            note(f"{name}: {what}: {count:,}, the first at {file.unit} {line}")
    if empty := [name for name, file in files if not file.segments]:
        note(f"no rows in {listed(empty, 3, 200)}")
