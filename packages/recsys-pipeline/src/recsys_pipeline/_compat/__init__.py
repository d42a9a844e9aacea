"""All that this package reads of the private parts of torch and TorchRec."""
