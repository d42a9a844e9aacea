"""Patches for TorchRec's sharded modules: padding, frozen tables, and equal results under any plan.

`accelerate` and `ModelParallel2D` both call `prepare`. The first to reach a module patches it.
"""
