"""Reduces states over ranks in few collectives. It works on tensors, and knows no metrics."""
