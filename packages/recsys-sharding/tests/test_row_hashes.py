"""The record of changed rows finds exactly the rows whose bits differ."""

from unittest import mock

import pytest
import torch

from recsys_sharding import _row_hashes
from recsys_sharding._checkpoint.files import shards
from recsys_sharding._checkpoint.files.shards import RowRecord, Shard

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYOUTS = {
    "float32": lambda: torch.randn(301, 8),
    "odd float16 at an odd place": lambda: torch.randn(301 * 3 + 1).half()[1:].view(301, 3),
    "even float16 at an odd place": lambda: torch.randn(301 * 4 + 1).half()[1:].view(301, 4),
    "a column of int64": lambda: torch.randint(2**62, (301, 2))[:, 0],
    "one column": lambda: torch.randn(1, 301).T,
    "three dimensions": lambda: torch.randn(301, 2, 3, dtype=torch.float64),
    "bytes": lambda: torch.randint(-128, 128, (301, 5), dtype=torch.int8),
}


def bits(tensor):
    return [row.tobytes() for row in tensor.cpu().numpy()]


def changed(record, tensor):
    changes = record.compare([Shard("key", (0,), tensor)])
    record.accept(changes)
    return next(iter(changes.values()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
@mock.patch.object(shards, "_COMPARED_AT_ONCE", 7)
@mock.patch.dict(_row_hashes._WORDS_AT_ONCE, cpu=20, cuda=20)
def test_the_changed_rows_are_those_of_a_plain_loop(layout, device):
    torch.manual_seed(0)
    with torch.device(device):
        tensor, record = LAYOUTS[layout](), RowRecord()
    assert changed(record, tensor).rows is None
    for edit in (torch.neg, torch.zeros_like, lambda x: x.flip(0), lambda x: x.flip(-1), abs):
        before, rows = bits(tensor), torch.randperm(len(tensor))[:40]
        tensor[rows] = edit(tensor[rows])
        change = changed(record, tensor)
        assert change.rows.tolist() == [i for i, row in enumerate(bits(tensor)) if row != before[i]]
        assert change.digest == changed(RowRecord(), tensor.cpu().clone()).digest
        assert (change.digest == change.old_digest) == (not len(change.rows))


def test_every_flip_of_one_or_two_bits_changes_a_rows_hash():
    places = torch.arange(4 * 32)
    flips = torch.zeros(len(places), 4, dtype=torch.int32)
    flips[places, places // 32] = (1 << places % 32).int()
    first, second = torch.triu_indices(len(places), len(places), 1)
    flips = torch.cat([torch.zeros_like(flips[:1]), flips, flips[first] ^ flips[second]])
    row = torch.tensor([0.5, -3, 0, 1e-3]).view(torch.int32)
    assert len(_row_hashes.hash_rows(row ^ flips).unique()) == len(flips)


def test_a_row_that_is_nan_and_stays_so_has_not_changed():
    tensor, record = torch.tensor([[torch.nan, 1], [0, 2]]), RowRecord()
    changed(record, tensor)
    tensor[1, 0] = -0.0
    assert changed(record, tensor).rows.tolist() == [1]
