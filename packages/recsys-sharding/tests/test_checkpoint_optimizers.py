"""A run that is saved and loaded equals an unbroken one, whatever its optimizer."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.optim import SGD, Adagrad, Adam
from torchrec.distributed import sharding_plan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.semi_sync import SemisyncOptimizer
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from recsys_sharding import CheckpointManager, ModelParallel2D, load_checkpoint, save_checkpoint
from testkit.ranks import run_once

from . import kit


def keyed(named, make=Adam):
    return KeyedOptimizerWrapper(dict(named), make)


def head(model, make=Adam):
    return keyed(model.module.head.named_parameters(), make)


def zero(parameters):
    return ZeroRedundancyOptimizer(parameters, Adam, lr=0.05)


def warm(optimizer, steps=8):
    stages = [
        WarmupStage(WarmupPolicy.CONSTANT, max_iters=1, value=0.5),
        WarmupStage(WarmupPolicy.LINEAR, max_iters=steps, value=0.1),
    ]
    return WarmupOptimizer(optimizer, stages)


def clip(optimizer):
    return GradientClippingOptimizer(optimizer, GradientClipping.VALUE, 0.5)


def both(model):
    return CombinedOptimizer([model.fused_optimizer, head(model)])


class Slowing(SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)
        self.param_groups[0]["scale"] = torch.ones(())

    def step(self, closure=None):
        (group,) = self.param_groups
        group["step"] = group.get("step", 0) + 1
        group["scale"] *= 0.9
        for parameter in group["params"]:
            parameter.grad *= float(group["scale"]) / group["step"]
        super().step(closure)


OPTIMIZERS = {
    "zero": lambda model: zero(model.module.head.parameters()),
    "warm-up of zero": lambda model: warm(clip(head(model, zero))),
    "warm-up of all": lambda model: clip(warm(both(model))),
    "two warm-ups": lambda model: clip(
        CombinedOptimizer([("a", warm(model.fused_optimizer, 5)), ("b", warm(head(model)))])
    ),
    "all parameters": lambda model: keyed(model.named_parameters(), Adagrad),
    "combined": both,
    "state in its groups": lambda model: head(model, Slowing),
}


def train(model, optimizer, steps):
    return [kit.train_step(model, optimizer, step) for step in steps]


def assert_resumes(build, make_optimizer, path):
    model, resumed = build(0), build(9)
    optimizer, its_optimizer = make_optimizer(model), make_optimizer(resumed)
    train(model, optimizer, range(3))
    save_checkpoint(model, path, optimizer=optimizer)
    expected = train(model, optimizer, range(3, 6))
    if model.device.type == "cuda":  # where the model's sums have no fixed order
        expected = pytest.approx(expected, rel=1e-5)
    for _ in ("into a new run", "back into a run that went on"):
        load_checkpoint(resumed, path, optimizer=its_optimizer)
        assert train(resumed, its_optimizer, range(3, 6)) == expected


def resumes(kind, path, name):
    assert_resumes(lambda seed: kit.build(kind, seed=seed), OPTIMIZERS[name], path)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resumed_run_equals_an_unbroken_one(gloo, tmp_path, name):
    gloo.run(resumes, tmp_path, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["warm-up of zero", "two warm-ups"])
def test_a_resumed_run_equals_an_unbroken_one_on_a_gpu(nccl, tmp_path, name):
    nccl.run(resumes, tmp_path, name)


def in_backward(kind, path):
    def attach(model):
        apply_optimizer_in_backward(Adam, model.module.head.parameters(), {"lr": 0.05})
        return model.fused_optimizer

    # DDP runs such optimizers only on a GPU.
    assert_resumes(
        lambda seed: kit.build(kind, 1, seed=seed, init_data_parallel=False), attach, path
    )


def test_an_optimizer_that_runs_in_backward_resumes(tmp_path):
    run_once("cpu", 1, in_backward, tmp_path)


def unfused_tables(kind, path):
    dense = {"compute_kernel": "dense"}
    plan = {
        "rows": sharding_plan.row_wise(**dense),
        "whole": sharding_plan.table_wise(1, **dense),
        "columns": sharding_plan.column_wise(ranks=[0, 1, 0, 0], **dense),
    }

    def everything(model):
        return keyed(model.named_parameters())

    assert_resumes(lambda seed: kit.build(kind, 4, plan=plan, seed=seed), everything, path / "a")
    replicated = kit.build(kind, 2, plan=plan)
    train(replicated, optimizer := everything(replicated), [0])
    with pytest.raises(ValueError, match="is sharded but has no fused optimizer"):
        save_checkpoint(replicated, path / "b", optimizer=optimizer)


def test_the_state_of_sharded_tables_without_a_fused_optimizer(gloo, tmp_path):
    gloo.run(unfused_tables, tmp_path)


def rates(kind, path):
    def build(rate):
        with mock.patch.object(kit, "LEARNING_RATE", rate):
            model = kit.build_bags(kind, [8, 9])
        model.module.scale = torch.nn.Parameter(torch.ones(1, device=model.device))
        dense = keyed({"scale": model.module.scale}, lambda p: Adam(p, torch.tensor(rate)))
        optimizer = CombinedOptimizer([model.fused_optimizer, dense])
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train(model, optimizer, scheduler, order):
        calls = {
            "b": lambda: (kit.look_up(model, [[1], [2]]) * model.module.scale).sum().backward(),
            "o": optimizer.step,
            "z": optimizer.zero_grad,
            "s": scheduler.step,
            "m": model.maybe_sync,
        }
        for call in order * 2:
            calls[call]()
        return kit.flat(model), model.module.scale.item()

    # By their first letters: backward, the optimizer's step, maybe_sync, zero_grad, the scheduler.
    for order in ("bomzs", "zboms"):
        first = model, optimizer, scheduler = build(0.1)
        optimizer.param_groups[-1]["betas"] = (0.5, 0.6)
        train(*first, order)
        objects = {"scheduler": scheduler}
        CheckpointManager(model, path / order, optimizer=optimizer, objects=objects).save(2)
        expected = train(*first, order)
        resumed = model, optimizer, scheduler = build(0.3)
        objects = {"scheduler": scheduler} if order == "bomzs" else {}
        CheckpointManager(model, path / order, optimizer=optimizer, objects=objects).restore()
        torch.testing.assert_close(train(*resumed, order), expected)

    model, optimizer, _ = build(0.25)
    for options in ({"strict": False}, {"weights_only": True}):
        load_checkpoint(model, path / order, optimizer=optimizer, **options)
        assert {float(group["lr"]) for group in optimizer.param_groups} == {0.25}
        assert kit.embedding_modules(model)[0].get_learning_rate() == 0.25


def test_rates_resume_in_any_order_of_calls_and_a_warm_start_keeps_the_programs(ranks, tmp_path):
    ranks.run(rates, tmp_path)


def compiled(kind, path):
    def build(seed, is_compiled):
        torch.manual_seed(seed)
        module = kit.Model()
        plan = kit.make_plan(module, 2, kind)
        if is_compiled:  # Only the names matter here.
            module.head = torch.compile(module.head, backend="eager")
            module = torch.compile(module, backend="eager")
            plan.plan = {f"_orig_mod.{name}": each for name, each in plan.plan.items()}
        model = ModelParallel2D(
            module, device=kind, sharding_group_size=2, plan=plan, sharders=kit.make_sharders()
        )
        optimizer = warm(CombinedOptimizer([model.fused_optimizer, head(model)]))
        return torch.compile(model, backend="eager") if is_compiled else model, optimizer

    (model, optimizer), (other, its_optimizer) = build(0, False), build(1, True)
    with torch.compiler.set_stance("force_eager"):
        train(model, optimizer, [0])
        save_checkpoint(model, path / "plain", optimizer=optimizer)
        load_checkpoint(other, path / "plain", optimizer=its_optimizer)
        assert train(other, its_optimizer, [1]) == train(model, optimizer, [1])
        save_checkpoint(other, path / "compiled", optimizer=its_optimizer)
        dcp.save({"model": other._orig_mod.state_dict()}, checkpoint_id=path / "with its names")
        expected = train(other, its_optimizer, [2, 3])
    load_checkpoint(model, path / "compiled", optimizer=optimizer)
    saved = kit.whole_tensors(model.state_dict())
    assert train(model, optimizer, [2, 3]) == expected
    load_checkpoint(model, path / "with its names", weights_only=True)
    torch.testing.assert_close(kit.whole_tensors(model.state_dict()), saved, rtol=0, atol=0)

    tbes = kit.embedding_modules(model)
    for name in ("bags", "seq"):  # Compiled after the fused optimizer has taken their names.
        setattr(model.module, name, torch.compile(getattr(model.module, name), backend="eager"))
    load_checkpoint(model, path / "compiled")
    assert {int(tbe.iter) for tbe in tbes if hasattr(tbe, "iter")} == {2}


def test_compiling_changes_no_name(gloo, tmp_path):
    gloo.run(compiled, tmp_path)


def refusals(kind, path):
    model = kit.build(kind)
    parameters = list(model.module.head.parameters())
    unsupported = {
        "PostLocalSGDOptimizer": PostLocalSGDOptimizer(SGD(parameters), PeriodicModelAverager(2)),
        "SemisyncOptimizer": SemisyncOptimizer(parameters, head(model), head(model)),
    }
    for name, optimizer in unsupported.items():
        with pytest.raises(ValueError, match=f"cannot hold the state of {name}"):
            save_checkpoint(model, path, optimizer=optimizer)

    train(model, optimizer := warm(head(model)), [0])
    model.module.register_buffer("extra", torch.ones(1))
    save_checkpoint(model, path, optimizer=optimizer)
    other = kit.build(kind, seed=9)
    before = kit.flat(other)
    for weights_only in (False, True):
        with pytest.raises(ValueError, match=r"has \['extra'\], which the model lacks"):
            load_checkpoint(other, path, weights_only=weights_only)
    other.module.register_buffer("extra", torch.zeros(1))
    lacking = {
        r"\['__warmup of head.bias.warmup'\], which the optimizer lacks": head(other),
        r"'head.bias.exp_avg'.*which the optimizer lacks": Adam([other.module.head.weight]),
        "saved with Adam, so it has no state for SGD": warm(head(other, SGD)),
    }
    for message, optimizer in lacking.items():
        with pytest.raises(ValueError, match=message):
            load_checkpoint(other, path, optimizer=optimizer)
    assert torch.equal(kit.flat(other), before)
    load_checkpoint(other, path)
    assert torch.equal(kit.flat(other), kit.flat(model))

    unfused = kit.build(kind, plan={"rows": sharding_plan.row_wise(compute_kernel="dense")})
    unfused.module.register_buffer("extra", torch.zeros(1))
    with pytest.raises(ValueError, match=r"rows\.momentum1'\], which the fused optimizer lacks"):
        load_checkpoint(unfused, path)
    load_checkpoint(unfused, path, weights_only=True)


def test_state_that_would_be_dropped_is_refused_by_name(gloo, tmp_path):
    gloo.run(refusals, tmp_path)


def first_release(kind, path):
    model = kit.build(kind)
    state = {"model": model.state_dict(), "fused_optimizer": model.fused_optimizer.state_dict()}
    header = {"format": 1, "optimizer": "KeyedOptimizerWrapper"}
    dcp.save(state | {"recsys_sharding": header}, checkpoint_id=path)
    train(model, optimizer := warm(head(model)), range(3))
    rate = optimizer.param_groups[0]["lr"]
    with kit.logged_messages() as messages:
        load_checkpoint(model, path, optimizer=optimizer)
    assert "left out the optimizer state ['__warmup of head.bias']" in messages[-1]
    assert optimizer.param_groups[0]["lr"] == rate

    dist.barrier()
    if dist.get_rank() == 0:
        (path / "__1_0.distcp").write_bytes((path / "__1_0.distcp").read_bytes()[:-1])
    dist.barrier()
    with pytest.raises(ValueError, match="is cut short"):
        load_checkpoint(model, path)


def test_a_checkpoint_without_checksums_or_a_warm_up_loads_and_says_so(gloo, tmp_path):
    gloo.run(first_release, tmp_path)
