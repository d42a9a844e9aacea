"""Our module against FBGEMM's: the same arguments, results and checkpoints."""

import copy
import inspect

import numpy as np
import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    MultiPassPrefetchConfig,
    PoolingMode,
    RecordCacheMetrics,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from recsys_kernels import TableBatchedEmbeddingBags, accelerate, defer_updates
from recsys_kernels._optimizers import OPTIMIZERS

from .kit import CUDA, Batch, device_of, on_each_device, random_batch

Stock = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
SHAPES, FEATURES = [(9, 12), (300, 8)], [0, 0, 1]
ROWWISE = EmbOptimType.EXACT_ROWWISE_ADAGRAD


def build(kind, backend, shapes=SHAPES, filled=True, **options):
    placement = (EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    if backend == "cuda":
        placement = (EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
    module = kind([(*shape, *placement) for shape in shapes], FEATURES, **options)
    generator = torch.Generator().manual_seed(0)
    for table in module.split_embedding_weights() if filled else ():
        table.copy_(torch.rand(table.shape, generator=generator) - 0.5)
    return module


def train_alike(modules, backend, samples=6, steps=2, weighted=False):
    rng = np.random.default_rng(0)
    for _ in range(steps):
        batch, results = random_batch(rng, [9, 9, 300], samples, (0, 4), weighted), []
        for module in modules:
            indices, offsets, weights = batch.tensors(device_of(backend))
            weights = weights if weights is None else weights.requires_grad_()
            output = module(indices, offsets, weights, None, batch.sizes)
            output.backward(torch.arange(output.numel()).sin().view_as(output).to(output))
            state = module.split_embedding_weights(), module.split_optimizer_states()
            results.append([output, weighted and weights.grad, *state])
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=1e-4, atol=1e-5)


def stock_ours_and_accelerated(backend, **options):
    modules = [
        build(kind, backend, **options) for kind in (Stock, TableBatchedEmbeddingBags, Stock)
    ]
    assert len(accelerate(modules[2]).switched) == 2
    return modules


@pytest.mark.parametrize(
    ("backend", "optimizer"),
    [("cpu", name) for name in OPTIMIZERS if name.startswith("exact")]
    + [pytest.param("cuda", name, marks=CUDA.marks) for name in OPTIMIZERS],
)
def test_results_agree_and_checkpoints_pass_both_ways(backend, optimizer):
    options = {"optimizer": EmbOptimType(optimizer), "learning_rate": 0.1, "eps": 0.01}
    stock, ours, accelerated = stock_ours_and_accelerated(backend, **options)
    train_alike([stock, ours, accelerated], backend)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)
    if optimizer != "lars_sgd":
        names = [[list(state) for state in m.get_optimizer_state()] for m in (ours, stock)]
        assert names[0] == names[1]

    resumed = stock_ours_and_accelerated(backend, **options)
    for module, source in zip(resumed, (ours, stock, ours), strict=True):
        module.load_state_dict(source.state_dict())
    train_alike([stock, *resumed], backend)


@on_each_device
@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({"pooling_mode": PoolingMode.MEAN}, {}),
        ({"pooling_mode": PoolingMode.NONE, "shapes": [(9, 8), (300, 8)]}, {}),
        ({}, {"weighted": True}),
        ({}, {"samples": [[2, 1], [0, 3], [4, 4]]}),
        ({"gradient_clipping": True, "max_gradient": 0.3}, {}),
    ],
    ids=["mean", "none", "weighted", "variable", "clipping"],
)
def test_forms_of_lookup_agree(backend, options, batch):
    train_alike(stock_ours_and_accelerated(backend, optimizer=ROWWISE, **options), backend, **batch)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["L2", "DECOUPLE"])
def test_weight_decay_and_max_norm_agree(mode):
    options = {"weight_decay": 0.2, "weight_decay_mode": fbgemm.WeightDecayMode[mode]}
    train_alike(
        stock_ours_and_accelerated("cuda", optimizer=ROWWISE, max_norm=0.9, **options), "cuda"
    )


def test_bad_input_is_repaired_and_counted_alike():
    stock, ours, _ = stock_ours_and_accelerated("cpu", bounds_check_mode=BoundsCheckMode.WARNING)
    for table in stock.split_embedding_weights():
        table[0] = 0  # FBGEMM reads row 0 for a bad id, and we read none.
    batch = Batch([1, 9, -7, 3, 400, 2], [-1, 4, 2, 5])
    torch.testing.assert_close(ours(*batch.tensors("cpu")), stock(*batch.tensors("cpu")))
    assert ours.bounds_check_warning.item() == stock.bounds_check_warning.item() > 0


@on_each_device
def test_a_shared_variable_batch_output_is_filled_and_trained_alike(backend):
    device, rng = device_of(backend), np.random.default_rng(0)
    sizes = [[2, 1], [0, 3], [4, 4]]
    batches = [random_batch(rng, [9, 9, 300], sizes, (1, 3)).tensors(device) for _ in range(2)]
    # Elements by rank and feature. The shared output goes by rank, then module, then feature.
    blocks = torch.tensor(sizes).T * torch.tensor([12, 12, 8])
    both = blocks.repeat(1, 2)
    starts = (both.flatten().cumsum(0).view_as(both) - both).to(device).split(3, 1)

    def finish(modules, output):
        output.backward(torch.arange(output.numel(), device=device).sin().view_as(output))
        return output.flatten(), [module.split_embedding_weights() for module in modules]

    modules = [build(Stock, backend, learning_rate=0.5) for _ in range(2)]
    by_rank = [
        module(*batch, None, sizes).split(blocks.sum(1).tolist())
        for module, batch in zip(modules, batches, strict=True)
    ]
    expected = finish(modules, torch.cat([part[rank] for rank in (0, 1) for part in by_rank]))
    # FBGEMM fills a shared output on CUDA only.
    for switched in [[0, 1]] if backend == "cpu" else [[0, 1], [0], [1]]:
        modules = [build(Stock, backend, learning_rate=0.5) for _ in range(2)]
        for number in switched:
            accelerate(modules[number])
        output = torch.empty(int(both.sum()), device=device)
        for module, batch, start in zip(modules, batches, starts, strict=True):
            shared = {"vbe_output": output, "vbe_output_offsets": start.contiguous()}
            output = module(*batch, None, sizes, **shared)
        torch.testing.assert_close(finish(modules, output), expected)


def test_every_fbgemm_option_is_taken_at_its_default_and_as_none():
    _, _, *parameters = inspect.signature(Stock.__init__).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    del defaults["feature_table_map"]
    for options in (defaults, dict.fromkeys(defaults)):
        train_alike(
            [build(Stock, "cpu"), build(TableBatchedEmbeddingBags, "cpu", **options)], "cpu"
        )


@pytest.mark.parametrize(
    "options",
    [
        {"prefetch_pipeline": True, "multipass_prefetch_config": MultiPassPrefetchConfig(2)},
        {"cache_algorithm": CacheAlgorithm.LFU, "cache_load_factor": 0.5, "cache_sets": 4},
        {"cache_precision": SparseType.FP16, "cache_reserved_memory": 1e6},
        {"record_cache_metrics": RecordCacheMetrics(True, True), "gather_uvm_cache_stats": True},
        {"uvm_host_mapped": True, "uvm_non_rowwise_momentum": True},
        {"ensemble_mode": fbgemm.EnsembleModeDefinition(), "res_params": fbgemm.RESParams()},
        {"global_weight_decay": fbgemm.GlobalWeightDecayDefinition(5, 0.5)},
        {"extra_optimizer_config": fbgemm.UserEnabledConfigDefinition(False, False, True)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_without_effect_on_these_tables_are_taken(options):
    stock, *ours = stock_ours_and_accelerated("cpu", optimizer=ROWWISE, **options)
    indices, offsets, _ = Batch([0, 99, 3], [0, 1, 2, 3]).tensors("cpu")
    for module in ours:
        module.prefetch(indices=indices, offsets=offsets, forward_stream=None)
        module.load_state_dict(stock.state_dict())
        stock.load_state_dict(module.state_dict())
    assert indices.tolist() == [0, 99, 3]
    train_alike([stock, *ours], "cpu")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("nested", [False, True])
def test_torchscript_is_refused_with_a_remedy_that_works_and_fx_records_the_lookup(nested):
    class Model(torch.nn.Module):
        def __init__(self, tables):
            super().__init__()
            self.tables = tables

        def forward(self, indices, offsets):
            return self.tables(indices, offsets)

    stock, *ours = map(Model if nested else lambda same: same, stock_ours_and_accelerated("cpu"))
    example = Batch([0, 1, 3], [0, 1, 2, 3]).tensors("cpu")[:2]
    other = Batch([5, 2, 7], [0, 2, 2, 3]).tensors("cpu")[:2]
    for model in ours:
        with pytest.raises(NotImplementedError, match="built on FBGEMM's own module"):
            torch.jit.script(model)
        with pytest.raises(NotImplementedError, match="built on FBGEMM's own module"):
            torch.jit.trace(model, example)
        model(*example).sum().backward()
        stock.load_state_dict(model.state_dict())
        for graph in (torch.fx.symbolic_trace(model), make_fx(model)(*example)):
            torch.testing.assert_close(graph(*other), stock(*other))
    if nested:
        torch.testing.assert_close(torch.jit.script(stock)(*other), ours[-1](*other))


def test_positional_arguments_are_in_fbgemms_order():
    for theirs, ours in (
        (Stock.__init__, TableBatchedEmbeddingBags.__init__),
        (Stock.forward, TableBatchedEmbeddingBags.forward),
    ):
        parameters = inspect.signature(ours).parameters.values()
        names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        assert names == list(inspect.signature(theirs).parameters)[: len(names)]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"weights_precision": SparseType.INT8}, "weights_precision=INT8"),
        ({"optimizer": EmbOptimType.NONE}, "optimizer=NONE"),
        ({"weight_decay_mode": fbgemm.WeightDecayMode.DECOUPLE_GLOBAL}, "DECOUPLE_GLOBAL"),
        (
            {"extra_optimizer_config": fbgemm.UserEnabledConfigDefinition(True)},
            "use_rowwise_bias_correction",
        ),
    ],
)
def test_what_we_lack_is_refused_by_name(options, name):
    with pytest.raises(ValueError, match=name):
        build(TableBatchedEmbeddingBags, "cpu", **options)


def on_host(kind, **options):
    locations = [EmbeddingLocation[name] for name in ("MANAGED_CACHING", "DEVICE", "MANAGED")]
    specs = [
        (*shape, location, fbgemm.ComputeDevice.CUDA)
        for shape, location in zip([(90, 8), (9, 12), (300, 4)], locations, strict=True)
    ]
    options |= {"optimizer": EmbOptimType.ADAM, "eps": 0.1, "cache_sets": 1}
    module, generator = kind(specs, uvm_host_mapped=True, **options), torch.manual_seed(0)
    for table in module.split_embedding_weights():
        table.copy_(torch.rand(table.shape, generator=generator))
    return module


def train_on_host(module, seed):
    """Train without a flush, so that the cache ends up with newer rows than the tables."""
    rng = np.random.default_rng(seed)
    for _ in range(3):
        indices, offsets, _ = random_batch(rng, [90, 9, 300], 8).tensors("cuda")
        module(indices, offsets).square().sum().backward()
    return module


def assert_same_host_tables(module, stock):
    module.flush()
    stock.flush()
    found, expected = (
        (m.split_embedding_weights(), m.split_optimizer_states()) for m in (module, stock)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("prefetch_pipeline", [False, True])
def test_accelerate_takes_over_host_tables_and_their_cache_in_place(prefetch_pipeline):
    ours = train_on_host(on_host(Stock, prefetch_pipeline=prefetch_pipeline), 0)
    addresses = [buffer.data_ptr() for buffer in ours.buffers()]
    assert not accelerate(ours).skipped
    assert addresses == [buffer.data_ptr() for buffer in ours.buffers()]
    stock = train_on_host(train_on_host(on_host(Stock), 0), 1)
    assert_same_host_tables(train_on_host(ours, 1), stock)


@pytest.mark.gpu
def test_host_tables_load_each_others_state_dicts():
    stock, ours, switched = on_host(Stock), on_host(TableBatchedEmbeddingBags), on_host(Stock)
    accelerate(switched)
    saved = copy.deepcopy(train_on_host(stock, 0).state_dict())
    train_on_host(stock, 1)
    for module in (ours, switched):
        train_on_host(module, 9).load_state_dict(saved)
        saved_again, back = train_on_host(module, 1).state_dict(), on_host(Stock)
        assert not back.load_state_dict(saved_again, strict=module is switched).unexpected_keys
        assert_same_host_tables(back, stock)


def test_accelerate_says_why_it_skips_a_module():
    class Custom(Stock):
        pass

    model = torch.nn.ModuleDict(
        {
            "plain": build(Stock, "cpu", table_names=["a", "b"]),
            "custom": build(Custom, "cpu", table_names=["c", "d"]),
            "bytes": build(
                Stock,
                "cpu",
                filled=False,
                table_names=["e", "f"],
                weights_precision=SparseType.INT8,
            ),
        }
    )
    report = accelerate(model)
    assert report == accelerate(model)
    assert report.switched == ("a", "b")
    assert "Custom" in report.skipped["c"]
    assert "weights_precision=INT8" in report.skipped["f"]
    assert str(report).startswith("2 of 6 tables")
    assert [type(model[name]) for name in ("custom", "bytes")] == [Custom, Stock]


@on_each_device
def test_an_accelerated_module_copies_nothing_and_calls_no_fbgemm_operator(backend):
    module, operators = build(Stock, backend, optimizer=ROWWISE), set()
    address = module.split_embedding_weights()[0].data_ptr()
    accelerate(module)

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.namespace)
            return operator(*args, **(kwargs or {}))

    with Spy():
        train_alike([module], backend)
    assert operators == {"aten"}
    assert module.split_embedding_weights()[0].data_ptr() == address


def test_an_accelerated_module_follows_fbgemms_setters_also_as_a_copy():
    stock, _, accelerated = stock_ours_and_accelerated("cpu", optimizer=ROWWISE)
    modules = [stock, accelerated, copy.deepcopy(accelerated)]
    for module in modules:
        module.set_learning_rate(0.4)
        module.update_hyper_parameters({"eps": 0.5})
    train_alike(modules, "cpu")


def test_each_choice_of_frozen_tables_shows_in_the_buffers_but_not_in_the_state_dict():
    module = build(Stock, "cpu")
    accelerate(module)
    keys, forms = list(module.state_dict()), []
    for tables in ((), (0,), (1,), (0, 1), (0,), ()):
        module.frozen_tables = frozenset(tables)
        forms.append(tuple(buffer.data_ptr() for buffer in module.buffers()))
        assert list(module.state_dict()) == keys
    assert [forms.index(form) for form in forms] == [0, 1, 2, 3, 1, 0]


@on_each_device
def test_two_deferred_half_batches_are_one_batch(backend):
    options = {"optimizer": ROWWISE, "learning_rate": 0.1}
    ours, theirs = (build(Stock, backend, **options) for _ in range(2))
    with pytest.raises(ValueError, match=r"\['table_0', 'table_1'\] cannot be deferred"):
        defer_updates(ours)
    accelerate(ours)
    updates, device = defer_updates(ours), device_of(backend)
    for module, samples in ((ours, 1), (ours, 1), (theirs, 2)):
        offsets = torch.arange(3 * samples + 1, device=device)
        module(torch.full((3 * samples,), 3, device=device), offsets).sum().backward()
    updates.step()
    torch.testing.assert_close(ours.split_embedding_weights(), theirs.split_embedding_weights())
