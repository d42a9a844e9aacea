"""What TorchRec's sharded modules lack: padding, frozen tables, and results that no plan changes.

`accelerate` and `ModelParallel2D` both call `prepare`. The first to reach a module patches it.
"""
