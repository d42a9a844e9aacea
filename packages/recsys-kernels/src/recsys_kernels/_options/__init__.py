"""A module's options: what they hold, how they are read, and which of FBGEMM's we lack."""

# Stored pickles look for these classes here.
from recsys_kernels._options.values import Options, Rates, UnsupportedOption

__all__ = ["Options", "Rates", "UnsupportedOption"]
