"""`recsys bench pipeline`: typical training jobs in TorchRec's pipeline and in ours."""
