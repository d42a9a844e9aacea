"""Parquet files, a few thousand rows at a time whatever the size of their row groups."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recsys_tools.data.chunk import Chunk
from recsys_tools.errors import UserError, quoted


def read_parquet(path: str) -> Iterator[Chunk]:
    row = 1
    try:
        with pyarrow.parquet.ParquetFile(
            pa.OSFile(path), buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
        ) as file:
            for name, count in Counter(file.schema_arrow.names).items():
                if count > 1:
                    raise UserError(f"{path}: {count} columns are named {quoted(name)}")
            for cells in file.iter_batches(batch_size=16_384, use_threads=False):
                if len(cells):
                    yield Chunk(path, cells, np.arange(row, row + len(cells)))
                row += len(cells)
    except (pa.ArrowException, OSError) as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"{path}: row {row}: the Parquet file is truncated or damaged ({reason})"
        ) from None
