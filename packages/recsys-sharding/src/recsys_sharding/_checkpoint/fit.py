"""Work out what of a checkpoint fits a model, before anything is overwritten."""

import functools
import operator
from collections.abc import Container
from typing import Any

from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.dcp import flatten_state_dict
from recsys_sharding._checkpoint.names import plain_keys
from recsys_sharding._checkpoint.reading import Move
from recsys_sharding._checkpoint.report import LoadReport
from recsys_sharding._object_collectives import ALONE, gather

WEIGHTS_ONLY_OFFER = "Pass weights_only=True to load the weights without any optimizer state."
_PARTIAL_OFFER = "Pass strict=False to load what fits."
_CURES = {
    "model": _PARTIAL_OFFER,
    "fused_optimizer": WEIGHTS_ONLY_OFFER,
    "optimizer": "Pass an optimizer like the one that was saved, or leave out optimizer=.",
}
_KEYS_IN_A_MESSAGE = 20


def uncompiled(model: Any) -> Any:
    """The model that `torch.compile` was given, if this one is its result."""
    return getattr(model, "_orig_mod", model)


def check_model(model: Any) -> None:
    if not isinstance(model, DistributedModelParallel):
        raise TypeError(f"model must be a DistributedModelParallel, not {type(model).__name__}")


def group_of(model: Any) -> Any:
    """The ranks that load a model together."""
    if isinstance(model, nn.Module) and not any(sharded_model.sharded_modules(model)):
        return None if isinstance(model, DistributedModelParallel) else ALONE
    check_model(model)
    return None


class Fit:
    """Fills in a report. If `strict`, whatever does not fit raises instead."""

    def __init__(self, index: Metadata, report: LoadReport, strict: bool, group: Any) -> None:
        self.index, self.report, self.strict, self._group = index, report, strict, group
        self.moves: dict[str, Move] = {}  # By the checkpoint's keys.

    def weights(self, weights: dict[str, Any], tables: Container[str]) -> dict[str, Any]:
        """Those of the model's values that the checkpoint fills, by its keys."""
        report, wanted = self.report, {}
        for key, value in flatten_state_dict({"model": weights})[0].items():
            name, saved = key.removeprefix("model."), self.index.state_dict_metadata.get(key)
            if type(value) is Tensor and value.is_meta:
                raise ValueError(f"{name!r} is on the meta device; build the model on a real one")
            now = list(value.size()) if isinstance(value, Tensor) else None
            before = list(saved.size) if isinstance(saved, TensorStorageMetadata) else None
            if saved is None:
                self._refuse(f"the checkpoint has no {name!r}", _PARTIAL_OFFER)
                report.new.append(name)
                continue
            if before == now:
                report.loaded.append(name)
            else:
                reason = f"{name!r} is {before} in the checkpoint and {now} in the model"
                self._refuse(reason, _PARTIAL_OFFER)
                if not (
                    name in tables and before and now and before[1:] == now[1:] and before < now
                ):
                    report.mismatched[name] = reason
                    continue
                report.grown[name] = self.moves[key] = before[0], now[0]
            wanted[key] = value
        return wanted

    def require_any(self, weights: dict[str, Any], wanted: dict[str, Any]) -> None:
        if (self.report.new or self.report.mismatched) and not wanted:
            example = next(iter(self.index.state_dict_metadata)).removeprefix("model.")
            raise ValueError(
                f"nothing in the checkpoint fits the model: it has names such as {example!r}, and "
                f"the model such as {next(iter(weights))!r}"
            )

    def leave_weights(self, names: list[str], reason: str, wanted: dict[str, Any]) -> None:
        """Take back from `wanted` values that fit, but are of no use without others."""
        for name in names:
            if wanted.pop(f"model.{name}", None) is not None:
                self.report.mismatched[name] = f"{name!r} {reason}"
                if self.report.grown.pop(name, None) is None:
                    self.report.loaded.remove(name)

    def fused_state(self, fused: Any) -> set[str]:
        """The names of this rank's tables whose state the checkpoint fills."""
        fitting = set()
        for name, weight in plain_keys(fused.params).items():
            if name not in self.report.new and name not in self.report.mismatched:
                if reason := self._fused_misfit(name, weight, fused.state[weight]):
                    self.leave_state(name, reason, WEIGHTS_ONLY_OFFER)
                else:
                    fitting.add(name)
        return fitting

    def leave_state(self, name: str, reason: str, cure: str) -> None:
        self._refuse(reason, cure)
        self.report.state_left[name] = reason

    def note_dropped(self, wanted: Container[str]) -> None:
        """Collective."""
        known = {*self.report.mismatched}
        names = (key.removeprefix("model.") for key in self._unwanted("model", wanted))
        self.report.dropped = [name for name in names if name not in known]

    def note_unused_state(self, section: str, wanted: Container[str]) -> None:
        """Collective."""
        gone = {*self.report.dropped, *self.report.mismatched}
        for key in self._unwanted(section, wanted):
            path = self.index.planner_data[key]
            name = path[2] if path[1] == "state" and section == "fused_optimizer" else path[1]
            if name not in gone:
                reason = f"the {section.replace('_', ' ')} has no place for what was saved"
                self.report.state_left.setdefault(name, reason)

    def _refuse(self, reason: str, cure: str) -> None:
        if self.strict:
            raise ValueError(f"{reason}. {cure}")

    def _unwanted(self, section: str, wanted: Container[str]) -> list[str]:
        """The keys of the checkpoint's `section` that no rank will load."""
        saved = sorted(k for k in self.index.state_dict_metadata if k.startswith(f"{section}."))
        # One bit for each key, as a thousand ranks' lists of names would be large.
        mine = sum(1 << place for place, key in enumerate(saved) if key in wanted)
        taken = functools.reduce(operator.or_, gather(mine, self._group))
        left = [key for place, key in enumerate(saved) if not taken >> place & 1]
        if left:
            names = [key.removeprefix(f"{section}.") for key in left[:_KEYS_IN_A_MESSAGE]]
            more = f" and {len(left) - len(names)} more" * (len(left) > len(names))
            lacks = f"which the {section.replace('_', ' ')} lacks"
            self._refuse(f"the checkpoint has {names}{more}, {lacks}", _CURES[section])
        return left

    def _fused_misfit(self, name: str, weight: Any, state: dict[str, Tensor]) -> str | None:
        entries: dict[str, Any] = self.index.state_dict_metadata
        prefix = f"fused_optimizer.state.{name}."
        saved = {
            k.removeprefix(prefix): list(e.size) for k, e in entries.items() if k.startswith(prefix)
        }
        wanted = {key: list(tensor.size()) for key, tensor in state.items()}
        another_optimizer = (
            f"{name!r} was saved with the fused optimizer state {saved}, but this model's "
            f"optimizer keeps {wanted}"
        )
        if {k: len(size) for k, size in saved.items()} != {k: len(s) for k, s in wanted.items()}:
            return another_optimizer
        before = sorted({chunk.offsets[1] for chunk in entries[f"model.{name}"].chunks})
        now = sorted({shard.shard_offsets[1] for shard in weight.metadata().shards_metadata})
        if before != now and 1 in map(len, wanted.values()):
            return (
                f"the optimizer state of {name!r} cannot be resharded: row-wise momentum is kept "
                f"for each column shard, and the shards started at columns {before} but now start "
                f"at {now}, so it needs the same column split"
            )
        old, new = self.report.grown.get(name, (1, 1))
        for key, size in wanted.items():
            if size != saved[key]:
                if [size[0] * old, *size[1:]] != [saved[key][0] * new, *saved[key][1:]]:
                    return another_optimizer
                self.moves[prefix + key] = old, new
        return None
