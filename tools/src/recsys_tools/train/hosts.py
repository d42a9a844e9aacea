"""Splitting the parsing of files among the hosts of a job, each of which needs all the rows."""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from recsys_tools.data import spool
from recsys_tools.data.encoder import Encoder
from recsys_tools.data.sources import Source
from recsys_tools.data.spool import EncodedFile
from recsys_tools.errors import UserError

_COMPARED_BYTES = 1 << 20
_SEGMENTS_AT_ONCE = 4


class _HeardOf(UserError):
    """A fault that every host knows."""


@dataclass(frozen=True)
class Hosts:
    index: int
    count: int
    gather: Callable[[Any], list[Any]]  # Every host calls it, and gets each one's value.

    def exchange(self, value: Any) -> list[Any]:
        values = self.gather(value)
        for host, each in enumerate(values):
            if isinstance(each, UserError):
                raise _HeardOf(f"{each} (on host {host + 1} of {self.count})" if host else each)
        return values

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """A host's fault takes the place of its next exchange, so that no other is left waiting."""
        try:
            yield
        except _HeardOf:
            raise
        except UserError as error:
            self.exchange(error)
        else:
            self.exchange(None)


ALONE = Hosts(0, 1, lambda value: [value])


def encode_together(
    hosts: Hosts,
    sources: list[Source],
    encoder: Encoder,
    encoding: str,
    report: Callable[[int], None],
) -> list[EncodedFile]:
    """Every source, with its rows where this host can read them."""
    if hosts.count == 1 or not _have_the_same_files(hosts, sources, encoder, encoding):
        return list(encoder.encode(sources, report))
    owners = _owners([source.size or 0 for source in sources], hosts.count)
    own = [source for source, owner in zip(sources, owners, strict=True) if owner == hosts.index]
    results: list[EncodedFile | UserError] = []
    try:
        for file in encoder.encode(own, report):
            results.append(file)
    except UserError as error:
        results.append(error)
    by_host = list(map(iter, hosts.exchange(results)))
    files = []
    for owner in owners:  # In the files' order, so that the fault named is the first.
        if isinstance(result := next(by_host[owner]), UserError):
            raise _HeardOf(result)
        files.append(result)
    if encoder.cache is None:
        return _with_copies(hosts, files, owners, encoder.temporary)
    others = [source for source, owner in zip(sources, owners, strict=True) if owner != hosts.index]
    found = iter(list(encoder.encode(others, report)))
    return [
        file if owner == hosts.index else next(found)
        for file, owner in zip(files, owners, strict=True)
    ]


def _have_the_same_files(
    hosts: Hosts, sources: list[Source], encoder: Encoder, encoding: str
) -> bool:
    """If not, they may still have the same rows, which each then parses for itself."""
    prints = [_fingerprint(source) for source in sources]
    everyone = hosts.exchange((prints, encoding, encoder.cache is None))
    return None not in prints and everyone.count(everyone[0]) == hosts.count


def _fingerprint(source: Source) -> tuple[int, ...] | None:
    if (size := source.size) is None:
        return None
    with source.naming_os_errors(), open(source.name, "rb", buffering=0) as file:
        starts = (0, size // 2, max(size - _COMPARED_BYTES, 0))
        return size, *(zlib.crc32(os.pread(file.fileno(), _COMPARED_BYTES, at)) for at in starts)


def _owners(sizes: list[int], hosts: int) -> list[int]:
    """Each file, largest first, goes to the host that has the least so far."""
    loads, owners = [0] * hosts, [0] * len(sizes)
    for file in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        owners[file] = loads.index(min(loads))
        loads[owners[file]] += sizes[file]
    return owners


def _with_copies(
    hosts: Hosts, files: list[EncodedFile], owners: list[int], path: str
) -> list[EncodedFile]:
    """Send this host's segments to the others, and append theirs to `path`."""
    copies = [replace(file, path=path, segments=list(file.segments)) for file in files]
    queues: list[list[tuple[EncodedFile, int]]] = [[] for _ in range(hosts.count)]
    for file, owner in zip(copies, owners, strict=True):
        queues[owner] += [(file, index) for index in range(len(file.segments))]
    for first in range(0, max(map(len, queues)), _SEGMENTS_AT_ONCE):
        turns = [queue[first : first + _SEGMENTS_AT_ONCE] for queue in queues]
        sent = [spool.read_bytes(path, file.segments[index]) for file, index in turns[hosts.index]]
        for host, received in enumerate(hosts.exchange(sent)):
            for (file, index), data in zip(turns[host], received, strict=True):
                if host != hosts.index:
                    start = spool.append_bytes(path, data)
                    file.segments[index] = file.segments[index]._replace(start=start)
    return copies
