"""The arithmetic of each optimizer in `torch.optim` that can be compiled, without mutation or float64."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

Moments: TypeAlias = dict[str, Tensor]
"""What an optimizer keeps for one parameter, under PyTorch's names."""


class UpdateRule(ABC):
    """One optimizer step for a parameter group with these options. `step` counts from 1.

    A hyperparameter is a tensor among them, and so is its complement, under a key such as "1 - beta2". The
    host works that out, since in float32 it would have only four digits left for a beta of 0.999.
    """

    hyperparameters: tuple[str, ...]
    switches: tuple[str, ...]
    """The options that decide what is computed."""

    def __init__(self, options: Mapping[str, Any], lr: Tensor, step: Tensor) -> None:
        self.options, self.lr, self.step = options, lr, step

    @staticmethod
    @abstractmethod
    def moments(options: Mapping[str, Any]) -> dict[str, bool]:
        """Whether these fixed options call for each moment that it may have. All start from zero."""

    @abstractmethod
    def _move(self, value: Tensor, grad: Tensor, moments: Moments) -> Tensor: ...

    def __call__(self, value: Tensor, grad: Tensor, moments: Moments) -> Tensor:
        """The parameter's new value. The new moments replace the old ones in the dict."""
        if self.options["maximize"]:
            grad = -grad
        decay = self.options["weight_decay"]
        if self.options.get("decoupled_weight_decay"):
            value = value * (1 - self.lr * decay)
        else:
            # A parameter may be infinite, as a forbidden transition's score is.
            grad = torch.where(decay != 0, grad + decay * value, grad)
        return self._move(value, grad, moments)

    def _average(self, moments: Moments, name: str, sample: Tensor, decay: str) -> Tensor:
        moments[name] = moments[name] * self.options[decay] + sample * self.options[f"1 - {decay}"]
        return moments[name]

    def _with_momentum(self, moments: Moments, added: Tensor) -> Tensor:
        """While the momentum is 0, PyTorch leaves the buffer alone."""
        momentum, old = self.options["momentum"], moments["momentum_buffer"]
        velocity: Tensor = old * momentum + added
        moments["momentum_buffer"] = torch.where(momentum != 0, velocity, old)
        return velocity


class Sgd(UpdateRule):
    hyperparameters = ("momentum", "weight_decay")
    switches = ("dampening", "maximize", "nesterov")

    @staticmethod
    def moments(options: Mapping[str, Any]) -> dict[str, bool]:
        return {"momentum_buffer": "momentum" not in options}

    def _move(self, value: Tensor, grad: Tensor, moments: Moments) -> Tensor:
        if "momentum_buffer" in moments:
            momentum, dampening = self.options["momentum"], self.options["dampening"]
            added = torch.where(self.step == 1, grad, grad * (1 - dampening)) if dampening else grad
            velocity = self._with_momentum(moments, added)
            grad = grad + momentum * velocity if self.options["nesterov"] else velocity
        return value - self.lr * grad


class Adam(UpdateRule):
    hyperparameters = ("beta1", "beta2", "eps", "weight_decay")
    switches = ("amsgrad", "decoupled_weight_decay", "maximize")

    def __init__(self, options: Mapping[str, Any], lr: Tensor, step: Tensor) -> None:
        super().__init__(options, lr, step)
        first, second = map(self._bias_correction, ("beta1", "beta2"))
        self.step_size, self.unbiasing = lr / first, second.rsqrt()

    def _bias_correction(self, beta: str) -> Tensor:
        """`1 - beta**step`, without cancellation."""
        return -torch.expm1(self.step.to(self.lr.dtype) * torch.log1p(-self.options[f"1 - {beta}"]))

    @staticmethod
    def moments(options: Mapping[str, Any]) -> dict[str, bool]:
        return {"exp_avg": True, "exp_avg_sq": True, "max_exp_avg_sq": options["amsgrad"]}

    def _move(self, value: Tensor, grad: Tensor, moments: Moments) -> Tensor:
        mean = self._average(moments, "exp_avg", grad, "beta1")
        square = self._average(moments, "exp_avg_sq", grad * grad, "beta2")
        if self.options["amsgrad"]:
            square = moments["max_exp_avg_sq"] = torch.maximum(moments["max_exp_avg_sq"], square)
        spread: Tensor = square.sqrt() * self.unbiasing + self.options["eps"]
        return value - self.step_size * (mean / spread)


class RmsProp(UpdateRule):
    hyperparameters = ("alpha", "eps", "momentum", "weight_decay")
    switches = ("centered", "maximize")

    @staticmethod
    def moments(options: Mapping[str, Any]) -> dict[str, bool]:
        return {
            "square_avg": True,
            "grad_avg": options["centered"],
            "momentum_buffer": "momentum" not in options,
        }

    def _move(self, value: Tensor, grad: Tensor, moments: Moments) -> Tensor:
        square = self._average(moments, "square_avg", grad * grad, "alpha")
        if self.options["centered"]:
            mean = self._average(moments, "grad_avg", grad, "alpha")
            square = square - mean * mean
        direction: Tensor = grad / (square.sqrt() + self.options["eps"])
        if "momentum_buffer" in moments:
            direction = self._with_momentum(moments, direction)
        return value - self.lr * direction


UPDATES: dict[type, type[UpdateRule]] = {
    torch.optim.SGD: Sgd,
    torch.optim.Adam: Adam,
    torch.optim.AdamW: Adam,
    torch.optim.RMSprop: RmsProp,
}
