"""All that this package uses of TorchRec's private parts, and its version differences."""

# Pickles of 0.1.0 look for this class here.
from recsys_metrics._torchrec.flushing import _FlushingList as _FlushingList
