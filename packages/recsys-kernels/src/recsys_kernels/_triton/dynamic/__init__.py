"""The kernels that map raw ids to rows. `_id_layout.py` has the terms. Start at `mapping`."""
