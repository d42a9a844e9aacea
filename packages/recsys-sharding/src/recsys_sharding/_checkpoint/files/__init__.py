"""How a state dict is stored: paths, folders, the format, and writing and reading in blocks."""
