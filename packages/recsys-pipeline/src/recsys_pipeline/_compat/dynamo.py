"""Dynamo's stances, settings and records, and Inductor's entry point."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
import torch._dynamo
import torch._functorch.config
from torch import fx, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo import eval_frame, utils
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.misc import RandomVariable
from torch._guards import detect_fake_mode
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import torch_core

Stance = Literal["default", "eager_on_recompile", "fail_on_recompile"]
Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


masked_index = torch.ops.aten._unsafe_masked_index


class Changes(NamedTuple):
    """What to change in a graph of ATen operators before Inductor generates its kernels.

    Attributes:
        decompositions: Replacements for operators, besides Inductor's own.
        joint: The passes over the one graph of forward and backward.
        separate: The passes over each of them.
    """

    decompositions: Mapping[Any, Callable[..., Any]]
    joint: Sequence[Callable[[fx.Graph], None]]
    separate: Sequence[Callable[[fx.Graph], None]]


def inductor(graph: fx.GraphModule, inputs: list[Any], changes: Changes) -> Callable[..., Any]:
    """Compile a graph and its backward now, so that no rank stalls in the middle of backward."""
    # These take a second to import.
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.decomposition import select_decomp_table

    settings = {
        "fallback_random": True,  # Dropout draws the numbers that it would draw eagerly.
        # cuBLAS is several times slower on odd widths, and Inductor's own test often misses that.
        "force_shape_pad": True,
        # Reading a few more inputs again is cheaper than writing a float32 result and reading it.
        "realize_reads_threshold": 8,
        "realize_acc_reads_threshold": 16,
        # Small kernels share a launch. With sizes that vary, that made large ones slower.
        "combo_kernels": not any(isinstance(each, torch.SymInt) for each in inputs),
        "joint_custom_post_pass": _Passes(changes.joint, changes.decompositions.values()),
        "post_grad_custom_pre_pass": _Passes(changes.separate, ()),
    }
    # The pipeline runs backward outside autocast.
    options = {"force_non_lazy_backward_lowering": True, "backward_pass_autocast": "off"}
    with torch._functorch.config.patch(options), torch._inductor.config.patch(settings):
        table = {**select_decomp_table(), **changes.decompositions}
        return compile_fx(graph, inputs, config_patches=settings, decompositions=table)  # type: ignore[return-value]


class _Passes(CustomGraphPass):
    def __init__(
        self, passes: Sequence[Callable[[fx.Graph], None]], others: Iterable[Callable[..., Any]]
    ) -> None:
        self._passes, self._files = passes, tuple(map(inspect.getfile, (*passes, *others)))

    def __call__(self, graph: fx.Graph) -> None:
        for each in self._passes:
            each(graph)

    def uuid(self) -> bytes:
        """Return our part of the key under which Inductor caches its code on disk."""
        return get_hash_for_files(self._files)


def emit(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call to a graph that Inductor is compiling, with an example of its result."""
    node = graph.call_function(op, args, kwargs)
    examples: Any = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
    mode: Any = detect_fake_mode(
        [each.meta.get("val") for each in graph.find_nodes(op="placeholder")]
    )
    with mode:
        node.meta["val"] = op(*examples[0], **examples[1])
    return node


def contiguous_copy(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Add a contiguous copy of `node`. Inductor would choose a plain `clone`'s strides itself."""
    from torch._inductor import inductor_prims

    copy = emit(graph, torch.ops.aten.clone.default, node, memory_format=torch.contiguous_format)
    return emit(graph, inductor_prims.force_stride_order, copy, copy.meta["val"].stride())


def is_backward(graph: fx.Graph) -> bool:
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def replace_output(graph: fx.Graph, old: fx.Node, new: fx.Node) -> None:
    """Make a graph that Inductor is compiling return `new` for `old`, with the strides of `new`."""
    output: Any = graph.output_node()
    strides = output.meta.get("original_output_strides", [])
    for at in range(len(strides)):
        if output.args[0][at] is old:
            strides[at] = new.meta["val"].stride()
    output.replace_input_with(old, new)


def is_compiled_backward(node: Any, first_number: int) -> bool:
    """Return whether an autograd node is a compiled graph's, with `first_number` or a later one."""
    is_compiled = type(node).__name__ == "CompiledFunctionBackward"
    return is_compiled and node._sequence_nr() >= first_number


def by_bucket(backend: Backend, bucket_bytes: int) -> Backend:
    """Return a backend that compiles a piece for each of DDP's buckets.

    A compiled backward gives all its gradients at once, so one piece could overlap no all-reduce.
    """
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer(bucket_bytes, backend).compile_fn


@contextlib.contextmanager
def tracing_what_it_can() -> Iterator[None]:
    """Have Dynamo run eagerly whatever it fails on, and leave the splitting to `by_bucket`."""
    with torch._dynamo.config.patch(suppress_errors=True, optimize_ddp=False):
        yield


@contextlib.contextmanager
def for_cuda_graph(stance: Stance) -> Iterator[None]:
    """Wrap compiled code in a capture or its rehearsal. Inductor's own graphs cannot be nested.

    `stance` is as for `torch.compiler.set_stance`, and yields to one that the user has set.
    """
    from torch._inductor import config

    is_free = eval_frame._stance.stance == "default" != stance
    with (
        torch.compiler.set_stance(stance) if is_free else contextlib.nullcontext(),
        config.patch({"triton.cudagraph_capture_sizes": ()}),
    ):
        yield


def end_graph_if_ids_were_written() -> None:
    """In a trace, start a new graph if this one has written to an input of integers."""
    comptime(_end_graph_if_ids_were_written)


def _end_graph_if_ids_were_written(context: ComptimeContext) -> None:
    inputs = set()
    for node in context.graph().nodes:
        value = node.meta.get("example_value")
        if isinstance(value, torch.Tensor) and value.dim() and not value.is_floating_point():
            storage = torch_core.storage_key(value)
            inputs |= {storage} if node.op == "placeholder" else set()
            if storage in inputs and torch_core.version(value):
                context.graph_break()


def require_fresh_randomness() -> None:
    """In a backend, raise if the trace drew from a `random.Random`. Dynamo freezes its state."""
    traced = InstructionTranslator.current_tx().output.side_effects.id_to_variable.values()
    if any(type(each) is RandomVariable for each in traced):
        raise NotImplementedError("it draws from a random.Random")


def with_autocast_state(graph: fx.Graph, device_type: str) -> Iterator[tuple[fx.Node, bool]]:
    """In a backend, yield each node of Dynamo's graph, and whether autocast is on for it."""
    states = [torch.is_autocast_enabled(device_type)]
    for node in graph.nodes:
        if node.target is torch.amp._enter_autocast:
            kind, _, is_enabled = node.args[:3]
            states.append(bool(is_enabled) if kind == device_type else states[-1])
        elif node.target is torch.amp._exit_autocast:
            states = states[:-1] or [False]
        yield node, states[-1]


def enters_compiled_code(frame: FrameType) -> bool:
    """Return whether `frame` is a call of something that `torch.compile` returned."""
    return frame.f_globals is vars(eval_frame) and frame.f_code.co_name == "compile_wrapper"


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` wrapped to make `module`, or else `module`."""
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


class Untraced:
    """Calls `function` between compiled graphs, which get `for_compiled_code` of its result.

    Compiled code is valid only for the `forward` objects that it was traced with. So one of these
    stays a module's `forward` from step to step, while its `function` changes.
    """

    def __init__(
        self, for_compiled_code: Callable[[object], object] = lambda result: result
    ) -> None:
        self.function: Any = None
        self._for_compiled_code = for_compiled_code

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None:
            return self._call(*args, **kwargs)
        return self.function(*args, **kwargs)

    @torch.compiler.disable
    def _call(self, /, *args: object, **kwargs: object) -> object:
        return self._for_compiled_code(self.function(*args, **kwargs))


@contextlib.contextmanager
def untraced(
    forwards: Mapping[nn.Module, Untraced], functions: Iterable[Callable[..., object]]
) -> Iterator[None]:
    """Give each module its item of `forwards` during the block, and that one of `functions`."""
    for forward, function in zip(forwards.values(), functions, strict=True):
        forward.function = function
    try:
        with overriding((module, {"forward": forward}) for module, forward in forwards.items()):
            yield
    finally:
        for forward in forwards.values():
            forward.function = None


class Log:
    """Reads what Dynamo has failed to trace since this object was made."""

    def __init__(self) -> None:
        self._breaks = len(utils.graph_break_reasons)
        self._last = utils.get_compilation_metrics()[-1:]

    def failures(self) -> Iterator[tuple[Sequence[tuple[str, int | None]], str]]:
        """Yield the files and lines of each failure's stack, outermost first, and its message."""
        for each in utils.graph_break_reasons[self._breaks :]:
            if not each.reason.startswith("DDPOptimizer"):
                yield [(frame.filename, frame.lineno) for frame in each.user_stack], each.reason
        record: Any
        for record in reversed(utils.get_compilation_metrics()):
            if any(record is last for last in self._last):
                return
            if record.fail_reason:
                stack = [
                    (record.co_filename, record.co_firstlineno),
                    (record.fail_user_frame_filename, record.fail_user_frame_lineno),
                ]
                yield [frame for frame in stack if frame[0]], record.fail_reason
