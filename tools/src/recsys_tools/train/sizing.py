"""Choose the rows of a new run's tables, from its ids, its parent's tables and the free memory."""

from recsys_tools import memory_cap
from recsys_tools.data import sizes
from recsys_tools.data.chunks import Note
from recsys_tools.data.order import Split
from recsys_tools.errors import listed
from recsys_tools.train.reading import Hosts
from recsys_tools.train.record import RunRecord
from recsys_tools.train.tables import tables_of

# The rest is for replicas, for a checkpoint's copy, and for the rows that are being shuffled.
_SHARE_OF_MEMORY = 0.25
_BYTES_BESIDE_A_ROW = 60  # Adagrad's state, the map of ids, and a checkpoint's hashes.


def size_tables(
    record: RunRecord, train: Split, parent: RunRecord | None, hosts: Hosts, note: Note
) -> list[int]:
    """Return the rows of each of `record`'s tables of ids. Collective over the hosts."""
    schema, limit = record.schema, record.settings.table_rows
    counts = sizes.count_ids(train, [list(map(schema.sparse.index, t)) for t in schema.id_tables])
    before = (
        {table.features[0].column: table for table in tables_of(parent) if table.has_ids}
        if parent
        else {}
    )
    usage = record.parent.tables if record.parent else {}
    old_rows, wanted = [], []
    for (column, *_), count in zip(schema.id_tables, counts, strict=True):
        old = before.get(column)
        old_rows.append(rows := old.rows if old else 0)
        known = usage[old.columns]["ids"] if old and old.columns in usage else None
        if not schema.hash_ids:
            wanted.append(sizes.dynamic_rows(count.at_most, rows if known is None else known))
        elif old and known is None:  # The copies of trained rows would be counted as new ids.
            wanted.append(rows)
        else:
            needed = sizes.hashed_rows(max(count.sampled, known or 0))
            wanted.append(_doubled(rows, needed, limit or sizes.MOST_HASHED_ROWS))
    names = [",".join(columns) for columns in schema.id_tables]
    if limit is None and not schema.hash_ids:
        free = min(hosts.exchange(memory_cap.available_bytes()))
        row_bytes = 4 * record.settings.embedding_dim + _BYTES_BESIDE_A_ROW
        limit = sizes.largest_fitting(wanted, int(_SHARE_OF_MEMORY * free / row_bytes))
        if cut := [name for name, rows in zip(names, wanted, strict=True) if rows > limit]:
            note(
                f"Tables that get only {limit:,} rows, to fit the free memory: "
                f"{listed(cut, 200, 80)}. Set another limit with --table-rows"
            )
    table_rows = [
        max(old, min(rows, limit or rows)) for old, rows in zip(old_rows, wanted, strict=True)
    ]
    growth = zip(names, old_rows, table_rows, strict=True)
    if grown := [
        f"{name} ({old:,} to {rows:,} rows)" for name, old, rows in growth if 0 < old < rows
    ]:
        note(f"Tables that grow: {listed(grown, 200, 120)}")
    return table_rows


def _doubled(rows: int, needed: int, limit: int) -> int:
    """Return a hashed table's size. One that has `rows` already can only double."""
    while 0 < rows < needed and 2 * rows <= limit:
        rows *= 2
    return rows or min(needed, limit)
