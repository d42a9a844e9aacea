"""The kernels that check a batch and look it up."""
