"""Patches that make Triton's interpreter faster, and fix one fault in it. No result changes."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def tune_interpreter():
    """Apply them, for the rest of this process."""
    _patch_the_language_once_a_launch()
    _keep_masks_boolean()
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
