"""Read a command's files into a spool of encoded rows.

Every host of a job needs all the rows. The hosts split the parsing among them, and then get each
other's rows from a shared cache or over the network.
"""

import contextlib
import functools
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from recsys_tools.data.cache import Cache
from recsys_tools.data.chunks import Note, TextOptions
from recsys_tools.data.encoder import Encoder
from recsys_tools.data.folders import list_files
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import GENERATED_LOG, Source, columns_of, no_rows_error
from recsys_tools.data.spool import (
    BLOCK_ROWS,
    EncodedFile,
    Segment,
    Spool,
    append,
    append_bytes,
    read_bytes,
    temporary_file,
)
from recsys_tools.errors import UserError, listed
from recsys_tools.progress import Progress

Value = TypeVar("Value")

# A reading that takes longer pauses to start torch, so that a broken stack is found early.
_SECONDS_BEFORE_STACK_CHECK = 30
_FINGERPRINT_BYTES = 1 << 20
_SEGMENTS_PER_EXCHANGE = 4


class AllGather(Protocol):
    """A collective that returns every participant's value, in order."""

    def __call__(self, value: Value, /) -> list[Value]: ...


class _SharedError(UserError):
    """An error that every host is raising already, so it need not be sent to them."""


@dataclass(frozen=True)
class Hosts:
    """The hosts of a job, as seen from the one process on each that reads the files.

    Attributes:
        index: This host's position among them.
        count: Their number.
        all_gather: Connects them.
    """

    index: int
    count: int
    all_gather: AllGather

    def exchange(self, value: Value) -> list[Value]:
        """Return every host's `value`, or raise the first that is a `UserError`. Collective."""
        values = self.all_gather(value)
        for host, received in enumerate(values):
            if isinstance(received, UserError):
                where = f" (on host {host + 1} of {self.count})" if host else ""
                raise _SharedError(f"{received}{where}")
        return values

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every host if the block raises a `UserError` on any. Collective.

        A failed host sends its error in place of its next value, so no other is left waiting.
        """
        try:
            yield
        except _SharedError:
            raise
        except UserError as error:
            self.exchange(error)
        else:
            self.exchange(None)


SINGLE_HOST = Hosts(0, 1, lambda value: [value])


@dataclass(frozen=True)
class ReadOptions:
    """How files are read. None of this changes their rows.

    Attributes:
        cache: The folder of `--cache`, if any.
        hosts: The hosts that share the parsing.
        check_stack: Exits if torch cannot run. It is called repeatedly during a long reading.
    """

    cache: Path | None = None
    hosts: Hosts = SINGLE_HOST
    check_stack: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class EncodedInput:
    """The encoded rows of several files.

    Attributes:
        schema: The schema that encoded them.
        files: Each file that has rows, with its name.
        seconds: How long the reading took.
    """

    schema: Schema
    files: list[tuple[str, EncodedFile]]
    seconds: float

    @functools.cached_property
    def spool(self) -> Spool:
        """All rows, in the order of the files."""
        return Spool(self.schema.widths, [(file.path, file.segments) for _, file in self.files])

    @property
    def line_range(self) -> str:
        """The first and last line, for messages, such as "a.csv: line 2 to b.csv: line 90"."""
        (name, first), (last_name, last) = self.files[0], self.files[-1]
        end = last.last_line if last is first else f"{last_name}: {last.unit} {last.last_line}"
        return f"{name}: {first.unit} {first.first_line} to {end}"

    def checksums(self) -> list[int]:
        """Return a checksum of each file's rows, which does not depend on the file's format."""
        return [replace(self, files=[file]).spool.checksum for file in self.files]

    def narrowed(self, schema: Schema, path: str) -> "EncodedInput":
        """Copy the rows to `path` with only the columns of `schema`, without parsing again."""

        def copy(file: EncodedFile, segment: Segment) -> Segment:
            blocks = np.arange(-(-segment.rows // BLOCK_ROWS))
            rows = Spool(self.schema.widths, [(file.path, [segment])]).read(blocks)
            return append(path, self.schema.narrow(rows, schema))

        files = []
        for name, file in self.files:
            segments = [copy(file, segment) for segment in file.segments]
            files.append((name, replace(file, path=path, segments=segments)))
        return EncodedInput(schema, files, self.seconds)


def find_sources(
    files: Sequence[str], options: TextOptions, note: Note, by_name_only: bool = False
) -> list[Source]:
    """Return a source for each data file, or the generated click log if `files` is empty.

    Args:
        files: Paths of files and folders.
        options: How text files are written.
        note: Receives the names of files that are skipped.
        by_name_only: As for `list_files`.
    """
    if not files:
        note("No FILE given: training on a generated click log")
        return [Source(GENERATED_LOG, None)]
    found = list_files(files, functools.partial(columns_of, options=options), note, by_name_only)
    return [Source(path, options, partition) for path, partition in found]


@contextlib.contextmanager
def read_sources(
    sources: list[Source], schema: Schema, note: Note, options: ReadOptions, labelled: bool = True
) -> Iterator[EncodedInput]:
    """Encode `sources`, and keep their rows until the block ends. Collective over the hosts.

    Args:
        sources: What to read.
        schema: The columns to encode.
        note: Receives each finding for the user.
        options: How to read.
        labelled: If False, as for `recsys predict`, the labels, weights and groups may be absent.

    Raises:
        UserError: A file cannot be read or has a bad cell, or no file has rows.
    """
    headerless_names = [schema.columns]  # The columns that a file without a header may have.
    if not labelled:
        labels = {label.column for label in schema.labels}
        unused = {*schema.targets} - {*schema.inputs}
        headerless_names += [
            [n for n in schema.columns if n not in left] for left in (labels, unused)
        ]
        schema = replace(schema, weight=None, group=None)
        if len(schema.inputs) == 1:
            headerless_names.append(schema.inputs)
        for source in sources:  # Even an empty row gets a score, so that the lines correspond.
            source.options = source.options and replace(source.options, keeps_empty_rows=True)
    encoding_key = repr(
        (replace(schema, ignored={}, binned=[], shared=[]), sources[0].options, labelled)
    )
    with temporary_file() as temporary:
        cache = Cache(options.cache, encoding_key) if options.cache else None
        encoder = Encoder(schema, headerless_names, temporary, cache, labelled)
        with Progress("Reading", "rows", shown=options.hosts.index == 0) as progress:

            def report(rows: int) -> None:
                progress.update(rows)
                if progress.seconds > _SECONDS_BEFORE_STACK_CHECK:
                    options.check_stack()

            files = _encode_on_hosts(options.hosts, sources, encoder, encoding_key, report)
        named = [(source.name, file) for source, file in zip(sources, files, strict=True)]
        if not (with_rows := [(name, file) for name, file in named if file.segments]):
            raise no_rows_error(sources)
        _note_findings(named, note)
        encoded = EncodedInput(schema, with_rows, progress.seconds)
        if options.cache:
            hits = f"{sum(file.is_cached for file in files):,} of {len(files):,}"
            note(f"{options.cache}: found the rows of {hits} file(s) in the cache")
        if progress.seconds > 2:
            note(f"Read {encoded.spool.rows:,} rows in {progress.seconds:.1f} s")
        yield encoded


def _note_findings(files: list[tuple[str, EncodedFile]], note: Note) -> None:
    for name, file in files:
        if file.cache_damage:
            note(f"{name}: parsed again, since its cached rows were damaged ({file.cache_damage})")
        for what, (count, line) in file.oddities.found.items():
            note(f"{name}: {what}: {count:,}, the first at {file.unit} {line}")
    if empty := [name for name, file in files if not file.segments]:
        note(f"no rows in {listed(empty, 3, 200)}")


def _encode_on_hosts(
    hosts: Hosts,
    sources: list[Source],
    encoder: Encoder,
    encoding_key: str,
    report: Callable[[int], None],
) -> list[EncodedFile]:
    """Parse this host's share of `sources`, and return all of them with their rows on this host."""
    # Hosts with different files may still have the same rows, so each then parses its own.
    if hosts.count == 1 or not _have_same_files(hosts, sources, encoder, encoding_key):
        return list(encoder.encode(sources, report))
    owners = _assign_files([source.size or 0 for source in sources], hosts.count)
    own = [source for source, owner in zip(sources, owners, strict=True) if owner == hosts.index]
    results: list[EncodedFile | UserError] = []
    try:
        for file in encoder.encode(own, report):
            results.append(file)
    except UserError as error:
        results.append(error)
    by_host = list(map(iter, hosts.exchange(results)))
    files = []
    for owner in owners:  # In the files' order, so that the first bad file is reported.
        if isinstance(result := next(by_host[owner]), UserError):
            raise _SharedError(result)
        files.append(result)
    if encoder.cache is None:
        return _exchange_segments(hosts, files, owners, encoder.temporary)
    # If the cache is shared, the other hosts' rows are in it by now. If not, this parses them.
    others = [source for source, owner in zip(sources, owners, strict=True) if owner != hosts.index]
    cached = iter(list(encoder.encode(others, report)))
    return [
        file if owner == hosts.index else next(cached)
        for file, owner in zip(files, owners, strict=True)
    ]


def _have_same_files(
    hosts: Hosts, sources: list[Source], encoder: Encoder, encoding_key: str
) -> bool:
    fingerprints = [_fingerprint(source) for source in sources]
    by_host = hosts.exchange((fingerprints, encoding_key, encoder.cache is None))
    return None not in fingerprints and by_host.count(by_host[0]) == hosts.count


def _fingerprint(source: Source) -> tuple[int, ...] | None:
    """Return a file's size and the checksums of its start, middle and end, or None for a pipe."""
    if (size := source.size) is None:
        return None
    with source.naming_os_errors(), open(source.name, "rb", buffering=0) as file:
        starts = (0, size // 2, max(size - _FINGERPRINT_BYTES, 0))
        samples = (os.pread(file.fileno(), _FINGERPRINT_BYTES, start) for start in starts)
        return size, *map(zlib.crc32, samples)


def _assign_files(sizes: list[int], hosts: int) -> list[int]:
    """Return each file's host. Files go, largest first, to the host with the fewest bytes."""
    loads, owners = [0] * hosts, [0] * len(sizes)
    for file in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        owners[file] = loads.index(min(loads))
        loads[owners[file]] += sizes[file]
    return owners


def _exchange_segments(
    hosts: Hosts, files: list[EncodedFile], owners: list[int], path: str
) -> list[EncodedFile]:
    """Send this host's segments to the others, append theirs to `path`, and return local files."""
    copies = [replace(file, path=path, segments=list(file.segments)) for file in files]
    queues: list[list[tuple[EncodedFile, int]]] = [[] for _ in range(hosts.count)]
    for file, owner in zip(copies, owners, strict=True):
        queues[owner] += [(file, index) for index in range(len(file.segments))]
    for first in range(0, max(map(len, queues)), _SEGMENTS_PER_EXCHANGE):
        by_host = [queue[first : first + _SEGMENTS_PER_EXCHANGE] for queue in queues]
        sent = [read_bytes(path, file.segments[index]) for file, index in by_host[hosts.index]]
        for host, received in enumerate(hosts.exchange(sent)):
            for (file, index), data in zip(by_host[host], received, strict=True):
                if host != hosts.index:
                    start = append_bytes(path, data)
                    file.segments[index] = file.segments[index]._replace(start=start)
    return copies
