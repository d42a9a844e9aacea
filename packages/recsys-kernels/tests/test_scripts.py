"""A script must launch what the function that it was written from would."""

import itertools
import random
import weakref

import pytest
import torch
import triton
from torch.utils._pytree import tree_map
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend

from recsys_kernels import DynamicIds
from recsys_kernels._triton import backend as triton_backend
from recsys_kernels._triton import launch, tiles
from recsys_kernels._triton.backward.sort import KeySorter
from recsys_kernels._triton.launch import Scripted, call
from recsys_kernels._triton.symbols import UNFIT, Trace

from .kit import make_module

MODULES = {
    "mixed": ([(50, 8), (900, 300), (200, 1024)], {"pooling_mode": "mean", "optimizer": "adam"}),
    "half": ([(64, 16), (5000, 16)], {"weights_precision": "fp16"}),
    "raw": ([(300, 4)] * 2, {"pooling_mode": "none", "dynamic_ids": {0: DynamicIds()}}),
}


class Plain(Scripted):
    def __call__(self, *arguments):
        return self._function(*arguments)


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="it listens to the interpreter")
@pytest.mark.parametrize("kind", MODULES)
def test_steps_of_any_size_launch_what_the_plain_functions_do(kind, monkeypatch):
    launches = []

    def listen(kernel, grid):
        def described(value):
            return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value

        return lambda *given, **options: launches.append(
            (kernel, grid, tree_map(described, given), options)
        )

    monkeypatch.setattr(type(triton_backend.mapping.place), "__getitem__", listen)
    monkeypatch.setattr(KeySorter, "_sort_into", lambda *_: None)
    monkeypatch.setattr(tiles, "MOST_MERGED_IDS", 2**16)
    monkeypatch.setattr(tiles, "FEWEST_COUNTED_ELEMENTS", 2**18)
    monkeypatch.setattr(tiles, "sorts_beside_copy", lambda ids, _: ids > 2**19)
    specs, options = MODULES[kind]
    scripted = make_module("interpreter", specs, **options)
    monkeypatch.setattr(triton_backend, "Scripted", Plain)
    plain = make_module("interpreter", specs, **options)

    def step(module, ids, samples, weighted, trains):
        launches.clear()
        offsets = torch.empty(len(specs) * samples + 1, dtype=torch.int64)
        weights = torch.empty(ids) if weighted else None
        with torch.set_grad_enabled(trains):
            output = module(torch.empty(ids, dtype=torch.int64), offsets, weights)
        if trains:
            output.backward(torch.empty_like(output))
        return list(launches)

    rng = random.Random(0)
    for _ in range(40):
        ids, samples = 2 ** rng.uniform(0, 22), 2 ** rng.uniform(0, 14)
        mode = rng.random() < 0.3, rng.random() < 0.8
        for _ in range(6):  # Near sizes share a script, or only just fail its checks.
            sizes = [int(size * rng.uniform(0.7, 1.3)) for size in (ids, samples)]
            assert step(scripted, *sizes, *mode) == step(plain, *sizes, *mode) != []


@pytest.mark.parametrize("specialised", [True, False])
def test_arguments_that_share_a_script_share_tritons_variant(specialised):
    floats, halves = torch.zeros(64), torch.zeros(64, dtype=torch.float16)
    tensors = [None, floats, floats[1:], floats[4:], torch.zeros(0), halves, halves[4:], halves[8:]]
    numbers = [-(2**31) - 1, -16, 0, 1, 2, 15, 16, 17, 2**31 - 16, 2**31 - 1, 2**31, 2**40 + 1]

    def variant_of(argument):
        return native_specialize_impl(BaseBackend, argument, False, specialised, True)

    scripts = []
    for given in itertools.chain(tensors, numbers, itertools.product(tensors, numbers)):
        fitting = [variant for script, variant in scripts if script(given) is not UNFIT]
        if not fitting:
            trace = Trace()
            _, example = launch.lower(trace, trace.stand_in("given", given), specialised)
            scripts.append((trace.script(["given"], None), variant_of(example)))
        assert (fitting or [scripts[-1][1]]) == [variant_of(given)]
    # Five kinds of tensor, six of number, and their pairs. Alone, each may have only three.
    assert len(scripts) == (5 + 6 if specialised else 3 + 3) + 5 * 6


def test_a_script_frees_each_tensor_after_its_last_use_and_keeps_no_argument():
    seen = []

    def note(tensor):
        seen.append((weakref.ref(tensor), [earlier() is not None for earlier, _ in seen]))

    def function(given):
        call(note, given)
        for _ in range(2):
            call(note, given.new_empty(given.numel() * 2))

    scripted = Scripted(function)
    scripted(torch.zeros(3))
    assert seen[2][1] == [True, False]
    assert seen[0][0]() is None


@pytest.mark.parametrize("leak", [len, lambda x: range(x.numel()), lambda x: {x.numel()}])
def test_a_size_cannot_get_into_a_script_as_a_constant(leak):
    with pytest.raises(TypeError):
        Scripted(leak)(torch.zeros(3))
