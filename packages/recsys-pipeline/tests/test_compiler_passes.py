"""What the pipeline changes in a graph before Inductor compiles it."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from recsys_pipeline._compile import jagged, products, rounding, slices
from recsys_pipeline._compile.compiler import Compiler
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


@pytest.mark.parametrize(("dense", "stride"), [(4, 20), (3, 16)])
@pytest.mark.parametrize("by_feature", [False, True])
def test_the_embeddings_gradient_is_copied_only_to_align_it(by_feature, dense, stride):
    def loss_of(embeddings, weights):
        rows = torch.cat(embeddings.split([4] * 4, 1), 1) if by_feature else embeddings
        return (torch.cat([weights[:, :dense], rows], 1) @ weights.T).square().sum()

    given = torch.randn(5, 16, requires_grad=True), torch.randn(5, 16 + dense, requires_grad=True)
    found = torch.autograd.grad(Compiler(None).call(loss_of, given, {}, "test", False), given)
    torch.testing.assert_close(found, torch.autograd.grad(loss_of(*given), given))
    assert found[0].stride() == (stride, 1)


def operands(sizes, dtype, device, batch=(5,)):
    """Yield two factors in each layout, with spare memory around them that holds NaN."""
    rows, terms, columns = sizes
    for flips in itertools.product((False, True), repeat=2):
        pair = []
        for shape, flip in zip(((rows, terms), (terms, columns)), flips, strict=True):
            height, width = shape[::-1] if flip else shape
            memory = torch.full(
                (*batch, height + 1, width + 4), math.nan, dtype=dtype, device=device
            )
            part = memory[..., :height, :width].normal_()
            pair.append(part.mT if flip else part)
        yield pair


def assert_is_their_product(found, left, right):
    expected = left.double() @ right.double()
    rounding = 1e-5 if left.dtype is torch.float32 else torch.finfo(left.dtype).eps
    assert found.dtype is left.dtype
    torch.testing.assert_close(found.double(), expected, rtol=rounding, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(1, 9, 7), (9, 1, 7), (9, 300, 1), (1, 1, 1), (1, 0, 3)])
def test_a_product_with_a_vector_becomes_a_sum(sizes, dtype):
    torch.manual_seed(0)
    for op, batch in ((torch.ops.aten.mm.default, ()), (torch.ops.aten.bmm.default, (5,))):
        for pair in operands(sizes, dtype, "cpu", batch):
            assert_is_their_product(products.decompositions()[op](*pair), *pair)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [(27, 128, 27), (2, 3, 5), (256, 40, 32), (65, 33, 126)])
def test_small_matrices_are_multiplied_as_in_float64(sizes, dtype):
    torch.manual_seed(0)
    for pair in operands(sizes, dtype, "cuda"):
        assert_is_their_product(products.small_bmm(*pair), *pair)
        assert products.small_bmm(*(each[:0] for each in pair)).shape == (0, sizes[0], sizes[2])


@pytest.mark.parametrize(
    ("sizes", "copies"),
    [((8, 4, 8), [0, 0, 0, 0]), ((768, 4, 8), [0, 0, 1, 0]), ((8, 4, 4096), [0, 0, 1, 1])],
)
def test_an_operand_is_transposed_only_where_it_is_used_enough(sizes, copies):
    for pair, expected in zip(operands(sizes, torch.float32, "cpu", ()), copies, strict=True):
        traced = make_fx(lambda a, b: a @ b, tracing_mode="fake")(*pair)
        with mock.patch.object(products, "_is_tf32_on_hopper"):
            products.transpose_operands(traced.graph)
        traced.recompile()
        assert traced.code.count("inductor_force_stride_order.default") == expected
        assert_is_their_product(traced(*pair), *pair)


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
