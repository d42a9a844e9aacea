"""The `forward` that our own and accelerated modules share, for autograd and `torch.compile`."""
