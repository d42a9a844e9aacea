"""The `forward` that both of our modules share, and its ties to autograd and `torch.compile`."""
