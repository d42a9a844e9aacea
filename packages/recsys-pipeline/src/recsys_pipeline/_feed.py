"""Where pickles of 0.1.0 look for `Leftover`."""

from recsys_pipeline._input.feed import Leftover

__all__ = ["Leftover"]
