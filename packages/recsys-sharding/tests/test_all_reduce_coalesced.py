import pytest
import torch
import torch.distributed as dist

from recsys_sharding import all_reduce_coalesced

from . import kit

SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64)


def tensors_of(rank, dtypes, device):
    """Small whole numbers, so that every sum and average of four is exact."""
    generator = torch.Generator().manual_seed(rank)
    tensors = []
    for dtype in dtypes:
        for shape in ((), (0, 3), (5,), (7, 3), (2, 300)):
            tensors.append(torch.randint(8, shape, generator=generator).to(device, dtype))
        tensors += [tensors[-1].clone().T, tensors[-1].clone()[:, ::2]]
    return tensors


def reduces(kind):
    for op, dtypes in ((SUM, (*FLOATS, torch.int64)), (AVG, FLOATS)):
        everyone = [tensors_of(rank, dtypes, kind) for rank in range(4)]
        expected = [
            sum(parts) if op == SUM else sum(parts) / 4 for parts in zip(*everyone, strict=True)
        ]
        for scratch in (2**20, 2048):
            mine = tensors_of(dist.get_rank(), dtypes, kind)
            with kit.Collectives() as seen:
                all_reduce_coalesced([*mine, mine[2]], None, op, scratch_bytes=scratch)
            torch.testing.assert_close(mine, expected, rtol=0, atol=0)
            if scratch == 2**20:
                assert len(seen.calls) == len(dtypes) - 1  # complex64 travels as float32


def test_every_dtype_shape_and_stride_is_reduced(ranks):
    ranks.run(reduces)


def bounded(kind):
    large = torch.ones(2**19, device=kind)
    tensors = [large, large.clone(), *(torch.ones(40, 50, device=kind).T for _ in range(5))]
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    scratch = set()

    def hook(group, given):
        for storage in (tensor.untyped_storage() for tensor in given):
            if storage.data_ptr() not in own:
                scratch.add((storage.data_ptr(), storage.nbytes()))
        return [dist.all_reduce(tensor, group=group, async_op=True) for tensor in given]

    all_reduce_coalesced(tensors, scratch_bytes=6000, all_reduce_hook=hook)
    assert 0 < sum(nbytes for _, nbytes in scratch) <= 6000
    assert all(tensor.eq(4).all() for tensor in tensors)

    pair, _ = dist.new_subgroups(2)
    all_reduce_coalesced(tensors, pair, SUM)
    assert kind == "cpu" or torch.cuda.current_stream().query()
    assert all(tensor.eq(8).all() for tensor in tensors)


def test_scratch_memory_is_bounded_and_the_result_is_ready(ranks):
    ranks.run(bounded)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (torch.ones(2), {}, "not one tensor"),
        ([torch.ones(2), None], {}, r"tensors\[1\] is not a dense tensor"),
        ([torch.ones(2).int()], {"op": AVG}, "cannot hold an average"),
        ([torch.ones(2)], {"scratch_bytes": 0}, "scratch_bytes"),
        ([torch.ones(2)], {}, "init_process_group"),
    ],
)
def test_bad_arguments_are_named(tensors, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        all_reduce_coalesced(tensors, **options)
