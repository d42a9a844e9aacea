"""What training frameworks put around a model is captured too, and their own Python still runs."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper

from recsys_pipeline import TrainPipeline
from recsys_pipeline._graphs import cache

STEPS = 14


class Cursor:
    def __init__(self, row):
        self.row = row


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extra: object = None

    def to(self, device):
        self.x = self.x.to(device)


class Net(nn.Module):
    def __init__(self, scale=lambda batch: 1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.scale = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)), scale

    def forward(self, batch):
        loss = (self.layers(batch.x) * self.scale(batch) - batch.x[:, :1]).square().mean()
        return loss, (loss.detach(), batch)


def batches(extra, steps=STEPS):
    rows = torch.randn(steps, 16, 8, generator=torch.Generator().manual_seed(1))
    return [Batch(x, extra(step)) for step, x in enumerate(rows)]


def adam(model):
    parameters = dict(model.named_parameters())
    return KeyedOptimizerWrapper(parameters, lambda each: torch.optim.Adam(each, 0.01, eps=1e-3))


def compare(device, extra=lambda _: None, make=Net, optimize=adam, forward=None, steps=STEPS):
    """Train beside a plain loop. Return the report, the batches given back and both optimizers."""
    models = [make().to(device) for _ in range(2)]
    ours, theirs = map(optimize, models)
    custom = forward and (lambda batch: forward(models[0], batch))
    pipeline = TrainPipeline(models[0], ours, device, cuda_graphs=True, custom_model_fwd=custom)
    outputs = list(pipeline.train(batches(extra, steps)))
    for (found, returned), batch in zip(outputs, batches(extra, steps), strict=True):
        batch.to(device)
        theirs.zero_grad()
        loss, (expected, _) = (forward or Net.__call__)(models[1], batch)
        loss.backward()
        theirs.step()
        torch.testing.assert_close((found, returned.x), (expected, batch.x), rtol=1e-4, atol=1e-6)
    for each in (nn.Parameter.detach, lambda parameter: parameter.grad):
        found, expected = ([*map(each, model.parameters())] for model in models)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    return pipeline.report(), [batch for _, batch in outputs], (ours, theirs)


UNREAD = {
    "an object": (Cursor, lambda cursor: cursor.row),
    "a number": (int, int),
    "a string": (str, int),
    "other keys": (lambda step: {f"file {step}": step}, lambda each: max(each.values())),
    "an array": (lambda step: np.full(3, step), lambda array: array[0]),
    "a long list": (lambda step: [step] * 300, lambda rows: rows[0]),
    "a tensor that grows": (lambda step: torch.zeros(step), len),
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_field_that_forward_never_reads_comes_back_with_its_batch(device, name):
    make, step_of = UNREAD[name]
    report, returned, _ = compare(device, make)
    assert [step_of(batch.extra) for batch in returned] == list(range(STEPS))
    assert (report.why_no_graph, report.outside_graph) == (None, {})
    assert report.graph_replays >= STEPS - 6


def caught(batch):
    try:
        return 1 + batch.extra % 2
    except Exception:
        return 1


READ = {
    "a number": (lambda step: step % 2, lambda batch: 1 + batch.extra),
    "a string": (lambda step: "ab"[step % 2], lambda batch: 1 + (batch.extra == "a")),
    "a flag": (lambda step: step % 2 == 0, lambda batch: 1 + (batch.extra is True)),
    "one field": (lambda step: {"row": step, "task": step % 2}, lambda b: 1 + b.extra["task"]),
    "a CPU tensor": (lambda step: torch.tensor(step % 2), lambda batch: 1 + int(batch.extra)),
    "under a try": (lambda step: step % 2, caught),
}


@pytest.mark.parametrize("name", READ)
def test_a_field_that_forward_reads_chooses_the_graph(device, name):
    make, scale = READ[name]
    report, *_ = compare(device, make, lambda: Net(scale), steps=20)
    assert (report.why_no_graph, report.graph_captures) == (None, 2)


def test_a_field_that_is_read_only_after_a_change_is_not_left_out(device):
    def extra(step):
        return {"is_weighted": step >= 10, "weight": 1.0 + step}

    def scale(batch):
        return batch.extra["weight"] if batch.extra["is_weighted"] else 1.0

    report, *_ = compare(device, extra, lambda: Net(scale), steps=32)
    assert report.graph_replays > 0
    assert "batch.extra['weight']" in report.why_no_graph


def test_a_custom_forward_is_captured_with_its_loss(device):
    def forward(model, batch):
        loss, output = model.forward(batch)
        return 3 * loss + model.layers[0].weight.square().sum(), output

    report, *_ = compare(device, forward=forward)
    assert (report.graph_replays, report.outside_graph) == (STEPS - 2, {})


def test_a_custom_forward_that_is_a_trainers_method_is_watched_by_name(device):
    class Trainer:
        def __init__(self):
            self.model, self.weight, self.history = Net().to(device), 1.0, []
            self.pipeline = TrainPipeline(
                self.model, adam(self.model), device, cuda_graphs=True, custom_model_fwd=self.step
            )

        def step(self, batch):
            return self.model(batch)[0], batch.x.sum() * 0 + self.weight

    trainer = Trainer()
    for output in trainer.pipeline.train(batches(lambda _: None)):
        trainer.history.append(float(output))
        trainer.weight = 1.0 + (len(trainer.history) >= 7)
    assert trainer.history == [1.0] * 7 + [2.0] * 7
    assert trainer.pipeline.report().graph_replays == STEPS - 4


class Counting(OptimizerWrapper):
    """Calls `before(wrapper)` at each step, and passes the step on unless that returns True."""

    def __init__(self, optimizer, before=lambda _: None):
        super().__init__(optimizer)
        self.steps, self.before = 0, before

    def step(self, closure=None):
        self.steps += 1
        if not self.before(self):
            super().step(closure)


def set_option(name, value):
    def before(wrapper):
        for group in wrapper.param_groups:
            group[name] = value(wrapper.steps)

    return before


def change_gradients(wrapper):
    first, second, third, _ = wrapper.params.values()
    first.grad.data.mul_(wrapper.steps)
    second.grad = second.grad * 2
    third.grad = None if wrapper.steps == 9 else third.grad


def clipping(optimizer):
    return GradientClippingOptimizer(optimizer, GradientClipping.NORM, max_gradient=0.05)


WRAPPERS = {
    "counts": Counting,
    "skips": lambda inner: Counting(inner, lambda wrapper: wrapper.steps % 3 == 0),
    "sets the rate": lambda inner: Counting(inner, set_option("lr", lambda step: 0.1 / step)),
    "sets eps": lambda inner: Counting(
        inner, set_option("eps", lambda step: 0.1 * (step > 8) + 1e-3)
    ),
    "changes gradients": lambda inner: Counting(inner, change_gradients),
    "around clipping": lambda inner: Counting(CombinedOptimizer([clipping(inner)])),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_optimizer_wrapper_runs_around_a_replayed_update(device, name, monkeypatch):
    eager_steps, step = [], torch.optim.Adam._init_group
    monkeypatch.setattr(
        torch.optim.Adam, "_init_group", lambda *args: eager_steps.append(args[0]) or step(*args)
    )
    report, _, (ours, theirs) = compare(device, optimize=lambda model: WRAPPERS[name](adam(model)))
    assert (report.graph_replays, report.outside_graph, ours.steps) == (STEPS - 2, {}, STEPS)
    assert eager_steps.count(eager_steps[0]) <= 3
    found, expected = (each.state_dict()["state"] for each in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_the_least_used_graph_makes_room_for_a_new_one(device, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_GRAPHS", 2)
    monkeypatch.setattr(cache, "_STEPS_PER_EVICTION", 20)

    def extra(step):
        return torch.tensor([step // 6 if step < 18 else 2]).to(device)

    report, *_ = compare(device, extra, lambda: Net(lambda b: 1 + int(b.extra)), steps=24)
    assert (report.why_no_graph, report.graph_captures) == (None, 3)
    assert report.graph_replays == 4 + 5 + 5


class Troubled(Net):
    def __init__(self):
        super().__init__()
        self.calls, self.stream = 0, (number for number in range(99))
        self.layers[1].register_forward_hook(lambda *_: None)  # hooks

    def forward(self, batch):
        self.calls += 1  # calls keeps changing
        scale = next(self.stream)  # generator
        logits = self.layers(batch.x)
        scale += logits.mean().item()  # on the host
        positive = logits[logits > 0]  # depends on values
        return (logits * scale).mean() + positive.sum(), None


def test_a_cpu_lists_every_obstacle_with_its_line():
    pipeline = TrainPipeline(Troubled(), None, "cpu", cuda_graphs=True)
    list(pipeline.train(batches(Cursor, steps=4)))
    lines, first = inspect.getsourcelines(Troubled)
    marked = {at: line.partition("# ")[2].strip() for at, line in enumerate(lines, first)}
    expected = {f"{__file__}:{at}": word for at, word in marked.items() if word}
    report = pipeline.report()
    assert {obstacle.where for obstacle in report.obstacles} == set(expected)
    for obstacle in report.obstacles:
        assert expected[obstacle.where] in obstacle.what
        assert f"{obstacle.where}). {obstacle.remedy}." in str(report)


def test_a_cpu_finds_no_obstacle_in_a_model_that_a_gpu_would_capture():
    pipeline = TrainPipeline(model := Net(), adam(model), "cpu", cuda_graphs=True)
    list(pipeline.train(batches(Cursor, steps=4)))
    report = pipeline.report()
    assert (report.why_no_graph, report.obstacles, report.outside_graph) == (
        "the device is cpu",
        (),
        {},
    )
