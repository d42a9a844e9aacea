"""Reading a text file as blocks of complete UTF-8 lines.

Compression is recognised by content. Lines may end in LF, CRLF or CR, and all become LF.
"""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recsys_tools.data.workers import prefetched
from recsys_tools.errors import UserError

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 8 << 20
_SNIFFED_BYTES = 1024

# Each one's first bytes and reader. pyarrow and fsspec would choose by the file's name, which may
# be wrong and which a pipe lacks.
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[io.BufferedReader], io.BufferedIOBase]]] = {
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
# A digit and a separator in UTF-16. Such text can be valid UTF-8 too, and would be misread.
_UTF_16 = re.compile(rb"[0-9]\0[\t\n\r,;|]\0")


@dataclass(frozen=True)
class ByteRange:
    """Complete lines of an uncompressed UTF-8 file, for a worker process to read by itself."""

    path: str
    start: int
    end: int

    def read(self, first_line: int) -> bytes:
        """Return the lines. `first_line` is the number of the first, for error messages."""
        with open(self.path, "rb") as file:
            file.seek(self.start)
            data = file.read(self.end - self.start)
        if len(data) != self.end - self.start:
            raise UserError(f"{self.path}: line {first_line}: the file shrank while it was read")
        if len(data) <= MAX_LINE_BYTES and data.isascii() and b"\r" not in data:
            return data if data.endswith(b"\n") else data + b"\n"
        text = _decoded([data], "utf-8")
        return b"".join(_complete_lines(self.path, text, first_line))


def line_blocks(
    path: str, file: io.BufferedReader, encoding: str | None
) -> Generator[bytes | ByteRange, None, None]:
    """Yield a file's lines in blocks of about `BLOCK_BYTES`.

    Of a large uncompressed UTF-8 file, only the first block is read here. The others are yielded as
    `ByteRange`s.

    Args:
        path: The file's name.
        file: The open file or pipe, at its start.
        encoding: The encoding that the user named. A byte-order mark overrides it.

    Raises:
        UserError: If the file is not text, or is damaged. The message names the line.
    """
    start = file.peek(_SNIFFED_BYTES)
    compression = _compression(start)
    is_plain = not compression and _encoding(start, encoding) in ("utf-8", "utf-8-sig")
    if not (is_plain and file.seekable() and (size := _first_block_size(file))):
        blocks = _byte_blocks(file, compression)
        blocks = prefetched(blocks) if compression else blocks
        yield from _complete_lines(path, _file_text(blocks, encoding), 1)
        return
    yield b"".join(_complete_lines(path, _file_text(iter([file.read(size)]), encoding), 1))
    end, file_size = size, os.fstat(file.fileno()).st_size
    while (start_at := end) < file_size:
        file.seek(start_at + BLOCK_BYTES)
        # If no line end is found, the range gets more of the line than is allowed, and raises.
        rest = file.readline(MAX_LINE_BYTES + 4)
        length = len(rest) if rest.endswith(b"\n") else rest.find(b"\r") + 1 or len(rest)
        end = min(start_at + BLOCK_BYTES + length, file_size)
        yield ByteRange(path, start_at, end)


def _first_block_size(file: io.BufferedReader) -> int:
    """Return where the first block ends, or 0 if there is no line feed to cut the file at."""
    file.seek(BLOCK_BYTES)
    rest = file.readline(MAX_LINE_BYTES)
    file.seek(0)
    return BLOCK_BYTES + len(rest) if rest.endswith(b"\n") else 0


def _complete_lines(name: str, texts: Iterator[str], line: int) -> Iterator[bytes]:
    """Join and cut `texts` into UTF-8 blocks that end in a line feed, counting from `line`."""
    rest = b""
    # `io.TextIOWrapper` would decode in the thread that decompresses, which is the bottleneck. At a
    # fault, it would also drop the text that tells which line the fault is on.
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
        line += line_ends.decode(problem.text_before, final=True).count("\n")
        raise UserError(f"{name}: line {line}: {problem.reason}") from None
    if rest or line_ends.decode("", final=True):
        yield rest + b"\n"


def _refuse_long_lines(name: str, data: bytes, first_line: int) -> None:
    for number, line in enumerate(data.split(b"\n"), first_line):
        if len(line) > MAX_LINE_BYTES:
            limit = MAX_LINE_BYTES >> 20
            raise UserError(f"{name}: line {number}: the line is longer than {limit} MiB")


class _Unreadable(Exception):
    """An error in the file's bytes. `_complete_lines` adds the file's name and the line."""

    def __init__(self, reason: str, text_before: str = "") -> None:
        self.reason = reason
        self.text_before = text_before  # Between the last block and the fault.


def _compression(start: bytes) -> str:
    return next((name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, start)), "")


def _byte_blocks(file: io.BufferedReader, compression: str) -> Iterator[bytes]:
    """Yield the file's bytes, decompressed."""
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


def _file_text(blocks: Iterator[bytes], given: str | None) -> Iterator[str]:
    """Decode a file from its start, unless its first bytes show that it is no text table."""
    first = next(blocks, b"")
    for pattern, what in _OTHER_FORMATS:
        if re.match(pattern, first[:_SNIFFED_BYTES]):
            raise _Unreadable(f"this is {what}")
    if (encoding := _encoding(first, given)) == "utf-8" and _UTF_16.search(first, 0, 1 << 16):
        raise _Unreadable(
            "this is binary data, or UTF-16 text without a byte-order mark; for such text, pass "
            "--encoding utf-16-le or --encoding utf-16-be"
        )
    yield from _decoded(itertools.chain([first], blocks), encoding)


def _encoding(start: bytes, given: str | None) -> str:
    detected = json.detect_encoding(start)  # It tells UTF-8, -16 and -32 apart for any text.
    if detected in ("utf-8-sig", "utf-16", "utf-32"):  # These have a byte-order mark.
        return detected
    # Zero bytes at the start are no sign of UTF-32: a log that was rotated in place has them.
    return codecs.lookup(given or ("utf-8" if detected == "utf-32-be" else detected)).name


def _decoded(blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    try:
        yield from codecs.iterdecode(blocks, encoding)
    except UnicodeDecodeError as error:
        if b"\0\0" in error.object[:4096] and encoding == "utf-8":
            raise _Unreadable("this is binary data, not CSV, TSV or Parquet") from None
        raise _Unreadable(
            f"byte 0x{error.object[error.start]:02x} is not {encoding.removesuffix('-sig')} text; "
            "name the file's encoding, such as --encoding cp1252",
            error.object[: error.start].decode(error.encoding, "replace"),
        ) from None
    except UnicodeError as error:
        raise _Unreadable(f"this is not {encoding} text ({error})") from None
