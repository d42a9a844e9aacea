"""Keep replicas equal: record the rows that change, then average only those.

- `tracking` turns ids into rows.
- `touched_rows` records which rows training has changed.
- `blocks` reads and writes rows, and detects writes that the record misses.
- `exchange` runs the collectives of one sync.
- `syncer` decides when to sync, and applies averaged gradients.

A TBE is a table-batched embedding module. Within one exchange, the tables of all TBEs are numbered
consecutively, and so are their rows: table t has the rows from `row_offsets[t]` up to
`row_offsets[t + 1]`. A "table" here is this rank's shard of one.
"""
