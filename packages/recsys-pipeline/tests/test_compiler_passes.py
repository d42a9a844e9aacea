"""What the pipeline changes in a graph before Inductor compiles it."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from recsys_pipeline._compile import jagged, rounding, slices
from testkit.ranks import KINDS


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("device", KINDS)
def test_padding_and_its_gradient_equal_fbgemms(device, seed):
    torch.manual_seed(seed)
    lengths, longest, shape = torch.randint(5, (7,)), seed % 5 + 1, (3,) * (seed % 2)
    offsets = [torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(device)]
    count = int(lengths.sum())
    values = torch.randn(count + seed % 3, *shape, device=device)  # The last rows are in no bag.
    own = values[:count].clone().requires_grad_()
    expected = torch.ops.fbgemm.jagged_to_padded_dense(own, offsets, [longest], -2.0)
    expected.backward(grad := torch.randn_like(expected))
    assert torch.equal(jagged._pad(values, offsets, [longest], -2.0), expected)
    found = jagged._unpad(grad, offsets, len(values))
    assert torch.equal(found[:count], own.grad)
    assert not found[count:].any()


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_slices_is_joined_without_a_cat(seed):
    draw = random.Random(seed)
    widths, dim = [draw.choice((2, 4, 6)) for _ in range(6)], draw.choice((0, 1, -1))
    order = draw.choices(range(6), k=5) if seed % 3 else range(seed % 2, 6)

    def join(x):
        parts = list(x.split(widths, dim))
        parts[2] = torch.ops.aten.slice(x, dim, sum(widths[:2]), sum(widths[:3]))
        return torch.cat([parts[at] for at in order], dim)

    x = torch.randn(sum(widths), 3, 5).movedim(0, dim)
    traced = make_fx(join, tracing_mode="fake")(x)
    slices.fuse_concatenations(traced.graph)
    traced.recompile()
    assert "aten.cat" not in traced.code
    assert torch.equal(traced(x), join(x))


@pytest.mark.parametrize("beside", [torch.bfloat16, torch.float32])
def test_readers_share_autocasts_copy_only_if_nothing_but_embeddings_is_rounded(beside):
    cast = torch.ops.prims.convert_element_type.default

    def cross(embeddings, dense):
        marked = torch.ops.recsys_pipeline.embeddings(embeddings)
        x = torch.cat([marked, cast(dense, torch.float32)], 1).view(-1)
        return x * 2, cast(x, torch.bfloat16)

    inputs = torch.randn(3, 4), torch.randn(3, 2, dtype=beside)
    traced, x = make_fx(cross, tracing_mode="fake")(*inputs), torch.cat(inputs, 1).view(-1)
    rounding.share_casts(traced.graph)
    traced.recompile()
    assert torch.equal(traced(*inputs)[0], x.to(beside).float() * 2)
