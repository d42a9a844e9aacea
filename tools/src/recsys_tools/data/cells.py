"""Arrow columns of any type, seen as text, lists or raw bytes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def is_text(column: pa.Array) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_list(column: pa.Array) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(column.type) for check in checks)


def as_text(column: pa.Array) -> pa.Array:
    """Each value as a CSV file would have it."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_floating(column.type):
        # An integer column with gaps is stored as floats, and 1e+15 must not stand for its id.
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
        digits = pc.if_else(whole, column, None).cast(pa.int64(), safe=False).cast(pa.string())
        others = pc.if_else(pc.is_nan(column), None, column).cast(pa.string())
        return pc.coalesce(digits, others)
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:  # Bytes that are not UTF-8, such as a binary UUID.
        return pa.array([_bytes_as_text(value) for value in column.to_pylist()], pa.string())


def text_bytes(text: pa.Array) -> tuple[bytes, np.ndarray]:
    """All the cells' bytes, and where each starts, with the end as a last entry."""
    _, offset_buffer, data = text.buffers()
    if not len(text) or data is None:
        return b"", np.zeros(len(text) + 1, np.int64)
    offsets = np.frombuffer(offset_buffer, np.int32)[text.offset : text.offset + len(text) + 1]
    return data[offsets[0] : offsets[-1]].to_pybytes(), (offsets - offsets[0]).astype(np.int64)


def strings(data: bytes, offsets: np.ndarray) -> pa.Array:
    """The inverse of `text_bytes`, for int32 offsets."""
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def empty_as_null(text: pa.Array) -> pa.Array:
    validity, offsets, data = text.buffers()
    if validity is not None or text.offset or not len(text):
        return pc.if_else(pc.equal(text, ""), None, text)
    is_filled = np.diff(np.frombuffer(offsets, np.int32, len(text) + 1)) > 0
    return pa.StringArray.from_buffers(len(text), offsets, data, pa.array(is_filled).buffers()[1])


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def _bytes_as_text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")
