"""What each entry point of a training artifact computes, as a function of the state and its arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch._aot_autograd.functional_utils import has_data_mutation

from xpuc.compiler.frontend.capture.functions import blaming
from xpuc.compiler.frontend.paths.raising import EagerError
from xpuc.compiler.training.examples import TARGET, Examples
from xpuc.compiler.training.optimizer import Optimizer, State
from xpuc.compiler.training.tensors import ModuleTensors
from xpuc.support.errors import XpucError


@dataclass(frozen=True)
class TrainingStep:
    model: nn.Module
    loss_fn: Callable[[Any, Any], Any]
    optimizer: Optimizer
    tensors: ModuleTensors
    examples: Examples
    after_forward: Callable[[], None] = lambda: None

    def whole(self, state: State, arguments: Mapping[str, Any]) -> Tensor:
        updates = self.optimizer.prepare(state, arguments)
        loss, gradients = self._differentiate(state, arguments)
        self.optimizer.apply(updates, gradients, state)
        self.tensors.update_views(state, _changed(state, self.tensors))
        return loss

    def gradients(self, state: State, arguments: Mapping[str, Any]) -> tuple[Tensor, State, State]:
        """The loss, the gradients, and the buffers that the forward pass has changed."""
        loss, gradients = self._differentiate(state, arguments)
        changed = _changed(state, self.tensors)
        self.tensors.update_views(state, changed)
        return loss, gradients, {name: state[name].clone() for name in changed}

    def update(self, state: State, arguments: Mapping[str, Any]) -> None:
        _assign(state, arguments["buffers"])
        updates = self.optimizer.prepare(state, arguments)
        self.optimizer.apply(updates, arguments["gradients"], state)
        self.tensors.update_views(state, [*arguments["buffers"], *self.optimizer.trained])

    def evaluate(self, state: State, arguments: Mapping[str, Any]) -> Any:
        versions = {name: tensor._version for name, tensor in state.items()}
        with (
            blaming(f"{type(self.model).__name__} in eval mode"),
            self.tensors.replaced_by(state) as assigned,
        ):
            self.model.eval()
            result = self.examples.call(self.model, arguments)
            self.after_forward()
        _assign(state, assigned)
        self.tensors.update_views(state, [name for name in state if state[name]._version != versions[name]])
        return result

    def _differentiate(self, state: State, arguments: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        name = f"the loss {getattr(self.loss_fn, '__name__', type(self.loss_fn).__name__)}"
        with torch.enable_grad():
            leaves = {name: self._leaf(name, state[name]) for name in self.optimizer.trained}
            with self.tensors.replaced_by({**state, **leaves}) as assigned:
                with blaming(type(self.model).__name__):
                    output = self.examples.call(self.model, arguments)
                with blaming(name):
                    loss = self.loss_fn(output, arguments[TARGET])
                _check_loss(loss, name)
                self.after_forward()
                # Still within, since a checkpointed block runs once more.
                with blaming("the backward pass"):
                    gradients = self.optimizer.gradients(loss, leaves, state)
        _assign(state, assigned)
        return loss.detach(), gradients

    def _leaf(self, name: str, value: Tensor) -> Tensor:
        leaf = value.detach().requires_grad_()
        for hook in (self.tensors.values[name]._backward_hooks or {}).values():
            leaf.register_hook(hook)
        return leaf


def _changed(state: State, tensors: ModuleTensors) -> list[str]:
    return [name for name in tensors.values if has_data_mutation(state[name])]


def _assign(state: State, values: State) -> None:
    for name, value in values.items():
        state[name].copy_(value)


def _check_loss(loss: Any, name: str) -> None:
    if not isinstance(loss, Tensor) or any(str(extent) != "1" for extent in loss.shape):
        found = f"a tensor of rank {loss.ndim}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise XpucError(f"{name} returns {found}", "return one number as a tensor, such as a mean")
    if not loss.requires_grad:
        raise EagerError(
            f"{name} does not depend on any parameter of the optimizer",
            "look for detach(), argmax() or no_grad() between the two",
        )
