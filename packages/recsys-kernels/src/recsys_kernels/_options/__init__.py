"""A module's options: their parsed form, their parsing, and which of FBGEMM's are supported."""

# Stored pickles import these classes from here.
from recsys_kernels._options.values import Options, Rates, UnsupportedOption

__all__ = ["Options", "Rates", "UnsupportedOption"]
