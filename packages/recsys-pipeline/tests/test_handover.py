"""A graph's own copies of its inputs and outputs."""

import contextlib
from unittest import mock

import pytest
import torch

from recsys_pipeline._graphs import handover, recording
from testkit import simulated_graphs
from testkit.ranks import KINDS

DTYPES = (torch.bool, torch.bfloat16, torch.int32, torch.float32, torch.int64, torch.complex128)


def through_a_graph(targets, device):
    """Return a function that fills `targets` in a graph, and returns that graph's copy of them."""
    copies = handover.Handover(device := torch.empty(0, device=device).device)
    with (
        simulated_graphs.simulating() if device.type == "cpu" else contextlib.nullcontext(),
        recording.Recorder(device).capturing(False) as graph,
    ):
        copies.capture_inputs(targets)
        copies.capture_outputs(targets)
    return lambda sources: copies.replay(graph, sources)


def of_every_layout(device):
    tensors = []
    for dtype in DTYPES:
        matrix = torch.randint(2 if dtype is torch.bool else 99, (7, 5), device=device).to(dtype)
        tensors += [matrix, matrix.T, matrix[2, 3], matrix[:1, 2], matrix[:0], matrix.flatten()[3:]]
        tensors += [matrix[0].expand(2, 5), matrix[:1].T, matrix[:1, :1], matrix[:, ::2]]
    return [*tensors, torch.randn(3, dtype=torch.complex64, device=device).conj()]


@pytest.mark.parametrize("most_rows", [9, 1000])
@pytest.mark.parametrize("device", KINDS)
def test_every_dtype_and_layout_goes_in_and_out(device, most_rows):
    torch.manual_seed(0)
    steps = [of_every_layout(device) for _ in range(3)]
    with mock.patch.object(handover, "_MOST_ROWS", most_rows):
        replay = through_a_graph(targets := [*map(torch.zeros_like, steps[0])], device)
    torch.testing.assert_close([*map(replay, steps)], steps, rtol=0, atol=0)
    torch.testing.assert_close(targets, steps[-1], rtol=0, atol=0)


@pytest.mark.parametrize("start", [0, 1, 16])
@pytest.mark.parametrize("device", KINDS)
def test_only_the_rows_that_both_have_are_written(device, start):
    torch.manual_seed(0)
    size = 40_000_003 if device == "cuda" else 1003
    memory = torch.zeros(size + 64, dtype=torch.uint8, device=device)
    replay, expected = through_a_graph([memory[32:-32]], device), memory.clone()
    for rows in (size + 9, size, size // 2, 17, 16, 1, 0):
        source = torch.randint(1, 256, (start + rows,), dtype=torch.uint8, device=device)[start:]
        expected[32:-32][:rows] = source[:size]
        assert torch.equal(replay([source])[0], expected[32:-32])
        assert torch.equal(memory, expected)


@pytest.mark.gpu
def test_a_host_that_runs_ahead_neither_waits_nor_mixes_up_the_steps():
    steps = [[torch.full((999,), step, device="cuda")] for step in range(50)]
    targets = [torch.zeros_like(steps[0][0])]
    replay = through_a_graph(targets, "cuda")
    for step in [*map(replay, steps)]:  # So that the allocator has the memory.
        step.clear()
    torch.cuda._sleep(2 * 10**9)
    slept = torch.cuda.current_stream().record_event()
    found = [*map(replay, steps)]
    assert not slept.query()
    torch.testing.assert_close(found, steps)
