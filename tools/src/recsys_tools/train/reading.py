"""Reading a command's files into a spool, with notes on what was found."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recsys_tools.data.cache import Cache
from recsys_tools.data.chunks import Note, TextOptions
from recsys_tools.data.encoder import Encoder
from recsys_tools.data.folders import list_files
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import GENERATED_LOG, Source, columns_of, no_rows_error
from recsys_tools.data.spool import BLOCK_ROWS, EncodedFile, Segment, Spool, append, temporary_file
from recsys_tools.errors import listed
from recsys_tools.progress import Progress
from recsys_tools.train.hosts import ALONE, Hosts, encode_together

# A longer reading stops for a moment to start torch, so that a broken stack is found early.
_SECONDS_BEFORE_STACK_CHECK = 30


@dataclass(frozen=True)
class Input:
    """Encoded files, each of which has rows."""

    schema: Schema
    files: list[tuple[str, EncodedFile]]
    seconds: float

    @functools.cached_property
    def spool(self) -> Spool:
        return Spool(self.schema.widths, [(file.path, file.segments) for _, file in self.files])

    @property
    def extent(self) -> str:
        """Its first and last row, for messages about it as a whole."""
        (name, first), (last_name, last) = self.files[0], self.files[-1]
        end = last.last_line if last is first else f"{last_name}: {last.unit} {last.last_line}"
        return f"{name}: {first.unit} {first.first_line} to {end}"

    def checksums(self) -> list[int]:
        """Of each file's rows, whatever its format."""
        return [replace(self, files=[file]).spool.checksum for file in self.files]

    def narrowed(self, schema: Schema, path: str) -> "Input":
        """The same rows with the fewer columns of `schema`, copied to `path` without parsing."""

        def copy(file: EncodedFile, segment: Segment) -> Segment:
            blocks = np.arange(-(-segment.rows // BLOCK_ROWS))
            rows = Spool(self.schema.widths, [(file.path, [segment])]).read(blocks)
            return append(path, self.schema.narrow(rows, schema))

        files = [
            (name, replace(file, path=path, segments=[copy(file, each) for each in file.segments]))
            for name, file in self.files
        ]
        return Input(schema, files, self.seconds)


def find_sources(
    files: Sequence[str], options: TextOptions, note: Note, by_name_only: bool = False
) -> list[Source]:
    if not files:
        note("No FILE given: training on a generated click log")
        return [Source(GENERATED_LOG, None)]
    found = list_files(files, functools.partial(columns_of, options=options), note, by_name_only)
    return [Source(path, options, partition) for path, partition in found]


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
        names += [schema.inputs] * (len(schema.inputs) == 1)
        for source in sources:  # Each row gets a score, so that their lines stay in step.
            source.options = source.options and replace(source.options, keeps_empty_rows=True)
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
            raise no_rows_error(sources)
        _note_findings(named, note)
        read = Input(schema, filled, progress.seconds)
        if cache:
            found = sum(file.is_cached for file in files)
            note(f"{cache}: found the rows of {found:,} of {len(files):,} file(s) in the cache")
        if progress.seconds > 2:
            note(f"Read {read.spool.rows:,} rows in {progress.seconds:.1f} s")
        yield read


def _note_findings(files: list[tuple[str, EncodedFile]], note: Note) -> None:
    for name, file in files:
        if file.cache_damage:
            note(f"{name}: parsed again, since its cached rows were damaged ({file.cache_damage})")
        for what, (count, line) in file.oddities.found.items():
            note(f"{name}: {what}: {count:,}, the first at {file.unit} {line}")
    if empty := [name for name, file in files if not file.segments]:
        note(f"no rows in {listed(empty, 3, 200)}")
