import gc

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from recsys_sharding._adapters.torch_core import can_guard
from testkit.ranks import Ranks

from . import kit
from .reference import Reference


def table_bytes(model):
    return sum(
        buffer.untyped_storage().nbytes()
        for module in kit.embedding_modules(model)
        for buffer in (module.weights_dev, module.weights_host)
    )


def forward(model, step=0):
    return model(kit.make_batch(step, dist.get_rank()).to(model.device))


def train_eval_train(kind):
    model = kit.build(kind, fully_sharded=True)
    replicas, dense = kit.replica_group(model), kit.dense_optimizer(model)
    groups = model.device_mesh.mesh.tolist()
    reference = Reference(kit.whole_tensors(model.state_dict()), groups, "exact_row_wise_adagrad")
    tbes = len(kit.embedding_modules(model))

    def train(step):
        with kit.Collectives() as seen:
            loss = kit.train_step(model, dense, step)
        expected = reference.step(step, average_before_update=True)[dist.get_rank()]
        assert loss == pytest.approx(expected, rel=1e-3)
        scatters = [call for call in seen.among(replicas) if "reduce_scatter" in call.name]
        assert len(scatters) == tbes > 0
        assert len(seen.among(replicas)) == 2 * tbes

    train(1)
    train(2)
    for training, grad in ((False, False), (False, True), (True, False)):
        with kit.Collectives() as seen, torch.set_grad_enabled(grad):
            model.train(training)
            assert forward(model).isfinite()
        assert seen.calls
        assert not seen.among(replicas)
        assert not any(tables._reduce_scatters for tables in model._fully_sharded)
    model.train()
    train(3)

    pending = []
    for module in kit.embedding_modules(model):
        module.register_forward_hook(
            lambda *_: pending.extend(w for t in model._fully_sharded for w in t._reduce_scatters)
        )
    train(4)
    assert pending
    assert all(isinstance(handle, dist.Work) for handle in pending)
    reference.sync()
    torch.testing.assert_close(
        kit.whole_state(model), reference.whole_state(), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_train_eval_train_on_six_ranks(kind):
    with Ranks(kind, 6) as six:
        six.run(train_eval_train)


def backward_never_comes(kind):
    model = kit.build(kind, fully_sharded=True)
    dense = kit.dense_optimizer(model)
    full = table_bytes(model)
    kit.train_step(model, dense, 1)
    model.sync()

    def forward_without_grad():
        with torch.no_grad():
            forward(model)

    expected = kit.flat(model)
    for restore in (
        forward_without_grad,
        model.eval,
        model.state_dict,
        model.sync,
        model.maybe_sync,
    ):
        model.train()
        forward(model)
        assert table_bytes(model) == 0
        if can_guard(model.device):
            with pytest.raises(RuntimeError, match="freed between forward and backward"):
                model.module.bags.embedding_bags["rows"].weight.sum()
        restore()
        assert table_bytes(model) == full
        assert torch.equal(kit.flat(model), expected)
    forward(model)
    kit.train_step(model, dense, 2)
    assert not torch.equal(kit.flat(model), expected)
    kit.assert_sync_gives_dense_average(model)


def test_tables_come_back_when_backward_never_comes(ranks):
    ranks.run(backward_never_comes)


def unusual_steps(kind):
    """With the replicas in sync, averaging changes nothing, so both modes must agree."""
    results = []
    for fully_sharded in (False, True):
        model = kit.build(kind, fully_sharded=fully_sharded, init_data_parallel=False)
        model.module.head.to(model.device)
        (forward(model, 1) + forward(model, 2)).backward()
        kit.assert_sync_gives_dense_average(model)
        weight = torch.ones((), requires_grad=True)
        checkpoint(lambda w, m=model: w * forward(m, 3), weight, use_reentrant=True).backward()
        kit.assert_sync_gives_dense_average(model)
        results.append(kit.flat(model))
    torch.testing.assert_close(*results)


def test_two_forwards_and_activation_checkpointing(ranks):
    ranks.run(unusual_steps)


def allocated_bytes(kind):
    """What the allocator (CUDA) or the operating system (CPU) says this process holds."""
    if kind == "cuda":
        return torch.cuda.memory_allocated()
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * 4096


def memory_is_freed(kind):
    model = kit.build_bags(kind, [2_500_000], fully_sharded=True)
    full = table_bytes(model)
    kit.look_up(model, [[1]]).backward()
    gc.collect()
    before = allocated_bytes(kind)
    loss = kit.look_up(model, [[1]])
    freed = before - allocated_bytes(kind)
    loss.backward()
    assert freed == pytest.approx(full * 3 / 4, rel=0.1)


def test_all_but_one_slice_is_freed_between_forward_and_backward(ranks):
    ranks.run(memory_is_freed)
