"""Compiles a module's kernels for an H100 where there is no GPU. Run it as a script.

The interpreter accepts code that the compiler refuses, and says nothing of registers.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_kernels._triton import plan

from .kit import triton_on_cpu


class AbsentHopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching():
    """Returns a dict that collects each compiled variant, by its hash."""
    variants, run = {}, JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        variants[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentHopper())
    JITFunction.run = compile_only
    plan.can_start_early = lambda device: True
    return variants


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"name": kernel.name, "registers": int(registers), "spilled_bytes": int(stack)}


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


if __name__ == "__main__":
    compiled = compile_instead_of_launching()
    for case in json.loads(sys.argv[1]):
        step(*case)
    print(json.dumps([resources(kernel) for kernel in compiled.values()]))
