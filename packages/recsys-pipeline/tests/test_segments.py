import random

import pytest
import torch

from recsys_pipeline._graphs.segments import move_segments
from testkit.ranks import KINDS


def spans(draw, segments, longest):
    """Return disjoint sources and targets, in different orders and with gaps, and both sizes."""
    counts = [draw.choice([0, draw.randrange(longest)]) for _ in range(segments)]
    places = []
    for _ in range(2):
        starts, end = [0] * segments, 0
        for index in draw.sample(range(segments), segments):
            starts[index] = end + draw.randrange(3)
            end = starts[index] + counts[index]
        places.append((starts, end))
    return places[0], counts, places[1]


@pytest.mark.parametrize("device", KINDS)
@pytest.mark.parametrize(
    ("dtype", "width", "segments", "longest"),
    [(torch.int64, (), 7, 50_000), (torch.int32, (), 5000, 9), (torch.float32, (3,), 9, 900)],
)
def test_segments_move_as_in_a_loop_and_are_cut_off_at_the_ends(
    device, dtype, width, segments, longest
):
    (starts, rows), counts, (targets, size) = spans(random.Random(0), segments, longest)
    for cut in (0, 5):
        source = torch.randn(rows - cut, *width).mul(1000).to(device, dtype)
        source.requires_grad_(dtype.is_floating_point)
        expected = torch.full((size - cut, *width), -1, dtype=dtype)
        on_host = source.cpu()
        for start, count, target in zip(starts, counts, targets, strict=True):
            count = max(min(count, len(source) - start, len(expected) - target), 0)
            expected[target : target + count] = on_host[start : start + count]
        given = (torch.tensor(each, device=device) for each in (starts, counts, targets))
        found = move_segments(source, *given, size - cut, -1)
        assert torch.equal(found.cpu(), expected)
        if source.requires_grad:
            grad = torch.randn_like(expected)
            (ours,) = torch.autograd.grad(found, source, grad.to(device))
            assert torch.equal(ours, torch.autograd.grad(expected, source, grad)[0])
