"""`recsys bench collectives`: latency and bandwidth of the collectives in 2D training."""
