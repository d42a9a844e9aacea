"""Run on every rank: the all-reduce, clipping and the optimizer, inside a graph or after it."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, lr_scheduler
from torchrec.distributed.sharding_plan import data_parallel
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from recsys_pipeline import TrainPipeline
from testkit.training import DENSE, WIDTH, Model, PlainLoop, assert_same, make_batches, rank

close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
OPTIMIZERS = [
    functools.partial(SGD, lr=0.05),
    functools.partial(SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    functools.partial(Adagrad, lr=0.05, lr_decay=0.1, weight_decay=0.01, eps=1e-3),
    functools.partial(Adam, lr=0.01, weight_decay=0.01, eps=1e-3, amsgrad=True),
    functools.partial(AdamW, lr=0.01, weight_decay=0.1, eps=1e-3),
    functools.partial(AdamW, lr=0.01, eps=1e-3, fused=True),
]


def dense(model):
    return dict(in_backward_optimizer_filter(model.named_parameters()))


def compare(setup, make_optimizer, between=None, steps=9, kind=Model, places=None):
    """Train beside a plain loop. `between(step, model, optimizer)` follows each step of both."""
    models = [setup.build(kind, **(places or {}))[0] for _ in range(2)]
    ours, theirs = map(make_optimizer, models)
    pipeline = TrainPipeline(models[0], ours, setup.device, **setup.options)
    plain, batches = PlainLoop(models[1], theirs, setup.device), make_batches(steps)
    for step, output in enumerate(pipeline.train(batches)):
        assert_same([output], plain.train([batches[step]]))
        close(*([each.grad for each in dense(model).values()] for model in models))
        for model, optimizer in zip(models, (ours, theirs), strict=True) if between else ():
            between(step, model, optimizer)
    close(*map(dense, models))
    assert pipeline.report().why_no_graph is None
    return pipeline.report(), ours, theirs


def plainly(make):
    return lambda model: make(dense(model).values())


def outside(report):
    return {name: why for name, why in report.outside_graph.items() if name != "bags"}


def check_a_gradient_that_is_kept_is_never_overwritten(setup):
    def replace_data(grad):
        grad.data = grad.data * 2

    def in_an_autograd_graph(grad):
        factor = torch.ones_like(grad, requires_grad=True)
        product = (factor * grad).sum()
        return lambda: torch.autograd.grad(product, factor)[0]

    ways = {
        5: lambda grad: lambda: grad,
        7: lambda grad: grad.detach().clone,
        9: lambda grad: grad.data.clone,
        11: in_an_autograd_graph,
        13: replace_data,
    }
    kept, seen = [], set()

    def keep(step, model, _optimizer):
        if step in seen:  # DDP does overwrite the plain loop's.
            return
        grad = model.module.bottom.weight.grad
        seen.add(step)
        if step in ways and (read := ways[step](grad)):
            kept.append((read, grad.clone()))

    compare(setup, plainly(OPTIMIZERS[0]), keep, steps=15)
    assert all(torch.equal(read(), then) for read, then in kept)


def check_each_optimizer_and_its_state_dict(setup):
    for make in OPTIMIZERS:
        report, ours, theirs = compare(setup, plainly(make), steps=7)
        assert (outside(report), report.graph_captures) == ({}, 1)
        close(ours.state_dict()["state"], theirs.state_dict()["state"])
        assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


def check_torchrecs_wrappers_with_warm_up_and_clipping(setup):
    for clipping in (GradientClipping.NORM, GradientClipping.VALUE):

        def wrapped(model, clipping=clipping):
            inner = KeyedOptimizerWrapper(dense(model), OPTIMIZERS[4])
            clipped = GradientClippingOptimizer(inner, clipping, max_gradient=0.03)
            stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=6, value=0.1)]
            return CombinedOptimizer(
                [model.fused_optimizer, WarmupOptimizer(clipped, stages, 0.02)]
            )

        report, *both = compare(setup, wrapped)
        assert (outside(report), report.graph_captures) == ({}, 1)
        clippers = [each.optimizers[1][1]._optimizer for each in both]
        close(*(getattr(each, "_last_total_grad_norm", None) for each in clippers))


def scheduled(make_schedule):
    def make(model):
        optimizer = SGD(dense(model).values(), lr=0.05, momentum=0.9)
        optimizer.schedule = make_schedule(optimizer)
        return optimizer

    return make, lambda _step, _model, optimizer: optimizer.schedule.step()


def check_a_schedule_of_the_rate_needs_no_new_capture(setup):
    report, *_ = compare(setup, *scheduled(lambda each: lr_scheduler.ExponentialLR(each, 0.7)))
    assert (outside(report), report.graph_captures) == ({}, 1)


def check_a_schedule_of_the_momentum_moves_the_optimizer_out(setup):
    cycle = functools.partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20)
    report, *_ = compare(setup, *scheduled(cycle), steps=14)
    assert "keeps changing" in outside(report)["optimizer"]
    assert report.graph_captures <= 4


def check_state_that_is_loaded_or_edited_between_steps(setup):
    def between(step, _model, optimizer):
        if step == 2:
            optimizer.saved = copy.deepcopy(optimizer.state_dict())
        if step == 5:
            optimizer.load_state_dict(optimizer.saved)
        for state in optimizer.state.values() if step == 7 else ():
            state["step"].fill_(1)

    report, *_ = compare(setup, plainly(OPTIMIZERS[4]), between, steps=10)
    assert outside(report) == {}


def check_what_stays_outside_says_why(setup):
    def halve(tensor):
        tensor.div_(2)

    def hooked(model):
        optimizer = SGD(dense(model).values(), lr=0.05)
        optimizer.register_step_pre_hook(lambda *_: halve(model.module.bottom.weight.grad))
        return optimizer

    def add_hook(step, model, _optimizer):
        if step == 4:
            model.module.bottom.weight.register_hook(lambda grad: grad * 3)

    def add_accumulator_hook(step, model, _optimizer):
        if step == 4:
            weight = model.module.bottom.weight
            model.node = weight.view_as(weight).grad_fn.next_functions[0][0]
            model.node.register_hook(lambda *_: halve(weight.data))

    def with_comm_hook(model):
        model._dmp_wrapped_module.register_comm_hook(None, allreduce_hook)
        return sgd(model)

    sgd = plainly(OPTIMIZERS[0])
    for make, between, part, reason in (
        (plainly(functools.partial(RMSprop, eps=1e-2)), None, "optimizer", "RMSprop is not"),
        (hooked, None, "optimizer", "has hooks"),
        (sgd, add_hook, "dense gradients", "a parameter has hooks"),
        (sgd, add_accumulator_hook, "dense gradients", "a parameter has hooks"),
        (with_comm_hook, None, "dense gradients", "communication hook"),
        (
            lambda model: SGD(model.module.top.parameters(), 0.05),
            None,
            "dense gradients",
            "cleared",
        ),
    ):
        report, *_ = compare(setup, make, between, steps=7)
        assert reason in outside(report)[part]


def check_data_parallel_tables_are_trained_and_clipped(setup):
    places = {"a": data_parallel()}
    assert outside(compare(setup, plainly(OPTIMIZERS[3]), places=places)[0]) == {}
    pipeline, _, plain = setup.pair(places=places, max_grad_norm=0.05)
    batches, clipped = make_batches(7), plain.optimizer.param_groups[0]["params"]
    expected = plain.train(batches, before_step=lambda: nn.utils.clip_grad_norm_(clipped, 0.05))
    assert_same(pipeline.train(batches), expected)
    assert "clipping needs" in outside(pipeline.report())["optimizer"]


def check_several_buckets_an_unused_layer_and_odd_strides(setup):
    class Large(Model):
        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(3, 3)
            wide = nn.Linear(600, 600)
            wide.weight = nn.Parameter(wide.weight.detach().T)
            self.bottom = nn.Sequential(nn.Linear(DENSE, 600), wide, nn.Linear(600, WIDTH))

    assert outside(compare(setup, plainly(OPTIMIZERS[4]), kind=Large, steps=6)[0]) == {}


def check_plain_ddp_with_buffers_no_sync_and_ranks_that_differ(setup):
    class Towers(nn.Module):
        def __init__(self, tower):
            super().__init__()
            self.norm, self.tower = nn.BatchNorm1d(DENSE), tower
            self.towers = nn.ModuleList(nn.Linear(DENSE, 1) for _ in range(2))

        def forward(self, batch):
            loss = self.towers[self.tower](self.norm(batch.dense)).square().mean()
            return loss, {"loss": loss.detach(), "tag": batch.tag}

    def build(tower):
        torch.manual_seed(0)
        module = Towers(tower).to(setup.device)
        model = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
        return model, SGD(model.parameters(), 0.05), setup.device

    for tower in (0, rank() % 2):
        ours, plain, batches = build(tower), PlainLoop(*build(tower)), make_batches(6)
        pipeline = TrainPipeline(*ours, **setup.options)
        assert_same(pipeline.train(batches), plain.train(batches))
        report = pipeline.report()
        assert_same(pipeline.evaluate(batches), plain.evaluate(batches))
        with ours[0].no_sync(), plain.model.no_sync():
            assert_same(pipeline.train(batches), plain.train(batches))
        close(ours[0].state_dict(), plain.model.state_dict())
        assert pipeline.report().graph_replays == 14
    assert ("different parameters" in str(report)) == (dist.get_world_size() > 1)
