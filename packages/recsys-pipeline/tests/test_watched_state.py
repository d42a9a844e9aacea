"""Python state that a module owns and `forward` uses is either watched, or prevents the capture."""

import abc
import dataclasses
import functools
import importlib
import itertools
import logging
import operator
import random
import sys
import time
import types
import weakref
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

from recsys_pipeline import DataLoadingThread, TrainPipeline
from testkit import simulated_graphs

GLOBAL = {"scale": 1.0}


class Scaled(nn.Module):
    def __init__(self, state=None, read=lambda state: 1.0):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.state, self.read = nn.Linear(8, 1), state, read

    def forward(self, x):
        loss = (self.net(x) * self.read(self.state) - x[:, :1]).square().mean()
        return loss, loss.detach()


def pipeline_of(model, device, graphs=True):
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.05)
    return TrainPipeline(model, optimizer, device, cuda_graphs=graphs)


def train(device, make, read, change, graphs):
    model, losses = Scaled(make(), read), []
    pipeline = pipeline_of(model, device, graphs)
    for loss in pipeline.train(list(torch.randn(20, 16, 8))):
        losses.append(float(loss))
        if len(losses) == 7 and change:
            change(model.state)
    return losses, pipeline.report()


def compare(device, make, read, change=None):
    losses, report = train(device, make, read, change, graphs=True)
    assert losses == pytest.approx(train(device, make, read, change, graphs=False)[0], rel=1e-4)
    return report


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0

    def __call__(self):
        return self.value


class Cached(abc.ABC):  # noqa: B024
    value = 1.0

    @functools.cached_property
    def first(self):
        return self.one()

    @staticmethod
    def one():
        return 1.0


def set_value(holder):
    holder.value = 4.0


def closure():
    value = 1.0

    def get_or_set(new=None):
        nonlocal value
        value = new or value
        return value

    return get_or_set


def weakly():
    target = type("Target", (), {"value": 1.0})()
    return weakref.ref(target), [[target]]


def own_class(*bases):
    return type("Settings", bases, {"value": 1.0})


def fresh_global():
    GLOBAL["scale"] = 1.0
    return lambda: GLOBAL["scale"]


def python_module():
    module = types.ModuleType("users_settings")
    module.value = 1.0
    return module


def unregistered():
    return [nn.Threshold(1e9, 1.0)]


def call(state):
    return state()


CHANGED_FROM_OUTSIDE = {
    "slots": (Slotted, call, set_value),
    "bound method": (lambda: Slotted().__call__, call, lambda s: set_value(s.__self__)),
    "built-in method": (lambda: {0: 1.0}.get, lambda s: s(0), lambda s: s.__self__.update({0: 4})),
    "cached property": (Cached, lambda s: s.first * s.value, set_value),
    "partial": (lambda: functools.partial(call, Slotted()), call, lambda s: set_value(s.args[0])),
    "closure": (closure, call, lambda s: s(4.0)),
    "global": (fresh_global, call, lambda _: GLOBAL.update(scale=4.0)),
    "array": (lambda: np.ones(2), lambda s: float(s[0]), lambda s: s.fill(4)),
    "bytes": (lambda: bytearray([1]), lambda s: s[0], lambda s: s.insert(0, 4)),
    "dict in a tuple": (lambda: ({"w": 1.0},), lambda s: s[0]["w"], lambda s: s[0].update(w=4.0)),
    "deep": (
        lambda: [[[[[[1.0]]]]]],
        lambda s: s[0][0][0][0][0][0],
        lambda s: s[0][0][0][0][0].insert(0, 4),
    ),
    "set": (lambda: {1}, len, lambda s: s.add(2)),
    "key": (lambda: {1: None}, max, lambda s: s.update({4: s.pop(1)})),
    "default dict": (
        lambda: defaultdict(lambda: 1, w=1),
        lambda s: s["w"],
        lambda s: s.update(w=4),
    ),
    "namespace": (lambda: types.SimpleNamespace(value=1.0), lambda s: s.value, set_value),
    "weak reference": (weakly, lambda s: s[0]().value, lambda s: set_value(s[0]())),
    "class": (own_class, lambda s: s.value, set_value),
    "its class": (lambda: own_class()(), lambda s: s.value, lambda s: set_value(type(s))),
    "a module's class": (
        lambda: own_class(nn.Module)(),
        lambda s: s.value,
        lambda s: set_value(type(s)),
    ),
    "a Python module": (python_module, lambda s: s.value, set_value),
    "read through a class": (
        lambda: type("Table", (nn.Module,), {"rows": [1.0]})(),
        lambda s: type(s).rows[0],
        lambda s: s.rows.insert(0, 4.0),
    ),
    "no submodule": (unregistered, lambda s: s[0].value, lambda s: set_value(s[0])),
    "CPU scalar": (lambda: torch.tensor(1.0), lambda s: s, lambda s: s.mul_(4)),
    "CPU scalar's data": (lambda: torch.tensor(1.0), lambda s: s, lambda s: s.data.mul_(4)),
}


@pytest.mark.parametrize("name", CHANGED_FROM_OUTSIDE)
def test_a_change_between_steps_is_followed(device, name):
    report = compare(device, *CHANGED_FROM_OUTSIDE[name])
    assert report.why_no_graph is None
    assert report.graph_replays >= 16


def appending(state):
    state.append(None)
    return len(state) / 4


NEVER_CAPTURED = {
    "counter": (lambda: itertools.count(1), lambda s: next(s) / 4, "keeps changing"),
    "list": (list, appending, "keeps changing"),
    "RandomState": (lambda: np.random.RandomState(0), lambda s: s.beta(1, 1), "keeps changing"),
    "Generator": (lambda: np.random.default_rng(0), lambda s: s.random(), "keeps changing"),
    "a draw": (lambda: random.Random(0).random, call, "keeps changing"),
    "generator": (lambda: (n / 9 for n in range(99)), next, "Scaled.state, which is a generator"),
    "a class's generator": (
        lambda: type("Schedule", (), {"values": (n / 9 for n in range(99))})(),
        lambda s: next(s.values),
        "which is a generator",
    ),
    "clock": (lambda: time.time, lambda s: 1 + 0 * s(), "is time, and may give something else"),
    "large array": (lambda: np.ones(2**18), lambda s: float(s[0]), "too much to compare"),
    "large list": (lambda: [1.0] * 200_000, lambda s: s[0], "more than 100,000 values"),
}


@pytest.mark.parametrize("name", NEVER_CAPTURED)
def test_what_cannot_be_frozen_or_watched_says_so(device, name):
    make, read, reason = NEVER_CAPTURED[name]
    report = compare(device, make, read)
    assert reason in report.why_no_graph
    assert report.graph_replays == 0


def test_state_that_forward_does_not_use_prevents_no_capture(device):
    model = Scaled(logging.getLogger("a model"), lambda logger: logger.debug("a step") or 1.0)
    model.history, model.stream, model.table = [], (n for n in range(9)), np.ones(2**20)
    pipeline = pipeline_of(model, device)
    model.history.extend(pipeline.train(list(torch.randn(9, 16, 8))))
    assert pipeline.report().graph_replays == 7


def test_a_global_that_only_shares_an_attributes_name_is_not_watched(device):
    settings = types.SimpleNamespace(GLOBAL=1.0)
    report = compare(device, lambda: settings, lambda s: s.GLOBAL, lambda _: GLOBAL.update(new=[]))
    assert report.graph_captures == 1


def test_torchs_own_layers_are_captured(device):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
            self.squash = torch.tanh

        @torch.autocast("cpu", enabled=False)
        def forward(self, x):
            loss = nn.BCEWithLogitsLoss()(self.squash(self.encoder(x)), x.sigmoid())
            return loss, loss.detach()

    pipeline = pipeline_of(Layers(), device)
    assert len(list(pipeline.train(list(torch.randn(5, 4, 3, 8))))) == 5
    assert pipeline.report().graph_replays == 3, pipeline.report()


@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        functools.partial(torch.compile, backend="eager"),
        nn.utils.parametrizations.weight_norm,
    ],
    ids=["script", "compile", "weight norm"],
)
def test_a_layer_that_torch_has_rewritten_trains_as_before(device, wrap):
    def losses(graphs):
        model = Scaled()
        model.net = wrap(model.net.to(device))
        return list(pipeline_of(model, device, graphs).train(list(torch.randn(6, 16, 8))))

    torch.testing.assert_close(losses(True), losses(False))


def test_a_forward_that_runs_another_pipeline():
    def evaluate_another(_state):
        return len(list(pipeline_of(Scaled(), "cpu").evaluate([torch.ones(2, 8)] * 2)))

    with simulated_graphs.simulating():
        compare("cpu", dict, evaluate_another)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_probe_patches_no_class_and_restores_the_tracer_after_an_error(error):
    def fail_if_probed(_state):
        assert "__getattribute__" not in vars(nn.Module)
        if sys.gettrace() is not tracer:
            raise error
        return 1.0

    tracer = sys.gettrace()
    with simulated_graphs.simulating(), pytest.raises(error):
        list(pipeline_of(Scaled(read=fail_if_probed), "cpu").train(list(torch.randn(3, 16, 8))))
    assert sys.gettrace() is tracer


INSTALLED = """
import torch

SETTINGS = {"scale": 1.0}

def scale():
    return SETTINGS["scale"]

class Config:
    factors = [1.0]

class Model(torch.nn.Linear):
    temperature, config = 1.0, Config()

    def forward(self, x):
        return super().forward(x).sum(), x * self.temperature * scale() * self.config.factors[0]
"""


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module.Model, "temperature", 2.0),
        lambda module: module.SETTINGS.update(scale=2.0),
        lambda module: setattr(module, "scale", lambda: 2.0),
        lambda module: module.Config.factors.insert(0, 2.0),
    ],
    ids=["class attribute", "global", "function", "inside a class"],
)
def test_the_state_of_an_installed_model_is_watched(device, change, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_model.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "installed_model", raising=False)
    module, seen = importlib.import_module("installed_model"), []
    pipeline = pipeline_of(module.Model(1, 1), device)
    for output in pipeline.train([torch.ones(1)] * 10):
        seen.append(float(output))
        if len(seen) == 5:
            change(module)
    assert (seen, pipeline.report().graph_replays) == ([1.0] * 5 + [2.0] * 5, 6)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.owner.strength, None


@pytest.mark.parametrize(
    "read",
    [
        lambda model, x: x * getattr(model, "weights")[0],  # noqa: B009
        lambda model, x: x * getattr(model, f"weight{model.suffix}")[0],
        lambda model, x: x * getattr(model.inner, "weight" + model.suffix)[0],
        lambda model, x: x * vars(model)["weights"][0],
        lambda model, x: x * model.getter(model)[0],
        lambda model, x: Reversal.apply(x, model),
        lambda model, x: (x.register_hook(lambda grad: grad * model.weights[0]), x)[1],
    ],
    ids=["literal", "built", "of a child", "vars", "attrgetter", "in backward", "in a hook"],
)
def test_an_attribute_is_watched_however_it_is_named(device, read):
    class Indirect(Scaled):
        def __init__(self):
            super().__init__(read=read)
            self.weights, self.strength, self.suffix = [1.0], 1.0, "s"
            self.getter, self.inner = operator.attrgetter("weights"), nn.Identity()
            self.inner.weights = [1.0]

        def forward(self, x):
            loss = (self.read(self, self.net(x)) - x[:, :1]).square().mean()
            return loss, loss.detach()

    def losses(graphs):
        pipeline, found = pipeline_of(model := Indirect(), device, graphs), []
        for loss in pipeline.train(list(torch.randn(14, 16, 8))):
            found.append(loss)
            if len(found) == 6:
                model.weights[0] = model.inner.weights[0] = 3.0
            if len(found) == 10:
                model.strength = 3.0
        return found, min(pipeline.report().graph_replays, 8)

    torch.testing.assert_close(losses(True), (losses(False)[0], 8))


def test_a_submodule_that_forward_never_reaches_may_change(device):
    model = Scaled()
    model.metric = nn.Identity()
    pipeline = pipeline_of(model, device)
    for model.metric.latest in pipeline.train(list(torch.randn(9, 16, 8))):
        pass
    assert pipeline.report().graph_replays == 7


def test_a_recurrent_layer_stays_captured(device):
    class Recurrent(nn.GRU):
        def forward(self, x):
            loss = (super().forward(x)[0] - x).square().mean()
            return loss, loss.detach()

    def losses(graphs):
        torch.manual_seed(0)
        pipeline = pipeline_of(Recurrent(8, 8), device, graphs)
        return list(pipeline.train(list(torch.randn(9, 3, 4, 8)))), pipeline.report().graph_replays

    torch.testing.assert_close(losses(True), (losses(False)[0], 7))


def test_a_kept_gradient_is_not_overwritten(device):
    def kept(graphs):
        model = Scaled()
        steps = pipeline_of(model, device, graphs).train(list(torch.randn(9, 16, 8)))
        return [model.net.weight.grad.detach() for _ in steps]

    torch.testing.assert_close(kept(True), kept(False))


def slowly(batches, load=lambda batch: batch):
    for batch in batches:
        time.sleep(0.005)
        yield load(batch)


def slow_capture(_state):
    time.sleep(0.03 * torch.cuda.is_current_stream_capturing())
    return 1.0


@pytest.mark.gpu
def test_loaders_that_draw_on_the_gpu_and_use_every_stream():
    """Torch hands out 32 streams in turn."""
    pipeline = pipeline_of(Scaled(read=slow_capture), "cuda")
    for _ in range(35):
        pipeline.reset()
        noisy = slowly(torch.randn(9, 16, 8), lambda x: x.cuda() + torch.rand(1, device="cuda"))
        with DataLoadingThread("cuda", noisy) as batches:
            assert len(list(pipeline.train(batches))) == 9
    assert pipeline.report().graph_replays == 35 * 7
