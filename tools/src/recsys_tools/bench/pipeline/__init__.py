"""`recsys bench pipeline`: recsys-pipeline beside a plain loop and TorchRec's pipeline."""
