"""The GPU backend. Each kernel lies beside its launcher, and `backend.py` puts them in order."""
