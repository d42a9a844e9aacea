"""Writes that a tensor's version misses are seen on the host, and reads cost no comparison."""

import pytest
import torch

from recsys_pipeline._overlap import mutation
from recsys_pipeline._overlap.mutation import CHANGED, MutationCheck, WriteWatch

WRITES = {
    "data": lambda ids, other: ids.data.add_(1),
    "view": lambda ids, other: ids[2:].data.copy_(other[2:]),
    "out": lambda ids, other: torch.add(other, 1, out=ids.data),
    "dlpack": lambda ids, other: torch.from_dlpack(ids[2:]).zero_(),
    "storage": lambda ids, other: ids.untyped_storage().fill_(1),
    "assigned": lambda ids, other: setattr(ids, "data", other),
    "narrowed": lambda ids, other: setattr(ids, "data", ids[1:]),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def watched(request, monkeypatch):
    monkeypatch.setattr(mutation, "_MARKED_DEVICE", request.param)
    ids, other = (torch.arange(start, start + 8, device=request.param) for start in (0, 8))
    check, writes = MutationCheck(ids).save_values(), WriteWatch([ids, other])
    writes.watch()
    return ids, other, check, writes


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen_at_once_and_from_then_on(watched, write):
    ids, other, check, writes = watched
    WRITES[write](ids, other)
    for _ in range(2):
        assert check.what_changed(writes.pause()) == CHANGED
        writes.watch()


def test_reads_need_no_comparison(watched):
    ids, other, _, writes = watched
    assert int((ids[1:] % 3).float().sum() + torch.cat([ids, other]).max()) == 22
    assert set(writes.pause()) == {id(ids), id(other)}
    address = ids.data_ptr()  # as a lookup's kernel asks for it
    writes.watch()
    assert set(writes.pause()) == {id(ids), id(other)}
    assert ids.data_ptr() == address


def test_a_write_that_changes_nothing_is_no_change(watched):
    ids, other, check, writes = watched
    ids.data.clamp_(min=0)
    assert set(writes.pause()) == {id(other)}
    assert check.what_changed(writes.pause()) is None
