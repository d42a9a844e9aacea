"""Clipping and the dense optimizer inside a graph.

The graph changes the optimizer's own state, and reads the learning rate and step counts from the
device. Where warm-up, a schedule or other parameters need it, `optimizer.step()` is still called
after each replay. The graph's parameters have no gradients then, so it leaves them alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recsys_pipeline._compat import optimizers


@dataclass
class Optimization:
    """What follows backward."""

    optimizer: Any
    max_grad_norm: float | None
    clipped: Sequence[Tensor]
    why_outside: str | None = None  # Of any graph.

    def run(self) -> None:
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.clipped, self.max_grad_norm)
        if self.optimizer is not None:
            self.optimizer.step()

    def form(self) -> list[Any]:
        """All that an `Update` freezes. The learning rates and step counts are not part of it."""
        form: list[Any] = []
        for stage in optimizers.stages(self.optimizer):
            if reason := optimizers.why_not_capturable(stage):
                return [reason]
            if type(stage) is optimizers.Clipper:
                form += optimizers.clip_settings(stage)
                continue
            for group in stage.param_groups:
                states = map(stage.state.get, group["params"])
                values = [value for state in states if state for value in state.values()]
                form += [id(group), [*map(id, group["params"])]]
                form += [each for each in _settings(stage, group) if type(each) is not Tensor]
                form.append([each.data_ptr() for each in values if type(each) is Tensor])
        return form


def _settings(optimizer: Any, group: dict[str, Any]) -> list[Any]:
    named = [group[name] for name in optimizer.defaults if name not in ("lr", "betas")]
    return [*named, *group.get("betas", ())]


class Outside(Exception):
    """Says why the optimizer runs after the graph."""


class Update:
    def __init__(self, optimization: Optimization, trained: Sequence[Tensor]) -> None:
        """`trained` holds every parameter to which the graph may give a gradient."""
        self._optimization = optimization
        self._stages: list[Any] = []
        self._norms: dict[Any, Tensor | None] = {}
        self._groups: list[_Group] = []
        self._others: list[Tensor] = []  # Their gradients, if any, come from outside the graph.
        known = set(trained)
        _check_clipped(optimization.clipped, known)
        for stage in optimizers.stages(optimization.optimizer):
            if reason := optimizers.why_not_capturable(stage):
                raise Outside(reason)
            if type(stage) is optimizers.Clipper:
                _check_clipped(optimizers.clipped_parameters(stage), known)
                self._stages.append(stage)
                continue
            for group in stage.param_groups:
                self._others += [each for each in group["params"] if each not in known]
                if members := [each for each in group["params"] if each in known]:
                    self._stages.append(_Group(stage, group, members))

    def capture(self, aliases: dict[Tensor, Tensor]) -> None:
        def having_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
            return [aliases[p] for p in parameters if p in aliases and aliases[p].grad is not None]

        if (limit := self._optimization.max_grad_norm) is not None:
            nn.utils.clip_grad_norm_(having_gradients(self._optimization.clipped), limit)
        for stage in self._stages:
            if isinstance(stage, _Group):
                if stage.capture(aliases):
                    self._groups.append(stage)
            else:
                clipped = having_gradients(optimizers.clipped_parameters(stage))
                self._norms[stage] = optimizers.clip(stage, clipped) if clipped else None

    def before_replay(self) -> None:
        for group in self._groups:
            group.before_replay()

    def after_replay(self) -> None:
        """Call it before the parameters are given their gradients."""
        for group in self._groups:
            group.after_replay()
        optimizer = self._optimization.optimizer
        if not optimizers.only_updates(optimizer) or any(p.grad is not None for p in self._others):
            with optimizers.having_clipped(self._norms):
                optimizer.step()


def _check_clipped(parameters: Sequence[Tensor], known: set[Tensor]) -> None:
    for each in parameters:
        if each.requires_grad and each not in known and not optimizers.is_updated_in_backward(each):
            raise Outside("clipping needs gradients that are computed outside the graph")


class _Group:
    """One parameter group of one of torch's optimizers."""

    def __init__(self, optimizer: Any, group: dict[str, Any], members: list[Tensor]) -> None:
        if any(each.dtype is not torch.float32 for each in members):
            raise Outside("some parameters are not float32, and would be rounded differently")
        if group["differentiable"] or any(map(torch.is_tensor, _settings(optimizer, group))):
            raise Outside("the optimizer is differentiable, or has a tensor for a setting")
        self._optimizer, self._group, self._members = optimizer, group, members
        # Aliases keep the memory, so that no other state can pass for this in `Optimization.form`.
        self._states = {
            each: {
                n: v.detach()
                for n, v in optimizer.state.get(each, {}).items()
                if torch.is_tensor(v)
            }
            for each in members
        }
        self._host_steps = {
            each: state["step"].numpy().reshape(1).data
            for each, state in self._states.items()
            if "step" in state and state["step"].is_cpu
        }
        self._lr, self._written_lr = members[0].new_zeros(()), None
        self._steps = members[0].new_zeros(len(members))
        self._own_steps: list[memoryview] = []  # far quicker than tensors, one number at a time
        self._written_steps: list[float] = []

    def capture(self, aliases: dict[Tensor, Tensor]) -> bool:
        """Whether any member has a gradient."""
        self._members = [each for each in self._members if aliases[each].grad is not None]
        if not self._members:
            return False
        states = [self._states[each] for each in self._members]
        names = optimizers.state_names(self._optimizer, self._group)
        if any(state.get(name) is None for state in states for name in names):
            raise Outside("the optimizer has no state yet for some parameters")
        steps = [state["step"] for state in states if "step" in state]
        if steps and not steps[0].is_cpu:
            torch._foreach_add_(steps, 1)
        elif steps:  # The state dict keeps its counts on the host, and the graph has copies.
            self._own_steps = [self._host_steps[each] for each in self._members]
            self._steps = self._steps[: len(steps)]
            steps = list(self._steps.add_(1))
        # Not the aliases, which `forward` may have moved, as cuDNN's recurrent layers do.
        parameters = [each.detach() for each in self._members]
        grads: list[Any] = [aliases[each].grad for each in self._members]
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
        steps = [each[0] for each in self._own_steps]
        if steps != self._written_steps:  # after any step but this graph's
            self._steps.copy_(torch.tensor(steps, device="cpu"), non_blocking=True)

    def after_replay(self) -> None:
        for each in self._own_steps:
            each[0] += 1
        self._written_steps = [each[0] for each in self._own_steps]
        torch.autograd.graph.increment_version(self._members)
