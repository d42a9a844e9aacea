"""Save and load a sharded model, with its optimizers, in torch.distributed.checkpoint's format."""
