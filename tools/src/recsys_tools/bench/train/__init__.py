"""`recsys bench train`: the whole of `recsys train`, beside the same model in stock TorchRec."""
