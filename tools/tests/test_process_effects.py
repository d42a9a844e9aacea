"""The libraries change the objects that they are given, and leave the rest of the process alone."""

import ast
import os
import signal
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import comm

from testkit import ROOT

from .markdown_examples import run

CLASSES = [
    *(torch.Tensor, torch.nn.Module, torch.nn.parallel.DistributedDataParallel),
    *(torch.optim.Optimizer, torch.cuda.CUDAGraph, dist.ProcessGroup),
]
FORBIDDEN = {
    "signal.signal": "swaps a signal handler",
    "os.environ.setdefault": "sets an environment variable",
    "os.environ.update": "sets an environment variable",
    "os.putenv": "sets an environment variable",
    "f_locals": "reads a caller's locals",
    "getrefcount": "counts references",
    "_use_count": "counts references",
    "_storage_Use_Count": "counts references",
}


def process_state():
    state = {f"${name}": value for name, value in os.environ.items()}
    state |= {number: signal.getsignal(number) for number in signal.valid_signals()}
    for owner in (*CLASSES, comm):
        state |= {f"{owner.__name__}.{name}": value for name, value in vars(owner).items()}
    return state


def use_every_library():
    """Runs in a new process, which has imported torch and TorchRec but no library."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # Torch's own first use imports more.
    before = process_state()

    from recsys_kernels import accelerate
    from recsys_metrics import BinnedAUC, PackedMetricModule, compute_all  # noqa: F401
    from recsys_monitoring import StatsReporterConfig
    from recsys_pipeline import TrainPipeline
    from recsys_sharding import CheckpointManager, ModelParallel2D
    from testkit import simulated_graphs, training

    events, auc, device = [], BinnedAUC(), torch.device("cpu")
    stats, module = StatsReporterConfig(5, [events.append]), training.Model()
    model = ModelParallel2D(
        module,
        device=device,
        sharding_group_size=1,
        plan=training.make_plan(module, 1, device),
        sharders=training.make_sharders(stats_reporter_config=stats),
    )
    accelerate(model)
    optimizer = training.dense_optimizer(model)
    with simulated_graphs.simulating():
        pipeline = TrainPipeline(model, optimizer, device, cuda_graphs=True)
        for output in pipeline.train(training.make_batches(8)):
            auc.update(output["logits"], torch.arange(6) % 2)
    with tempfile.TemporaryDirectory() as folder:
        manager = CheckpointManager(model, folder, optimizer=optimizer, background=True)
        manager.save(8)
        manager.wait()
        manager.restore()
    assert 0 <= compute_all({"auc": auc})["auc"] <= 1
    assert stats.flush()
    assert events
    assert pipeline.report().graph_replays

    after = process_state()
    after.pop("Tensor.__slotnames__", None)  # A cache of the module `copyreg`.
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    assert not changed, changed
    dist.destroy_process_group()


def test_using_all_five_changes_no_variable_handler_or_class():
    script = f"from {__name__} import use_every_library; use_every_library()"
    run([sys.executable, "-c", script], ROOT, CUDA_DEVICE_MAX_CONNECTIONS=None)


def faults_in(source):
    """What the source does to the process, on any path: a test on a CPU misses those of CUDA."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Subscript(value, _, ast.Store()) if ast.unparse(value) == "os.environ":
                yield "sets an environment variable"
            case ast.Attribute(_, name) | ast.Constant(str(name)):
                if fault := FORBIDDEN.get(name) or FORBIDDEN.get(ast.unparse(node)):
                    yield fault


def test_no_library_has_code_that_changes_or_inspects_the_process():
    paths = [*ROOT.glob("packages/*/src/**/*.py"), *ROOT.glob("common/**/*.py")]
    assert len(paths) > 50
    found = [f"{path.name} {fault}" for path in paths for fault in faults_in(path.read_text())]
    # The probe's tracer, which tools/docs/patches.md lists, reads the model's own frames.
    assert found == ["tracing.py reads a caller's locals"]


@pytest.mark.parametrize(
    "source",
    ["signal.signal(2, f)", "os.environ['A'] = ''", "frame.f_back.f_locals", "call('_use_count')"],
)
def test_such_code_is_found(source):
    assert list(faults_in(source))
