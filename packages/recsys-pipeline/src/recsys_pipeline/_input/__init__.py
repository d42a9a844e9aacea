"""Reads batches from the caller's iterator and copies them to the device, ahead of their steps."""
