"""Checkpoints of sharded models, in the format of torch.distributed.checkpoint (DCP).

- `manager`: `CheckpointManager`, which saves a checkpoint for each step and resumes from one.
- `save_load`: `save_checkpoint` and `load_checkpoint`, which the manager builds on.
- `shield`: the thread in which every save runs.
- `state/`: what is saved of a model, its optimizers and other objects, and how it is restored.
- `files/`: how a state dict is written to a folder, verified and read. It knows nothing of models.
  `shards` has the record of changed rows, which `Publisher` uses too.
"""
