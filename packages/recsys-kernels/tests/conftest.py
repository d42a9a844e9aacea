import pytest
import triton.language as tl
from triton.runtime import interpreter


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """Triton's interpreter patches its language again at each call of a device function, which
    takes a third of these tests' time. Once a launch is enough, for our functions and for its own.
    """
    patch_language, launch, patched = (
        interpreter._patch_lang,
        interpreter.GridExecutor.__call__,
        set(),
    )

    def patch_once(function):
        if (is_tritons := function.__module__.startswith("triton.")) not in patched:
            patched.add(is_tritons)
            return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(interpreter, "_patch_lang", patch_once)
        patches.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


@pytest.fixture(scope="session", autouse=True)
def _boolean_masks():
    """The interpreter gives a comparison its operands' type, so broadcasting a scalar one makes
    integers of it. From Triton 3.9 on, it refuses those as a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def keep_booleans(builder, kind, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(builder, kind, scalar)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(interpreter.InterpreterBuilder, "create_splat", keep_booleans)
        yield
