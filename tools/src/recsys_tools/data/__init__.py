"""From users' files to training batches, without torch.

`reader` streams files as chunks of cells, `guess` gives each column a role, `spool` encodes the
rows once into a temporary file, and `order` deals them out to ranks and steps.
"""
