"""Captures gradient clipping and the dense optimizer's step.

The graph changes the optimizer's own state, and reads the learning rate and step counts from the
device. Where warm-up, a schedule or other parameters need it, `optimizer.step()` is still called
after each replay. The graph's parameters have no gradients then, so that call skips them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recsys_pipeline._compat import optimizers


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

    def frozen_state(self) -> list[object]:
        """Return what a `CapturedUpdate` freezes, which excludes learning rates and step counts."""
        frozen: list[object] = []
        for stage in optimizers.stages(self.optimizer):
            if reason := optimizers.why_not_capturable(stage):
                return [reason]
            if type(stage) is optimizers.Clipper:
                frozen += optimizers.clip_settings(stage)
                continue
            for group in stage.param_groups:
                states = map(stage.state.get, group["params"])
                values = [value for state in states if state for value in state.values()]
                frozen += [id(group), [*map(id, group["params"])]]
                frozen += [value for value in _settings(stage, group) if type(value) is not Tensor]
                frozen.append([value.data_ptr() for value in values if type(value) is Tensor])
        return frozen


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> list[object]:
    named = [group[name] for name in optimizer.defaults if name not in ("lr", "betas")]
    return [*named, *group.get("betas", ())]


class UncapturableUpdate(Exception):
    """The optimizer must run after the graph, for the reason in the message."""


class CapturedUpdate:
    """An `Optimization` inside a graph.

    Args:
        optimization: What to capture.
        trained: Every parameter to which the graph may give a gradient.

    Raises:
        UncapturableUpdate: If a graph would not do what `optimization.run` does.
    """

    def __init__(self, optimization: Optimization, trained: Sequence[Tensor]) -> None:
        self._optimization = optimization
        self._stages: list[_CapturedGroup | optimizers.Clipper] = []
        self._norms: dict[optimizers.Clipper, Tensor | None] = {}
        self._groups: list[_CapturedGroup] = []
        self._others: list[Tensor] = []  # Their gradients, if any, come from outside the graph.
        known = set(trained)
        _check_clipped(optimization.clipped, known)
        for stage in optimizers.stages(optimization.optimizer):
            if reason := optimizers.why_not_capturable(stage):
                raise UncapturableUpdate(reason)
            if type(stage) is optimizers.Clipper:
                _check_clipped(optimizers.clipped_parameters(stage), known)
                self._stages.append(stage)
                continue
            for group in stage.param_groups:
                self._others += [p for p in group["params"] if p not in known]
                if members := [p for p in group["params"] if p in known]:
                    self._stages.append(_CapturedGroup(stage, group, members))

    def capture(self, aliases: dict[Tensor, Tensor]) -> None:
        """Clip and update during a capture. `aliases` maps parameters to leaves with gradients."""

        def having_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
            return [aliases[p] for p in parameters if p in aliases and aliases[p].grad is not None]

        if (limit := self._optimization.max_grad_norm) is not None:
            nn.utils.clip_grad_norm_(having_gradients(self._optimization.clipped), limit)
        for stage in self._stages:
            if isinstance(stage, _CapturedGroup):
                if stage.capture(aliases):
                    self._groups.append(stage)
            else:
                clipped = having_gradients(optimizers.clipped_parameters(stage))
                self._norms[stage] = optimizers.clip(stage, clipped) if clipped else None

    def before_replay(self) -> None:
        """Write the learning rates and step counts to the device, if they have changed."""
        for group in self._groups:
            group.before_replay()

    def after_replay(self) -> None:
        """Count the step, and call `optimizer.step()` if needed. Call it before `.grad` is set."""
        for group in self._groups:
            group.after_replay()
        optimizer = self._optimization.optimizer
        if optimizer is None:
            return
        if not optimizers.only_updates(optimizer) or any(p.grad is not None for p in self._others):
            with optimizers.having_clipped(self._norms):
                optimizer.step()


def _check_clipped(parameters: Sequence[Tensor], known: set[Tensor]) -> None:
    for p in parameters:
        if p.requires_grad and p not in known and not optimizers.is_updated_in_backward(p):
            raise UncapturableUpdate("clipping needs gradients that are computed outside the graph")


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

    def capture(self, aliases: dict[Tensor, Tensor]) -> bool:
        """Launch the update during a capture, and return whether any member has a gradient."""
        self._members = [member for member in self._members if aliases[member].grad is not None]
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
        # Not the aliases, which `forward` may have moved, as cuDNN's recurrent layers do.
        parameters = [member.detach() for member in self._members]
        grads = [grad for member in self._members if (grad := aliases[member].grad) is not None]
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
