"""Moves states between ranks in few collectives. It knows tensors and their forms, not metrics."""
