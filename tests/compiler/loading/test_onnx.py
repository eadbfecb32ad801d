"""ONNX files as users compile them. tests/conformance/onnx_nodes.py has the operators one by one."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import xpuc
from tests.helpers.checkpoints import in_hub_cache
from tests.helpers.onnx_files import assert_same, floats, in_runtime, integers, model_of, saved
from xpuc.compiler.loading.examples import source_for
from xpuc.compiler.loading.onnx import load_onnx
from xpuc.compiler.loading.onnx.operators import RULES
from xpuc.compiler.loading.onnx.operators.rules import Rule
from xpuc.compiler.loading.shape_syntax import parse_inputs
from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import Launch
from xpuc.format.weights import parts_by_weight

LAYER = """
layer (float[batch, tokens, 8] "input:0", int64[batch, tokens] "mask.1")
=> (float[?, ?, ?] "out/y", int64[1] count)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[2] heads = {2, 4}, float half = {0.5}> {
    projected = MatMul("input:0", "encoder.0.weight")
    shifted = Add(projected, "onnx::Add_7")
    shape = Shape(shifted)
    leading = Slice(shape, zero, two)
    apart = Concat<axis = 0>(leading, heads)
    split = Reshape(shifted, apart)
    weights = Softmax(split)
    joined = Reshape(weights, shape)
    tokens = Gather(shape, one)
    real = Cast<to = 1>(tokens)
    halved = Mul(real, half)
    rounded = Ceil(halved)
    count = Cast<to = 7>(rounded)
    mask = Cast<to = 1>("mask.1")
    column = Unsqueeze(mask, two)
    masked = Mul(joined, column)
    "out/y" = Slice(masked, zero, count, one)
}"""
WEIGHTS = {"encoder.0.weight": floats(8, 8), "onnx::Add_7": floats(8)}


def layer_inputs(batch, tokens):
    return {"input:0": floats(batch, tokens, 8), "mask.1": integers(2, batch, tokens)}


def check(path, *calls, **options):
    artifact = xpuc.compile(path, targets=["cpu"], **options)
    with xpuc.load_compiled(artifact, device="cpu") as model:
        for inputs in calls:
            assert_same(model(**inputs), in_runtime(path, inputs))
    return artifact.manifest


def test_a_file_keeps_its_names_and_its_shapes_stay_sizes():
    manifest = check(saved(LAYER, **WEIGHTS), layer_inputs(1, 1), layer_inputs(3, 7))
    signature = manifest.signatures["main"]
    assert [(each.name, each.shape) for each in signature.inputs] == [
        ("input:0", ("batch", "tokens", 8)),
        ("mask.1", ("batch", "tokens")),
    ]
    assert [each.name for each in signature.outputs] == ["out/y", "count"]
    assert {each.name for each in manifest.weights if each.persistent} == set(WEIGHTS)
    assert all(isinstance(each, Launch) for each in manifest.variants[0].programs["main"].instructions)


def test_input_narrows_a_dimension_wherever_the_file_has_it():
    manifest = check(saved(LAYER, **WEIGHTS), layer_inputs(2, 5), inputs=["mask.1=2,3..9"])
    signature = manifest.signatures["main"]
    assert signature.inputs[0].shape == (2, "tokens", 8)
    assert [(each.name, each.lower, each.upper) for each in signature.symbols] == [("tokens", 3, 9)]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["x=1x2"], "no input 'x'\nhint: it takes input:0, mask.1"),
        (["1x2x9"], "declares input:0=batch,tokens,8:float32, which 1x2x9 does not fit"),
        (["mask.1=1x2:float32"], "does not fit"),
        (["1x2x8", "1x2", "1"], "too many"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(inputs, message):
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.compile(saved(LAYER, **WEIGHTS), inputs=inputs)


def test_an_input_without_a_shape_needs_one():
    path = saved("g (float[] x) => (float[] y) { y = Relu(x) }")
    with pytest.raises(xpuc.XpucError, match="--input"):
        xpuc.compile(path)
    check(path, {"x": floats(2, 3)}, inputs=["2x3"])


def test_half_weights_stay_so_beside_float_inputs():
    text = (
        "g (float[2, 4] x) => (float[2, 4] y) { h = Cast<to = 10>(x) p = MatMul(h, w) y = Cast<to = 1>(p) }"
    )
    check(saved(text, w=np.eye(4, dtype=np.float16)), {"x": np.ones((2, 4), np.float32)})


def test_a_loop_with_a_branch_takes_its_count_from_the_data():
    text = """
    g (float[n] x, int64 most) => (float[?] last, float[?] sums) <bool yes = {1}, float one = {1}> {
        last, sums = Loop(most, yes, x) <body = body (int64 i, bool going, float[?] now)
        => (bool again, float[?] next, float sum) {
            sum = ReduceSum<keepdims = 0>(now)
            is_negative = Less(sum, one)
            next = If(is_negative) <
                then_branch = a () => (float[?] up) { up = Add(now, step) },
                else_branch = b () => (float[?] down) { down = Mul(now, rate) }>
            limit = Constant<value_float = 1.5>()
            size = Abs(sum)
            again = Greater(size, limit)
        }>
    }"""
    path = saved(text, step=np.float32([2]), rate=np.float32([0.5]))
    cases = ([8, 9, 1], 100), ([-9, -8], 100), ([64], 2)
    check(path, *({"x": np.float32(x), "most": np.array(most)} for x, most in cases))


def test_scan_and_recurrent_layers_take_any_length():
    text = """
    g (float[time, 2, 3] x, int32[2] lengths)
    => (float[?, ?, ?, ?] y, float[?, ?, ?] h, float[?, ?, ?] sums) {
        y, h = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b, lengths)
        total, sums = Scan(first, x) <num_scan_inputs = 1, scan_input_directions = [1],
            scan_output_axes = [1],
            body = body (float[2, 3] old, float[2, 3] row) => (float[2, 3] new, float[2, 3] shown) {
                new = Add(old, row)
                shown = Mul(new, first)
            }>
    }"""
    path = saved(text, w=floats(2, 16, 3), r=floats(2, 16, 4), b=floats(2, 32), first=floats(2, 3))
    check(path, *({"x": floats(n, 2, 3), "lengths": np.int32([n, n // 2 + 1])} for n in (1, 19)))


@pytest.mark.slow
def test_functions_quantization_and_suppression():
    text = """
    g (float[1, n, 4] boxes, float[1, 2, n] scores) => (int64[?, 3] kept, float[?, ?, ?] y)
    <int64 most = {3}, float overlap = {0.1}, float least = {0.0}, float scale = {0.03}, uint8 zero = {120}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        codes = QuantizeLinear(boxes, scale, zero)
        rounded = DequantizeLinear(codes, scale, zero)
        weight = DequantizeLinear(w, scales)
        product = MatMul(rounded, weight)
        leaky = local.Leaky<slope = 0.25>(product)
        y = local.Leaky(leaky)
    }
    <domain: "local", opset_import: ["": 21]>
    Leaky <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""
    path = saved(text, w=integers(100, 4, 3, dtype=np.int8), scales=floats(3))
    calls = [
        {"boxes": floats(1, n, 4), "scores": floats(1, 2, n) + shift}
        for n, shift in ((30, 0), (1, 9), (5, -9))
    ]
    check(path, *calls)


@pytest.mark.slow
def test_a_loop_that_the_example_never_ends_is_compiled():
    text = """
    g (int64 x) => (int64 y) <bool yes = {1}, int64 zero = {0}, int64 two = {2}> {
        y = Loop("", yes, x) <body = body (int64 i, bool going, int64 now) => (bool again, int64 next) {
            next = Sub(now, two)
            ends = Equal(next, zero)
            again = Not(ends)
        }>
    }"""
    check(saved(text), {"x": np.array(6)})


def test_four_bit_weights_keep_their_size():
    text = """
    g (float[n, 256] x) => (float[?, ?] y) {
        y = com.microsoft.MatMulNBits<K = 256, N = 64, bits = 4, block_size = 32>(x, codes, scales)
    }"""
    path = saved(text, codes=integers(256, 64, 8, 16, dtype=np.uint8), scales=floats(64, 8) / 99)
    manifest = check(path, {"x": floats(1, 256)}, {"x": floats(9, 256)})
    assert sum(count_bytes(each.dtype, each.shape) for each in manifest.weights) == 64 * (128 + 8 * 4)
    assert list(parts_by_weight(manifest.weights)) == ["codes"]


@pytest.mark.slow
def test_a_decoder_with_grouped_attention_goes_on_from_its_cache():
    text = """
    g (float[batch, length, 128] x, int64[batch, total] mask, float[batch, 2, past_length, 16] k,
       float[batch, 2, past_length, 16] v)
    => (float[?, ?, ?] y, float[?, ?, ?, ?] keys, float[?, ?, ?, ?] values)
    <int64[1] axes = {1}, int64 one = {1}> {
        lengths = ReduceSum(mask, axes)
        lasts = Sub(lengths, one)
        lasts32 = Cast<to = 6>(lasts)
        shape = Shape(mask)
        total = Gather(shape, one)
        total32 = Cast<to = 6>(total)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>(
            x, "", "", k, v, lasts32, total32, cos, sin)
    }"""

    def inputs(batch, length, past):
        cache = floats(batch, 2, past, 16)
        mask = np.ones((batch, past + length), np.int64)
        return {"x": floats(batch, length, 128), "mask": mask, "k": cache, "v": -cache}

    path = saved(text, cos=np.cos(floats(64, 8)), sin=np.sin(floats(64, 8)))
    check(path, inputs(1, 7, 0), inputs(2, 1, 7), inputs(1, 3, 40), inputs(1, 1, 0))


def test_a_cache_may_start_empty():
    text = """
    g (float[1, past_length, 4] past, float[1, length, 4] x, float[1, total_length, 1] mask)
    => (float[?, ?, ?] y) {
        present = Concat<axis = 1>(past, x)
        y = Mul(present, mask)
    }"""
    sizes = (0, 5), (5, 1), (1, 1), (0, 1)
    calls = ({"past": floats(1, a, 4), "x": floats(1, b, 4), "mask": floats(1, a + b, 1)} for a, b in sizes)
    check(saved(text), *calls)


def test_a_shape_from_data_is_checked_in_each_call():
    path = saved("g (float[2, 6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    with xpuc.load_compiled(xpuc.compile(path, targets=["cpu"]), device="cpu") as model:
        assert model(floats(2, 6), np.array([-1, 4]))["y"].shape == (3, 4)
        with pytest.raises(xpuc.XpucError, match=r"== 12.*Reshape"):
            model(floats(2, 6), np.array([5, 2]))


@pytest.mark.slow
def test_a_size_from_data_may_be_rounded():
    text = """
    g (int64[n] x) => (int64[?] y) <float two = {2}, int64[1] zero = {0}, int64[1] flat = {-1}> {
        found = NonZero(x)
        places = Reshape(found, flat)
        count = Shape(places)
        real = Cast<to = 1>(count)
        half = Div(real, two)
        rounded = Ceil(half)
        end = Cast<to = 7>(rounded)
        y, others = TopK(places, end)
    }"""
    check(saved(text), {"x": np.array([1, 0, 2, 3])}, {"x": np.array([0, 5])})


def test_a_loop_without_a_condition_ends_when_its_body_says_so():
    text = """
    g (float[2] x, int64 n) => (float[2] y) <int64 two = {2}> {
        y = Loop<body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
            d = Less(i, two)
            t = Add(s, s)
        }>(n, "", x)
    }"""
    check(saved(text), *({"x": floats(2), "n": np.array(n)} for n in (5, 1)))


def test_an_early_prelu_has_a_slope_for_each_channel():
    x, slope = floats(1, 3, 3, 3), floats(3)
    path = saved("g (float[1, 3, 3, 3] x) => (float[?, ?, ?, ?] y) { y = PRelu(x, s) }", opset=6, s=slope)
    with xpuc.load_compiled(xpuc.compile(path, targets=["cpu"]), device="cpu") as model:
        assert_same(model(x), {"y": np.where(x < 0, x * slope[:, None, None], x)})


def test_forms_that_are_undefined_are_refused():
    text = """
    g (float[1, 2, 8] q, float[1, 5, 8] k) => (float[?, ?, ?] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, k)
    }"""
    with pytest.raises(xpuc.XpucError, match="several queries, and not as many new keys"):
        xpuc.compile(saved(text), targets=["cpu"])
    path = saved("g (float[7] x, float[1] s) => (float[?] y) { y = Resize(x, s) }", opset=10)
    artifact = xpuc.compile(path, (floats(7), np.float32([2])), targets=["cpu"])
    with (
        xpuc.load_compiled(artifact, device="cpu") as model,
        pytest.raises(xpuc.XpucError, match="shrinking"),
    ):
        model(floats(7), np.float32([0.6]))


def test_names_that_python_cannot_have_stay_text():
    model = model_of("g (float[2] a, float[2] b) => (float[2] y) { y = Sum(a, b, c, d, e, f) }")
    names = ["self", "x'); raise SystemExit #\n", "in.0", "in", "training", 'a."\\\n..b']
    model.graph.node[0].input[:] = names
    model.graph.node[0].name = '"\n'
    model.graph.input[0].name, model.graph.input[1].name = names[:2]
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(floats(2) + n, x) for n, x in enumerate(names[2:])
    )
    onnx.save(model, path := "1 odd'.onnx")
    inputs = dict.fromkeys(names[:2], floats(2))
    with xpuc.load_compiled(xpuc.compile(path, targets=["cpu"]), device="cpu") as compiled:
        assert_same(compiled(*inputs.values()), in_runtime(path, inputs))


def test_unsupported_nodes_are_listed_together():
    text = """
    g (float[2] x, bool c) => (float[2] y) {
        [first] a = local.Magic(x)
        [second] b = local.Magic(a)
        [old] d = Relu<consumed_inputs = [0]>(b)
        [odd] e = Tanh<gain = 2>(d)
        y = If(c) <then_branch = t () => (float[2] p) { [inner] p = com.microsoft.BeamSearch(e) },
                   else_branch = f () => (float[2] q) { q = Identity(e) }>
    }"""
    with pytest.raises(xpuc.XpucError) as caught:
        xpuc.compile(saved(text))
    assert [line.split() for line in caught.value.message.splitlines()] == [
        ["3", "operators", "of", "model.onnx", "cannot", "be", "compiled"],
        ["Tanh", "1", "node", "odd", "(with", "gain)"],
        ["com.microsoft.BeamSearch", "1", "node", "inner"],
        ["local.Magic", "2", "nodes", "first,", "second"],
    ]


# External data, and files that are not what they claim.

ADDING = "g (float[3] x) => (float[3] y) { y = Add(x, w) }"


def with_external_data(path, location, dims=(3,), **fields):
    model = model_of(ADDING)
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=dims, data_location=1)
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(model.SerializeToString())
    return Path(path)


def test_external_data_is_read_also_through_the_links_of_the_hubs_cache():
    with_external_data("folder/model.onnx", "model.onnx_data", offset=2, length=12)
    Path("folder/model.onnx_data").write_bytes(b"--" + np.float32([1, 2, 3]).tobytes())
    path = in_hub_cache(Path("folder"), Path("hub")) / "model.onnx"
    with xpuc.load_compiled(xpuc.compile(path, targets=["cpu"]), device="cpu") as model:
        assert model(np.ones(3, np.float32))["y"].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("location", "fields", "message"),
    [
        ("../private", {}, "not inside it"),
        ("{cwd}/private", {}, "not inside it"),
        ("link", {}, "leads out of its folder"),
        ("absent", {}, "absent is missing"),
        ("pointer", {}, "Git LFS pointer"),
        ("data", {"offset": 4}, "data is cut short"),
        ("data", {"offset": -1}, "data is cut short"),
        ("data", {"dims": (2**40, 2**20)}, "data is cut short"),
    ],
)
def test_bad_external_data_is_refused(location, fields, message):
    path = with_external_data("folder/model.onnx", location.format(cwd=Path.cwd()), **fields)
    for name in ("private", "folder/data"):
        Path(name).write_bytes(bytes(12))
    Path("folder/pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("folder/link").symlink_to("../private")
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.compile(path)


@pytest.mark.parametrize("kind", [onnx.TensorProto.FLOAT, onnx.TensorProto.INT4])
def test_a_tensor_cannot_claim_more_than_it_holds(kind):
    model = model_of(ADDING)
    model.graph.initializer.add(name="w", data_type=kind, dims=[2**40], raw_data=bytes(12))
    onnx.save(model, "model.onnx")
    with pytest.raises(xpuc.XpucError, match="cut short or damaged"):
        xpuc.compile("model.onnx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[99999, 99999] x) => (float[] y) { y = Relu(x) }", "declares an input of 9999800001"),
        ("g () => (float[] y) <int64[2] s = {99999, 99999}> { y = ConstantOfShape(s) }", "too large"),
        ("g () => (int64[] y) <int64 a = {1}, int64 b = {99999999999}> { y = Range(a, b, a) }", "too large"),
        ("g (float[2] x) => (float[2] y) { a = Add(x, y) y = Relu(a) }", "cycle"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, z) }", "model.onnx:1 in Add.*nothing .* computes 'z'"),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", "strings"),
        ("g (seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", "'x' is of the type sequence"),
        (
            "g (float[2] x) => (float[2] y) { y = local.F(x) }"
            '<domain: "local"> F (x) => (y) { y = local.F(x) }',
            "calls itself",
        ),
    ],
    ids=lambda each: each[:20],
)
def test_graphs_that_cannot_be_are_refused(text, message):
    with pytest.raises(xpuc.XpucError, match=f"(?s){message}"):
        xpuc.compile(saved(text), targets=["cpu"])


def test_a_file_that_is_cut_anywhere_is_refused():
    model = model_of(ADDING, w=floats(3))
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        Path("model.onnx").write_bytes(whole[:length])
        with pytest.raises(xpuc.XpucError, match="cut short"):
            load_onnx(Path("model.onnx"))


# Sizes

DECODER = """
g (int64[batch, length] ids, float[batch, "past_length + length"] mask, float[batch, 2, past_length, 4] k,
   float[batch, 2, past_length, 4] v)
=> (float[?, ?] y, float[?, ?, ?, ?] keys)
<int64[2] rows = {-1, 8}, int64[2] heads = {2, 4}, int64[2] middle = {1, 2}, int64[1] rest = {-1}> {
    tokens = Reshape(ids, rest)
    embedded = Gather(table, tokens)
    batch = Shape<end = 1>(mask)
    length = Shape<start = 1>(ids)
    leading = Concat<axis = 0>(batch, length)
    texts = Concat<axis = 0>(leading, rest)
    both = Reshape(embedded, texts)
    x, unused = Split<axis = 2, num_outputs = 2>(both)
    apart = Concat<axis = 0>(leading, heads)
    split = Reshape(x, apart)
    q = Transpose<perm = [0, 2, 1, 3]>(split)
    keys = Concat<axis = 2>(k, q)
    values = Concat<axis = 2>(v, q)
    last = Shape<start = 2>(keys)
    merged = Concat<axis = 0>(rest, last)
    flat = Reshape(keys, merged)
    turned = Transpose<perm = [0, 2, 1]>(flat)
    first = Shape<end = 2>(keys)
    swapped = Shape<start = 1>(turned)
    whole = Concat<axis = 0>(first, swapped)
    columns = Reshape(turned, whole)
    scores = MatMul(q, columns)
    bias = Unsqueeze(mask, middle)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, values)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    y = Reshape(back, rows)
}"""


def test_a_decoder_takes_any_batch_and_steps_of_one_token(cli):
    path = saved(DECODER, table=floats(9, 16))
    cli("compile model.onnx --target cpu")
    with xpuc.load_compiled("model.xpu", "cpu") as model:
        for batch, length, past in (1, 1, 0), (1, 1, 5), (1, 3, 0), (2, 1, 1), (3, 2, 4):
            inputs = {"ids": integers(9, batch, length), "mask": floats(batch, past + length)}
            inputs |= {"k": floats(batch, 2, past, 4), "v": -floats(batch, 2, past, 4)}
            assert_same(model(**inputs), in_runtime(path, inputs))
    for size, wanted in ("length=3", 67), ("past_length_length=10", 10):
        report = json.loads(cli(f"verify model.xpu model.onnx --device cpu --json --size {size}").stdout)
        assert report["ok"] and report["calls"][0]["sizes"]["past_length_length"] == wanted


@pytest.mark.parametrize(
    ("name", "inputs", "terms"),
    [
        ("a + b", [], ("a", "b")),
        ("a+b", ["x=4", "y=n:1..9"], (4, "n")),
        ("a + c", [], ()),
        # optimum's name for the length of a mask, with any number of new tokens.
        ("a + 1", [], ()),
    ],
)
def test_an_axis_may_be_named_as_a_sum(name, inputs, terms):
    text = f'g (float["{name}"] z, float[a] x, float[b] y) => (float[?] c) {{ c = Sum(x, y, z) }}'
    source = source_for(load_onnx(saved(text)).model, parse_inputs(inputs))
    z, x, y = map(len, source.args)
    assert source.dynamic_shapes.tensors[0][0].terms == terms and (z == x + y) == bool(terms)


def test_a_quantized_image_may_have_any_size():
    text = """
    g (float[batch, 3, height, width] x) => (float[?, ?] y)
    <float scale = {0.25}, int8 zero = {3}, int64[2] rows = {-1, 4}> {
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)
        features = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(pooled, w)
        codes = QuantizeLinear(features, scale, zero)
        rounded = DequantizeLinear(codes, scale, zero)
        last = Transpose<perm = [0, 2, 3, 1]>(rounded)
        y = Reshape(last, rows)
    }"""
    sizes = (1, 3, 1, 1), (1, 3, 2, 9), (2, 3, 9, 2), (2, 3, 20, 17)
    check(saved(text, w=floats(4, 3, 3, 3)), *({"x": floats(*each)} for each in sizes))


# xpuc verify


def test_verify_compares_with_onnx_runtime(cli):
    saved(LAYER, **WEIGHTS)
    cli("compile model.onnx --target cpu --quantize int8")
    report = json.loads(cli("verify model.xpu model.onnx --device cpu --json").stdout)
    assert (report["ok"], report["reference"], len(report["calls"])) == (True, "ONNX Runtime", 3)
    assert report["quantization_error"] > 0


def test_verify_finds_a_fault_of_the_translation(cli, monkeypatch):
    saved(ADDING, w=floats(3))
    monkeypatch.setitem(RULES, "Add", Rule("Add", lambda a, b: a - b))
    cli("compile model.onnx --target cpu")
    assert "does not agree with ONNX Runtime" in cli("verify model.xpu model.onnx --device cpu", 1).stdout


def test_verify_takes_onnxs_evaluator_for_what_the_runtime_cannot_run(cli):
    saved("g (bfloat16[3] x) => (int4[3] y) { z = Abs(x) y = Cast<to = 22>(z) }")
    cli("compile model.onnx --target cpu")
    assert "agrees with ONNX's reference evaluator" in cli("verify model.xpu model.onnx --device cpu").stdout


def test_verify_suggests_sizes_if_its_own_do_not_suit(cli):
    saved("g (float[n] x) => (float[?] y) <int64[1] place = {70}> { y = Gather(x, place) }")
    cli("compile model.onnx --target cpu --input 1..100")
    assert "--size NAME=N: n" in cli("verify model.xpu model.onnx --device cpu", 1).output
    cli("verify model.xpu model.onnx --device cpu --size n=71")
