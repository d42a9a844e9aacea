"""Patches that make Triton's interpreter faster, and fix one fault in it. No result changes."""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def tune_interpreter():
    """Apply them, for the rest of this process."""
    _patch_the_language_once_a_launch()
    _keep_masks_boolean()
    _reduce_xor_with_numpy()
    # It tests every integer operation for overflow, and outside debug mode ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_a_launch():
    """The interpreter patches its language again at each call of a device function, which takes a
    third of its time. Once a launch is enough, for our functions and for Triton's own."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if (is_tritons := function.__module__.startswith("triton.")) not in patched:
            patched.add(is_tritons)
            return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _keep_masks_boolean():
    """The interpreter gives a comparison its operands' type, so broadcasting a scalar one makes
    integers of it. From Triton 3.9 on, it refuses those as a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def keep_booleans(builder, kind, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(builder, kind, scalar)

    interpreter.InterpreterBuilder.create_splat = keep_booleans


def _reduce_xor_with_numpy():
    """`tl.sort` is made of such reductions, which the interpreter does an element at a time."""
    apply = interpreter.ReduceOps.apply_impl

    def apply_quickly(reduction, inputs):
        if reduction.combine_fn is not tl.standard._xor_combine:
            return apply(reduction, inputs)
        values = inputs[0].handle.data
        result = np.bitwise_xor.reduce(values, reduction.axis, keepdims=reduction.keep_dims)
        return reduction.to_tensor(result, inputs[0].dtype)

    interpreter.ReduceOps.apply_impl = apply_quickly
