"""What the kernels read of torch, Triton, FBGEMM and TorchRec beyond their documented interfaces.

How Triton's launcher is called is checked by `test_compilation.py`.
"""

import inspect

import pytest
import torch
import triton
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import sharding_plan
from torchrec.distributed.comm_ops import Request
from torchrec.distributed.dist_data import PooledEmbeddingsAwaitable
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist
from torchrec.distributed.types import ShardingEnv
from triton.compiler import CompiledKernel

import recsys_kernels
from recsys_kernels import TableBatchedEmbeddingBags, accelerate
from recsys_kernels._common.tables import wrappers_of
from recsys_kernels._optimizers import sgd
from recsys_kernels._options import fbgemm_options
from testkit.ranks import run_once
from testkit.upstream import assert_upstream_has

from .test_fbgemm import Stock, build

INSTALLED = set(inspect.signature(Stock).parameters)
# Each attribute that `accelerate` reads as on or off, and the name that it reports.
FLAGS = {
    flag: option if in_use_if.flag else flag
    for option, in_use_if in fbgemm_options.UNSUPPORTED.items()
    for flag in (in_use_if.flag, *in_use_if.switches)
    if flag and option in INSTALLED
}


def sharded(collection, sharder):
    splits = {"t": sharding_plan.table_wise(rank=0, compute_kernel="fused")}
    plan = sharding_plan.construct_module_sharding_plan(collection, splits, sharder, 1, 1, "cpu")
    return sharder.shard(
        collection,
        plan,
        ShardingEnv.from_process_group(torch.distributed.group.WORLD),
        torch.device("cpu"),
    )


def torchrec_owners():
    bags = EmbeddingBagCollection([EmbeddingBagConfig(9, 8, "t", feature_names=["f"])])
    rows = EmbeddingCollection([EmbeddingConfig(9, 8, "t", feature_names=["f"])])
    yield from [(bags, "embedding_bags"), (rows, "embeddings")]
    for module in (
        sharded(bags, EmbeddingBagCollectionSharder()),
        sharded(rows, EmbeddingCollectionSharder()),
    ):
        (lookup,) = vars(module)["_lookups"]
        (wrapper,) = wrappers_of(lookup)
        is_pooled = hasattr(module, "embedding_bags")
        yield module, "_lookups _env _device _input_dists _output_dists module_sharding_plan"
        yield module, "_embedding_shardings" if is_pooled else "_sharding_type_to_sharding"
        yield module, "" if is_pooled else "_use_index_dedup"
        yield module, "_model_parallel_name_to_sharded_tensor _model_parallel_name_to_dtensor"
        yield module._env, "process_group"
        yield wrapper, "fused_optimizer _feature_table_map"
        yield wrapper.config, "compute_kernel feature_names fused_params"
        yield next(module.parameters()), "_in_backward_optimizers"
    sender = RwSparseFeaturesDist(torch.distributed.group.WORLD, 1, [9], device=torch.device("cpu"))
    yield sender, "_dist _feature_block_sizes_tensor _forward_pre_hooks"
    yield KeyedJaggedTensor.empty(), "_values"
    request = Request(torch.distributed.group.WORLD, torch.device("cpu"))
    yield PooledEmbeddingsAwaitable(request), "_tensor_awaitable"
    yield request, "dummy_tensor"
    yield request.dummy_tensor, "grad_fn"


def fbgemm_owners():
    module = build(Stock, "cpu", optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    for flat in ("weights", "momentum1", "momentum2"):
        yield module, f"{flat}_dev {flat}_host {flat}_uvm {flat}_offsets {flat}_placements"
    yield module, " ".join(FLAGS)
    yield module.record_cache_metrics, "record_tablewise_cache_miss"
    yield module, "embedding_specs feature_table_map table_names uuid step use_cpu stats_reporter"
    yield module, "weights_precision output_dtype pooling_mode bounds_check_mode_int"
    yield module, "optimizer optimizer_args weight_decay_mode learning_rate_tensor iter"
    yield module, "weights_physical_offsets placeholder_autograd_tensor bounds_check_warning"
    yield module, "lxu_cache_weights lxu_cache_state _update_cache_counter_and_locations"
    yield module, "_backward_pre_hooks"
    yield module.weights_uvm, "_version"
    yield module, "_set_learning_rate update_hyper_parameters set_optimizer_step"
    yield module.optimizer_args, "eps weight_decay beta1 beta2 momentum eta max_norm"
    yield module.optimizer_args, "gradient_clipping max_gradient stochastic_rounding"
    dense = DenseTableBatchedEmbeddingBagsCodegen([(9, 8)], use_cpu=True)
    yield dense, "weights embedding_specs output_dtype pooling_mode use_mtia"


def torch_and_triton_owners():
    yield torch, "_assert_async _C"
    yield torch._C, "_autograd"
    yield torch._C._autograd, "_get_current_graph_task_keep_graph"
    yield torch.empty(0).untyped_storage(), "_cdata"
    yield DTensor, "_local_tensor"
    yield ShardedTensor, "local_shards"
    yield torch.fx._symbolic_trace, "is_fx_symbolic_tracing"
    yield nn.Module(), "_buffers _modules _apply _save_to_state_dict _load_from_state_dict"
    yield nn.Module().state_dict(), "_metadata"
    kernel = triton.JITFunction(sgd.fn)  # Under the interpreter, `sgd` is of another class.
    yield kernel, "fn params warmup"
    yield kernel.params[0], "do_not_specialize"
    yield CompiledKernel, "run"
    yield triton.knobs.runtime, "interpret launch_enter_hook"
    yield triton.knobs.runtime.launch_enter_hook, "calls"


def check_the_stack(kind):
    owners = [*torchrec_owners(), *fbgemm_owners(), *torch_and_triton_owners()]
    suffixes = ["_offsets", "_placements", "_uvm"]
    ours = ["hides_padding", "restore_padding", "leave_alone", "dynamic_ids", "frozen_tables"]
    # Only a collective between ranks has a `myreq`. The tools' tests of dynamic tables cover it.
    assert_upstream_has(recsys_kernels, owners, elsewhere=[*suffixes, *ours, "myreq"])


def test_the_installed_stack_has_all_that_we_read():
    run_once("cpu", 1, check_the_stack)  # Sharding needs a process group.


def test_the_lists_know_every_option_of_fbgemm_and_of_our_constructor():
    assert set(fbgemm_options.KNOWN) >= INSTALLED
    ours = set(inspect.signature(TableBatchedEmbeddingBags).parameters) - {"other_fbgemm_options"}
    assert set(fbgemm_options.SUPPORTED) <= ours <= {*INSTALLED, "dynamic_ids"}


@pytest.mark.parametrize("flag", FLAGS)
def test_accelerate_heeds_each_flag_and_fails_without_it(flag):
    module = build(Stock, "cpu")
    setattr(module, flag, True)
    assert accelerate(module).skipped["table_0"].startswith(f"{FLAGS[flag]} is an FBGEMM option")
    delattr(module, flag)
    with pytest.raises(AttributeError, match=flag):
        accelerate(module)
    assert type(module) is Stock


def test_accelerate_skips_an_fbgemm_with_an_option_that_the_lists_lack(monkeypatch):
    monkeypatch.setattr(
        fbgemm_options, "KNOWN", [name for name in fbgemm_options.KNOWN if name != "res_params"]
    )
    module = build(Stock, "cpu")
    assert accelerate(module).skipped["table_0"].endswith("does not know: res_params")
    assert type(module) is Stock
