"""Save and load a sharded model, with its optimizers, through torch.distributed.checkpoint."""
