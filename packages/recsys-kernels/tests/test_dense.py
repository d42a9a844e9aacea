"""FBGEMM's dense TBE on our kernels, against the float64 reference and against FBGEMM."""

import copy
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen as Stock,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import PoolingMode

from recsys_kernels._common import contracts
from recsys_kernels._fbgemm.switch import switch_dense
from recsys_kernels._options import UnsupportedOption

from .kit import (
    Batch,
    as_array,
    assert_near,
    batch_of,
    device_of,
    on_each_device,
    on_every_backend,
    random_batch,
    triton_on_cpu,
)
from .reference import Reference
from .test_cuda import FORMS, capture
from .test_tracing import Model

SPECS, FEATURES = [(9, 12), (300, 8)], [0, 1, 1]


def build(backend, specs=SPECS, features=FEATURES, pooling="sum", tables="fp32", output="fp32"):
    torch.manual_seed(0)
    mode, on_cpu = PoolingMode[pooling.upper()], backend != "cuda"
    return Stock(specs, features, SparseType(tables), mode, on_cpu, SparseType(output))


class DensePair:
    """A switched dense TBE, and the reference with the same tables."""

    def __init__(self, backend, specs=SPECS, features=FEATURES, pooling="sum", **dtypes):
        self.module = build(backend, specs, features, pooling, **dtypes)
        with triton_on_cpu() if backend == "interpreter" else nullcontext():
            switch_dense(self.module, features, None)
        self.device, self.rng = device_of(backend), np.random.default_rng(0)
        self.features, self.pooling = features, pooling
        self.feature_rows = [specs[table][0] for table in features]

    def batch(self, samples, lengths=(0, 4), weighted=False):
        return random_batch(self.rng, self.feature_rows, samples, lengths, weighted)

    def check(self, batch, output, grad, table_grad, weight_grad=None, wanted=None):
        """Compare the results of one pass with the reference's, and return its count of faults."""
        tables = list(map(as_array, self.module.split_embedding_weights()))
        reference, sums = Reference(tables, self.features, pooling_mode=self.pooling), {}
        expected, call = reference.forward(*vars(batch).values())
        assert_near(output, expected, output.dtype, "output")
        expected = reference.backward(call, as_array(grad), wanted, sums)
        if weight_grad is not None:
            assert_near(weight_grad, expected, what="gradient of per-sample weights")
        if table_grad is not None:
            grads = list(map(np.zeros_like, tables))
            for (table, row), total in sums.items():
                grads[table][row] = total
            flat = np.concatenate(grads, axis=None)
            assert_near(table_grad, flat, table_grad.dtype, "gradient of the tables")
            assert not as_array(table_grad)[flat == 0].any()
        return reference.faults

    def step(self, batch, wanted=None, id_dtype=torch.int64):
        """Run one forward and backward, compare every result, and return the output."""
        module, before = self.module, self.module.weights.detach().clone()
        indices, offsets, weights = batch.tensors(self.device, id_dtype)
        if weights is not None:
            weights.requires_grad_()
        flags = None if wanted is None else torch.tensor(wanted, device=self.device).int()
        module.zero_grad()
        output = module(indices, offsets, weights, flags, batch.sizes)
        output.backward(grad := torch.randn_like(output))
        weight_grad = None if weights is None else weights.grad
        assert (weight_grad is None) == (weights is None or self.pooling == "none")
        assert (module.weights.grad is not None) == module.weights.requires_grad
        faults = self.check(batch, output, grad, module.weights.grad, weight_grad, wanted)
        assert module.bounds_check_warning.item() == faults
        assert torch.equal(module.weights, before)
        return output


@on_every_backend
@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_pooled_lookups_of_shared_tables(backend, pooling):
    pair = DensePair(backend, pooling=pooling)
    pair.step(pair.batch(5), id_dtype=torch.int32)
    pair.step(pair.batch(3, (20, 24)))  # Triton counts the small table's ids.
    pair.step(pair.batch(5, weighted=True), wanted=[1, 0, 1])
    pair.step(pair.batch([[2, 1], [0, 4], [3, 3]], weighted=True))


@on_every_backend
@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_ids_without_a_row_read_and_train_nothing(backend, pooling):
    pair = DensePair(backend, [(4, 5), (0, 5), (6, 5)], [0, 1, 2], pooling)
    pair.step(batch_of([[1, -1, 4], [], [0], [-1], [-2, 5, 5], [2**40, 0]], [0.5] * 10))
    pair.step(Batch([3, 2, 1, 5], [2, 3, 3, 4]))  # Two ids come before the first bag.


@on_every_backend
@pytest.mark.parametrize(("tables", "output"), [("fp16", "fp32"), ("fp32", "fp16")])
def test_precisions_and_odd_widths(backend, tables, output):
    pair = DensePair(backend, [(3, 1), (7, 5)], tables=tables, output=output)
    assert pair.step(pair.batch(9, weighted=True)).dtype == SparseType(output).as_dtype()


@on_each_device
def test_a_bfloat16_output(backend):
    pair = DensePair(backend, output="bf16")
    assert pair.step(pair.batch(5)).dtype == torch.bfloat16


@on_every_backend
def test_an_empty_batch_gives_a_gradient_of_zeros(backend):
    pair = DensePair(backend)
    pair.step(pair.batch(0))
    pair.step(pair.batch(3, (0, 0), weighted=True))
    sequences = DensePair(backend, [(4, 8)], [0], "none")
    sequences.step(sequences.batch(2, (0, 0)))


@on_each_device
def test_per_sample_weights_train_beside_frozen_tables(backend):
    pair = DensePair(backend)
    pair.module.requires_grad_(False)
    pair.step(pair.batch(4, weighted=True))
    assert not pair.module(*pair.batch(4).tensors(pair.device)).requires_grad


@on_each_device
def test_two_calls_a_step_train_like_fbgemm(backend):
    pair, results = DensePair(backend), []
    batches = [pair.batch(6, (1, 4), weighted=True).tensors(pair.device) for _ in range(3)]
    for module in (pair.module, build(backend)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
        for batch in batches:
            optimizer.zero_grad()
            (module(*batch) * module(*batch[:2])).sin().sum().backward()
            optimizer.step()
        results.append((module.state_dict(), module.weights.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@on_each_device
def test_training_goes_on_after_evaluation_and_in_a_copy(backend):
    pair = DensePair(backend)
    batch = pair.batch(4)
    for context in (torch.inference_mode, torch.no_grad):
        with context():
            output = pair.module(*batch.tensors(pair.device))
        assert torch.equal(output, pair.step(batch))
    for duplicate in (copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))):
        pair.module = duplicate(pair.module)
        with torch.autocast(backend, torch.bfloat16):
            assert torch.equal(output, pair.step(batch))


@pytest.mark.gpu
def test_the_module_moves_between_devices():
    pair = DensePair("cpu")
    for pair.device in (device_of("cuda"), device_of("cpu")):
        pair.module.to(pair.device)
        pair.step(pair.batch(4))


@on_each_device
@pytest.mark.parametrize("form", ["plain", "weighted", "frozen", "variable"])
def test_a_compiled_model_has_the_gradients_of_the_eager_one(backend, form):
    torch._dynamo.reset()
    pair = DensePair(backend)
    eager = Model(pair.module).requires_grad_(form != "frozen")
    model = copy.deepcopy(eager)
    compiler = "inductor" if backend == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for samples, longest in ((5, 3), (7, 60)):
        samples = [[2, samples], [3, 4], [2, 2]] if form == "variable" else samples
        batch, results = pair.batch(samples, (1, longest), form in ("weighted", "frozen")), []
        for call in (eager, compiled):
            indices, offsets, weights = batch.tensors(pair.device)
            if weights is not None:
                weights.requires_grad_()
            (loss := call(indices, offsets, weights, batch.sizes)).backward()
            results.append([loss, call.tables.weights.grad, weights is not None and weights.grad])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    with torch.no_grad():
        inputs = (*batch.tensors(pair.device), batch.sizes)
        torch.testing.assert_close(compiled(*inputs), eager(*inputs), rtol=1e-4, atol=1e-3)


def test_fx_sees_a_leaf_and_torchscript_is_refused():
    pair = DensePair("cpu")
    module, inputs = pair.module, pair.batch(3).tensors("cpu")[:2]
    assert torch.equal(torch.fx.symbolic_trace(module)(*inputs), module(*inputs))
    for record in (torch.jit.script, lambda module: torch.jit.trace(module, inputs)):
        with pytest.raises(NotImplementedError, match=r"Use torch\.compile"):
            record(module)


def test_what_cannot_be_switched_is_left_unchanged():
    wide, derived = build("cpu", [(2, 4100)], [0]), build("cpu", [(2, 8)], [0])
    derived.__class__ = type("Derived", (Stock,), {})
    for module, reason in ((wide, "width 4100"), (derived, "Derived may change")):
        before = type(module)
        with pytest.raises(UnsupportedOption, match=reason):
            switch_dense(module, [0], None)
        assert type(module) is before


def test_the_module_is_replayable_and_holds_no_gradient():
    module = DensePair("cpu").module
    assert contracts.is_replayable(module)
    assert module.step_counter() is None
    assert contracts.held_gradient(module) is contracts.host_rows(module) is None


@pytest.mark.gpu
@pytest.mark.parametrize("form", [form for form in FORMS if form != "sequence"])
def test_a_replayed_graph_follows_new_ids_and_tables(form):
    pair = DensePair("cuda", features=[0, 1])
    module, batch = pair.module, pair.batch(**FORMS[form])
    static = batch.tensors(pair.device)
    # recsys-pipeline captures with such an alias in the parameter's place.
    module._parameters["weights"] = module.weights.detach().requires_grad_()
    leaves = [module.weights] + ([] if static[2] is None else [static[2].requires_grad_()])

    def step():
        output = module(*static, None, batch.sizes)
        return output.detach(), *torch.autograd.grad(output, leaves, output.detach())

    graph, (output, *grads) = capture(step)
    for _ in range(3):
        batch = pair.batch(**FORMS[form])
        for buffer, values in zip(static, batch.tensors(pair.device), strict=True):
            if buffer is not None:
                buffer.detach().copy_(values)
        module.init_embedding_weights_uniform(-1, 1)
        graph.replay()
        module.after_replay()
        pair.check(batch, output, output, *grads)
