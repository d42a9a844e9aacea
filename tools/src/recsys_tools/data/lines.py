"""A text file as blocks of whole UTF-8 lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from recsys_tools.errors import UserError

BLOCK_BYTES = 4 << 20
MAX_LINE_BYTES = 8 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
]
_OTHER_FORMATS = [
    (rb"PK\x03\x04", "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV"),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"),
    (rb"PAR1", "compressed Parquet; unpack it first"),
    (rb"(?s).{257}ustar[\0 ]", "a tar archive; unpack it first"),
    (rb'[\s\[]*\{\s*"', "JSON; convert it to CSV or Parquet"),
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"),
    (rb"(?i)\s*<(!doctype|html|\?xml)", "a web page or XML, not a table"),
]


def read_lines(name: str, file: io.BufferedReader, encoding: str | None) -> Iterator[bytes]:
    """Yield blocks of lines that each end in one line feed."""
    line, rest = 1, b""
    # Not `io.TextIOWrapper`: at a fault it drops the text that tells which line it is on.
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for text in _decoded(_blocks(file), encoding):
            data = rest + line_ends.decode(text).encode()
            end = data.rfind(b"\n") + 1
            if (data.find(b"\n") if end else len(data)) > MAX_LINE_BYTES:
                raise UserError(
                    f"{name}: line {line}: the line is longer than {MAX_LINE_BYTES >> 20} MiB"
                )
            rest = data[end:]
            if end:
                yield data[:end]
                line += data.count(b"\n")
    except _Unreadable as problem:
        line += line_ends.decode(problem.read, final=True).count("\n")
        raise UserError(f"{name}: line {line}: {problem.reason}") from None
    except UnicodeError as error:
        raise UserError(f"{name}: line {line}: this is not {encoding} text ({error})") from None
    if rest or line_ends.decode("", final=True):
        yield rest + b"\n"


class _Unreadable(Exception):
    def __init__(self, reason: str, read: str = "") -> None:
        self.reason = reason
        self.read = read  # The good text between the last block and the fault.


def _decompressed(file: io.BufferedReader) -> tuple[Any, str]:
    # pyarrow's own choice goes by the file's name, which may be wrong and which a pipe lacks.
    start = file.peek(10)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file), "gzip"
    if re.match(rb"BZh[1-9]1AY&SY", start):
        return bz2.BZ2File(file), "bzip2"
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file), "xz"
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        return pa.CompressedInputStream(file, "zstd"), "zstd"
    return file, ""


def _blocks(file: io.BufferedReader) -> Iterator[bytes]:
    stream, compression = _decompressed(file)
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


def _decoded(blocks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
    first = next(blocks, b"")
    for pattern, what in _OTHER_FORMATS:
        if re.match(pattern, first[:1024]):
            raise _Unreadable(f"this is {what}")
    encoding, first = _detect_encoding(first, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for block in itertools.chain([first], blocks, [b""]):
            yield decoder.decode(block, final=not block)
    except UnicodeDecodeError as error:
        if b"\0\0" in block[:4096] and encoding == "utf-8":
            raise _Unreadable("this is binary data, not CSV, TSV or Parquet") from None
        raise _Unreadable(
            f"byte 0x{error.object[error.start]:02x} is not {encoding} text; "
            "name the file's encoding, such as --encoding cp1252",
            error.object[: error.start].decode(encoding, "replace"),
        ) from None


def _detect_encoding(block: bytes, given: str | None) -> tuple[str, bytes]:
    """The encoding, and the block without its byte-order mark."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if block.startswith(mark):
            return encoding, block[len(mark) :]
    if given:
        return codecs.lookup(given).name, block
    # UTF-16 with no mark: digits and separators have a zero in every other byte.
    start = block[:1024]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 50:
        return ("utf-16-le" if odd > even else "utf-16-be"), block
    return "utf-8", block
