"""What a job keeps beside its weights: a manager's objects, and state of its own classes.

Stored checkpoints fit these objects and name this module, so never change or move them.
"""

import dataclasses

import torch
import torch.distributed as dist
import torchmetrics
from torchrec.metrics.metric_module import generate_metric_module
from torchrec.metrics.metrics_config import MetricsConfig, RecMetricDef, RecMetricEnum, RecTaskInfo
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

from recsys_metrics import BinnedAUC, PackedMetricModule
from recsys_sharding import CheckpointManager, load_checkpoint, save_checkpoint

from . import checkpoint
from .pickles import feed, scores


class Position:
    """Like a loader's, it differs between the ranks."""

    def __init__(self):
        self.rows = 0

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


class ManagedJob:
    def __init__(self, path, plan):
        module = checkpoint.Model()
        module.mean_loss = torchmetrics.MeanMetric()  # Its states are not persistent.
        self.model, adam = checkpoint.build(plan, module)
        dense = KeyedOptimizerWrapper(dict(module.head.named_parameters("head")), lambda _: adam)
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, dense])
        self.objects = {
            "scheduler": torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7),
            "auc": BinnedAUC(64),
            "sum": torchmetrics.SumMetric(),
            "module": _metric_module(),
            "position": Position(),
        }
        self.objects["sum"].persistent(True)
        self.manager = CheckpointManager(
            self.model, path, optimizer=self.optimizer, objects=self.objects
        )

    def train(self, steps):
        losses, rank = [], dist.get_rank()
        for step in steps:
            losses += checkpoint.train(self.model, self.optimizer, [step])
            self.objects["scheduler"].step()
            self.objects["auc"].update(*scores(2 * step + rank))
            self.objects["sum"].update(step + 10 * rank)
            feed(self.objects["module"], [2 * step + rank])
            self.objects["position"].rows += 1 + rank
        return losses

    def go_on(self, step):
        losses = self.train(range(step, 7))
        return {
            "losses": losses,
            "rates": sorted({group["lr"] for group in self.optimizer.param_groups}),
            "auc": self.objects["auc"].compute().item(),
            "sum": self.objects["sum"].compute().item(),
            "module": {
                key: value.item()
                for key, value in self.objects["module"].compute().items()
                if "|lifetime_" in key  # TorchRec saves no window.
            },
            "batches": self.objects["module"].trained_batches,
            "position": self.objects["position"].rows,
        }


def _metric_module():
    tasks, rank = [RecTaskInfo("click")], dist.get_rank()
    config = MetricsConfig(tasks, {RecMetricEnum.NE: RecMetricDef(tasks, [], 40)})
    module = generate_metric_module(PackedMetricModule, config, 8, 2, rank, {}, torch.device("cpu"))
    module.add_metric("binned_auc", BinnedAUC(64))
    return module


def manage_and_go_on(path):
    """This rank's values at the end of a job that was never stopped."""
    job = ManagedJob(path, "as_saved")
    for steps in range(2), range(2, 3):
        job.train(steps)
        job.manager.save(steps.stop)
    return job.go_on(3)


def restore_and_go_on(path, plan):
    job = ManagedJob(path, plan)
    return job.go_on(job.manager.restore())


@dataclasses.dataclass
class Note:
    text: str


class _Noted(torch.nn.Module):
    note = Note("new")

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def _build_noted():
    module = checkpoint.Model()
    module.noted = _Noted()
    return module, *checkpoint.build("as_saved", module)


def _notes_and_losses(module, model, optimizer):
    return {
        "notes": [module.noted.note.text, optimizer.state[module.head.bias]["note"].text],
        "losses": checkpoint.train(model, optimizer, range(3, 7)),
    }


def save_notes_and_go_on(path):
    module, model, optimizer = _build_noted()
    checkpoint.train(model, optimizer, range(3))
    module.noted.note = Note("of the model")
    optimizer.state[module.head.bias]["note"] = Note("of the optimizer")
    with torch.serialization.safe_globals([Note]):
        save_checkpoint(model, path, optimizer=optimizer)
    return _notes_and_losses(module, model, optimizer)


def load_notes_and_go_on(path):
    module, model, optimizer = _build_noted()
    with torch.serialization.safe_globals([Note]):
        load_checkpoint(model, path, optimizer=optimizer)
    return _notes_and_losses(module, model, optimizer)
