import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed import sharding_plan

from recsys_sharding import ReplicaSync, SyncStats
from recsys_sharding._sync import touched_rows

from . import kit


def trainer(model):
    steps, dense = itertools.count(1), kit.dense_optimizer(model)
    return lambda **batch: kit.train_step(model, dense, next(steps), **batch)


def odd_batches(kind):
    model = kit.build(kind)
    train = trainer(model)
    shards = sum(len(module.embedding_specs) for module in kit.embedding_modules(model))
    for batch in (
        {},
        {"out_of_range": True},
        {"empty": dist.get_rank() == 0},
        {"empty": dist.get_rank() % 2 == 0},  # a whole replica
    ):
        train(**batch)
        stats = kit.assert_sync_gives_dense_average(model)
        assert stats.rows > 0
        assert stats.dense_tables <= 1, batch  # the five-row table
    train(empty=True)
    assert kit.assert_sync_gives_dense_average(model).rows == 0
    train(longest_bag=400)
    assert kit.assert_sync_gives_dense_average(model).dense_tables == shards


def test_any_batch_gives_the_dense_average(ranks):
    ranks.run(odd_batches)


def direct_writes(kind):
    model = kit.build(kind)
    train = trainer(model)
    weight = model.module.bags.embedding_bags["rows"].weight

    def write_one_row():
        with torch.no_grad():
            weight[7] += 1

    def write_through_data():
        weight.data.add_(1)

    def write_state():
        kit.local_tensors(model)[-1][7] += 1

    for write, step_after in itertools.product(
        (write_one_row, write_through_data, write_state), (False, True)
    ):
        if dist.get_rank() in (0, 3):
            write()
        if step_after:
            train()
        kit.assert_sync_gives_dense_average(model)
    assert model.sync().rows == 0

    state = model.state_dict()
    for shard in state[kit.weight_key("whole")].local_shards():
        shard.tensor[11] = dist.get_rank()
    model.load_state_dict(state)
    kit.assert_sync_gives_dense_average(model)

    weight.data[7] += dist.get_rank()  # too small for a spot check, so it needs dense=True
    kit.assert_sync_gives_dense_average(model, functools.partial(model.sync, dense=True))


def test_writes_outside_training_are_synced(ranks):
    ranks.run(direct_writes)


def skipped_state(kind):
    model = kit.build(kind)
    train = trainer(model)
    train()
    states = [tensor for tensor in kit.local_tensors(model) if tensor.dim() == 1]
    before = torch.cat(states)
    model.sync(include_optimizer_state=False)
    assert torch.equal(before, torch.cat(states))
    train()
    kit.assert_sync_gives_dense_average(model)

    train()
    with pytest.raises(ValueError, match="disagree on include_optimizer_state"):
        model.sync(include_optimizer_state=dist.get_rank() % 2 == 0)
    kit.assert_sync_gives_dense_average(model)


def test_optimizer_state_left_out_of_one_sync_is_in_the_next(ranks):
    ranks.run(skipped_state)


def train_on(model, *args):
    kit.look_up(model, *args).backward()


def traffic(kind):
    rank, counts = dist.get_rank(), []
    for tables in (1, 12):
        model = kit.build_bags(kind, [5000] * tables)
        train_on(model, [[rank, 100, 100]] * tables)
        with torch.no_grad():
            kit.look_up(model, [[77, 78, 79]] * tables)
        with kit.Collectives() as seen:
            stats = model.sync()
        assert stats.rows == 5 * tables  # rows 0 to 3 and 100, but not those that were only read
        assert stats.nbytes == sum(call.nbytes for call in seen.calls)
        counts.append(len(seen.calls))
    assert counts == [3, 3]

    # Four lists of 1,000 row numbers would cost more than a byte for each of 5,000 rows.
    model = kit.build_bags(kind, [5000])
    train_on(model, torch.arange(1000)[None] + 100 * rank)
    stats = kit.assert_sync_gives_dense_average(model)
    assert stats == SyncStats(rows=1300, dense_tables=0, nbytes=4 * 2 * 8 + 5000 + 1300 * 36)
    # Each replica's rows are few, but their union is not.
    train_on(model, torch.arange(1000)[None] + 1000 * rank)
    assert kit.assert_sync_gives_dense_average(model).dense_tables == 1


def test_only_updated_rows_move_in_three_collectives(ranks):
    ranks.run(traffic)


def random_histories(kind):
    """Seeded steps that reach the sorted log, the mask, and a log that overflows into the mask."""
    sizes = [50_000, 3, 20_000, 700]
    model = kit.build_bags(kind, sizes)
    shared = torch.Generator().manual_seed(0)
    mine = torch.Generator().manual_seed(dist.get_rank())
    for count, limit in itertools.product((1, 40, 1100), (touched_rows._MAX_LOGGED_IDS, 100)):
        with mock.patch.multiple(touched_rows, _MAX_LOGGED_IDS=limit, _MAX_LOGGED_IDS_ON_CPU=limit):
            for step in range(int(torch.randint(1, 4, (), generator=shared))):
                ids = [torch.randint(-5, rows + 5, (count,), generator=mine) for rows in sizes]
                ids = torch.stack(ids)
                ids[ids == -1] = -2  # FBGEMM's CPU kernels do not take -1
                train_on(model, ids, (torch.int32, torch.int64)[step % 2])
            assert kit.assert_sync_gives_dense_average(model).dense_tables <= 2


def test_random_histories_give_the_dense_average(ranks):
    ranks.run(random_histories)


def variable_batches(kind):
    model = kit.build_bags(kind, [900, 900], group_size=2)
    ids = torch.tensor([1, 2, 3, 4]) + 10 * dist.get_rank()
    batch = KeyedJaggedTensor(
        ["f0", "f1"],
        ids,
        lengths=torch.ones(4, dtype=torch.int64),
        stride_per_key_per_rank=[[3], [1]],
        inverse_indices=(["f0", "f1"], torch.tensor([[0, 1, 2], [0, 0, 0]])),
    )
    model(batch.to(model.device)).backward()
    if kit.embedding_modules(model):
        assert kit.assert_sync_gives_dense_average(model).rows == 16
    else:
        assert model.sync().rows == 0


def test_variable_batch_sizes_and_a_rank_without_tables(ranks):
    ranks.run(variable_batches)


def other_tables(kind, name):
    options = {
        "half precision": {"table": {"data_type": DataType.FP16}},
        "an empty shard": {
            "group_size": 2,
            "place": sharding_plan.row_wise(compute_kernel="fused"),
        },
        "adam": {"fused": {"optimizer": "adam"}},
        "partial row-wise adam": {"fused": {"optimizer": "partial_rowwise_adam"}},
        "unified memory": {"place": sharding_plan.table_wise(0, compute_kernel="fused_uvm")},
        "cached": {"place": sharding_plan.table_wise(0, compute_kernel="fused_uvm_caching")},
    }[name]
    model = kit.build_bags(kind, [900, 1, 900], **options)
    for step in range(2):
        train_on(model, [[dist.get_rank(), 500 + step], [0, 0], [5, 800]])
        stats = kit.assert_sync_gives_dense_average(model, rtol=3e-3 if "half" in name else 1e-6)
        assert 0 < stats.rows < 20


@pytest.mark.parametrize("name", ["half precision", "an empty shard"])
def test_other_tables(ranks, name):
    ranks.run(other_tables, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adam", "partial row-wise adam", "unified memory", "cached"])
def test_tables_that_need_cuda(nccl, name):
    nccl.run(other_tables, name)


def unfused_tables(kind):
    with kit.logged_messages() as messages:
        model = kit.build_bags(
            kind, [900], place=sharding_plan.table_wise(0, compute_kernel="dense")
        )
    assert "no fused optimizer" in messages[0]
    train_on(model, [[dist.get_rank()]])
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    (module,) = kit.embedding_modules(model)
    expected = module.weights.detach().clone()
    dist.all_reduce(expected)
    assert model.sync().dense_tables == 1
    torch.testing.assert_close(module.weights.detach(), expected / 4)


def test_tables_without_a_fused_optimizer_are_synced_in_full(ranks):
    ranks.run(unfused_tables)


def replayed_updates(kind):
    model = kit.build_bags(kind, [900, 900])
    (module,) = kit.embedding_modules(model)
    ids, offsets = torch.arange(4, device=kind), torch.arange(5, device=kind)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        module(ids, offsets).sum().backward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        module(ids, offsets).sum().backward()
    model.sync()
    for _ in range(2):
        ids += 10 * (dist.get_rank() + 1)
        graph.replay()
        assert kit.assert_sync_gives_dense_average(model).rows == 16


@pytest.mark.gpu
def test_updates_replayed_from_a_cuda_graph_are_synced(nccl):
    nccl.run(replayed_updates)


def hooks(kind):
    calls = []

    def average(group, tensors):
        calls.append(group)
        return [dist.all_reduce(t, dist.ReduceOp.AVG, group, async_op=True) for t in tensors]

    def fail(group, tensors):
        raise OSError("the network is down")

    model = kit.build(kind, all_reduce_hook=fail)
    trainer(model)()
    with pytest.raises(OSError, match="network is down"):
        model.sync()
    model.set_all_reduce_hook(average)
    kit.assert_sync_gives_dense_average(model)
    assert set(calls) == {kit.replica_group(model)}
    with pytest.raises(TypeError, match=r"hook\(group, tensors\)"):
        model.set_all_reduce_hook(lambda tensors: None)
    with pytest.raises(TypeError, match="syncs touched rows itself"):
        ReplicaSync(model)


def test_a_hook_replaces_the_all_reduce_and_its_failure_loses_nothing(ranks):
    ranks.run(hooks)


def stock_model(kind):
    calls = []

    def average(tensors):
        calls.append(len(tensors))
        for tensor in tensors:
            dist.all_reduce(tensor, dist.ReduceOp.AVG, kit.replica_group(model))

    model = kit.build_stock(kind, custom_all_reduce=average)
    train = trainer(model)
    train()  # before anything watches
    model.maybe_sync = None  # a name of its own does not make it a ModelParallel2D
    replicas = ReplicaSync(model, sync_every=2)
    kit.assert_sync_gives_dense_average(model, replicas.sync)
    train()
    assert replicas.maybe_sync() is None
    train(out_of_range=True)
    assert kit.assert_sync_gives_dense_average(model, replicas.maybe_sync).dense_tables <= 1
    assert calls

    train()
    model.sync()  # the model's own still works beside ours
    train()
    kit.assert_sync_gives_dense_average(model, replicas.sync)
    with pytest.raises(TypeError, match="needs a DMPCollection"):
        ReplicaSync(nn.Linear(1, 1))


def test_replica_sync_on_a_stock_model(ranks):
    ranks.run(stock_model)
