"""The backend for tables on the CPU, written in PyTorch operations."""
