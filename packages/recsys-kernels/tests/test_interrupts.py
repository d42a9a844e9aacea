"""Host tables lose no row, whichever statement an exception or a signal handler interrupts."""

import contextlib
import itertools
import linecache
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from recsys_kernels import defer_updates
from recsys_kernels._triton.host import interrupts, slots, streams, tables

from .kit import batch_of, on_triton
from .test_host_tables import CACHED, STAGED, Twins, assert_equal, contents

TRACED_FILES = {module.__file__ for module in (interrupts, slots, streams, tables)}
# These change nothing, so to interrupt them is to interrupt their caller.
UNTRACED = {"<listcomp>", "<genexpr>", "_addresses", "_versions", "slot_bytes", "_grid", "_scratch"}
# The interpreter is slow. A launch takes at least four lines, so it still interrupts each launch.
LINE_STRIDE = {"cuda": 1, "interpreter": 3}


class Scene:
    """A full cache of changed rows, and a batch that hits some of them and evicts others."""

    def __init__(self, backend):
        self.updates = None
        specs = [(40, 4, CACHED), (8, 4, STAGED)]
        self.twins = twins = Twins(backend, specs, optimizer="exact_adagrad")  # 16 slots.
        self.module, self.host = twins.module, twins.module._engine.host
        # Plain tensors over the tables' memory, which do not flush when they are read.
        self.aliases = [torch.from_dlpack(view) for view in views_of(self.module)]
        self.inputs = batch_of([range(12, 22), [1, 2]]).tensors(twins.device)[:2]
        twins.step(batch_of([range(16), [0, 1]]))
        self.expected = []  # The device tables, after 0, 1 and 2 steps on the batch.
        for _ in range(3):
            self.expected.append(torch.cat(contents(twins.plain)))
            self.step(twins.plain)

        parts = self.host, self.host._guard, *self.host._slots.values()
        self._attributes = [(part, dict(vars(part))) for part in parts]
        self.tensors = list(tensors_in([self.aliases, [list(vars(p).values()) for p in parts]]))
        self._values = [tensor.clone() for tensor in self.tensors]

    def step(self, module):
        if self.updates:
            self.updates.zero_grad()
        output = module(*self.inputs)
        # On a GPU the backward would run on another thread, where no signal handler does.
        with torch.autograd.set_multithreading_enabled(False):
            output.backward(torch.ones_like(output))
        if self.updates:
            self.updates.step()

    def restore(self):
        if self.aliases[0].is_cuda:
            torch.cuda.synchronize()
        for part, attributes in self._attributes:
            vars(part).update(attributes)
        for tensor, values in zip(self.tensors, self._values, strict=True):
            tensor.data.copy_(values)  # This leaves its version as it is.
        self.host._versions = tables._versions(self.module._storage())

    def save(self):
        self.module.flush()
        return torch.cat(self.aliases)

    def assert_steps(self, saved, possible_steps):
        """Each row and its state are those of one of these numbers of steps."""
        matches = [(saved - self.expected[steps]).abs().amax(1) < 1e-5 for steps in possible_steps]
        assert torch.stack([match.view(2, -1).all(0) for match in matches]).any(0).all()


def views_of(module):
    states = [state for table in module.split_optimizer_states() for state in table]
    return [*module.split_embedding_weights(), *states]


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def remember_launches(monkeypatch, scene):
    """Interpret a kernel once for each content of memory, and from then on copy its result. Most
    trials launch the same kernels on the same bytes."""
    interpret, results = InterpretedFunction.run, {}
    cached = tensors_in(slots.arrays for slots in scene.host._slots.values())
    reached_by_address = [tensor.numpy() for tensor in (*scene.aliases, *cached)]

    def split(values, arrays):
        for value in values:
            if isinstance(value, torch.Tensor):
                arrays.append(value.detach().as_subclass(torch.Tensor).numpy())
            else:
                yield tuple(split(value, arrays)) if isinstance(value, tuple) else value

    def run(kernel, *arguments, grid, **options):
        arrays = list(reached_by_address)
        with torch._C.DisableTorchFunctionSubclass():
            key = kernel, grid, *split(arguments, arrays), *(array.tobytes() for array in arrays)
        if key in results:
            for array, result in zip(arrays, results[key], strict=True):
                array[...] = result
        else:
            interpret(kernel, *arguments, grid=grid, **options)
            results[key] = [array.copy() for array in arrays]

    monkeypatch.setattr(InterpretedFunction, "run", run)


@contextlib.contextmanager
def interrupting(point, handler):
    """Call `handler` before the `point`-th line that host tables run. Yields whether it did."""
    lines, entered, happened = itertools.count(), set(), []

    def trace(frame, event, _):
        code = frame.f_code
        if happened or code.co_filename not in TRACED_FILES or code.co_name in UNTRACED:
            return None
        if event == "line":
            # Python also reports the end of a `with` block, where it handles no signal.
            if linecache.getline(code.co_filename, frame.f_lineno).split()[0] == "with":
                if (frame, frame.f_lineno) in entered:
                    return trace
                entered.add((frame, frame.f_lineno))
            if next(lines) == point:
                happened.append(True)
                handler()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield happened
    finally:
        sys.settrace(before)


@pytest.fixture
def scene(backend, monkeypatch):
    scene = Scene(backend)
    if backend == "interpreter":
        remember_launches(monkeypatch, scene)
        # This fills new tensors with fixed values, so that launches repeat.
        torch.use_deterministic_algorithms(True)
    yield scene
    torch.use_deterministic_algorithms(False)


def raise_interrupt():
    raise KeyboardInterrupt


def interrupt_each_line(scene, call, steps, stride):
    """`call` trains `steps` steps. A step that is interrupted has updated only some of its rows."""
    saved = []
    for point in itertools.count(0, stride):
        scene.restore()
        with interrupting(point, lambda: saved.append(scene.save())) as happened:
            call()
        if not happened:
            break
        scene.assert_steps(saved.pop(), {0, steps})
        scene.step(scene.module)
        scene.assert_steps(scene.save(), {steps + 1})

        scene.restore()
        with pytest.raises(KeyboardInterrupt), interrupting(point, raise_interrupt):
            call()
        scene.step(scene.module)
        scene.assert_steps(scene.save(), {1, steps + 1})
    assert point > 100


@on_triton
def test_a_handler_that_saves_or_raises_before_any_line_loses_no_row(backend, scene):
    module, stride = scene.module, LINE_STRIDE[backend]
    interrupt_each_line(scene, lambda: module.prefetch(*scene.inputs), 0, stride)
    interrupt_each_line(scene, module.reset_cache_states, 0, stride)
    interrupt_each_line(scene, lambda: scene.step(module), 1, stride)
    if backend == "cuda":  # These launch the same lists as those above.
        interrupt_each_line(scene, module.flush, 0, stride)
        scene.updates = defer_updates(module)
        interrupt_each_line(scene, lambda: scene.step(module), 1, stride)


def after_launch(monkeypatch, kernel, event, times=1):
    """Call `event` after each of the next `times` launches of `kernel`."""
    launch, left = interrupts.launch, [event] * times

    def launch_and_call(launched, *arguments):
        launch(launched, *arguments)
        if launched is kernel and left:
            left.pop()()

    monkeypatch.setattr(interrupts, "launch", launch_and_call)


def with_a_full_cache(backend):
    """Returns the twins, and inputs whose rows evict changed ones."""
    twins = Twins(backend, [(500, 4, CACHED)], optimizer="exact_adagrad")
    twins.step(batch_of([range(16)]))
    return twins, batch_of([range(100, 110)]).tensors(twins.device)[:2]


@on_triton
def test_a_real_handler_saves_with_the_help_of_another_thread(backend, monkeypatch):
    (twins, inputs), saved = with_a_full_cache(backend), []

    def save(*_):
        (view,) = twins.module.split_embedding_weights()
        saved.append(pool.submit(view.clone).result(timeout=60))

    after_launch(monkeypatch, slots._assign, lambda: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, save)
    try:
        with ThreadPoolExecutor(1) as pool:
            twins.module.prefetch(*inputs)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_equal(saved, twins.plain.split_embedding_weights())


@on_triton
def test_an_error_that_stops_the_repair_too_leaves_it_to_the_next_call(backend, monkeypatch):
    twins, inputs = with_a_full_cache(backend)
    after_launch(monkeypatch, slots._assign, lambda: 1 / 0, times=3)
    for call in (lambda: twins.module(*inputs), twins.module.state_dict):
        with pytest.raises(ZeroDivisionError):
            call()
    twins.assert_same_tables()


@on_triton
def test_an_interrupt_while_the_staging_buffer_grows(backend):
    twins = Twins(backend, [(500, 4, STAGED)])
    batch, host = batch_of([range(10)]), twins.module._engine.host

    def interrupt_once(location):
        del host._describe_memories
        raise KeyboardInterrupt

    host._describe_memories = interrupt_once
    with pytest.raises(KeyboardInterrupt):
        twins.step(batch)
    twins.step(batch)
    twins.assert_same_tables()


@pytest.mark.gpu
def test_a_handler_on_another_stream_is_ordered_among_the_launches(monkeypatch):
    (twins, inputs), saved = with_a_full_cache("cuda"), []

    def save():
        with torch.cuda.Stream():
            torch.cuda._sleep(50_000_000)  # The interrupted call's later launches must wait.
            saved.extend(contents(twins.module))

    after_launch(monkeypatch, slots._assign, save)
    twins.module.prefetch(*inputs)
    torch.cuda.synchronize()
    assert_equal(saved, contents(twins.plain))
    twins.step(batch_of([range(8, 110, 8)]))
    twins.assert_same_tables()


@pytest.mark.gpu
def test_a_graph_is_replayed_straight_after_an_interrupted_flush(monkeypatch):
    twins, inputs = with_a_full_cache("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step(module):
        module(*inputs).sum().backward()

    stream.wait_stream(torch.cuda.current_stream())
    with stream:
        for module in (twins.module, twins.plain) * 2:
            step(module)
    with torch.cuda.graph(graph, stream=stream):
        step(twins.module)
    after_launch(monkeypatch, slots._mark_unchanged, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        twins.module.flush()
    inputs[0].add_(100)
    graph.replay()
    step(twins.plain)
    twins.assert_same_tables()
