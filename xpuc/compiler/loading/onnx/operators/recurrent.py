"""RNN, GRU and LSTM: one GEMM for all inputs, and then a loop over time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from xpuc.compiler.loading.onnx.operators.control_flow import ALWAYS, iterate, row_of
from xpuc.compiler.loading.onnx.operators.rules import choose, rule
from xpuc.compiler.loading.onnx.operators.shapes import reverse_sequence
from xpuc.compiler.loading.onnx.values import Size, require

_Activation: TypeAlias = tuple[str, tuple[float, ...], float | None]
"""Its name, its parameters, and the limit of its operand."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "elu": (F.elu, (1.0,)),
    "thresholdedrelu": (lambda x, a: torch.where(x > a, x, 0), (1.0,)),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: a * (b * x).tanh(), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: (a * x + b).clamp(0, 1), (0.2, 0.5)),
}
"""Each with the defaults of the alpha and the beta that it takes."""


def _activate(activation: _Activation, x: Tensor, clips: bool = True) -> Tensor:
    name, parameters, limit = activation
    return _ACTIVATIONS[name][0](x if limit is None or not clips else x.clamp(-limit, limit), *parameters)


# A cell takes its activations, a flag, the projected input, its weights and its state.


def _rnn(acts: Any, _: int, x: Tensor, weight: Tensor, bias: Tensor, __: Any, h: Tensor) -> list[Tensor]:
    return [_activate(acts[0], x + F.linear(h, weight, bias))]


def _gru(
    acts: Any, is_linear_first: int, x: Tensor, weight: Tensor, bias: Tensor, _: Any, h: Tensor
) -> list[Tensor]:
    gates = 2 * h.shape[1]
    own = F.linear(h, weight, bias) if is_linear_first else F.linear(h, weight[:gates], bias[:gates])
    update, reset = _activate(acts[0], x[:, :gates] + own[:, :gates]).chunk(2, 1)
    earlier = reset * own[:, gates:] if is_linear_first else F.linear(reset * h, weight[gates:], bias[gates:])
    return [(1 - update) * _activate(acts[1], x[:, gates:] + earlier) + update * h]


def _lstm(
    acts: Any,
    is_coupled: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    peepholes: Tensor | None,
    h: Tensor,
    c: Tensor,
) -> list[Tensor]:
    def gate(place: int, cell: Tensor) -> Tensor:
        return _activate(
            acts[0], sums[place] if peepholes is None else sums[place] + peepholes.chunk(3)[place] * cell
        )

    sums = (x + F.linear(h, weight, bias)).chunk(4, 1)
    c = (1 - gate(0, c) if is_coupled else gate(2, c)) * c + gate(0, c) * _activate(acts[1], sums[3])
    return [gate(1, c) * _activate(acts[2], c, clips=False), c]


def _step(cell: Any, acts: Any, flag: int, time: Size, state: list[Tensor], fixed: list[Any]) -> Any:
    """A sequence that has ended keeps its state, and gives zeros."""
    x, lengths, *weights = fixed
    new = cell(acts, flag, row_of(x, time), *weights, *state)
    if lengths is None:
        return ALWAYS, new, new[:1]
    is_active = lengths[:, None] > time
    return (
        ALWAYS,
        [torch.where(is_active, *pair) for pair in zip(new, state, strict=True)],
        [torch.where(is_active, new[0], 0)],
    )


def _listed(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> Iterator[_Activation]:
    """The alphas and betas go in turn to the activations that take one."""
    given = iter(alphas), iter(betas)
    for name in map(str.lower, names):
        defaults = choose(_ACTIVATIONS, name, "activation")[1]
        yield name, tuple(next(*pair) for pair in zip(given, defaults, strict=False)), clip


def _layer(
    cell: Callable[..., list[Tensor]],
    usual: Sequence[str],
    x: Tensor,
    of_input: Tensor,
    of_state: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    first_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    directions = choose({"forward": [0], "reverse": [1], "bidirectional": [0, 1]}, direction, "direction")
    acts = tuple(_listed(activations or [*usual] * len(directions), activation_alpha, activation_beta, clip))
    x = x.transpose(0, 1) if layout else x
    firsts = [each.transpose(0, 1) if layout and each is not None else each for each in (first_h, first_c)]
    zeros, flag = x.new_zeros(x.shape[1], of_state.shape[2]), input_forget or linear_before_reset
    biases = x.new_zeros(len(directions), 2 * of_state.shape[1]) if biases is None else biases
    if lengths is not None:
        require((lengths >= 0) & (lengths <= x.shape[0]), "a sequence's length is outside that of the input")

    def backwards(each: Tensor) -> Tensor:
        return each.flip(0) if lengths is None else reverse_sequence(each, lengths.long())

    results = []
    for place, is_reversed in enumerate(directions):
        before, within = biases[place].chunk(2)
        projected = F.linear(backwards(x) if is_reversed else x, of_input[place], before)
        state = [zeros if each is None else each[place] for each in firsts[: 1 + (cell is _lstm)]]
        fixed = [projected, lengths, of_state[place], within, None if peepholes is None else peepholes[place]]
        key = cell, acts[place * len(usual) : (place + 1) * len(usual)], flag
        last, (rows,) = iterate(
            key, partial(_step, *key), x.shape[0], ALWAYS, state, fixed, True, lambda: [zeros]
        )
        if lengths is not None:
            last = [torch.where(lengths[:, None] > 0, each, 0) for each in last]
        results.append([backwards(rows) if is_reversed else rows, *last])
    y, *lasts = (torch.stack(each, -3) for each in zip(*results, strict=True))
    return (y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in lasts)) if layout else (y, *lasts)


rule("RNN", folds=False)(partial(_layer, _rnn, ["Tanh"]))
rule("GRU", folds=False)(partial(_layer, _gru, ["Sigmoid", "Tanh"]))
rule("LSTM", folds=False)(partial(_layer, _lstm, ["Sigmoid", "Tanh", "Tanh"]))
