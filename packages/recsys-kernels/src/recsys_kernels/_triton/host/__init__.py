"""Tables in host memory, and their cache on the GPU. Start at `tables.py`."""
