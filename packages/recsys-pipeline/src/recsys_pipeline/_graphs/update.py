"""Captures gradient clipping and the dense optimizer's step.

A graph changes the optimizer's own state, and reads the learning rate and step counts from the
device. With torch's and TorchRec's optimizers alone, the update is part of the step's graph. Where
warm-up, a schedule or other parameters need it, `optimizer.step()` is still called after each
replay. The graph's parameters have no gradients then, so that call skips them.

Any other wrapper may skip a step, or change the gradients first. So it runs as it is, and each
optimizer inside it has a graph of its own, which is replayed when the wrapper calls its `step`.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import optimizers, sharded
from recsys_pipeline._graphs.handover import Handover
from recsys_pipeline._graphs.recording import Recorder
from recsys_pipeline._graphs.watch import Mapped, Watch

Gradients = dict[Tensor, Tensor]  # By parameter.

_requires_grad = operator.attrgetter("requires_grad")


@dataclass
class Optimization:
    """The clipping and the optimizer step that follow backward.

    Attributes:
        optimizer: The optimizer, or None if the user steps it.
        max_grad_norm: The limit of the gradients' norm, or None for no clipping.
        clipped: The parameters whose gradients are clipped.
        why_outside: Why no graph may include this, or None if one may.
    """

    optimizer: Optimizer | None
    max_grad_norm: float | None
    clipped: Sequence[Tensor]
    why_outside: str | None = None

    def run(self) -> None:
        """Clip and step, eagerly."""
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.clipped, self.max_grad_norm)
        if self.optimizer is not None:
            self.optimizer.step()


class OptimizerState:
    """What a `CapturedUpdate` freezes of some stages. That excludes rates and step counts."""

    def __init__(self, stages: Sequence[Any]) -> None:
        self.watch: Watch[None] = Watch(shapes=False)
        self._groups: list[tuple[Callable[[dict[str, Any]], object], dict[str, Any]]] = []
        self._clippers = [stage for stage in stages if type(stage) is optimizers.Clipper]
        for stage in [stage for stage in stages if type(stage) in optimizers.FUSABLE]:
            for name in ("state", "param_groups"):
                self.watch.add_slot(None, vars(stage), name)
            self.watch.add(None, stage.param_groups)
            for group in stage.param_groups:
                self.watch.add_slot(None, group, "params")
                self.watch.add(None, group["params"])
                self.watch.add(None, states := Mapped(stage.state.get, group["params"]))
                for state in filter(None, states):
                    self.watch.add(None, state.values())
                    for tensor in filter(torch.is_tensor, state.values()):
                        self.watch.add_tensor(None, tensor)
                self.watch.add(None, Mapped(_requires_grad, sharded.tables_among(group["params"])))
                names = [name for name in stage.defaults if name != "lr"]
                self._groups.append((operator.itemgetter(*names), group))
        self._settings = self._current_settings()

    def has_changed(self) -> bool:
        try:
            return bool(self.watch.changes()) or self._current_settings() != self._settings
        except RuntimeError:  # A setting is a tensor of several elements.
            return True

    def _current_settings(self) -> list[object]:
        settings = [read(group) for read, group in self._groups]
        return [*settings, *map(optimizers.clip_settings, self._clippers)]


def state_of(optimizer: Optimizer | None) -> OptimizerState:
    """Return the state of all the stages of `optimizer`, and of how its wrappers reach them."""
    state = OptimizerState(list(optimizers.stages(optimizer)))
    for attributes, name in optimizers.structure(optimizer):
        state.watch.add_slot(None, attributes, name)
        if name == "step":
            for registry in optimizers.hook_registries(attributes):
                state.watch.add(None, registry.values())
        elif isinstance(held := attributes[name], (list, dict)):
            state.watch.add(None, held.values() if isinstance(held, dict) else held)
    return state


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> list[object]:
    named = [group[name] for name in optimizer.defaults if name not in ("lr", "betas")]
    return [*named, *group.get("betas", ())]


def _owner(parameter: Tensor) -> Tensor:
    """Return the tensor whose `.grad` holds that of `parameter`, which may be a view of it."""
    return (sharded.table_slice(parameter) or (parameter,))[0]


def _with_gradients(parameters: Sequence[Tensor], gradients: Gradients) -> dict[Tensor, Tensor]:
    """Return a stand-in with its `.grad` set, for each of `parameters` that has a gradient."""
    leaves = {}
    for parameter in parameters:
        if parameter.requires_grad and (grad := gradients.get(_owner(parameter))) is not None:
            if (table := sharded.table_slice(parameter)) is not None:
                grad = grad[table[1]].view(parameter.shape)
            leaves[parameter] = parameter.detach()
            leaves[parameter].grad = grad
    return leaves


class UncapturableUpdate(Exception):
    """The optimizer must run after the graph, for the reason in the message."""


class CapturedUpdate:
    """An `Optimization` in graphs.

    Args:
        optimization: What to capture.
        trained: Every parameter to which the step's graph may give a gradient.

    Raises:
        UncapturableUpdate: If a graph would not do what `optimization.run` does.
    """

    def __init__(self, optimization: Optimization, trained: Sequence[Tensor]) -> None:
        self._optimization, known = optimization, set(trained)
        _check_clipped(optimization.clipped, known)
        found = list(optimizers.stages(optimization.optimizer))
        self._is_wrapped = optimizers.UNKNOWN_WRAPPER in found
        self._only_updates = optimizers.only_updates(optimization.optimizer)
        self._unlabelled = optimizers.without_labels(optimization.optimizer)
        self._stages = [
            _Stage(each, known) for each in found if each is not optimizers.UNKNOWN_WRAPPER
        ]

    def capture(self, gradients: Gradients) -> None:
        """Clip and update during the step's capture, unless a wrapper is to call the stages."""
        if (limit := self._optimization.max_grad_norm) is not None:
            leaves = _with_gradients(self._optimization.clipped, gradients)
            nn.utils.clip_grad_norm_(list(leaves.values()), limit)
        self._gradients = gradients if self._is_wrapped else {}
        for stage in () if self._is_wrapped else self._stages:
            stage.capture(gradients)

    def capture_wrapped(self, recorder: Recorder) -> None:
        """Capture each stage that a wrapper calls, after the step."""
        gradients, self._gradients = self._gradients, {}
        for stage in self._stages if gradients else ():
            if _with_gradients(stage.parameters, gradients):
                stage.capture_alone(gradients, recorder)

    def use_gradients(self, gradients: Gradients) -> None:
        """Give each stage the memory from which its graph reads the gradients."""
        for stage in self._stages:
            stage.use_gradients(gradients)

    def before_replay(self) -> None:
        """Write the learning rates and step counts to the device, if they have changed."""
        for stage in () if self._is_wrapped else self._stages:
            stage.before_replay()

    def finish(self, set_gradients: Callable[[], None]) -> None:
        """Complete the update after the step's replay, and call `set_gradients` to set `.grad`."""
        optimizer = self._optimization.optimizer
        if self._is_wrapped:
            assert optimizer is not None
            set_gradients()
            graphed = [stage for stage in self._stages if stage.graph is not None]
            with (
                overriding([] if optimizers.is_profiled() else self._unlabelled),
                overriding((stage.owner, {"step": stage.replacing_step()}) for stage in graphed),
            ):
                optimizer.step()
            return
        for stage in self._stages:
            stage.after_replay()
        if optimizer is not None and (
            not self._only_updates or any(map(_Stage.has_others, self._stages))
        ):
            with optimizers.having_clipped({s.owner: s.norm for s in self._stages if s.is_clipper}):
                optimizer.step()
        set_gradients()


def _check_clipped(parameters: Sequence[Tensor], known: set[Tensor]) -> None:
    for p in parameters:
        if p.requires_grad and _owner(p) not in known and not optimizers.is_updated_in_backward(p):
            raise UncapturableUpdate("clipping needs gradients that are computed outside the graph")


class _Stage:
    """A clipper or one of torch's optimizers.

    Attributes:
        parameters: Those that it clips or updates.
        norm: The norm that a clipper records.
        graph: Its own graph, if a wrapper calls it.
    """

    def __init__(self, owner: Any, known: set[Tensor]) -> None:
        if reason := optimizers.why_not_capturable(owner):
            raise UncapturableUpdate(reason)
        self.owner, self.is_clipper = owner, type(owner) is optimizers.Clipper
        self.norm: Tensor | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self._state, self._groups = OptimizerState([owner]), []
        if self.is_clipper:
            self.parameters = optimizers.clipped_parameters(owner)
            _check_clipped(self.parameters, known)
            return
        self.parameters = [p for group in owner.param_groups for p in group["params"]]
        for group in owner.param_groups:
            if members := [p for p in group["params"] if _owner(p) in known]:
                self._groups.append(_CapturedGroup(owner, group, members))

    def capture(self, gradients: Gradients) -> None:
        leaves = _with_gradients(self.parameters, gradients)
        if self.is_clipper and leaves:
            self.norm = optimizers.clip(self.owner, list(leaves.values()))
        self._groups = [group for group in self._groups if group.capture(leaves)]

    def capture_alone(self, gradients: Gradients, recorder: Recorder) -> None:
        """Capture `graph`, which starts from the `.grad`s as the wrapper has left them."""
        device = self.parameters[0].device
        self.use_gradients(gradients)
        self._handover, no_autocast = Handover(device), torch.autocast(device.type, enabled=False)
        with torch.no_grad(), no_autocast, recorder.capturing(False) as self.graph:
            self._handover.capture_inputs(list(self._gradients.values()))
            self.capture(gradients)

    def use_gradients(self, gradients: Gradients) -> None:
        owners = dict.fromkeys(map(_owner, self.parameters))
        self._gradients = {owner: gradients[owner] for owner in owners if owner in gradients}
        self._others = [owner for owner in owners if owner not in gradients]

    def has_others(self) -> bool:
        """Return whether a parameter has a gradient that does not come from the step's graph."""
        return bool([parameter for parameter in self._others if parameter.grad is not None])

    def before_replay(self) -> None:
        for group in self._groups:
            group.before_replay()

    def after_replay(self) -> None:
        for group in self._groups:
            group.after_replay()

    def replacing_step(self) -> Callable[..., object]:
        """Return a `step` for `owner` that replays `graph`, or else calls its present one."""
        step = self.owner.step

        def replay_or_step(closure: object = None) -> object:
            grads: list[Any] = [parameter.grad for parameter in self._gradients]
            is_plain = closure is None and not optimizers.is_being_scaled(self.owner)
            is_same = all(grad is not None for grad in grads) and not self.has_others()
            if not (is_plain and is_same) or self._state.has_changed():
                return step(closure)
            assert self.graph is not None
            self.before_replay()
            self._handover.replay(self.graph, grads)
            self.after_replay()
            if not self.is_clipper:
                optimizers.note_step(self.owner)
                return None
            torch._foreach_copy_(grads, list(self._gradients.values()))
            with optimizers.having_clipped({self.owner: self.norm}):
                return step()

        return replay_or_step


class _CapturedGroup:
    """The `members` of one parameter group of a torch optimizer, updated by a fused kernel."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], members: list[Tensor]) -> None:
        if any(member.dtype is not torch.float32 for member in members):
            raise UncapturableUpdate(
                "some parameters are not float32, and would be rounded differently"
            )
        if group["differentiable"] or any(map(torch.is_tensor, _settings(optimizer, group))):
            raise UncapturableUpdate(
                "the optimizer is differentiable, or has a tensor for a setting"
            )
        self._optimizer, self._group, self._members = optimizer, group, members
        # These keep the memory allocated, so that new state always shows in `frozen_state`.
        self._states = {
            member: {
                name: value.detach()
                for name, value in optimizer.state.get(member, {}).items()
                if torch.is_tensor(value)
            }
            for member in members
        }
        self._host_steps = {
            member: state["step"].numpy().reshape(1).data
            for member, state in self._states.items()
            if "step" in state and state["step"].is_cpu
        }
        self._lr, self._written_lr = members[0].new_zeros(()), None
        self._steps = members[0].new_zeros(len(members))
        self._member_steps: list[memoryview] = []  # Much quicker to read and write than tensors.
        self._written_steps: list[float] = []

    def capture(self, leaves: dict[Tensor, Tensor]) -> bool:
        """Launch the update during a capture, and return whether any member has a gradient."""
        self._members = [member for member in self._members if member in leaves]
        if not self._members:
            return False
        states = [self._states[member] for member in self._members]
        names = optimizers.state_names(self._optimizer, self._group)
        if any(state.get(name) is None for state in states for name in names):
            raise UncapturableUpdate("the optimizer has no state yet for some parameters")
        steps = [state["step"] for state in states if "step" in state]
        if steps and not steps[0].is_cpu:
            torch._foreach_add_(steps, 1)
        elif steps:  # The state dict keeps its counts on the host, and the graph has copies.
            self._member_steps = [self._host_steps[member] for member in self._members]
            self._steps = self._steps[: len(steps)]
            steps = list(self._steps.add_(1))
        parameters = [leaves[member] for member in self._members]
        grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
        tensors = parameters, grads, *([state[name] for state in states] for name in names)
        optimizers.fused_update(self._optimizer, self._group, tensors, steps, self._lr)
        return True

    def before_replay(self) -> None:
        lr = self._group["lr"]
        if torch.is_tensor(lr):
            self._lr.copy_(lr.reshape(()))
            self._written_lr = None
        elif lr != self._written_lr:
            self._lr.fill_(lr)
            self._written_lr = lr
        steps = [count[0] for count in self._member_steps]
        if steps != self._written_steps:  # As after a step that this graph did not make.
            self._steps.copy_(torch.tensor(steps, device="cpu"), non_blocking=True)

    def after_replay(self) -> None:
        for count in self._member_steps:
            count[0] += 1
        self._written_steps = [count[0] for count in self._member_steps]
        torch.autograd.graph.increment_version(self._members)
