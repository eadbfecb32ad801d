"""LSTM, GRU and RNN as a scan over time, and packed sequences.

A layer projects all its inputs in one GEMM first. Its backward pass is a second scan, after which each
weight's gradient is one GEMM too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from xpuc.compiler.frontend.decompositions.rules import aten, composite_rule
from xpuc.compiler.frontend.tracing import control_flow

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_LONGEST_UNROLLED = 16

_Scan: TypeAlias = Callable[..., Sequence[Any]]


# One step. `x` and `r` are the projections of the input and of the hidden state.


def _cell(kind: str, x: Tensor, r: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    if kind == "lstm":
        i, f, g, o = (x + r).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return [o.sigmoid() * c.tanh(), c]
    if kind == "gru":
        _, update, new = _gru_gates(x, r)
        return [new + update * (state[0] - new)]
    return [(x + r).tanh() if kind == "rnn_tanh" else (x + r).relu()]


def _gru_gates(x: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    xs, rs = x.chunk(3, -1), r.chunk(3, -1)
    reset = (xs[0] + rs[0]).sigmoid()
    return reset, (xs[1] + rs[1]).sigmoid(), (xs[2] + reset * rs[2]).tanh()


def _cell_gradients(
    kind: str, x: Tensor, r: Tensor, state: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[Tensor, Tensor, list[Any]]:
    """Of `x`, of `r`, and of the state where it does not go through `r`."""
    if kind == "lstm":
        i, f, g, o = (x + r).chunk(4, -1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        shown = (f * state[1] + i * g).tanh()
        c = grads[1] + grads[0] * o * (1 - shown * shown)
        parts = (
            c * g * i * (1 - i),
            c * state[1] * f * (1 - f),
            c * i * (1 - g * g),
            grads[0] * shown * o * (1 - o),
        )
        gates = torch.cat(parts, -1)
        return gates, gates, [0, c * f]
    if kind == "gru":
        reset, update, new = _gru_gates(x, r)
        n = grads[0] * (1 - update) * (1 - new * new)
        both = (
            n * r.chunk(3, -1)[2] * reset * (1 - reset),
            grads[0] * (state[0] - new) * update * (1 - update),
        )
        return torch.cat([*both, n], -1), torch.cat([*both, n * reset], -1), [grads[0] * update]
    (h,) = _cell(kind, x, r, state)
    gates = grads[0] * (1 - h * h) if kind == "rnn_tanh" else torch.where(h > 0, grads[0], 0)
    return gates, gates, [0]


def _state_count(kind: str) -> int:
    return 2 if kind == "lstm" else 1


def _forward_step(kind: str, *values: Tensor) -> list[Tensor]:
    """A sequence that is not `active` keeps its state."""
    state, (x, active, weight, bias, *projection) = values[: _state_count(kind)], values[_state_count(kind) :]
    new = _cell(kind, x, F.linear(state[0], weight, bias), state)
    if projection:
        new[0] = F.linear(new[0], *projection)
    return [torch.where(active, *pair) for pair in zip(new, state, strict=True)] * 2


def _backward_step(kind: str, *values: Tensor) -> list[Tensor]:
    count = _state_count(kind)
    later, given, state = (values[place * count : (place + 1) * count] for place in range(3))
    x, r, active, weight, *projection = values[3 * count :]
    totals = [a + b for a, b in zip(later, given, strict=True)]
    grads = [torch.where(active, each, 0) for each in totals]
    inner = [grads[0] @ projection[0], *grads[1:]] if projection else grads
    of_x, of_r, earlier = _cell_gradients(kind, x, r, state, inner)
    earlier[0] = earlier[0] + of_r @ weight
    earlier = [torch.where(active, *pair) for pair in zip(earlier, totals, strict=True)]
    return [*earlier, of_x, of_r, grads[0]]


# The scan, as one operator of an exported graph.


def _steps(scan: _Scan, kind: str, is_backward: bool, *operands: Sequence[Tensor]) -> list[Tensor]:
    return list(scan(partial(_backward_step if is_backward else _forward_step, kind), *operands))


def _scan_in_python(step: Callable[..., Any], state: Any, sequences: Any, others: Any) -> list[Tensor]:
    count, rows = len(state), []
    for inputs in zip(*sequences, strict=True):
        results = step(*state, *inputs, *others)
        state = results[:count]
        rows.append(results[count:])
    return [*state, *map(torch.stack, zip(*rows, strict=True))]


def _scan_of_shapes(step: Callable[..., Any], state: Any, sequences: Any, others: Any) -> list[Tensor]:
    rows = step(*state, *(each.new_empty(each.shape[1:]) for each in sequences), *others)[len(state) :]
    stacks = (each.new_empty(sequences[0].shape[0], *each.shape) for each in rows)
    return [*(each.new_empty(each.shape) for each in state), *stacks]


_LIBRARY = torch.library.Library("xpuc", "FRAGMENT")
_LIBRARY.define(
    "recurrence(str kind, bool is_backward, Tensor[] state, Tensor[] sequences, Tensor[] weights) -> Tensor[]"
)
_LIBRARY.impl("recurrence", partial(_steps, _scan_in_python), "CompositeExplicitAutograd")
torch.library.register_fake("xpuc::recurrence", partial(_steps, _scan_of_shapes), lib=_LIBRARY)
_recurrence = torch.ops.xpuc.recurrence.default
_traced_recurrence = composite_rule(_recurrence)(partial(_steps, control_flow.scan))


class _Recurrence(torch.autograd.Function):
    """From the first state, the projected inputs, the mask and the weights to the last state, and all."""

    @staticmethod
    def forward(context: Any, kind: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = _state_count(kind)
        results = _recurrence(kind, False, tensors[:count], tensors[count : count + 2], tensors[count + 2 :])
        context.kind = kind
        context.save_for_backward(*results[count:], *tensors)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kind, count, saved = context.kind, _state_count(context.kind), context.saved_tensors
        x, active, weight, bias, *projection = saved[2 * count :]
        pairs = zip(saved[count : 2 * count], saved[:count], strict=True)
        states = [torch.cat([first[None], later])[: x.shape[0]] for first, later in pairs]
        r = F.linear(states[0], weight, bias)
        sequences = [each.flip(0) for each in (*grads[count:], *states, x, r, active)]
        results = _recurrence(kind, True, grads[:count], sequences, [weight, *projection])
        of_x, of_r, of_h = (each.flip(0) for each in results[count:])
        of_weights = [of_r.flatten(0, 1).T @ states[0].flatten(0, 1), of_r.sum((0, 1))]
        if projection:
            of_weights.append(of_h.flatten(0, 1).T @ _cell(kind, x, r, states)[0].flatten(0, 1))
        return None, *results[:count], of_x, None, *of_weights


# Whole networks.


def recurrent_layers(kind: str, input: Tensor, *args: Any, is_replay: bool = False) -> Any:
    """Both overloads of `torch.lstm`, `torch.gru` and the others."""
    is_packed = not isinstance(args[2], bool)
    is_batch_first = not is_packed and args[-1]
    length = input.shape[int(is_batch_first)]
    is_short = not is_packed and isinstance(length, int) and length <= _LONGEST_UNROLLED
    if is_short or torch.is_autocast_enabled("cpu") or input.is_complex():
        return NotImplemented
    first, *settings = args[1:] if is_packed else args[:-1]
    firsts = list(first) if kind == "lstm" else [first]
    if is_packed:
        x, active = _padded(input, args[0], firsts[0].shape[1])
    else:
        x = input.transpose(0, 1) if is_batch_first else input
        active = x.new_ones(length, 1, dtype=torch.bool)

    def recur(*tensors: Tensor) -> Any:
        if not is_replay:
            return _Recurrence.apply(kind, *tensors)  # type: ignore[no-untyped-call]
        count = len(firsts)
        return _traced_recurrence(
            kind, False, tensors[:count], tensors[count : count + 2], tensors[count + 2 :]
        )

    x, *lasts = _layers(recur, x, active[..., None], firsts, *settings)
    if is_packed:
        return _packed(x, args[0], input.shape[0]), *lasts
    return x.transpose(0, 1) if is_batch_first else x, *lasts


def _layers(
    recur: Callable[..., Sequence[Tensor]],
    x: Tensor,
    active: Tensor,
    firsts: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    directions = 1 + bidirectional
    each_has, lasts = len(weights) // (layers * directions), []
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout) if layer and train and dropout else x, []
        for number in range(layer * directions, (layer + 1) * directions):
            of_input, of_state, *others = weights[number * each_has : (number + 1) * each_has]
            bias = others.pop(0) if has_biases else None
            others = others if has_biases else [of_state.new_zeros(of_state.shape[0]), *others]
            ordered = partial(torch.flip, dims=[0]) if number % directions else lambda each: each
            sequences = ordered(F.linear(x, of_input, bias)), ordered(active)
            results = recur(*(each[number] for each in firsts), *sequences, of_state, *others)
            lasts.append(results[: len(firsts)])
            outputs.append(ordered(results[len(firsts)]))
        x = torch.cat(outputs, -1)
    return [x, *map(torch.stack, zip(*lasts, strict=True))]


for _kind in KINDS:
    composite_rule(getattr(aten, _kind).input)(partial(recurrent_layers, _kind, is_replay=True))


# Packed sequences. They hold the rows of each time in turn, and `batch_sizes` says how many each has.


def pack_padded_sequence(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = input.transpose(0, 1) if batch_first else input
    torch._check(
        lengths.shape[0] == x.shape[1], lambda: "pack_padded_sequence needs a length for each sequence"
    )
    is_sorted = lengths >= torch.cat([lengths, lengths.new_ones(1)])[1:]
    torch._assert(
        (is_sorted & (lengths > 0) & (lengths <= x.shape[0])).all(),
        "pack_padded_sequence needs lengths from 1 to that of the input, in falling order if enforce_sorted",
    )
    longest, total = lengths.max().item(), lengths.sum().item()
    torch._check(longest >= 1)
    torch._check(total >= 1)
    batch_sizes = (torch.arange(longest)[:, None] < lengths).sum(1)
    return _packed(x, batch_sizes, total), batch_sizes


def pad_packed_sequence(
    batch: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: Any
) -> tuple[Tensor, Tensor]:
    """`batch` is the first of `batch_sizes`."""
    if isinstance(total_length, torch.SymInt) or total_length > 0:
        times = torch.arange(total_length)
        longest = batch_sizes.shape[0]
        batch_sizes = torch.where(times < longest, batch_sizes[times.clamp(max=longest - 1)], 0)
    x, active = _padded(data, batch_sizes, batch, padding)
    return x.transpose(0, 1) if batch_first else x, active.sum(0)


def _padded(data: Tensor, batch_sizes: Tensor, batch: Any, padding: float = 0) -> tuple[Tensor, Tensor]:
    """With time first, and which places are no padding."""
    numbers, starts = torch.arange(batch), batch_sizes.cumsum(0) - batch_sizes
    active = numbers < batch_sizes[:, None]
    rows = data[torch.where(active, starts[:, None] + numbers, 0)]
    return rows.masked_fill(~active[(..., *[None] * (data.ndim - 1))], padding), active


def _packed(x: Tensor, batch_sizes: Tensor, total: Any) -> Tensor:
    ends, places = batch_sizes.cumsum(0), torch.arange(total)
    times = torch.searchsorted(ends, places, right=True)
    return x[times, places - (ends - batch_sizes)[times]]
