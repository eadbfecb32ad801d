"""Small random models, each made from a seed as Python source, so that a failure can be read and rerun.

A step is kept only if eager PyTorch accepts it at every size. Floats start as multiples of a quarter, so that
many values are exact; only those are compared, rounded or searched, where a last bit would change everything.
Integers are always exact, and half of their tensors span the whole range of their dtype.
"""

import contextlib
import math
import random

import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from xpuc import XpucError

_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 8, 12, 16, 17, 33, 64, 130)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 8e-2, "fp16": 1e-2, "bf16": 8e-2}
_MOST_ELEMENTS = 40_000
_NOT_FINITE = ("{x} / 0 * 0", "{x} / 0 - {x} / 0", "0 / {x}.float()", "{x} / 0 * ({x} != {x})")
_STEPS = []


class Graph(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.random = rng = random.Random(seed)
        self.half_type = rng.choice([None] * 8 + [torch.float16, torch.bfloat16])
        self.precision = None if self.half_type else rng.choice([None] * 8 + ["fp16", "bf16"])
        self.sizes = [{"n": 6, "m": 9}]
        if rng.random() < 0.5:
            n, m = rng.choice([*_SIZES, 49]), rng.choice([*_SIZES, 49])
            self.sizes += [{"n": 1, "m": 1}, {"n": n, "m": m}, {"n": 1, "m": m + 9}, {"n": n + 6, "m": 1}]
        self.branches = False
        """Whether Python code looks at a dynamic size, for which xpuc may refuse the model or a call."""
        self.values = [{} for _ in self.sizes]
        self.shapes, self.exact, self.inputs, self.lines = {}, set(), [], []
        self.make_steps()
        self.largest = rng.choice([4096, None])

    def forward(self, *inputs):
        scope = {"torch": torch, "F": F, "self": self, **dict(zip(self.inputs, inputs, strict=True))}
        exec("\n".join(self.lines), scope)
        return scope["result"]

    def __str__(self):
        inputs = [f"# {name}: {self.values[0][name].dtype} {self.shapes[name]}" for name in self.inputs]
        weights = [f"# self.{name}: {each.dtype} {list(each.shape)}" for name, each in self.named_buffers()]
        return "\n".join([f"# {self.sizes}, precision {self.precision}", *inputs, *weights, *self.lines])

    def check(self, **options):
        first, *others = [tuple(values[name] for name in self.inputs) for values in self.values]
        options["precision"] = self.precision
        if others:
            dims = {name: Dim(name, min=1, max=self.largest) for name in self.sizes[0]}
            options["dynamic_shapes"] = self.dynamic_shapes(dims)
        tolerance = _TOLERANCES.get(self.half_type or self.precision, 1e-4)
        try:
            assert_matches_eager(self, *first, further_inputs=others, tolerance=tolerance, **options)
        except XpucError as error:
            # Export cannot prove that some steps hold at every size. With AUTO it leaves that to each call.
            if not (self.branches or "Constraints violated" in str(error)):
                raise
            options["dynamic_shapes"] = self.dynamic_shapes(dict.fromkeys(self.sizes[0], Dim.AUTO))
            self.check_right_or_refused([first, *others], tolerance, options)

    def check_right_or_refused(self, calls, tolerance, options):
        with _refusal_allowed():
            artifact = compile_checked(self, *calls[0], **options)
            for variant in artifact.manifest.variants:
                with load(artifact, variant.target) as run:
                    for number, call in enumerate(calls):
                        with _refusal_allowed():
                            assert_same(
                                run(*call), self(*call), f"{variant.target}, call {number}", tolerance
                            )

    def dynamic_shapes(self, dims):
        return (tuple({i: dims[n] for i, n in enumerate(self.shapes[x]) if n in dims} for x in self.inputs),)

    def make_steps(self):
        rng = self.random
        shape = [rng.choice(_SIZES) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5]))]
        while math.prod(shape) > 3000:
            shape[shape.index(max(shape))] //= 3
        for size in ["n", "m"][: rng.randint(1, 2)] if self.sizes[1:] else [0] * (rng.random() < 0.05):
            shape = shape or [1]
            shape[rng.randrange(len(shape))] = size
        names = [self.new_input(shape, rng.choice(_INTEGERS) if rng.random() < 0.5 else self.real)]
        for _ in range(rng.randint(2, 12) * 2):
            x = names[-1] if rng.random() < 0.75 else rng.choice(names)
            step, keeps_exact = rng.choice(_STEPS)
            if len(names) < 12 and (name := self.attempt(step, x, keeps_exact)):
                names.append(name)
        results = [names[-1], *rng.choices(names, k=rng.choice([0, 0, 1, 2, 3]))]
        if exact := [name for name in names if name in self.exact and rng.random() < 0.1]:
            results.append(rng.choice(_NOT_FINITE).format(x=exact[-1]))
        self.lines.append(f"result = {', '.join(results)}")

    def attempt(self, step, x, keeps_exact):
        try:
            source = step(self, x, self.shapes[x])
            found = [eval(source, {"torch": torch, "F": F, "self": self, **each}) for each in self.values]
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return None
        if any(y.numel() > _MOST_ELEMENTS or y.ndim > 6 or y.ndim != found[0].ndim for y in found):
            return None
        if "conv_transpose" in source and not found[0].numel():
            return None  # PyTorch cannot trace it.
        exact = keeps_exact and all(name in self.exact for name in self.shapes if name in source)
        if not (exact := exact and all(map(_is_exact, found))):
            pairs = zip(self.values, found, strict=True)
            if not all(y.is_floating_point() and _is_stable(values[x], y) for values, y in pairs):
                return None
        name = self.add_value(found, exact)
        self.lines.append(f"{name} = {source}")
        self.branches |= " if " in source
        return name

    def add_value(self, found, exact):
        name = f"v{len(self.shapes):02}"
        for values, tensor in zip(self.values, found, strict=True):
            values[name] = tensor
        known = {tuple(sizes[symbol] for sizes in self.sizes): symbol for symbol in "nm" if self.sizes[1:]}
        extents = zip(*(tensor.shape for tensor in found), strict=True)
        self.shapes[name] = [each[0] if len(set(each)) == 1 else known.get(each, "?") for each in extents]
        self.exact |= {name} if exact else set()
        return name

    @property
    def real(self):
        return self.half_type or torch.float32

    def dtype(self, x):
        return self.values[0][x].dtype

    def data(self, shape, dtype, limit=None):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        if limit is not None:
            return torch.randint(0, limit, shape, generator=generator).to(dtype)
        if dtype in _INTEGERS[:-1] and self.random.random() < 0.5:
            limits = torch.iinfo(dtype)
            numbers = torch.randint(limits.min, limits.max, shape, generator=generator)
            corners = torch.tensor([limits.min, limits.max, limits.max // 2 + 1, 0])
            choice = torch.randint(0, 16, shape, generator=generator)
            return torch.where(choice < 4, corners[choice % 4], numbers).to(dtype)
        numbers = torch.randint(-6, 7, shape, generator=generator)
        return (
            numbers > 0
            if dtype == torch.bool
            else (numbers / 4 if dtype.is_floating_point else numbers).to(dtype)
        )

    def new_input(self, shape, dtype, limit=None):
        found = [self.data([sizes.get(n, n) for n in shape], dtype, limit) for sizes in self.sizes]
        self.inputs.append(self.add_value(found, exact=True))
        return self.inputs[-1]

    def new(self, shape, dtype, limit=None):
        """An input or a weight. An extent that is neither a number nor a symbol becomes one."""
        shape = [1 if n == "?" else n for n in shape]
        if math.prod(n for n in shape if isinstance(n, int)) > _MOST_ELEMENTS:
            raise ValueError
        if any(isinstance(n, str) for n in shape) or self.random.random() < 0.4:
            return self.new_input(shape, dtype, limit)
        name = f"w{len(self._buffers)}"
        self.register_buffer(name, self.data(shape, dtype, limit))
        return f"self.{name}"

    def like(self, x, shape):
        """An earlier value of this shape, or a new one, which may have another dtype."""
        if self.random.random() < 0.3:
            return self.new(shape, self.pick(*_INTEGERS, torch.uint8, self.real, self.real))
        same = [
            name for name in self.shapes if self.shapes[name] == shape and self.dtype(name) == self.dtype(x)
        ]
        use_old = same and self.random.random() < 0.6
        return self.random.choice(same) if use_old else self.new(shape, self.dtype(x))

    def dim(self, shape):
        return self.random.randrange(len(shape))

    def fixed_dim(self, shape):
        return self.random.choice([dim for dim, n in enumerate(shape) if isinstance(n, int)])

    def dims(self, shape):
        return self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))

    def pick(self, *choices):
        return self.random.choice(choices)


@contextlib.contextmanager
def _refusal_allowed():
    try:
        yield
    except XpucError as error:
        if "internal error" in str(error):
            raise


def _is_exact(tensor):
    if not tensor.is_floating_point():
        return True
    scaled = tensor.double() * 16
    return bool(((scaled == scaled.round()) & (scaled.abs() <= 256)).all())


def _is_stable(x, y):
    """Whether `y` is of moderate size, and not what is left of `x` after cancellation."""
    before, y = x.double().abs().mean().nan_to_num() if x.is_floating_point() else 0, y.double().abs()
    return not y.numel() or bool(y.max() < 1000 and y.mean() > max(0.1 * before, 1e-3))


def _step(weight=1, exact=True):
    return lambda function: _STEPS.extend([(function, exact)] * weight)


@_step(2)
def _permute(g, x, shape):
    return f"{x}.permute({g.random.sample(range(len(shape)), len(shape))})"


@_step(3)
def _reshape(g, x, shape):
    dim = g.dim(shape)
    if g.random.random() < 0.5:
        return g.pick(f"{x}.flatten({dim}, {g.random.randrange(dim, len(shape))})", f"{x}.unsqueeze({dim})")
    count, factors = math.prod(shape[dim:]) + 0, []
    for _ in range(g.pick(1, 2)):
        factors.append(g.pick(*[n for n in range(1, count + 1) if count % n == 0]))
        count //= factors[-1]
    return f"{x}.reshape(*{x}.shape[:{dim}], *{[*factors, count]})"


@_step(3)
def _slice(g, x, shape):
    dim = g.fixed_dim(shape)
    start, stop = g.random.randint(0, shape[dim] // 2), g.pick("", "", -1, g.random.randint(0, shape[dim]))
    part = g.pick(f"{start}:{stop}:{g.pick(1, 1, 2, 3)}", f"{start}:{stop}", str(start), "-1")
    return g.pick(*[f"{x}[{':, ' * dim}{part}]"] * 5, f"{x}[{':, ' * g.dim(shape)}{g.pick(0, -1)}]")


@_step(2)
def _rearrange(g, x, shape):
    return g.pick(
        f"{x}.flip({g.dims(shape)})",
        f"{x}.roll({g.pick(1, -2, 5)}, {g.fixed_dim(shape)})",
        f"{x}.repeat({[g.pick(1, 1, 2, 3) for _ in shape]})",
        f"{x}.unsqueeze(0).expand({g.pick(2, 4, 5)}, *{x}.shape)",
        f"{x}.{g.pick('tril', 'triu')}({g.pick(-1, 0, 2)})",
    )


@_step(2)
def _pad(g, x, shape):
    pads = [g.pick(0, 0, 1, 2, 3, 4, -1) for _ in range(2 * g.random.randint(1, len(shape)))]
    fill = g.pick("value=1", "value=0", "value=0", "mode='reflect'", "mode='replicate'")
    return f"F.pad({x}, {pads}, {fill})"


@_step(2)
def _concatenate(g, x, shape):
    dim = g.dim(shape)
    pieces = [x]
    for _ in range(g.pick(1, 1, 1, 2, 3, 10)):
        pieces.append(g.like(x, [*shape[:dim], g.pick(shape[dim], shape[dim], 0, 1, 4), *shape[dim + 1 :]]))
    g.random.shuffle(pieces)
    return f"torch.cat([{', '.join(pieces)}], {dim})"


@_step()
def _write_slice(g, x, shape):
    dim, start, step = g.fixed_dim(shape), g.pick(0, 1, 2), g.pick(1, 1, 2, 3)
    part = g.new([*shape[:dim], len(range(start, shape[dim], step)), *shape[dim + 1 :]], g.dtype(x))
    return f"{x}.slice_scatter({part}, {dim}, {start}, None, {step})"


@_step(5)
def _binary(g, x, shape):
    other = g.like(x, g.pick(shape, shape, [g.pick(n, 1) for n in shape[g.pick(0, 0, 1) :]]))
    return g.pick(f"{x} + {other}", f"{other} - {x}", f"{x} * {other}", f"torch.maximum({x}, {other})")


@_step(3)
def _integer_arithmetic(g, x, shape):
    other = g.new(shape, g.pick(*_INTEGERS))
    return g.pick(
        f"{x} {g.pick('&', '|', '^')} {other}",
        f"({x} | 0) {g.pick('<<', '>>')} ({other} & 7)",
        f"~{x}",
        f"({x} | 0) {g.pick('//', '%')} (({other} & -3) | 1)",
        f"({x} | 0).{g.pick('fmod', 'remainder', 'floor_divide')}({g.pick(3, 7, 100)})",
        f"({x} | 0).to({g.pick(*_INTEGERS)})",
    )


@_step(4, exact=False)
def _promote(g, x, shape):
    if x not in g.exact:
        raise ValueError
    pair = [x, g.new(shape, g.pick(*_INTEGERS, torch.uint8, g.real))]
    g.random.shuffle(pair)
    a, b = pair
    return g.pick(
        f"torch.{g.pick('atan2', 'atan2', 'hypot', 'copysign', 'fmax', 'logaddexp')}({a}, {b})",
        f"torch.ldexp({a}, {b}.clamp(-2, 1))",
        f"torch.stack([{a}, {b} / 2]).atan()",
        f"{x}.{g.pick('atan', 'sigmoid', 'tanh', 'asinh', 'erf')}()",
        f"{x} / {g.pick(3, -1, 200, 2**14, 2**30, 2**62)}",
        f"({g.pick(f'-{x}.float()', f'{x}.float() * -1')}).softmax({g.dim(shape)})",
    )


@_step(4)
def _use_sizes(g, x, shape):
    dynamic = [dim for dim, n in enumerate(shape) if not isinstance(n, int)]
    dim = g.random.choice(dynamic)
    n, m = f"{x}.shape[{dim}]", f"{x}.shape[{g.random.choice(dynamic)}]"
    length = g.pick(f"{n} * {g.pick(0.7, 0.1, 0.29)}", f"{n} * (1 / {n})", f"{n} / {m} * {m} / 2")
    return g.pick(
        f"{x} + {n} % 3",
        f"{x} + torch.sym_int({length})",
        f"{x}.narrow({dim}, 0, torch.sym_int({length}))",
        f"{x}.repeat_interleave(2, {dim}).reshape(-1, 2)",
        f"{x}.reshape(-1, {g.pick(1, 2, 3)})",
        f"F.pixel_shuffle({x}.expand(4, *{x}.shape), 2)",
        f"{x} * 2 if {n} == 1 and {m} {g.pick('== 1', '> 9')} else {x} + 1",
        f"{x} * 2 if isinstance({n}, int) else {x} + 1",
    )


@_step(2)
def _simple(g, x, shape):
    return g.pick(f"{x}.relu()", f"-{x}", f"{x} * 2 + 1", f"{x}.abs()", f"{x}.clamp(-1, 2)")


@_step(3, exact=False)
def _smooth(g, x, shape):
    x = f"{x}.to({g.real})"
    return g.pick(f"{x}.tanh()", f"F.gelu({x})", f"{x}.sigmoid()", f"({x}.abs() + 1).rsqrt()", f"F.silu({x})")


@_step(3)
def _discrete(g, x, shape):
    if x not in g.exact:
        raise ValueError
    other, dim = g.like(x, shape), g.dim(shape)
    return g.pick(
        f"{x} > {other}",
        f"torch.where({x} > 0, {x}, {other})",
        f"{x}.abs().to({g.pick(*_INTEGERS)})",
        f"{x}.to({g.real})",
        f"{x}.{g.pick('argmax', 'argmin')}({g.pick(dim, dim, None)}, keepdim={g.pick(True, False)})",
        f"{x}.{g.pick('max', 'min')}({dim})[{g.pick(0, 1)}]",
        f"{x}.{g.pick('any', 'all')}({dim})",
    )


@_step(4)
def _reduce(g, x, shape):
    name = g.pick("sum", "sum", "amax", "amin", "mean")
    return f"{x}.{name}({g.dims(shape)}, keepdim={g.pick(True, False)})"


@_step(4, exact=False)
def _normalize(g, x, shape):
    dim, dims = g.dim(shape), g.dims(shape)
    return g.pick(
        f"{x}.softmax({dim})",
        f"{x}.log_softmax({dim})",
        f"{x}.logsumexp({dims})",
        f"F.layer_norm({x}, {x}.shape[{dim}:], eps=0.1)",
        f"F.group_norm({x}, {g.pick(1, 2, 4)}, eps=0.1)",
        f"{x}.var({dims}, correction=0)",
        f"{x} - {x}.mean({dims}, keepdim=True)",
        f"{x} / (1 + {x}.abs().amax({dims}, keepdim=True))",
    )


@_step()
def _scan(g, x, shape):
    return g.pick(*[f"{x}.cumsum({g.dim(shape)})"] * 3, f"{x}.clamp(-1, 1).cumprod({g.dim(shape)})")


@_step(4)
def _multiply(g, x, shape):
    dtype, size = g.dtype(x), g.pick(*_SIZES)
    match g.pick("right", "right", "left", "linear", "batch", "vector", "self"):
        case "right":
            return f"{x} @ {g.new([shape[-1], size], dtype)}"
        case "left":
            return f"{g.new([size, shape[-2]], dtype)} @ {x}"
        case "linear":
            return f"F.linear({x}, {g.new([size, shape[-1]], dtype)}, {g.new([size], dtype)})"
        case "batch":
            return f"{x} @ {g.new([*shape[:-2], shape[-1], size], dtype)}"
        case "vector":
            return f"{x} @ {g.new([shape[-1]], dtype)}"
    return f"{x} @ {x}.transpose(-1, -2)"


@_step(5)
def _convolve(g, x, shape):
    channels, rank = shape[1] + 0, len(shape) - 2
    if not g.dtype(x).is_floating_point or rank not in (1, 2, 3) or 0 in shape:
        raise ValueError
    groups = g.pick(1, 1, 1, channels, *[n for n in (2, 4) if channels % n == 0])
    outputs, window = g.pick(1, 1, 2, 3, 8, 20), [g.pick(1, 2, 3, 3) for _ in range(rank)]
    stride, padding, dilation = (
        [g.pick(*each) for _ in window] for each in [(1, 1, 2, 3), (0, 1, 2), (1, 1, 2)]
    )
    options = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    options = f"{g.pick(None, g.new([outputs * groups], g.dtype(x)))}, {options}"
    if g.random.random() < 0.25:
        return f"F.conv_transpose{rank}d({x}, {g.new([channels, outputs, *window], g.dtype(x))}, {options})"
    return (
        f"F.conv{rank}d({x}, {g.new([outputs * groups, channels // groups, *window], g.dtype(x))}, {options})"
    )


@_step(3)
def _pool(g, x, shape):
    rank = len(shape) - 2
    if not g.dtype(x).is_floating_point or rank not in (1, 2, 3):
        raise ValueError
    window = f"{g.pick(2, 3)}, {g.pick(1, 2)}, {g.pick(0, 1)}, ceil_mode={g.pick(True, False)}"
    return g.pick(
        f"F.max_pool{rank}d({x}, {window})",
        f"F.avg_pool{rank}d({x}, {window}, count_include_pad={g.pick(True, False)})",
        f"F.adaptive_avg_pool{rank}d({x}, {g.pick(1, 2, 3)})",
    )


@_step(2)
def _resize(g, x, shape):
    rank = len(shape) - 2
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    mode = g.pick("nearest", "nearest-exact", *smooth * g.dtype(x).is_floating_point)
    sizes = [g.pick(1, 2, 5, 14, 82, 123) for _ in range(rank)]
    factors = [g.pick(2.0, 2.0, 0.7, 1.1, 1.5, 2.1) for _ in range(rank)]
    return f"F.interpolate({x}, {g.pick(f'size={sizes}', f'scale_factor={factors}')}, mode={mode!r})"


@_step(2)
def _gather(g, x, shape):
    dim, count = g.dim(shape), g.pick(*_SIZES)
    limit = shape[dim] if isinstance(shape[dim], int) else 1
    match g.pick("select", "index", "gather"):
        case "select":
            return f"{x}.index_select({dim}, {g.new([count], torch.int64, limit)})"
        case "index":
            return (
                f"{x}[{':, ' * dim}{g.new([g.pick(1, 2), count], torch.int64, limit)} - {g.pick(0, limit)}]"
            )
    return f"{x}.gather({dim}, {g.new([*shape[:dim], count, *shape[dim + 1 :]], torch.int64, limit)})"


@_step(2)
def _scatter(g, x, shape):
    dim, count = g.dim(shape), g.pick(1, 1, 2, 5, 8)
    limit = shape[dim] if isinstance(shape[dim], int) else 1
    part = [*shape[:dim], count, *shape[dim + 1 :]]
    values = g.new(part, g.dtype(x))
    if g.random.random() < 0.5:
        name = g.pick("scatter", "scatter_add")
        return f"{x}.{name}({dim}, {g.new(part, torch.int64, limit)}, {values})"
    return f"{x}.{g.pick('index_copy', 'index_add')}({dim}, {g.new([count], torch.int64, limit)}, {values})"
