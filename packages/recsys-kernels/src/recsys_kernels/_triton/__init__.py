"""The GPU backend. Start at `backend.py`, which launches the kernels of a step in order."""
