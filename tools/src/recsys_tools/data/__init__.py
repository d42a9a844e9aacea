"""From users' files to training rows, without torch.

- `folders` lists the files, and `sources` cuts each into pieces that yield `chunks` of cells.
- `lines`, `layout` and `text` read CSV and TSV: bytes to lines, the header, and rows to cells.
- `choosing` settles a run's columns, with `roles`, `labels` and `leaks`, in a `schema`.
- The schema encodes each chunk, with `cells` for numbers, `times`, and `ids` for hashes.
- `encoder` runs that on `workers` and writes a `spool`, which the `cache` may keep.
- `features` fits scales, `sizes` counts ids, and `order` assigns rows to ranks and steps.
"""
