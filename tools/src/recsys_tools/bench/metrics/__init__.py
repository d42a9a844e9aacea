"""`recsys bench metrics`: recsys-metrics beside TorchRec's RecMetricModule."""
