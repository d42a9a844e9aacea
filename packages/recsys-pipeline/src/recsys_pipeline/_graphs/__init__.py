"""Captures training and evaluation steps as CUDA graphs, and replays them. Start at `cache`."""
