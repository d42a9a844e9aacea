"""From users' files to training rows, without torch.

- `folders` lists the files, and `sources` cuts each into pieces that yield `chunks` of cells.
- `lines`, `layout` and `text` read CSV and TSV: bytes to lines, the header, and rows to cells.
- `roles`, `labels` and `leaks` choose a new run's columns, and record them in a `schema`.
- The schema encodes each chunk, with `cells` for numbers and `ids` for hashes.
- `encoder` runs that on `workers` and writes a `spool`, which the `cache` may keep.
- `features` fits scales and table sizes, and `order` assigns rows to ranks and steps.
"""
