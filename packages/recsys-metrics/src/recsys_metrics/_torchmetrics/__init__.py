"""Adapters for the private parts of torchmetrics."""
