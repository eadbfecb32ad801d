"""Each operator computes what eager PyTorch does."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

from tests.compiler.frontend.compiled import Function, assert_imports
from tests.helpers.filecheck import filecheck

generator = torch.Generator().manual_seed(0)


def r(*shape):
    return torch.randn(shape, generator=generator)


def ints(high, *shape):
    return torch.randint(high, shape, generator=generator)


def trained(norm):
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(r(*tensor.shape).abs() + 0.5)
    return norm


X, Y, LINE, IMAGE, VOLUME = r(3, 5), r(3, 5), r(2, 4, 9), r(2, 4, 7, 6), r(1, 2, 4, 5, 6)
Q, K, V = r(2, 4, 5, 8), r(2, 4, 6, 8), r(2, 4, 6, 3)
MASK = (r(2, 1, 5, 6) > 0).index_fill(2, torch.tensor([1]), False)
WIDE = torch.tensor([2**62 + 3, -(2**53) - 1, 2**53 + 1, -7, 7, 0, -6])
DIVISORS = torch.tensor([3, 2, -(2**31) - 1, -2, -7, 5, 4])
EXTREME = torch.tensor([-1e4, -90.0, -20.0, -2.5, -0.5, -1e-6, 0.0, 1e-6, 0.5, 1.5, 20.0, 90.0, 1e4])
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -1.5, 2.0])
BYTES = torch.tensor([0, 3, 127, 128, 200, 255], dtype=torch.uint8)
sdpa = F.scaled_dot_product_attention

CASES = {
    "linear": (nn.Linear(9, 3), LINE),
    "linear of a vector": (nn.Linear(5, 3, bias=False), X[0]),
    "matmul ranks": (lambda a, b, v: (a @ b, v @ b, a @ v, v @ v), r(2, 1, 3, 4), r(5, 4, 2), r(4)),
    "matmul of integers": (lambda a: a @ a.T, ints(9, 3, 4)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b.T, beta=0.5, alpha=2), r(3), X, Y),
    "baddbmm ignores its bias": (lambda c, a: torch.baddbmm(c, a, a.mT, beta=0), SPECIAL[:4], LINE),
    "einsum": (lambda q, k: torch.einsum("bhid,bhjd->bij", q, k), Q, K),
    "bilinear": (nn.Bilinear(5, 5, 2), X, Y),
    "outer and dot": (lambda a, b: (torch.outer(a, b), a.dot(b), X.mv(a)), X[0], Y[0]),
    "attention": (sdpa, Q, K, V),
    "causal attention": (lambda *a: sdpa(*a, is_causal=True, scale=0.3), Q, K, V),
    "attention with an empty row": (sdpa, Q, K, V, MASK),
    "attention with an added mask": (sdpa, Q, K, V, torch.where(MASK, r(5, 6), -math.inf)),
    "grouped attention": (lambda *a: sdpa(*a, enable_gqa=True), Q, K[:, :2], V[:, :2]),
    "batch norm": (trained(nn.BatchNorm2d(4)), IMAGE),
    "batch norm 1d": (trained(nn.BatchNorm1d(5, affine=False)), X),
    "batch norm without statistics": (nn.BatchNorm2d(4, track_running_stats=False), IMAGE),
    "layer norm": (trained(nn.LayerNorm([7, 6])), IMAGE),
    "group norm": (trained(nn.GroupNorm(2, 4)), IMAGE),
    "instance norm": (trained(nn.InstanceNorm2d(4, affine=True)), IMAGE),
    "instance norm with statistics": (trained(nn.InstanceNorm1d(4, track_running_stats=True)), LINE),
    "rms norm": (trained(nn.RMSNorm(9)), LINE),
    "local response norm": (nn.LocalResponseNorm(3), IMAGE),
    "weight norm": (nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3), dim=2), LINE),
    "normalize": (lambda x, y: (F.normalize(x), F.cosine_similarity(x, y), torch.cdist(x, y)), X, Y),
    "norms": (lambda x: (x.norm(), x.norm(1, 0), x.norm(math.inf, 1), x.norm(3, 1, True)), X),
    "variance": (lambda x: (x.var(), x.std(1), *torch.var_mean(x, 0, keepdim=True, correction=0)), X),
    "sums": (lambda x: (x.sum(), x.sum((0, -1)), x.mean(1), x.prod(1), (x > 0).sum(1), x.logsumexp(1)), LINE),
    "extrema": (
        lambda x: (x.amax(1), x.amin((0, 2), True), x.max(), *x.min(2), x.argmax(), x.argmin(1)),
        LINE,
    ),
    "extrema of integers": (lambda x, u: (x.amax(), x.amin(), x.argmax(), u.amax(), u.amin()), WIDE, BYTES),
    "any and all": (lambda m: (m.any(), m.all(), m.any(-1), m.all(2, keepdim=True), m.amax(-1)), MASK),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(0), F.softmin(x, -1)), X * 50),
    "scans": (lambda x: (x.cumsum(1), x.cumprod(0), (x > 0).cumsum(-1)), X),
    "floor division": (
        lambda a, b: (a // b, a // 7, a // -3, a.div(b, rounding_mode="trunc")),
        WIDE,
        DIVISORS,
    ),
    "remainder": (lambda a, b: (a % b, a % 1000003, a % -4, a.fmod(b), a.fmod(5), 100 % b), WIDE, DIVISORS),
    "real division": (lambda x, y: (x // y, x % y, x.fmod(y), x % -0.7, x // 0.3, 2 / x), X, Y),
    "true division of integers": (
        lambda a, b: (a / b, a / 2, a * 0.5, a + 1.5, a > 0.5),
        ints(9, 7),
        DIVISORS,
    ),
    "powers": (lambda x: (x**2, x**3, x**-1, x**0, x**1, x**7, x.abs() ** 0.5, x.abs() ** 1.7, 2**x), X),
    "powers of tensors": (lambda x, y: x.abs() ** y, X, Y),
    "powers of integers": (lambda a: (a**2, a**39, a**0.5), ints(4, 6)),
    "bytes": (
        lambda u: (u.float(), u.long(), u > 100, u // 3, u % 7, u + u, u / 255, u.sum(), u >> 1),
        BYTES,
    ),
    "bits": (lambda a, b: (a & b, a | b, a ^ b, ~a, a << 2, a >> 3, a & 255), WIDE, DIVISORS),
    "logic": (lambda a, b: (a & b, a | b, a ^ b, ~a, a == b, a * b, a + b, a.logical_and(b)), X > 0, Y > 0),
    "casts": (lambda x: (x.long(), x.bool(), x.half().float(), x.int().float(), (x > 0).float()), X * 9),
    "rounding": (lambda x: (x.round(), x.floor(), x.ceil(), x.trunc(), x.frac(), x.sign()), EXTREME),
    "special values": (lambda x: (x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num(), x.relu()), SPECIAL),
    "clamps": (lambda x, y: (x.clamp(-1, 0.5), x.clamp(min=y), x.maximum(y), x.minimum(y)), SPECIAL, r(6)),
    "extrema that pass over NaN": (lambda x: (x.fmax(x[:, None]), x.fmin(x[:, None])), SPECIAL),
    "where": (
        lambda x: (torch.where(x > 0, x, 0.1), torch.where(x > 0, 1, 0), x.masked_fill(x < 0, -1e9)),
        X,
    ),
    "trigonometry": (
        lambda x, y: (x.sin(), x.cos(), x.tan(), x.atan(), x.atan2(y), x.sinh(), x.cosh()),
        X,
        Y,
    ),
    "logarithms": (lambda x: (x.log(), x.log2(), x.log10(), x.log1p(), x.expm1(), x.exp2()), X.abs()),
    "blends": (lambda x, y: (x.lerp(y, 0.3), x.addcmul(x, y, value=2), x.sub(y, alpha=3), 1 - x), X, Y),
    "prelu": (nn.PReLU(4), IMAGE),
    "glu": (nn.GLU(1), IMAGE),
    "dropout": (nn.Sequential(nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout()), IMAGE),
    "conv1d": (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2), LINE),
    "grouped conv1d": (nn.Conv1d(4, 6, 4, padding=2, groups=2), LINE),
    "depthwise conv1d": (nn.Conv1d(4, 4, 3, groups=4), LINE),
    "conv2d": (nn.Conv2d(4, 3, (3, 2), stride=(2, 1), padding=(1, 0)), IMAGE),
    "same conv2d": (nn.Conv2d(4, 3, 2, padding="same"), IMAGE),
    "unbatched conv2d": (nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect"), IMAGE[0]),
    "grouped conv2d": (nn.Conv2d(4, 6, 3, groups=2), IMAGE),
    "depthwise conv2d": (nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=4), IMAGE),
    "widening depthwise conv2d": (nn.Conv2d(4, 8, 3, groups=4), IMAGE),
    "conv3d": (nn.Conv3d(2, 3, 3, padding=1), VOLUME),
    "grouped conv3d": (nn.Conv3d(2, 4, 2, groups=2), VOLUME),
    "transposed conv1d": (nn.ConvTranspose1d(4, 2, 4, stride=2, padding=1), LINE),
    "transposed conv2d": (nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1), IMAGE),
    "grouped transposed conv2d": (nn.ConvTranspose2d(4, 6, 2, stride=3, padding=2, groups=2), IMAGE),
    "transposed conv3d": (nn.ConvTranspose3d(2, 2, 2, stride=2, dilation=2), VOLUME),
    "max pool 1d": (nn.MaxPool1d(3, 2, 1), LINE),
    "max pool 2d": (nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGE),
    "max pool 2d, rounded up": (nn.MaxPool2d(2, 2, 1, ceil_mode=True), IMAGE),
    "max pool with indices": (nn.MaxPool2d(2, return_indices=True), IMAGE),
    "max pool 3d": (nn.MaxPool3d(2), VOLUME),
    "max pools of integers": (
        lambda x: (
            F.max_pool3d(x, 2, 1, 1, (1, 2, 1), return_indices=True),
            F.max_pool2d(x[0], 3, 2, 1, 1, True),
        ),
        ints(9, 1, 2, 4, 5, 6) - 20,
    ),
    "average pool 1d": (nn.AvgPool1d(2), LINE),
    "average pool 2d": (nn.AvgPool2d(3, 2, 1), IMAGE),
    "average pool without padding": (nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGE),
    "average pool, rounded up": (nn.AvgPool2d(2, ceil_mode=True), IMAGE),
    "average pools with short last windows": (
        lambda x, v: (
            F.avg_pool2d(x, (3, 4), (2, 3), 1, True),
            F.avg_pool2d(x, 3, 3, 1, True, False),
            F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3),
            F.avg_pool3d(v, 3, 2, ceil_mode=True),
        ),
        IMAGE,
        VOLUME,
    ),
    "average pool far wider than its image": (nn.AvgPool2d(50_000, ceil_mode=True), IMAGE),
    "one setting for every axis": (
        lambda x, v: (
            F.avg_pool2d(x, (2, 2), (), (0,)),
            F.avg_pool3d(v, [3], [2], [1]),
            F.max_pool2d(x, [3], [2], [1], [1]),
            F.conv2d(x, x[..., :3, :3], stride=[2], padding=[1], dilation=[2]),
            F.conv2d(x, x[..., :3, :3], padding="valid"),
        ),
        IMAGE,
        VOLUME,
    ),
    "average pool 3d": (nn.AvgPool3d(2), VOLUME),
    "adaptive average pool": (
        lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 3), (3, 4))],
        IMAGE,
    ),
    "adaptive max pool": (lambda x: [F.adaptive_max_pool2d(x, size) for size in (1, (3, 4))], IMAGE),
    "adaptive pools 1d and 3d": (
        lambda a, b: (F.adaptive_avg_pool1d(a, 4), F.adaptive_avg_pool3d(b, 2)),
        LINE,
        VOLUME,
    ),
    "nearest": (lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 11))), IMAGE),
    "nearest 1d and 3d": (
        lambda a, b: (F.interpolate(a, 13), F.interpolate(b, scale_factor=2)),
        LINE,
        VOLUME,
    ),
    "linear interpolation": (nn.Upsample(20, mode="linear"), LINE),
    "bilinear interpolation": (nn.Upsample(scale_factor=1.5, mode="bilinear"), IMAGE),
    "aligned interpolation": (nn.Upsample((4, 9), mode="bilinear", align_corners=True), IMAGE),
    "bicubic interpolation": (nn.Upsample((9, 8), mode="bicubic"), IMAGE),
    "grid sample": (lambda x, g: F.grid_sample(x, g, align_corners=False), IMAGE, r(2, 3, 3, 2)),
    "pixel shuffle": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2) + 1, 2), IMAGE),
    "unfold and fold": (lambda x: F.fold(F.unfold(x, 3, padding=1), (7, 6), 3, padding=1), IMAGE),
    "windows": (lambda x: x.unfold(2, 4, 2), LINE),
    "constant pad": (lambda x: (F.pad(x, (1, 2, 0, 1), value=0.5), F.pad(x, (-1, 2))), IMAGE),
    "other pads": (
        lambda x: [F.pad(x, (2, 1, 1, 3), mode) for mode in ("reflect", "replicate", "circular")],
        IMAGE,
    ),
    "slices": (lambda x: (x[1], x[:, -1], x[..., 1::3], x[:, -9:2], x[:, 3:1], x[None, ..., -2:]), LINE),
    "views": (lambda x: (x.view(8, 9), x.view(3, 1, 24), x.mT.flatten(), x[:1, :1, :1].view(())), LINE),
    "broadcasts": (lambda x: (x[:, :1].expand(2, 3, 4), x[0, 0].expand(2), x.repeat(2, 1, 2)), X),
    "no elements": (lambda x: (x.repeat(0, 2), x[:0].exp(), x[:, :0].sum(1), x[:, :0] @ x.T[:0]), X),
    "joins": (lambda x, y: (torch.cat([x, y[:0], y.long()]), torch.stack([x, y], -1)), X, Y),
    "splits": (lambda x: (*x.split(4, 2), *x.chunk(2, 1), *x.unbind()), LINE),
    "rearrangements": (lambda x: (x.flip(0, 1), x.roll(2, 1), x.roll(-4), x.repeat_interleave(2, 1)), X),
    "triangles": (lambda x: (x.tril(), x.triu(1), x.diagonal(), x[0].diag(), x.trace()), X),
    "ranges": (lambda x: (x + torch.arange(5), torch.arange(1, 2, 0.3), torch.arange(9, 0, -2).int()), X),
    "linspace": (lambda x: (x + torch.linspace(-1, 2, 5), torch.eye(3) @ x), X),
    "fills": (
        lambda x: (torch.zeros_like(x), x.new_ones(2), torch.full((2,), 2**60 + 1), x.new_tensor([1, 2])),
        X,
    ),
    "embedding": (nn.Embedding(9, 4, padding_idx=0), ints(9, 2, 5)),
    "embedding bags": (
        lambda x, i, starts, w: (
            F.embedding_bag(i, x, starts, mode="sum", per_sample_weights=w, padding_idx=-1),
            F.embedding_bag(i, x, starts, mode="mean", padding_idx=0),
            F.embedding_bag(i, x, starts, mode="max"),
            F.embedding_bag(i, x, torch.tensor([0, 2, 6]), include_last_offset=True),
            F.embedding_bag(i.view(2, 3), x),
        ),
        X,
        torch.tensor([2, 0, 1, 1, 2, 0]),
        torch.tensor([0, 2, 2, 5]),
        r(6),
    ),
    "a tensor as one index": (
        lambda x, i: (x[i], x[:, i, None] * 2, x[i, i + 1], x[x[:, 0].argmax()]),
        X,
        torch.tensor(-2),
    ),
    "take": (
        lambda x, i: (x.take(i - 4), x[0].gather(0, i[0, 0]), x[0, 0].gather(0, i[0] * 0)),
        X,
        ints(5, 2, 3),
    ),
    "membership": (
        lambda i, s: (torch.isin(i, s), torch.isin(i, s[:2], invert=True)),
        ints(60, 3, 4),
        ints(60, 40),
    ),
    "one hot": (lambda i: F.one_hot(i, 6), ints(6, 2, 3)),
    "indexing": (lambda x, i: (x[i], x[:, i - 2], x[i, :, i], x.index_select(2, i)), LINE, ints(2, 3)),
    "gather": (lambda x, i: (x.gather(1, i), x.take_along_dim(i, 1)), X, ints(5, 3, 2)),
    "scatter": (lambda x, i, y: (x.scatter(1, i, y), x.scatter(1, i, 2.0)), X, X.argsort()[:, :2], Y),
    "scatter add": (
        lambda x, i, y: (x.scatter_add(1, i, y), x.index_add(0, i[:, 0], y)),
        X,
        ints(3, 3, 4),
        Y,
    ),
    "index put": (
        lambda x, i, y: (x.index_put((i,), y[:2]), x.index_put((i, i), y[0, 0], True)),
        X,
        torch.tensor([2, 0]),
        Y,
    ),
    "masked assignment": (lambda x: x.index_put((x > 0,), torch.tensor(3.0)), X),
    "cross entropy": (F.cross_entropy, X, ints(5, 3)),
    "losses": (
        lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y), F.binary_cross_entropy_with_logits(x, y)),
        X,
        Y,
    ),
    "lstm": (nn.LSTM(9, 3, num_layers=2, bidirectional=True, batch_first=True), LINE),
    "gru": (nn.GRU(9, 3), LINE),
    "rnn": (nn.RNN(9, 3), LINE),
    "lstm cell": (nn.LSTMCell(5, 3), X),
    "gru cell": (nn.GRUCell(5, 3), X),
    "multi-head attention": (nn.MultiheadAttention(9, 3), LINE, LINE + 1, LINE - 1),
    "transformer": (nn.Transformer(8, 2, 1, 1, 8, batch_first=True), Q[0], K[0]),
}
ACTIVATIONS = (
    "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish ReLU ReLU6 RReLU"
)
ACTIVATIONS += " SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"
CASES |= {name: (getattr(nn, name)(), EXTREME) for name in ACTIVATIONS.split()}
CASES["GELU with tanh"] = (nn.GELU("tanh"), EXTREME)


class Together(nn.Module):
    """Several cases as one model, since a third of the time for a small one is the same for any."""

    def __init__(self, models):
        super().__init__()
        self.cases = nn.ModuleList(each if isinstance(each, nn.Module) else Function(each) for each in models)

    def forward(self, inputs):
        return {name: case(*inputs[name]) for name, case in zip(inputs, self.cases, strict=True)}


def together(names):
    model = Together([copy.deepcopy(CASES[name][0]) for name in names]).eval()
    return model, {name: tuple(each.clone() for each in CASES[name][1:]) for name in names}


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("start", range(0, len(CASES), 10), ids=lambda start: f"from {list(CASES)[start]}")
def test_matches_eager_with_no_float64_tensor(start):
    imported = assert_imports(*together(list(CASES)[start : start + 10]))
    assert "xf64>" not in str(imported.module)


def test_half_matches_eager():
    model, inputs = together(
        ["linear", "attention with an empty row", "layer norm", "batch norm", "softmax", "scans", "conv2d"]
    )
    assert_imports(model.half(), pytree.tree_map(lambda x: x.half() if x.is_floating_point() else x, inputs))


def test_half_scalars_and_scores_do_not_overflow_early():
    assert_imports(lambda x: (x * 1e5, x / 1e5), (X * 1e-2).half())
    assert_imports(sdpa, Q.half() * 200, K.half() * 200, V.half())


def test_half_norms_do_not_overflow_early():
    def model(x, y):
        return (x.norm(), x.norm(4, 1), F.normalize(x), x.dist(y, 4), x.std(), x.logsumexp(1))

    assert_imports(model, (X * 900).half(), (Y * 900).half())


def test_a_half_product_reads_half_operands():
    text = str(assert_imports(nn.Linear(9, 3).half(), LINE.half()).module)
    filecheck(
        text, "// CHECK: linalg.matmul ins({{.*}} : tensor<8x9xf16>, tensor<9x3xf16>) outs({{.*}}x3xf32>)"
    )


def test_softmax_has_two_reductions_and_no_index():
    text = str(assert_imports(lambda x: x.softmax(-1), Q).module)
    assert text.count('"reduction"') == 2
    assert "i64" not in text


def test_no_scalar_of_a_norm_is_float64():
    assert "f64" not in str(
        assert_imports(nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(9)).eval(), LINE).module
    )


def test_a_transformer_with_masks_that_are_not_declared_causal():
    model = torch.nn.TransformerDecoder(torch.nn.TransformerDecoderLayer(8, 2, 8), 1).eval()
    x, memory = torch.randn(4, 8), torch.randn(3, 8)
    causal = torch.nn.Transformer.generate_square_subsequent_mask(4)
    assert_imports(model, x, memory, causal, also=[(x, memory, causal.T.contiguous())])
