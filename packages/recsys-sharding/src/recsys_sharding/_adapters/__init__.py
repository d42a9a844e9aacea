"""All that this package reads of the private parts of TorchRec, FBGEMM and torch."""
