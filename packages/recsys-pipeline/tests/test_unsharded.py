"""Batches, buffers, iterators and bad arguments, with ordinary models in this process."""

import collections
import dataclasses
import logging
import sys

import pytest
import torch
from torch import nn
from torch.utils import _pytree
from torchrec import JaggedTensor, KeyedJaggedTensor

from recsys_pipeline import TrainPipeline, _step
from recsys_pipeline._graphs.obstacles import Uncapturable
from recsys_pipeline._graphs.recording import Recorder
from testkit.logs import logged

from .kit import Echo, echoing, numbered, numbers


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    note: str = "kept"


class Registered:
    def __init__(self, x):
        self.x = x


class Casting:
    def __init__(self, x):
        self.x, self.on_host = x, x

    def to(self, device):
        moved = Casting(self.x.to(device, torch.float64))
        moved.on_host = self.on_host
        return moved


_pytree.register_pytree_node(Registered, lambda r: ([r.x], None), lambda xs, _: Registered(*xs))
Named = collections.namedtuple("Named", "x")
FORMS = {
    "tensor": (lambda x: x, lambda batch: batch),
    "nested": (lambda x: {"a": [None, (x, "text")]}, lambda batch: batch["a"][1][0]),
    "namedtuple": (Named, lambda batch: batch.x),
    "frozen": (Frozen, lambda batch: batch.x),
    "pytree": (Registered, lambda batch: batch.x),
    "transposed": (lambda x: x.expand(3, -1).contiguous().T, lambda batch: batch[:, 1]),
    "jagged": (
        lambda x: JaggedTensor(x, lengths=torch.tensor([len(x)])),
        lambda batch: batch.values(),
    ),
    "keyed": (
        lambda x: KeyedJaggedTensor(["a"], x, offsets=torch.tensor([0, len(x)])),
        lambda batch: batch["a"].values(),
    ),
}


@pytest.mark.parametrize("inplace_copy", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_kept_outputs_stay_right_for_any_batch_of_any_size(device, form, inplace_copy):
    wrap, unwrap = FORMS[form]
    tensors = [torch.arange(size) + size for size in (5, 3, 0, 9, 9, 1, 40, 2, 5, 5, 5, 7)]
    outputs = list(echoing(device, inplace_copy=inplace_copy).train(map(wrap, tensors)))
    assert {type(output) for output in outputs} == {type(wrap(tensors[0]))}
    assert {unwrap(output).device.type for output in outputs} == {device}
    assert [unwrap(output).tolist() for output in outputs] == [each.tolist() for each in tensors]


def test_a_batchs_own_to_decides_what_moves(device):
    (output,) = echoing(device).train([Casting(torch.ones(2))])
    assert (output.x.dtype, output.x.device.type) == (torch.float64, device)
    assert output.on_host.is_cpu


def test_buffers_keep_their_size_when_batches_vary(device):
    def sizes(**options):
        pipeline = echoing(device, lambda batch: batch.untyped_storage().nbytes() // 4, **options)
        return list(pipeline.train(torch.zeros(size) for size in (150, 140, 160, 165, 10, 170)))

    assert sizes() == [150, 150, 170, 170, 170, 170]
    assert sizes(inplace_copy=False) == [150, 140, 160, 165, 10, 170]


@pytest.mark.gpu
def test_the_allocator_reuses_a_few_buffers_behind_a_slow_device():
    def slow_address(batch):
        torch.cuda._sleep(2_000_000)
        return batch.data_ptr()

    batches = [torch.zeros(2**20 - 1000 * (step % 7)) for step in range(50)]
    assert len(set(echoing("cuda", slow_address).train(batches))) <= 5


def test_only_the_first_batchs_size_is_logged(monkeypatch):
    # The logger speaks once in a process, which another test may have used up.
    monkeypatch.setattr("recsys_pipeline._pipeline.one_time_logger", logging.getLogger)
    with logged() as records:
        list(echoing().train([torch.zeros(2**19), torch.zeros(3), torch.zeros(4)]))
    assert [record.getMessage() for record in records] == [
        "Copying batches in place to cpu; the first is 2.00 MB"
    ]


def test_evaluation_restores_each_modules_mode():
    model = Echo(lambda _: (model.training, model.frozen.training, torch.is_grad_enabled()))
    model.frozen = nn.Dropout().eval()
    pipeline = TrainPipeline(model, None, "cpu")
    assert next(pipeline.evaluate(numbered(3))) == (False, False, False)
    assert next(pipeline.train(numbered(3))) == (True, False, True)


def test_evaluating_in_inference_mode_then_training(device):
    model = nn.Linear(4, 1).to(device)
    model.register_forward_hook(lambda _, args, output: (output.sum(), args[0].clone()))
    pipeline, batches = TrainPipeline(model, None, device), [each.float() for each in numbered(6)]
    with torch.inference_mode():
        assert numbers(pipeline.evaluate(batches)) == [*range(6)]
    assert numbers(pipeline.train(batches)) == [*range(6)]
    assert model.weight.grad.tolist() == [[15.0] * 4]


def test_an_id_transform_may_be_named_by_the_end_of_its_name():
    model = Echo(lambda batch: model.left.hash(batch))
    model.left = nn.ModuleDict({"hash": nn.Identity(), "both": nn.Identity()})
    model.right = nn.ModuleDict({"both": nn.Identity()})
    pipeline = TrainPipeline(model, None, "cpu", id_transforms=["hash"])
    assert numbers(pipeline.train(numbered(3))) == [0, 1, 2]
    assert pipeline.report().overlapped == {"left.hash": "batch"}
    with pytest.raises(ValueError, match=r"any of \['left.both', 'right.both'\]"):
        TrainPipeline(model, None, "cpu", id_transforms=["both"])


def test_graphs_on_a_cpu_say_why_not():
    pipeline = echoing(cuda_graphs=True)
    assert numbers(pipeline.train(numbered(5))) == [*range(5)]
    assert pipeline.report().why_no_graph == "the device is cpu"


def test_graphs_without_cuda_bindings_say_why_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(Uncapturable, match="cuda-bindings is not installed"):
        Recorder(torch.device("cuda", 0))


def test_too_few_hardware_queues_are_warned_of_only_if_the_user_set_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(_step, "one_time_logger", logging.getLogger)
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8")
    with logged() as records:
        _step._warn_of_few_hardware_queues.__wrapped__()
        monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS")
        _step._warn_of_few_hardware_queues.__wrapped__()
    assert ["CUDA_DEVICE_MAX_CONNECTIONS=32" in r.getMessage() for r in records] == [True]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": len}, TypeError, "model must be"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"device": "meta"}, ValueError, "CPU or CUDA"),
        ({"autocast": True}, ValueError, "autocast must be"),
        ({"max_grad_norm": float("nan")}, ValueError, "must be positive"),
        ({"sync_interval": 0}, ValueError, "positive integer"),
        ({"replica_sync": object()}, TypeError, "maybe_sync"),
        ({"id_transforms": "hash"}, TypeError, "must be a list"),
        ({"id_transforms": ["hash"]}, ValueError, "'hash' is not a submodule"),
        ({"id_transforms": [""]}, ValueError, "trainable parameters"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        TrainPipeline(**{"model": Echo(), "optimizer": None, "device": "cpu", **options})


def test_bad_calls():
    with pytest.raises(TypeError, match=r"call iter\(\)"):
        echoing().progress(numbered(2))
    with pytest.raises(TypeError, match="gave a NoneType"):
        list(echoing().train([None]))
    with pytest.raises(TypeError, match=r"must return \(loss, output\)"):
        list(TrainPipeline(nn.Identity(), None, "cpu").train(numbered(2)))
    with pytest.raises(RuntimeError, match="gradients disabled"), torch.no_grad():
        list(echoing().train(numbered(2)))
    pipeline = echoing(look=lambda _: list(pipeline.evaluate(numbered(1))))
    with pytest.raises(RuntimeError, match="middle of a step"):
        list(pipeline.train(numbered(2)))
