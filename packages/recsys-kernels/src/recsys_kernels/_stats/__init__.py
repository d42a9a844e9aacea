"""Times and id counts of an embedding module, told to any FBGEMM `TBEStatsReporter`.

A reporting step queues its counting and timing on the device and goes on. A later step finds the
results ready and hands them to the reporter, so no step waits.
"""

# Stored pickles look for this class here.
from recsys_kernels._stats.reporter import StepReporter

__all__ = ["StepReporter"]
