"""Parsing and encoding inputs on every core. The result does not depend on the number of cores.

Small files are read in parallel, each by one process. A large file is cut into pieces, and each
piece is read speculatively, as if it began the file. A piece that fails, or that turns out to begin
inside quotes, is read again in its turn, when its line numbers are known.
"""

import contextlib
import functools
import multiprocessing
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from recsys_tools.data import spool, workers
from recsys_tools.data.cache import Cache
from recsys_tools.data.chunks import Cursor, KnownNames, Piece, name_key
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import Source
from recsys_tools.data.spool import EncodedFile
from recsys_tools.data.text import totals_row_error
from recsys_tools.errors import UserError

# A process is not worth starting for fewer bytes, even compressed ones.
_BYTES_PER_WORKER = 1 << 20
_SECONDS_BETWEEN_REPORTS = 0.25
# Shared with the workers, which are forked. It only feeds the progress display, so it has no lock.
_rows_done = multiprocessing.RawValue("q")


@dataclass(frozen=True)
class _Workers:
    """The processes that one file's pieces go to. With no `pool`, the caller reads them itself."""

    pool: Executor | None = None
    count: int = 1  # This file's share of the pool.
    stopped: threading.Event | None = None  # Set when the result is no longer wanted.


@dataclass(frozen=True)
class Encoder:
    """Encodes inputs into files of segments.

    Attributes:
        schema: The columns to encode.
        known_names: The column names for files without a header.
        temporary: The path of the file for rows that are not cached.
        cache: Where to look for and keep each file's rows, if anywhere.
        labelled: Whether the inputs have the label.
    """

    schema: Schema
    known_names: KnownNames
    temporary: str
    cache: Cache | None = None
    labelled: bool = True

    def encode(
        self, sources: Sequence[Source], report: Callable[[int], None] = lambda rows: None
    ) -> Iterator[EncodedFile]:
        """Yield the result for each of `sources` in order, or raise the first `UserError`.

        `report` is called a few times a second with the number of rows done.
        """
        sizes = [source.size for source in sources]
        is_piped = any(source.is_pipe for source in sources)
        total = sum(filter(None, sizes))
        count = workers.cores() if is_piped else min(workers.cores(), total // _BYTES_PER_WORKER)
        _rows_done.value = 0
        workers.keep_freed_memory()
        with contextlib.ExitStack() as stack:
            threads = ThreadPoolExecutor(max(count, 1))
            stack.callback(threads.shutdown, cancel_futures=True)
            pool = stack.enter_context(workers.processes(count)) if count > 1 else None
            stack.callback((stopped := threading.Event()).set)
            # A file that is within one worker's share of the bytes goes to one worker, which also
            # decompresses it. Each other file gets a thread here, which sends out its pieces.
            is_small = [size is not None and count * size <= total for size in sizes]
            large = max(min(is_small.count(False), count), 1)
            assigned = _Workers(pool, -(-max(count, 1) // large), stopped)
            files = [
                pool.submit(self._encode_file, source, _Workers())
                if pool and small
                else threads.submit(self._encode_file, source, assigned)
                for source, small in zip(sources, is_small, strict=True)
            ]
            for file in files:
                while not wait([file], _SECONDS_BETWEEN_REPORTS).done:
                    report(_rows_done.value)
                report(_rows_done.value)
                yield file.result()

    def _encode_file(self, source: Source, assigned: _Workers) -> EncodedFile:
        with source.naming_os_errors():
            if self.cache is None or source.size is None:
                return self._parse(source, assigned, self.temporary)
            parse = functools.partial(self._parse, source, assigned)
            # Partition keys that the model does not read must not change the cache's key.
            keys = set(map(name_key, [*self.schema.targets, *self.schema.inputs]))
            partition = {k: v for k, v in source.partition.items() if name_key(k) in keys}
            return self.cache.find_or_make(source.name, partition, parse, assigned.count)

    def _parse(self, source: Source, assigned: _Workers, path: str) -> EncodedFile:
        def start(piece: Piece) -> Future[tuple[EncodedFile, Cursor]] | None:
            if assigned.pool is None:
                return None
            return workers.submit_through_file(
                assigned.pool, self._encode_piece, piece, Cursor(), path
            )

        pieces = source.pieces(self.known_names, 2 * assigned.count)
        depth = 2 * assigned.count if assigned.pool else 0
        encoded, line, unfinished = EncodedFile(path), 1, b""
        for piece, speculative in workers.started_ahead(start, pieces, depth):
            if assigned.stopped and assigned.stopped.is_set():
                raise UserError(f"{source.name}: reading was stopped")
            if speculative is None or unfinished or isinstance(speculative.exception(), UserError):
                part, after = self._encode_piece(piece, Cursor(line, unfinished), path)
                before = 0
            else:
                part, after = speculative.result()
                before = line - 1  # It counted its lines from 1.
            encoded.extend(part, before)
            line, unfinished = after.line + before, after.unfinished
        if encoded.cannot_end:
            raise UserError(f"{source.name}: line {encoded.last_line}: {encoded.cannot_end}")
        return encoded

    def _encode_piece(self, piece: Piece, cursor: Cursor, path: str) -> tuple[EncodedFile, Cursor]:
        encoded = EncodedFile(path, oddities=cursor.oddities)
        for chunk in piece.chunks(cursor):
            rows = self.schema.encode(chunk, cursor.oddities, self.labelled)
            part = EncodedFile(
                path,
                [spool.append(path, rows)],
                unit=chunk.unit,
                first_line=int(chunk.positions[0]),
                last_line=int(chunk.positions[-1]),
                cannot_end=totals_row_error(chunk),
            )
            encoded.extend(part)
            _rows_done.value += len(rows)
        return encoded, cursor
