"""torch.compile, torch.fx and autocast."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from .kit import Pair, device_of, make_module, on_each_device

SPECS = [(9, 12), (300, 8)]


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, indices, offsets, weights=None, sizes=None):
        first = self.tables(indices, offsets, weights, None, sizes)
        second = self.tables(indices.flip(0) // 2, offsets, None, None, sizes)
        return (first * second).sum() + first.square().sum()


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@on_each_device
@pytest.mark.parametrize("form", ["plain", "weighted", "variable"])
def test_a_compiled_model_trains_like_the_eager_one(backend, form):
    pair = Pair(backend, SPECS, optimizer="adam")
    eager = Model(pair.module)
    model = copy.deepcopy(eager)
    compiler = "inductor" if backend == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for samples, longest, rate in ((5, 3, 0.1), (7, 3, 0.02), (9, 60, 0.3)):
        samples = [[2, samples], [3, 4]] if form == "variable" else samples
        batch = pair.batch(samples, (1, longest), weighted=form == "weighted")
        results = []
        for module, call in ((eager, eager), (model, compiled)):
            indices, offsets, weights = batch.tensors(pair.device)
            if weights is not None:
                weights.requires_grad_()
            module.tables.set_learning_rate(rate)
            loss = call(indices, offsets, weights, batch.sizes)
            (loss + call(indices, offsets, weights, batch.sizes) / 2).backward()
            results.append([loss, module.state_dict(), weights is not None and weights.grad])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        inputs = (*batch.tensors(pair.device), batch.sizes)
        torch.testing.assert_close(compiled(*inputs), eager(*inputs), rtol=1e-4, atol=1e-4)


def test_data_flow_alone_keeps_compiled_lookups_and_updates_in_order():
    """Inductor schedules by data flow, and ignores the tokens that chain effects."""
    graphs = []

    def record(module, _):
        graphs.append(module.graph)
        return make_boxed_func(module.forward)

    def is_ours(node):
        return node.target is torch.ops.higher_order.with_effects

    def sources(node):
        inputs = []
        torch.fx.map_arg(node.args[1:] if is_ours(node) else node.args, inputs.append)
        return {*inputs, *(source for each in inputs for source in sources(each))}

    pair = Pair("cpu", SPECS)
    compiler = aot_autograd(fw_compiler=record, keep_inference_input_mutations=True)
    compiled = torch.compile(Model(pair.module), fullgraph=True, backend=compiler)
    compiled(*pair.batch(5, (1, 3)).tensors(pair.device)).backward()
    forward, backward = (list(filter(is_ours, graph.nodes)) for graph in graphs)
    for first, second in (forward, backward):
        assert first in sources(second)


def test_fx_sees_a_leaf_and_says_nothing():
    pair = Pair("cpu", SPECS)

    class Outer(Model):
        def forward(self, indices, offsets):
            return self.tables(indices=indices, offsets=offsets) + 1

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        traced = torch.fx.symbolic_trace(Outer(pair.module))
    calls = [(node.op, node.target) for node in traced.graph.nodes if node.op == "call_module"]
    assert calls == [("call_module", "tables")]
    inputs = pair.batch(3).tensors("cpu")[:2]
    assert torch.equal(traced(*inputs), pair.module(*inputs) + 1)
    assert torch.equal(torch.fx.symbolic_trace(pair.module)(*inputs), pair.module(*inputs))


@on_each_device
def test_autocast_changes_nothing(backend):
    pair = Pair(backend, SPECS, optimizer="adam")
    with torch.autocast(backend, torch.bfloat16):
        assert pair.step(pair.batch(5, weighted=True)).dtype == torch.float32


@on_each_device
def test_training_goes_on_after_inference_mode(backend):
    pair = Pair(backend, SPECS)
    with torch.inference_mode():
        pair.module(*pair.batch([[2, 1], [3, 4]]).tensors(pair.device), None, [[2, 1], [3, 4]])
    pair.step(pair.batch([[2, 1], [3, 4]]))


@on_each_device
def test_a_retained_graph_updates_again(backend):
    module = make_module(backend, [(4, 8)], learning_rate=1)
    expected = module.split_embedding_weights()[0][2] - 1 - 1
    ids = torch.tensor([2, 0, 1], device=device_of(backend))
    loss = module(ids[:1], ids[1:]).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert torch.equal(module.split_embedding_weights()[0][2], expected)
