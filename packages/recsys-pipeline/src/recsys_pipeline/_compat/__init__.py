"""The code that depends on private parts of torch and TorchRec."""
