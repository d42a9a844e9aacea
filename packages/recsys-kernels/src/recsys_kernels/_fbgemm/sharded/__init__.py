"""What TorchRec's sharded modules lack: padding, frozen tables, and results that no plan changes.

`accelerate` and `ModelParallel2D` each need it, and neither package may import the other. So both
hold this folder, and a test keeps the two copies equal. The first to reach a module prepares it.
"""
