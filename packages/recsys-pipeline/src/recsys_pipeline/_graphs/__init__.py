"""Replaying a step's forward and backward from a CUDA graph."""
