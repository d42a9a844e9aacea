"""Matches a checkpoint against a model before anything is overwritten, and reports the result.

A name is one of the model's state dict. A key is one of the checkpoint, such as `model.<name>`.
"""

import functools
import logging
import operator
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torchrec.distributed.types import ShardedTensor
from torchrec.optim.keyed import KeyedOptimizer

from recsys_sharding._adapters.dcp import flatten_state_dict
from recsys_sharding._checkpoint.files.format import StateDict, canonical_keys, tensor_entry
from recsys_sharding._checkpoint.files.reading import Growth, RowMap
from recsys_sharding._object_collectives import Ranks, gather

logger = logging.getLogger("recsys_sharding")

USE_WEIGHTS_ONLY = "Pass weights_only=True to load the weights without any optimizer state."
_USE_NON_STRICT = "Pass strict=False to load what fits."
_REMEDY_BY_SECTION = {
    "model": _USE_NON_STRICT,
    "fused_optimizer": USE_WEIGHTS_ONLY,
    "optimizer": "Pass an optimizer like the one that was saved, or leave out optimizer=.",
}
_KEYS_IN_A_MESSAGE = 20


@dataclass
class LoadReport:
    """What a load did, by the names of the model's state dict. It is the same on every rank.

    Attributes:
        path: the checkpoint that was read.
        step: its step, if a `CheckpointManager` saved it.
        loaded: the values that were loaded in full.
        grown: the tables that have more rows now, with the saved and the new number of rows.
        new: the values that the checkpoint lacks. They are unchanged.
        mismatched: the values that were saved with another shape, and why. They are unchanged.
        dropped: the values that only the checkpoint has.
        state_left: the weights that were loaded without their optimizer state, and why.
        evicted: the managed-collision tables that have no row for some saved ids, and how many.
    """

    path: str
    step: int | None
    loaded: list[str] = field(default_factory=list)
    grown: dict[str, tuple[int, int]] = field(default_factory=dict)
    new: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    state_left: dict[str, str] = field(default_factory=dict)
    evicted: dict[str, int] = field(default_factory=dict)


def is_exact(report: LoadReport) -> bool:
    """Return whether the checkpoint and the model matched in everything."""
    skipped = report.new, report.mismatched, report.dropped, report.state_left, report.evicted
    return not any((report.grown, *skipped))


def log_report(report: LoadReport) -> None:
    """Log what was loaded, and warn of everything that did not match."""
    logger.info("Loaded in full from %r: %s", report.path, report.loaded)
    if not is_exact(report):
        lines = [
            f"Loaded {len(report.loaded):,} value(s) in full from {report.path!r}. The others:"
        ]
        lines += [f"grown: {n!r}, from {a:,} to {b:,} rows" for n, (a, b) in report.grown.items()]
        lines += [f"new, so left as it is: {name!r}" for name in report.new]
        lines += [f"left as it is: {reason}" for reason in report.mismatched.values()]
        lines += [f"dropped: {name!r}" for name in report.dropped]
        lines += [f"optimizer state left: {n!r}: {why}" for n, why in report.state_left.items()]
        lines += [f"evicted from {name!r}: {n:,} id(s)" for name, n in report.evicted.items()]
        logger.warning("%s", "\n  ".join(lines))


class Matcher:
    """Decides which saved values one load reads.

    Attributes:
        index: the checkpoint's index.
        report: records each mismatch.
        strict: whether a mismatch raises `ValueError` instead.
        group: the ranks that load together.
        row_maps: by key, for the tensors whose rows differ from the saved ones.
    """

    def __init__(self, index: Metadata, report: LoadReport, strict: bool, group: Ranks) -> None:
        self.index, self.report, self.strict, self.group = index, report, strict, group
        self.row_maps: dict[str, RowMap] = {}

    def match_weights(
        self, weights: StateDict, growable: Container[str], dynamic: Container[str]
    ) -> StateDict:
        """Return those of the model's values that the checkpoint can fill, by key.

        Args:
            weights: the model's state dict.
            growable: the names of the tensors that may have more rows than were saved.
            dynamic: the names of those that may have any number of rows, even in a strict load.
        """
        report, wanted = self.report, {}
        for key, value in flatten_state_dict({"model": weights})[0].items():
            name, saved = key.removeprefix("model."), self.index.state_dict_metadata.get(key)
            if type(value) is Tensor and value.is_meta:
                raise ValueError(f"{name!r} is on the meta device; build the model on a real one")
            if saved is None:
                self._raise_if_strict(f"the checkpoint has no {name!r}", _USE_NON_STRICT)
                report.new.append(name)
                continue
            old = list(saved.size) if isinstance(saved, TensorStorageMetadata) else None
            new = list(value.size()) if isinstance(value, Tensor) else None
            if old == new:
                report.loaded.append(name)
            else:
                reason = f"{name!r} is {old} in the checkpoint and {new} in the model"
                has_same_width = bool(old and new and old[1:] == new[1:])
                if not (has_same_width and name in dynamic):
                    self._raise_if_strict(reason, _USE_NON_STRICT)
                if not (
                    old
                    and new
                    and has_same_width
                    and (name in dynamic or (name in growable and old < new))
                ):
                    report.mismatched[name] = reason
                    continue
                report.grown[name], self.row_maps[key] = (old[0], new[0]), Growth(old[0], new[0])
            wanted[key] = value
        return wanted

    def require_any_match(self, weights: StateDict, wanted: StateDict) -> None:
        """Raise if `wanted` has none of the model's `weights`, even in a non-strict load."""
        if (self.report.new or self.report.mismatched) and not wanted:
            example = next(iter(self.index.state_dict_metadata)).removeprefix("model.")
            raise ValueError(
                f"nothing in the checkpoint fits the model: it has names such as {example!r}, and "
                f"the model such as {next(iter(weights))!r}"
            )

    def skip_weights(self, names: list[str], reason: str, wanted: StateDict) -> None:
        """Remove `names` from `wanted` although they match, and report them with `reason`."""
        for name in names:
            if wanted.pop(f"model.{name}", None) is not None:
                self.report.mismatched[name] = f"{name!r} {reason}"
                if self.report.grown.pop(name, None) is None:
                    self.report.loaded.remove(name)

    def refuse_weight(self, name: str, reason: str, wanted: StateDict) -> None:
        """Raise if the load is strict, and otherwise do as `skip_weights` does."""
        self._raise_if_strict(f"{name!r} {reason}", _USE_NON_STRICT)
        self.skip_weights([name], reason, wanted)

    def move_rows(self, name: str, row_map: RowMap, wanted: StateDict) -> None:
        """Give a table and its optimizer state in `wanted` one row map."""
        state_prefixes = f"fused_optimizer.state.{name}.", f"optimizer.{name}."
        for key, value in wanted.items():
            is_state = key.startswith(state_prefixes) and isinstance(value, Tensor) and value.size()
            if is_state or key == f"model.{name}":
                self.row_maps[key] = row_map

    def match_fused_state(self, fused: KeyedOptimizer) -> set[str]:
        """Return the names of this rank's tables whose fused state the checkpoint can fill."""
        matching = set()
        for name, weight in canonical_keys(fused.params).items():
            if name not in self.report.new and name not in self.report.mismatched:
                if reason := self._fused_mismatch(name, weight, fused.state[weight]):
                    self.skip_state(name, reason, USE_WEIGHTS_ONLY)
                else:
                    matching.add(name)
        return matching

    def skip_state(self, name: str, reason: str, remedy: str) -> None:
        """Report why the optimizer state of `name` is not loaded. An error adds `remedy`."""
        self._raise_if_strict(reason, remedy)
        self.report.state_left[name] = reason

    def gather_skipped_state(self) -> None:
        """Add what the other ranks passed to `skip_state` to the report. Collective."""
        by_rank = gather(self.report.state_left, self.group)
        self.report.state_left = dict(sorted(item for left in by_rank for item in left.items()))

    def report_dropped(self, wanted: Container[str]) -> None:
        """Report the saved weights whose keys are in no rank's `wanted`. Collective."""
        names = (key.removeprefix("model.") for key in self._unused_keys("model", wanted))
        self.report.dropped = [name for name in names if name not in self.report.mismatched]

    def report_unused_state(self, section: str, wanted: Container[str]) -> None:
        """Report an optimizer `section`'s state that is in no rank's `wanted`. Collective."""
        without_weights = {*self.report.dropped, *self.report.mismatched}
        for key in self._unused_keys(section, wanted):
            path = self.index.planner_data[key]
            name = path[2] if path[1] == "state" and section == "fused_optimizer" else path[1]
            if name not in without_weights:
                reason = f"the {section.replace('_', ' ')} does not keep the state that was saved"
                self.report.state_left.setdefault(name, reason)

    def _raise_if_strict(self, reason: str, remedy: str) -> None:
        if self.strict:
            raise ValueError(f"{reason}. {remedy}")

    def _unused_keys(self, section: str, wanted: Container[str]) -> list[str]:
        """Return the section's keys that no rank will load, or raise if strict. Collective."""
        saved = sorted(k for k in self.index.state_dict_metadata if k.startswith(f"{section}."))
        # Gather one bit for each key, since a thousand ranks' lists of keys would be large.
        own_bits = sum(1 << position for position, key in enumerate(saved) if key in wanted)
        bits = functools.reduce(operator.or_, gather(own_bits, self.group))
        unused = [key for position, key in enumerate(saved) if not bits >> position & 1]
        if unused:
            names = [key.removeprefix(f"{section}.") for key in unused[:_KEYS_IN_A_MESSAGE]]
            more = f" and {len(unused) - len(names)} more" if len(unused) > len(names) else ""
            reason = (
                f"the checkpoint has {names}{more}, which the {section.replace('_', ' ')} lacks"
            )
            self._raise_if_strict(reason, _REMEDY_BY_SECTION[section])
        return unused

    def _fused_mismatch(
        self, name: str, weight: ShardedTensor, state: Mapping[str, Tensor]
    ) -> str | None:
        """Return why a table's saved state does not fit, or None. Adds a grown state's row map."""
        prefix = f"fused_optimizer.state.{name}."
        old_shapes = {
            key.removeprefix(prefix): list(tensor_entry(self.index, key).size)
            for key in self.index.state_dict_metadata
            if key.startswith(prefix)
        }
        new_shapes = {key: list(tensor.size()) for key, tensor in state.items()}
        another_optimizer = (
            f"{name!r} was saved with the fused optimizer state {old_shapes}, but this model's "
            f"optimizer keeps {new_shapes}"
        )
        dimensions = {key: len(shape) for key, shape in new_shapes.items()}
        if dimensions != {key: len(shape) for key, shape in old_shapes.items()}:
            return another_optimizer
        blocks = tensor_entry(self.index, f"model.{name}").chunks
        old_columns = sorted({block.offsets[1] for block in blocks})
        new_columns = sorted(
            {shard.shard_offsets[1] for shard in weight.metadata().shards_metadata}
        )
        if old_columns != new_columns and 1 in dimensions.values():
            return (
                f"the optimizer state of {name!r} cannot be resharded: row-wise momentum is kept "
                f"for each column shard, and the shards started at columns {old_columns} but now "
                f"start at {new_columns}, so it needs the same column split"
            )
        growth = Growth(*self.report.grown.get(name, (1, 1)))
        for key, new in new_shapes.items():
            if new != (old := old_shapes[key]):
                # The state must have grown by the same factor as its table.
                if new[0] * growth.saved_rows != old[0] * growth.rows or new[1:] != old[1:]:
                    return another_optimizer
                self.row_maps[prefix + key] = growth
        return None
