"""Reports a table-batched embedding module's times and id counts to an FBGEMM `TBEStatsReporter`.

A reported step queues its counting and timing on the GPU, and goes on. A later step finds the
results ready and passes them to the reporter, so no step waits.
"""

# Stored pickles import this class from here.
from recsys_kernels._stats.reporter import StepReporter

__all__ = ["StepReporter"]
