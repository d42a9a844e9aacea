"""FBGEMM's TBEs given out-of-range ids, compared with the same TBEs given none."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)

from recsys_sharding._common.sharded import bounds

ROWS, WIDTH, FEATURE_TABLES = [5, 9, 7], 4, [0, 1, 1, 2]
# Two bags a feature. Of the rows 0, the first table's is read in the first batch alone, the
# second's always and the third's never.
BATCHES = [
    [[0, 4], [2], [8], [], [0, 3], [1], [6], [1, 1]],
    [[-1, 5, 4], [2], [8, 9], [-2], [-1, 0], [2**40], [-1], [7]],
]
OPTIMIZERS = {
    "dense": None,
    "adagrad": {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD},
    "decay": {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "weight_decay": 0.5,
        "weight_decay_mode": WeightDecayMode.L2,
    },
    "adam": {"optimizer": EmbOptimType.ADAM},
}
# FBGEMM's CPU build has no Adam, and its dense TBE pools sequences.
CASES = [
    pytest.param(way, optimizer, pooling, marks=[pytest.mark.gpu] * (way == "cuda"))
    for way in ("cpu", "cpu as cuda", "cuda")
    for optimizer, pooling in itertools.product(OPTIMIZERS, ("SUM", "MEAN", "NONE", "variable"))
    if way == "cuda" or not (optimizer == "adam" or (optimizer, pooling) == ("dense", "NONE"))
]


def make_tbe(device, optimizer, pooling="SUM", guarded=True, **options):
    pooling = PoolingMode[pooling]
    if OPTIMIZERS[optimizer] is None:
        specs = [(rows, WIDTH) for rows in ROWS]
        tbe = DenseTableBatchedEmbeddingBagsCodegen(
            specs, FEATURE_TABLES, pooling_mode=pooling, use_cpu=device == "cpu"
        )
    else:
        location = EmbeddingLocation.HOST if device == "cpu" else EmbeddingLocation.DEVICE
        specs = [(rows, WIDTH, location, ComputeDevice[device.upper()]) for rows in ROWS]
        tbe = SplitTableBatchedEmbeddingBagsCodegen(
            specs, FEATURE_TABLES, pooling_mode=pooling, **OPTIMIZERS[optimizer], **options
        )
    for table in tbe.split_embedding_weights():
        table.copy_(torch.linspace(1, 2, table.numel()).view_as(table))
    if guarded:
        config = SimpleNamespace(fused_params=options)
        group = SimpleNamespace(emb_module=tbe, _feature_table_map=FEATURE_TABLES, config=config)
        bounds.guard_if_fbgemm(group)
    return tbe


def tensors(bags, device):
    ids, ends = [row for bag in bags for row in bag], itertools.accumulate(map(len, bags))
    return torch.tensor(ids, device=device), torch.tensor([0, *ends], device=device)


def state_of(tbe):
    if isinstance(tbe, DenseTableBatchedEmbeddingBagsCodegen):
        return tbe.weights.grad
    steps = tbe.iter, tbe.iter_cpu
    return tbe.split_embedding_weights(), tbe.split_optimizer_states(), steps


@contextlib.contextmanager
def no_host_wait(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("way", "optimizer", "pooling"), CASES)
def test_out_of_range_ids_and_evaluations_change_no_state(way, optimizer, pooling, monkeypatch):
    if way == "cpu as cuda":
        monkeypatch.setattr(bounds._Guard, "_masks", lambda *_: True)
    device, is_variable = way.split()[0], pooling == "variable"
    counts = [3, 1, 2, 2] if is_variable else [2] * 4
    options = {"batch_size_per_feature_per_rank": [[n] for n in counts]} if is_variable else {}
    tbe = make_tbe(device, optimizer, "SUM" if is_variable else pooling)
    plain = make_tbe(device, optimizer, "NONE" if pooling == "NONE" else "SUM", guarded=False)
    limits = [
        ROWS[table] for table, n in zip(FEATURE_TABLES, counts, strict=True) for _ in range(n)
    ]
    for step, bags in enumerate(BATCHES):
        flags = [[0 <= row < limit for row in bag] for bag, limit in zip(bags, limits, strict=True)]
        is_real = torch.tensor([*itertools.chain(*flags)], device=device)
        kept = [[*itertools.compress(*pair)] for pair in zip(bags, flags, strict=True)]
        if pooling == "MEAN":
            shares = [1 / len(bag) for bag, real in zip(bags, kept, strict=True) for _ in real]
            options["per_sample_weights"] = torch.tensor(shares, device=device)
        wanted = plain(*tensors(kept, device), **options)
        wanted.square().sum().backward()
        options.pop("per_sample_weights", None)

        ids, offsets = tensors(bags, device)
        with torch.no_grad():
            tbe(ids, offsets, **options)
        # FBGEMM itself waits in Adam's first step, and to describe a variable batch.
        with no_host_wait(device if step and not is_variable else "cpu"):
            found = tbe(ids, offsets, **options)
            found.square().sum().backward()
        if pooling == "NONE":
            assert not found[~is_real].any()
            found = found[is_real]
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(state_of(tbe), state_of(plain))
        assert tbe.bounds_check_warning == (~is_real & (ids != -1)).sum()
        assert torch.equal(ids, tensors(bags, device)[0])


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_out_of_range_ids():
    tbe, plain = (make_tbe("cuda", "decay", guarded=each) for each in (True, False))
    first = [[0]] * 8
    ids, offsets = tensors(first, "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        tbe(ids, offsets).sum().backward()
    with torch.cuda.graph(graph, stream=stream):
        tbe(ids, offsets).sum().backward()
    ids.copy_(torch.tensor([3, -1, 3, 99, 3, -1, -5, 3]))
    graph.replay()
    second = [[3], [], [3], [], [3], [], [], [3]]
    for bags in (first, second):
        plain(*tensors(bags, "cuda")).sum().backward()
    torch.testing.assert_close(state_of(tbe), state_of(plain))


@pytest.mark.parametrize("optimizer", ["dense", "adagrad"])
def test_the_bounds_check_mode_is_honoured(optimizer):
    ids, offsets = tensors(BATCHES[1], "cpu")
    unchecked = make_tbe("cpu", optimizer, bounds_check_mode=BoundsCheckMode.NONE)
    assert torch.equal(unchecked(ids, offsets), make_tbe("cpu", optimizer)(ids, offsets))
    assert not unchecked.bounds_check_warning
    fatal = make_tbe("cpu", optimizer, bounds_check_mode=BoundsCheckMode.V2_FATAL)
    with pytest.raises(RuntimeError, match="idx < num_rows"):
        fatal(ids, offsets)


def test_a_prefetch_is_given_the_ids_that_the_forward_looks_up():
    tbe, (ids, offsets) = make_tbe("cpu", "adagrad"), tensors(BATCHES[1], "cpu")
    with mock.patch.object(type(tbe), "prefetch") as fbgemms:  # It needs a GPU.
        tbe.prefetch(ids, offsets)
    assert fbgemms.call_args.args[1].tolist() == [4, 2, 8, 0]
    assert torch.equal(ids, tensors(BATCHES[1], "cpu")[0])


def test_backward_reads_no_memory_past_the_offsets_of_an_empty_last_shard():
    specs = [(rows, WIDTH, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in (5, 0)]
    tbe = SplitTableBatchedEmbeddingBagsCodegen(specs, learning_rate=1.0)
    tbe.hash_size_cumsum = torch.tensor([0, 5, 5, 2**40])[:-1]  # What the heap may hold next.
    config = SimpleNamespace(fused_params={})
    bounds.guard_if_fbgemm(
        SimpleNamespace(emb_module=tbe, _feature_table_map=[0, 1], config=config)
    )
    expected = tbe.split_embedding_weights()[0].clone()
    expected[3] -= 1
    tbe(*tensors([[3], []], "cpu")).sum().backward()
    torch.testing.assert_close(tbe.split_embedding_weights()[0], expected)
