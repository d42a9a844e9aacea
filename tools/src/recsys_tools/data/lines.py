"""A text file as blocks of whole UTF-8 lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_tools.data.workers import prefetched
from recsys_tools.errors import UserError

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 8 << 20
_SNIFFED_BYTES = 1024

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
]
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9]1AY&SY", bz2.open),
    "xz": (rb"\xfd7zXZ\0", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd", lambda file: pa.CompressedInputStream(file, "zstd")),
}
_OTHER_FORMATS = [
    (rb"PK\x03\x04", "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV"),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"),
    (rb"PAR1", "compressed Parquet; unpack it first"),
    (rb"(?s).{257}ustar[\0 ]", "a tar archive; unpack it first"),
    (rb'[\s\[]*\{\s*"', "JSON; convert it to CSV or Parquet"),
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"),
    (rb"(?i)\s*<(!doctype|html|\?xml)", "a web page or XML, not a table"),
]


@dataclass(frozen=True)
class Stretch:
    """Whole lines of a plain UTF-8 file, which are read only where they are parsed."""

    path: str
    start: int
    end: int

    def read(self, first_line: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            data = file.read(self.end - self.start)
        if len(data) != self.end - self.start:
            raise UserError(f"{self.path}: line {first_line}: the file shrank while it was read")
        if len(data) <= MAX_LINE_BYTES and data.isascii() and b"\r" not in data:
            return data if data.endswith(b"\n") else data + b"\n"
        text = _decoded(iter([data]), "utf-8")
        return b"".join(_whole_lines(self.path, text, first_line))


def cut_into_blocks(
    path: str, file: io.BufferedReader, encoding: str | None
) -> Generator[bytes | Stretch, None, None]:
    """Blocks of lines that each end in one line feed. The first is never a `Stretch`."""
    start = file.peek(_SNIFFED_BYTES)
    is_plain = not _compression(start) and _detect_encoding(start, encoding)[0] == "utf-8"
    if not (is_plain and file.seekable() and (size := _first_stretch(file))):
        blocks = prefetched(_blocks(file)) if _compression(start) else _blocks(file)
        yield from _whole_lines(path, _text_of(blocks, encoding), 1)
        return
    yield b"".join(_whole_lines(path, _text_of(iter([file.read(size)]), encoding), 1))
    end, file_size = size, os.fstat(file.fileno()).st_size
    while (start_at := end) < file_size:
        file.seek(start_at + BLOCK_BYTES)
        # A stretch that ends inside a line holds more of it than is allowed, and says so.
        rest = file.readline(MAX_LINE_BYTES + 4)
        length = len(rest) if rest.endswith(b"\n") else rest.find(b"\r") + 1 or len(rest)
        end = min(start_at + BLOCK_BYTES + length, file_size)
        yield Stretch(path, start_at, end)


def _first_stretch(file: io.BufferedReader) -> int:
    """Its size, or 0 if the file is no longer, or has no line feeds to be cut at."""
    file.seek(BLOCK_BYTES)
    rest = file.readline(MAX_LINE_BYTES)
    file.seek(0)
    return BLOCK_BYTES + len(rest) if rest.endswith(b"\n") else 0


def _whole_lines(name: str, texts: Iterator[str], line: int) -> Iterator[bytes]:
    rest = b""
    # Not `io.TextIOWrapper`: at a fault it drops the text that tells which line it is on.
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for text in texts:
            data = rest + line_ends.decode(text).encode()
            if len(data) > MAX_LINE_BYTES:
                _refuse_long_lines(name, data, line)
            end = data.rfind(b"\n") + 1
            rest = data[end:]
            if end:
                yield data[:end]
                line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    except _Unreadable as problem:
        line += line_ends.decode(problem.read, final=True).count("\n")
        raise UserError(f"{name}: line {line}: {problem.reason}") from None
    if rest or line_ends.decode("", final=True):
        yield rest + b"\n"


def _refuse_long_lines(name: str, data: bytes, first_line: int) -> None:
    for number, line in enumerate(data.split(b"\n"), first_line):
        if len(line) > MAX_LINE_BYTES:
            limit = MAX_LINE_BYTES >> 20
            raise UserError(f"{name}: line {number}: the line is longer than {limit} MiB")


class _Unreadable(Exception):
    def __init__(self, reason: str, read: str = "") -> None:
        self.reason = reason
        self.read = read  # The good text between the last block and the fault.


def _compression(start: bytes) -> str:
    # pyarrow's own choice goes by the file's name, which may be wrong and which a pipe lacks.
    return next((name for name, (mark, _) in _COMPRESSIONS.items() if re.match(mark, start)), "")


def _blocks(file: io.BufferedReader) -> Iterator[bytes]:
    compression = _compression(file.peek(10))
    stream = _COMPRESSIONS[compression][1](file) if compression else file
    pieces, size = [], 0
    try:
        # Small reads keep what came before a fault, so that its line is known.
        while piece := stream.read1(1 << 18):
            pieces.append(piece)
            if (size := size + len(piece)) >= BLOCK_BYTES:
                yield b"".join(pieces)
                pieces, size = [], 0
    except EOFError:
        reason = f"the {compression} data is truncated here; copy or download the file again"
    except (OSError, zlib.error, lzma.LZMAError) as error:
        reason = f"the {compression} data is damaged" if compression else "cannot read further"
        reason += f" ({error})"
    else:
        reason = ""
    if pieces:
        yield b"".join(pieces)
    if reason:
        raise _Unreadable(reason)


def _text_of(blocks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
    first = next(blocks, b"")
    for pattern, what in _OTHER_FORMATS:
        if re.match(pattern, first[:_SNIFFED_BYTES]):
            raise _Unreadable(f"this is {what}")
    encoding, first = _detect_encoding(first, encoding)
    yield from _decoded(itertools.chain([first], blocks), encoding)


def _decoded(blocks: Iterator[bytes], encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for block in itertools.chain(blocks, [b""]):
            yield decoder.decode(block, final=not block)
    except UnicodeDecodeError as error:
        if b"\0\0" in block[:4096] and encoding == "utf-8":
            raise _Unreadable("this is binary data, not CSV, TSV or Parquet") from None
        raise _Unreadable(
            f"byte 0x{error.object[error.start]:02x} is not {encoding} text; "
            "name the file's encoding, such as --encoding cp1252",
            error.object[: error.start].decode(encoding, "replace"),
        ) from None
    except UnicodeError as error:
        raise _Unreadable(f"this is not {encoding} text ({error})") from None


def _detect_encoding(block: bytes, given: str | None) -> tuple[str, bytes]:
    """The encoding, and the block without its byte-order mark."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if block.startswith(mark):
            return encoding, block[len(mark) :]
    if given:
        return codecs.lookup(given).name, block
    # UTF-16 with no mark: digits and separators have a zero in every other byte.
    start = block[:_SNIFFED_BYTES]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 50:
        return ("utf-16-le" if odd > even else "utf-16-be"), block
    return "utf-8", block
