"""Adapters for the private parts of TorchRec's metrics, and for its version differences."""

# Stored pickles of `PackedMetricModule` name this class by this path too.
from recsys_metrics._torchrec.flushing import _FlushingList as _FlushingList
