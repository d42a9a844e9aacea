"""Parsing and encoding the sources on every core, with a result that does not depend on how many.

Small files are read side by side, each by one process. A large one is cut into pieces, each read as
if it began its file. A piece that fails, or that turns out to begin inside quotes, is read again in
its turn, when its line numbers are known.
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
from recsys_tools.data.chunks import Cursor, Piece, name_key
from recsys_tools.data.schema import Schema
from recsys_tools.data.sources import Names, Source
from recsys_tools.data.spool import EncodedFile
from recsys_tools.data.text import closing_totals
from recsys_tools.errors import UserError

# Less than this does not repay a process, even if it is compressed.
_BYTES_PER_WORKER = 1 << 20
_SECONDS_BETWEEN_REPORTS = 0.25
# Shared with the workers, which are forked. It only feeds the progress display, so it has no lock.
_rows_done = multiprocessing.RawValue("q")


@dataclass(frozen=True)
class _Help:
    """The processes that a large file's pieces go to."""

    pool: Executor | None = None
    count: int = 1
    stopped: threading.Event | None = None


@dataclass(frozen=True)
class Encoder:
    schema: Schema
    known_names: Names
    temporary: str  # The file for rows that are not cached.
    cache: Cache | None = None
    labelled: bool = True

    def encode(
        self, sources: Sequence[Source], report: Callable[[int], None] = lambda rows: None
    ) -> Iterator[EncodedFile]:
        """Each source in turn, or its first fault. `report` hears how many rows are done."""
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
            # A file within a worker's even share is read whole by one, decompression included.
            is_small = [size is not None and count * size <= total for size in sizes]
            large = max(min(is_small.count(False), count), 1)
            help_ = _Help(pool, -(-max(count, 1) // large), stopped)
            files = [
                pool.submit(self._file, source, _Help())
                if pool and small
                else threads.submit(self._file, source, help_)
                for source, small in zip(sources, is_small, strict=True)
            ]
            for file in files:
                while not wait([file], _SECONDS_BETWEEN_REPORTS).done:
                    report(_rows_done.value)
                report(_rows_done.value)
                yield file.result()

    def _file(self, source: Source, help_: _Help) -> EncodedFile:
        with source.naming_os_errors():
            if self.cache is None or source.size is None:
                return self._parse(source, help_, self.temporary)
            parse = functools.partial(self._parse, source, help_)
            keys = set(map(name_key, [self.schema.label.column, *self.schema.inputs]))
            partition = {k: v for k, v in source.partition.items() if name_key(k) in keys}
            return self.cache.find_or_make(source.name, partition, parse, help_.count)

    def _parse(self, source: Source, help_: _Help, path: str) -> EncodedFile:
        def start(piece: Piece) -> Future[tuple[EncodedFile, Cursor]] | None:
            if help_.pool is None:
                return None
            return workers.submit_through_file(help_.pool, self._piece, piece, Cursor(), path)

        pieces = source.pieces(self.known_names, 2 * help_.count)
        depth = 2 * help_.count if help_.pool else 0
        whole, line, unfinished = EncodedFile(path), 1, b""
        for piece, guess in workers.started_ahead(start, pieces, depth):
            if help_.stopped and help_.stopped.is_set():
                raise UserError(f"{source.name}: reading was stopped")
            if guess is None or unfinished or isinstance(guess.exception(), UserError):
                (part, after), before = self._piece(piece, Cursor(line, unfinished), path), 0
            else:
                (part, after), before = guess.result(), line - 1
            whole.extend(part, before)
            line, unfinished = after.line + before, after.unfinished
        if whole.cannot_end:
            raise UserError(f"{source.name}: line {whole.last_line}: {whole.cannot_end}")
        return whole

    def _piece(self, piece: Piece, cursor: Cursor, path: str) -> tuple[EncodedFile, Cursor]:
        encoded = EncodedFile(path, oddities=cursor.oddities)
        for chunk in piece.chunks(cursor):
            rows = self.schema.encode(chunk, cursor.oddities, self.labelled)
            first, last = int(chunk.positions[0]), int(chunk.positions[-1])
            part = EncodedFile(path, [spool.append(path, rows)], unit=chunk.unit)
            part.first_line, part.last_line, part.cannot_end = first, last, closing_totals(chunk)
            encoded.extend(part)
            _rows_done.value += len(rows)
        return encoded, cursor
