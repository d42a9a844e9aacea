"""The kernels that sum each row's gradients and apply the optimizer. Start at `reduce.py`."""
