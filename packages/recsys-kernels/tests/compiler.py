"""Compiles a module's kernels for a GPU that is not there. Run it as a script.

The interpreter accepts code that the compiler refuses, and says nothing of registers. Nor does
it take `launch`'s direct path.
"""

import gc
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import threading
import zlib
from concurrent.futures import ProcessPoolExecutor

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from recsys_kernels import DynamicIds, TableBatchedEmbeddingBags, defer_updates
from recsys_kernels._triton import launch, plan, tiles
from recsys_kernels._triton.backward.merge_sort import merge_sort
from recsys_kernels._triton.variable_batch import lay_out

from .kit import triton_on_cpu

# Each card's target, and the KiB of shared memory that it allows a block.
CARDS = {
    "A100": (GPUTarget("cuda", 80, 32), 163),
    "L4": (GPUTarget("cuda", 89, 32), 99),
    "H100": (GPUTarget("cuda", 90, 32), 227),
    "B200": (GPUTarget("cuda", 100, 32), 227),
    "MI300X": (GPUTarget("hip", "gfx942", 64), 64),
}
MOST_THREADS = 1024


class AbsentGpu:
    """Triton's driver for a GPU that is not there. It notes what it is to load and launch.
    Triton refuses to load a kernel that needs more threads or memory than this reports."""

    def __init__(self, card):
        self.target, self.shared_kib = CARDS[card]
        self.utils, self.kernels, self.launches = self, {}, []
        self.loading = threading.local()

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 7

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_kib * 1024}

    def load_binary(self, name, cubin, shared, device):
        self.kernels[self.loading.hash] = name, cubin
        return self.loading.hash, zlib.crc32(cubin), 0, 0, MOST_THREADS

    def unload_module(self, module):
        del self.kernels[module]

    def launcher_cls(self, source, metadata):
        def record(x, y, z, stream, function, packed, described, on_enter, on_exit, *arguments):
            assert metadata.hash in self.kernels, f"{metadata.name} was unloaded"
            values = as_launched(tuple(source.signature.values()), arguments)
            call = [metadata.hash, x, y, z, stream, function, packed, values]
            self.launches.append({"direct": on_enter is None, "call": call})

        self.loading.hash = metadata.hash  # Triton makes the launcher, and then loads its kernel.
        return record


def as_launched(kind, value):
    """What Triton's launcher takes from an argument, but for addresses, which vary between steps.
    It reads a tuple only where the signature has one, and skips constants."""
    if isinstance(kind, tuple):
        return [as_launched(*pair) for pair in zip(kind, value, strict=True)]
    if kind.startswith("*"):
        return bool(value if isinstance(value, int) else value.data_ptr())
    return None if kind == "constexpr" else value


def resources(name, cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"name": name, "registers": int(registers), "spilled_bytes": int(stack)}


def step(specs, options, batches, deferred=False):
    """Forward, backward and statistics for each (samples, bag length, weighted)."""
    with triton_on_cpu():
        module = TableBatchedEmbeddingBags(specs, device="cpu", **options)
    updates = defer_updates(module) if deferred else None
    for samples, length, weighted in batches:
        offsets = torch.arange(len(specs) * samples + 1) * length
        indices = torch.zeros(len(specs) * samples * length, dtype=torch.int64)
        weights = torch.ones(len(indices), requires_grad=True) if weighted else None
        output = module(indices, offsets, weights)
        output.backward(torch.empty_like(output))
        shape = module._engine.shape_of(len(indices), len(offsets), None)
        module._engine.prepare_to_count(shape, indices, offsets)
        module._engine.count_ids(shape, indices, offsets)
    if rows := module.host_rows():
        values = module.weights.new_empty(1, specs[0][1])
        rows.read(0, indices[:1], values)
        rows.write(0, indices[:1], values)
        if updates:
            updates.step()


def pretend(card):
    gpu = AbsentGpu(card)
    triton.runtime.driver.set_active(gpu)
    torch.version.hip = "7.0" if gpu.target.backend == "hip" else None
    # ROCm's torch gives gfx942 a capability too.
    capability = (9, 4) if torch.version.hip else divmod(gpu.target.arch, 10)
    torch.cuda.get_device_capability = lambda device: capability
    tiles.FEWEST_COUNTED_ELEMENTS = 0
    supports_pdl = plan.supports_pdl
    plan.supports_pdl = lambda device: supports_pdl(torch.device("cuda"))
    return gpu


def load(card, cases):
    """Compile and load every kernel for a card, and return their names."""
    gpu, pdl = pretend(card), plan.supports_pdl(None)
    tiles.WINDOWS_TO_MERGE = 1  # Or only a batch of millions would launch every kernel.
    tiles.scouts = lambda *_: 1
    tiles.MOST_MERGED_IDS = 0
    launch._QUIET_SECONDS = 0
    for case in cases:
        step(*case)
    specs, options, batches = cases[0]
    step(specs, options, batches[:1], deferred=True)
    dynamic = {"dynamic_ids": {0: DynamicIds(admit_after=2)}}
    step([(300, 8, "managed", "cpu")], dynamic, [(1, 1, False)], deferred=True)
    merge_sort(torch.zeros(tiles.FIRST_LIST + 1, dtype=torch.int32), None, pdl)
    lay_out(torch.zeros(4, 2, dtype=torch.int64), 1, 1, pdl)
    return sorted({name for name, _ in gpu.kernels.values()})


def load_on_each(cards, cases):
    """Run `load` for each card in a fork of this process, so that all share its slow start."""
    triton_key()  # This hashes Triton's binaries, and is cached.
    loaded = {}
    for card in cards:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            loaded[card] = fork.submit(load, card, cases).result()
    return loaded


def leave_on_disk(card, cases):
    pretend(card)
    for case in cases:
        step(*case)
    return hashes(-1)


def hashes(order):
    """Return Triton's hash of each of our functions, asking in this direction."""
    modules = [module for name, module in sorted(sys.modules.items()) if "kernels._" in name]
    values = [value for module in modules for value in vars(module).values()][::order]
    return {value.cache_key for value in values if type(value) is triton.JITFunction}


def launch_both_ways(card, cases):
    """Run the cases through Triton's dispatch and then directly, and return what was launched.
    Another process compiles them first, in the opposite order."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        first_hashes = fork.submit(leave_on_disk, card, cases[::-1]).result()
    gpu, found = pretend(card), []
    triton.knobs.compilation.listener = lambda cache_hit, **_: found.append(cache_hit)

    def launches():
        gpu.launches = []
        for case in cases:
            step(*case)
        return gpu.launches

    def profiler(described):
        """While one listens, every launch goes through Triton's own dispatch."""

    triton.knobs.runtime.launch_enter_hook.add(profiler)
    profiled = launches()
    triton.knobs.runtime.launch_enter_hook.remove(profiler)
    # Direct launches must outlive Triton's own references to the kernels.
    gc.unfreeze()
    for function in gc.get_objects():
        if type(function) is triton.JITFunction:
            function.device_caches.clear()
    gc.collect()
    plain = launches()
    found.append(hashes(1) == first_hashes)
    kernels = [resources(*kernel) for kernel in gpu.kernels.values()]
    return {"kernels": kernels, "profiled": profiled, "plain": plain, "found_on_disk": found}


if __name__ == "__main__":
    gc.freeze()  # Compiling makes many objects, and each collection would walk all of torch's.
    job, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[job](*arguments)))
