"""The backward that CUDA graphs use for indexing, against autograd's own."""

import pytest
import torch

from recsys_pipeline._graphs import index_backward

ROWS, COLUMNS = torch.triu_indices(5, 5, offset=1)
ALL = slice(None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("shape", "index", "is_distinct"),
    [
        ((3, 5, 5), (ALL, ROWS, COLUMNS), True),
        ((3, 5, 7, 2), (ALL, ROWS - 5, COLUMNS), True),
        ((5, 5), (ROWS, COLUMNS), True),
        ((2, 3, 9), (ALL, ALL, torch.tensor([8, 0, -2])), True),
        ((3, 5), (ALL, torch.tensor([4, -1])), False),
    ],
)
def test_gradients_equal_autograds(device, shape, index, is_distinct):
    source = torch.randn(shape, device=device, requires_grad=True)
    index = tuple(each if each is ALL else each.to(device) for each in index)
    indices = [None if each is ALL else each for each in index]
    assert index_backward.are_distinct(source, indices) == is_distinct
    ours = index_backward.index(source, index, {index_backward.identify(source, indices)})
    theirs = source[index]
    assert type(ours.grad_fn) is not type(theirs.grad_fn)
    assert torch.equal(ours, theirs)
    grad = torch.randn_like(theirs)
    assert torch.equal(*(torch.autograd.grad(each, source, grad)[0] for each in (ours, theirs)))


@pytest.mark.parametrize(
    "index",
    [
        (None, ROWS, COLUMNS),
        (slice(2), ROWS, COLUMNS),
        (ROWS, ALL, COLUMNS),
        (ALL, COLUMNS, ROWS),
        1,
    ],
)
def test_other_indexing_is_left_alone(index):
    source = torch.randn(5, 5, 5, requires_grad=True)
    distinct = {index_backward.identify(source, [None, ROWS, COLUMNS])}
    ours = index_backward.index(source, index, distinct)
    assert type(ours.grad_fn) is type(source[index].grad_fn)
