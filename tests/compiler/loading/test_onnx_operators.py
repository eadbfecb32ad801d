"""The operators and forms that ONNX's node tests lack, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import xpuc
from tests.conformance import onnx_nodes, results
from tests.helpers.onnx_files import assert_same, floats, in_runtime, integers
from xpuc.compiler.loading.onnx import load_onnx

X, IMAGE, GAIN, BIAS = floats(2, 5, 16), floats(1, 4, 7, 9), floats(16) + 1, floats(16)[::-1].copy()
ANGLES = floats(32, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
STEP, ZERO = np.array(0.02, np.float32), np.array(120, np.uint8)
PADDING = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def codes(*shape, dtype=np.uint8):
    return integers(256 if dtype == np.uint8 else 60, *shape, dtype=dtype)


def node(operator, *inputs, outputs="y", opset=21, fixed=1, **attributes):
    """The first `fixed` operands are inputs of the graph, and the others initializers."""
    return operator, inputs, outputs.split(","), opset, fixed, attributes


def microsoft(operator, *inputs, **options):
    return node(operator, *inputs, domain="com.microsoft", **options)


def grouped(new, past, lasts, packed=False, **options):
    q, k, v = floats(2, new, 64), floats(2, new, 32), floats(2, new, 32)[::-1].copy()
    qkv = (np.concatenate([q, k, v], 2), None, None) if packed else (q, k, v)
    caches = floats(2, 2, past, 16), floats(2, 2, past, 16) + 1
    lengths = np.int32(lasts), np.array(max(lasts) + 1, np.int32)
    tables = (COS, SIN) if options.get("do_rotary") else ()
    return microsoft(
        "GroupQueryAttention",
        *qkv,
        *caches,
        *lengths,
        *tables,
        num_heads=4,
        kv_num_heads=2,
        fixed=6,
        **options,
    )


CASES = {
    "bias_gelu": microsoft("BiasGelu", X, BIAS),
    "fast_gelu": microsoft("FastGelu", X, BIAS),
    "quick_gelu": microsoft("QuickGelu", X),
    "fused_matmul": microsoft("FusedMatMul", X, floats(5, 2, 16), transB=1, transBatchB=1, alpha=0.5),
    "skip_norm": microsoft("SkipLayerNormalization", X, X[:1], GAIN, BIAS, BIAS, outputs="y,,,sum"),
    "skip_rms_norm": microsoft("SkipSimplifiedLayerNormalization", X, X, GAIN, outputs="y,,,sum"),
    "rms_norm": node("SimplifiedLayerNormalization", X, GAIN, opset=14),
    "early_layer_norm": node("LayerNormalization", X, GAIN, BIAS, opset=12),
    "embedding": microsoft(
        "EmbedLayerNormalization",
        integers(9, 2, 5, dtype=np.int32),
        PADDING,
        floats(9, 16),
        floats(7, 16),
        floats(2, 16),
        GAIN,
        BIAS,
        PADDING,
        outputs="y,lengths",
    ),
    "attention_mask": microsoft("Attention", X, floats(16, 48) / 4, floats(48), PADDING, num_heads=2),
    "attention_starts": microsoft(
        "Attention",
        X,
        floats(16, 40) / 4,
        floats(40),
        np.int32([5, 4, 1, 0]),
        num_heads=2,
        qkv_hidden_sizes=[16, 16, 8],
    ),
    "attention_past": microsoft(
        "Attention",
        X,
        floats(16, 48) / 4,
        floats(48),
        None,
        floats(2, 2, 2, 3, 8),
        num_heads=2,
        unidirectional=1,
        outputs="y,present",
    ),
    "multi_head": microsoft(
        "MultiHeadAttention", X, X + 1, X * 2, floats(48), np.int32([5, 2]), floats(1, 2, 5, 5), num_heads=2
    ),
    "multi_head_past": microsoft(
        "MultiHeadAttention",
        X,
        X,
        X,
        None,
        None,
        None,
        floats(2, 2, 3, 8),
        floats(2, 2, 3, 8),
        num_heads=2,
        unidirectional=1,
        scale=0.2,
        outputs="y,k,v",
    ),
    "multi_head_one_query": microsoft("MultiHeadAttention", X[:, :1], X, X, num_heads=2, unidirectional=1),
    "grouped_prompt": grouped(5, 0, [4, 4], do_rotary=1, outputs="y,k,v"),
    "grouped_token": grouped(1, 6, [6, 3], packed=True, do_rotary=1, rotary_interleaved=1, outputs="y,k,v"),
    "grouped_window": grouped(6, 0, [5, 5], local_window_size=2, softcap=2.0, outputs="y,k,v"),
    "rotary": microsoft("RotaryEmbedding", floats(2, 5, 32), integers(32, 2, 5), COS, SIN),
    "rotary_offset": microsoft(
        "RotaryEmbedding", floats(2, 2, 5, 16), np.array([3]), COS, SIN, interleaved=1
    ),
    "four_bits": microsoft(
        "MatMulNBits", floats(2, 3, 40), codes(6, 3, 8), floats(18) / 8, K=40, N=6, block_size=16, bits=4
    ),
    "four_bits_zeros": microsoft(
        "MatMulNBits",
        floats(3, 48),
        codes(6, 3, 8),
        floats(6, 3) / 8,
        codes(6, 2),
        None,
        floats(6),
        K=48,
        N=6,
        block_size=16,
        bits=4,
    ),
    "four_bits_as_inputs": microsoft(
        "MatMulNBits",
        floats(3, 48),
        codes(6, 3, 8),
        floats(6, 3) / 8,
        codes(6, 2),
        K=48,
        N=6,
        block_size=16,
        fixed=4,
        bits=4,
    ),
    "eight_bits": microsoft(
        "MatMulNBits", floats(3, 32), codes(6, 1, 32), floats(6, 1) / 99, K=32, N=6, block_size=32, bits=8
    ),
    "quantized_table": microsoft(
        "GatherBlockQuantized", codes(9, 16), np.array([[8, -2, 0]]), floats(9, 2), block_size=16, fixed=0
    ),
    "dynamic_quantized": microsoft(
        "DynamicQuantizeMatMul", X, codes(16, 3, dtype=np.int8), floats(3) / 99, None, floats(3)
    ),
    "integers_to_float": microsoft(
        "MatMulIntegerToFloat", codes(2, 16), codes(16, 3), STEP, STEP, ZERO, ZERO
    ),
    "quantized_gemm": microsoft(
        "QGemm",
        codes(2, 16),
        STEP,
        ZERO,
        codes(3, 16),
        STEP,
        ZERO,
        np.int32([1, 999, 3]),
        STEP * 9,
        ZERO,
        transB=1,
    ),
    "quantized_add": microsoft(
        "QLinearAdd", codes(2, 9), STEP, ZERO, codes(9), STEP * 0.7, ZERO, STEP * 1.37, ZERO
    ),
    "quantized_pool": microsoft("QLinearGlobalAveragePool", codes(1, 2, 3, 3), STEP, ZERO, STEP, ZERO),
    "quantized_concat": microsoft(
        "QLinearConcat", STEP, ZERO, codes(2), STEP * 0.77, ZERO, codes(3), STEP, ZERO, axis=0, fixed=0
    ),
    "long_integer_sum": node("MatMulInteger", np.full((2, 1001), 255, np.uint8), codes(1001, 3) | 129),
    "grouped_integer_conv": node(
        "ConvInteger", codes(1, 80, 5, 5), codes(4, 40, 3, 3), ZERO, group=2, pads=[1, 0, 1, 1]
    ),
    "old_softmax": node("Softmax", X, opset=11),
    "old_clip": node("Clip", X, opset=10, min=-0.5),
    "old_split": node("Split", X, opset=11, axis=-1, split=[6, 10], outputs="a,b"),
    "old_resize": node("Resize", IMAGE, np.float32([1, 1, 1.5, 2]), opset=10, mode="linear"),
    "resize_by_sizes": node(
        "Resize",
        IMAGE,
        None,
        None,
        np.array([1, 4, 14, 5]),
        coordinate_transformation_mode="pytorch_half_pixel",
    ),
    "bilinear": node("Resize", IMAGE, None, np.float32([1, 1, 2, 3]), mode="linear"),
    "bilinear_corners": node(
        "Resize",
        IMAGE,
        None,
        None,
        np.array([1, 4, 4, 12]),
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    "repeated_pixels": node("Resize", IMAGE, None, np.float32([1, 2, 3, 2])),
    "short_frames": node("STFT", floats(2, 40, 1) / 9, np.array(5), floats(20)),
    "long_frames": node("STFT", floats(2, 100, 1) / 9, np.array(7), floats(80)),
    "resize_by_odd_scale": node(
        "Resize", floats(1, 1, 10, 10), None, np.float32([1, 1, 0.7, 1.3]), mode="linear"
    ),
    "backward_slice": node(
        "Slice", X, np.array([-1, -99]), np.array([-(2**63), -99]), np.array([2, 1]), np.array([-3, -1])
    ),
    "same_conv": node("Conv", IMAGE, floats(2, 4, 2, 4), auto_pad="SAME_LOWER", strides=[2, 3]),
    "uneven_transposed_conv": node(
        "ConvTranspose",
        IMAGE,
        floats(4, 2, 3, 3),
        floats(2),
        strides=[2, 2],
        pads=[0, 1, 1, 2],
        output_padding=[1, 0],
    ),
    "overhanging_average": node(
        "AveragePool",
        IMAGE,
        kernel_shape=[4, 3],
        strides=[3, 3],
        pads=[1, 0, 0, 1],
        ceil_mode=1,
        count_include_pad=1,
    ),
    "uneven_max_pool": node(
        "MaxPool",
        IMAGE,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[2, 0, 1, 1],
        ceil_mode=1,
        outputs="y,places",
    ),
    "adaptive_regions": node(
        "RoiAlign",
        IMAGE,
        np.float32([[0, 0, 8, 6], [2, 1, 3, 2], [-3, 4, 12, 9]]),
        np.zeros(3, np.int64),
        output_height=2,
        output_width=3,
        fixed=2,
    ),
    "gru": node(
        "GRU",
        X,
        floats(1, 9, 16),
        floats(1, 9, 3),
        floats(1, 18),
        np.int32([2, 1, 0, 2, 1]),
        hidden_size=3,
        direction="reverse",
        linear_before_reset=1,
        outputs="y,h",
    ),
    "odd_lstm": node(
        "LSTM",
        X,
        floats(1, 12, 16),
        floats(1, 12, 3),
        hidden_size=3,
        input_forget=1,
        clip=0.7,
        activations=["HardSigmoid", "Tanh", "Softsign"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
        outputs="y,h,c",
    ),
}


def prepared(name):
    operator, operands, outputs, opset, fixed, attributes = CASES[name]
    names = ["" if each is None else f"x{place}" for place, each in enumerate(operands)]
    arrays = {key: np.asarray(each) for key, each in zip(names, operands, strict=True) if key}
    inputs = {key: each for key, each in arrays.items() if key in names[:fixed]}
    make = onnx.helper
    graph = make.make_graph(
        [make.make_node(operator, names, outputs, **attributes)],
        name,
        [
            make.make_tensor_value_info(n, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [onnx.ValueInfoProto(name=each) for each in outputs if each],
        [onnx.numpy_helper.from_array(each, key) for key, each in arrays.items() if key not in inputs],
    )
    opsets = [make.make_opsetid("", opset), make.make_opsetid("com.microsoft", 1)]
    onnx.save(make.make_model(graph, opset_imports=opsets, ir_version=10), path := Path(f"{name}.onnx"))
    return path, inputs


@pytest.mark.parametrize("name", CASES)
def test_the_translation_matches_onnx_runtime(name):
    path, inputs = prepared(name)
    with torch.no_grad():
        found = load_onnx(path).model(*map(torch.from_numpy, inputs.values()))
    assert_same({key: each.detach() for key, each in found.items()}, in_runtime(path, inputs))


@pytest.mark.sweep(every=7)
@pytest.mark.parametrize("name", CASES)
def test_the_artifact_matches_onnx_runtime(name):
    path, inputs = prepared(name)
    with xpuc.load_compiled(xpuc.compile(path, targets=["cpu"]), device="cpu") as model:
        assert_same(model(**inputs), in_runtime(path, inputs))


@pytest.fixture(scope="module")
def node_tests():
    return onnx_nodes.cases()


@pytest.mark.slow
def test_no_node_test_is_translated_wrongly(node_tests):
    found = onnx_nodes.run_cases(node_tests, "eager")
    assert {name: each.reason for name, each in found.items() if each.outcome.is_fault} == {}


def test_nine_in_ten_node_tests_are_recorded_to_pass():
    outcomes = [each.outcome for each in results.recorded(onnx_nodes.SWEEP).values()]
    assert outcomes.count(results.Outcome.PASS) >= 0.9 * len(outcomes) > 0
    assert not any(each.is_fault for each in outcomes)
