"""An input of any supported kind, as pieces that can be read side by side."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from recsys_tools.data import generated
from recsys_tools.data.chunk import Chunk, Cursor, Piece, TextOptions
from recsys_tools.data.parquet import parquet_pieces
from recsys_tools.data.text import text_pieces
from recsys_tools.errors import UserError

_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 128 << 20

Names = Sequence[Sequence[str]]


@dataclass
class Source:
    """A file or a pipe. With no `options`, it is the generated click log."""

    name: str
    options: TextOptions | None
    _begun: Iterator[Piece] | None = None  # A pipe cannot be opened again after its sample.

    @property
    def size(self) -> int | None:
        """None unless it is an ordinary file."""
        return os.path.getsize(self.name) if self.options and os.path.isfile(self.name) else None

    @property
    def is_pipe(self) -> bool:
        return self.options is not None and self.size is None

    def pieces(self, known_names: Names, wanted: int = 1) -> Iterator[Piece]:
        """A file without a header takes one of `known_names`. `wanted` is a hint."""
        begun, self._begun = self._begun, None
        return begun or self._open(known_names, wanted)

    def first_chunks(self, known_names: Names) -> Iterator[Chunk]:
        pieces, cursor = self.pieces(known_names), Cursor()
        if self.size is None:
            pieces, self._begun = itertools.tee(pieces)
        with self.naming_faults():
            for piece in pieces:
                yield from piece.chunks(cursor)

    @contextlib.contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.name}: {error.strerror or error}") from None

    def _open(self, known_names: Names, wanted: int) -> Iterator[Piece]:
        if self.options is None:
            yield generated.ClickLog()
            return
        with self.naming_faults(), open(self.name, "rb") as file:
            if not re.match(rb"PAR1[\x00-\x1f]", file.peek(5)):
                yield from text_pieces(self.name, file, self.options, known_names)
            elif file.seekable():
                yield from parquet_pieces(self.name, self.options.decimal, wanted)
            else:
                raise UserError(
                    f"{self.name}: Parquet cannot be read from a pipe; give the file's path"
                )


def take_sample(sources: Sequence[Source]) -> list[Chunk]:
    """The first rows. A file without a header takes the first file's column names."""
    sample: list[Chunk] = []
    rows = size = 0
    for source in sources:
        for chunk in source.first_chunks([sample[0].names] if sample else []):
            kept = slice(_SAMPLE_ROWS - rows)
            sample.append(replace(chunk, cells=chunk.cells[kept], positions=chunk.positions[kept]))
            rows, size = rows + len(chunk), size + chunk.cells.nbytes
            if rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES:
                return sample
    if not sample:
        raise no_rows(sources)
    return sample


def no_rows(sources: Sequence[Source]) -> UserError:
    return UserError(f"{sources[0].name}: line 2: the file has column names but no rows")
