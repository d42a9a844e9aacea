import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.datasets.utils import Batch

from recsys_pipeline import batch_nbytes


def meta(*shape, dtype=torch.float32):
    """A tensor with no values, so that reading any would raise."""
    return torch.empty(shape, dtype=dtype, device="meta")


def test_a_torchrec_batch():
    ids = KeyedJaggedTensor(
        ["a", "b"], meta(11, dtype=torch.int64), meta(11), meta(6, dtype=torch.int32)
    )
    batch = Batch(meta(3, 13), ids, meta(3, dtype=torch.bool))
    assert batch_nbytes(batch) == 3 * 13 * 4 + (11 * 8 + 11 * 4 + 6 * 4) + 3


def test_containers_and_jagged_tensors():
    jagged = JaggedTensor(meta(7, 2, dtype=torch.float16), offsets=meta(4, dtype=torch.int64))
    batch = {"a": [jagged, None, "text"], "b": (KeyedTensor(["k"], [5], meta(2, 5)), 3)}
    assert batch_nbytes(batch) == (7 * 2 * 2 + 4 * 8) + 2 * 5 * 4


def test_nested_and_sparse_tensors_count_what_they_store():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert batch_nbytes(nested) == 5 * 4 + 3 * 8
    assert batch_nbytes(torch.eye(100).to_sparse()) == 100 * 4 + 2 * 100 * 8


def test_a_batch_that_contains_itself():
    batch = {"x": meta(2)}
    batch["self"] = batch
    assert batch_nbytes(batch) == 8
