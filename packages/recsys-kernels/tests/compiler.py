"""Compiles a module's kernels for an H100 where there is no GPU. Run it as a script.

The interpreter accepts code that the compiler refuses, and says nothing of registers. Nor does
it take the direct way through `launch`.
"""

import json
import re
import subprocess
import sys
import tempfile
import zlib

import torch
import triton
from triton.backends.compiler import GPUTarget

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_kernels._triton import plan

from .kit import triton_on_cpu


class AbsentHopper:
    """Triton's driver for a GPU that is not there. It notes what it is to load and launch."""

    def __init__(self):
        self.utils, self.kernels, self.launches = self, {}, []

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 7

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 * 1024}

    def load_binary(self, name, cubin, shared, device):
        self.kernels[self.loading] = name, cubin
        return None, zlib.crc32(cubin), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, described, on_enter, on_exit, *arguments):
            values = as_launched(tuple(source.signature.values()), arguments)
            call = [metadata.hash, x, y, z, stream, function, packed, values]
            self.launches.append({"direct": on_enter is None, "call": call})

        self.loading = metadata.hash  # Triton makes the launcher, and then loads its kernel.
        return launch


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


def step(specs, options, batches):
    """Forward, backward and statistics for each (samples, bag length, weighted)."""
    with triton_on_cpu():
        module = TableBatchedEmbeddingBags(specs, device="cpu", **options)
    for samples, length, weighted in batches:
        offsets = torch.arange(len(specs) * samples + 1) * length
        indices = torch.zeros(len(specs) * samples * length, dtype=torch.int64)
        weights = torch.ones(len(indices), requires_grad=True) if weighted else None
        output = module(indices, offsets, weights)
        output.backward(torch.empty_like(output))
        shape = module._engine.shape_of(len(indices), len(offsets), None)
        module._engine.prepare_to_count(shape, indices, offsets)
        module._engine.count_ids(shape, indices, offsets)


def main(cases):
    gpu = AbsentHopper()
    triton.runtime.driver.set_active(gpu)
    plan.supports_pdl = lambda device: True

    def launches():
        gpu.launches = []
        for case in cases:
            step(*case)
        return gpu.launches

    def profiler(launch):
        """While one listens, every launch goes through Triton's own dispatch."""

    triton.knobs.runtime.launch_enter_hook.add(profiler)
    profiled = launches()
    triton.knobs.runtime.launch_enter_hook.remove(profiler)
    plain = launches()
    kernels = [resources(*kernel) for kernel in gpu.kernels.values()]
    return {"kernels": kernels, "profiled": profiled, "plain": plain}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
