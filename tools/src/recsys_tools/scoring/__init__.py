"""The commands that use a trained run: `predict`, `evaluate` and `export`."""
