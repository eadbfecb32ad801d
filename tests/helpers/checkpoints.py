"""Seeded layers of quantized checkpoints, written bit by bit as their tools do, each with its values."""

import numpy as np
import torch

E4M3 = torch.float8_e4m3fn


def in_hub_cache(folder, cache):
    """Moves its files there, and returns the snapshot. All but the first go to the shared blobs."""
    snapshot, blobs = cache / "models--a--b/snapshots/0abc", cache / "models--a--b/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
        if number:
            (cache / f"blobs/{number:02}").mkdir(parents=True)
            (blobs / str(number)).rename(cache / f"blobs/{number:02}/hash")
            (blobs / str(number)).symlink_to(f"../../blobs/{number:02}/hash")
    return snapshot


def packed(codes, bits):
    """Each row as a stream of bits in int32 words."""
    stream = np.unpackbits(codes.byte().numpy()[..., None], -1, bits, "little").reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, -1, "little")).view("i4"))


def integers(shape, bits, group, is_shuffled=False, is_symmetric=False):
    """Unsigned codes, zeros, scales, each column's group, and the weight."""
    groups = torch.arange(shape[1]) // group
    groups, shared = groups[torch.randperm(shape[1])] if is_shuffled else groups, (shape[0], groups[-1] + 1)
    codes, scales = torch.randint(2**bits, shape), ((torch.rand(shared) + 1) / 2**bits / 8).half()
    zeros = torch.full(shared, 2 ** (bits - 1)) if is_symmetric else torch.randint(2**bits, shared)
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(shape, bits=4, group_size=64, desc_act=False, sym=False, checkpoint_format="gptq", **_):
    codes, zeros, scales, groups, weight = integers(shape, bits, group_size % 999, desc_act, sym)
    less = torch.full_like(zeros.T, checkpoint_format == "gptq")
    # As GPTQModel has it: from each zero of 3 bits, and from whole words of the others.
    words = packed((zeros.T - less) % 8, 3) if bits == 3 else packed(zeros.T, bits) - packed(less, bits)
    tensors = {"qweight": packed(codes, bits).T, "qzeros": words, "scales": scales.T}
    return weight, tensors | {"g_idx": groups, "bias": torch.zeros(shape[0])}


def awq(shape, **_):
    codes, zeros, scales, _, weight = integers(shape, 4, 32)
    order = torch.arange(shape[0]).view(-1, 4, 2).mT.flatten()
    return weight, {
        "qweight": packed(codes[order].T, 4),
        "qzeros": packed(zeros[order].T, 4),
        "scales": scales.T,
    }


def compressed(shape, config_groups, format, **_):
    scheme = config_groups["group_0"]["weights"]
    bits, is_shuffled, is_symmetric = scheme["num_bits"], "actorder" in scheme, scheme.get("symmetric", True)
    codes, zeros, scales, groups, weight = integers(
        shape, bits, scheme.get("group_size", 999), is_shuffled, is_symmetric
    )
    tensors = {"weight_scale": scales} | ({"weight_g_idx": groups} if is_shuffled else {})
    if format == "pack-quantized":
        tensors |= {"weight_packed": packed(codes, bits), "weight_shape": torch.tensor(shape)}
        zeros = packed(zeros.T, bits).T
    else:
        tensors["weight"], zeros = ((each - 2 ** (bits - 1)).to(torch.int8) for each in (codes, zeros))
    return weight, tensors | ({} if is_symmetric else {"weight_zero_point": zeros})


def fp8(shape, weight_block_size=None, quant_method=None, **_):
    codes = (torch.randn(shape) * 100).clamp(-448, 448).to(E4M3)
    rows, columns = weight_block_size or ((1, 999) if quant_method == "fbgemm_fp8" else (999, 999))
    scales = (torch.rand(-(-shape[0] // rows), -(-shape[1] // columns)) + 1) / 4000
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]
    name = "weight_scale_inv" if weight_block_size else "weight_scale"
    return codes.float() * spread, {
        "weight": codes,
        name: scales.squeeze() if scales.numel() == 1 else scales,
    }


def in_groups(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
FROM_GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}
CASES = {
    "gptq": (gptq, GPTQ),
    "gptq, symmetric": (gptq, GPTQ | {"sym": True}),
    "gptq, act-order": (gptq, GPTQ | {"desc_act": True}),
    "gptq, act-order with a short group": (gptq, GPTQ | {"desc_act": True, "group_size": 128}),
    "gptq, version 2": (gptq, GPTQ | {"checkpoint_format": "gptq_v2", "bits": 2}),
    "gptq, 3 bits": (gptq, GPTQ | {"bits": 3}),
    "gptq, 3 bits from GPTQModel": (gptq, GPTQ | {"bits": 3, "sym": True} | FROM_GPTQMODEL),
    "gptq, 8 bits a row": (gptq, GPTQ | {"bits": 8, "group_size": -1}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "compressed int4": (compressed, in_groups("pack-quantized", num_bits=4, group_size=32)),
    "compressed int4, with all": (
        compressed,
        in_groups("pack-quantized", num_bits=4, group_size=64, symmetric=False, actorder="group"),
    ),
    "compressed int8, packed": (compressed, in_groups("pack-quantized", num_bits=8)),
    "compressed int8": (compressed, in_groups("int-quantized", num_bits=8, symmetric=False)),
    "compressed fp8": (fp8, in_groups("float-quantized", num_bits=8, type="float")),
    "fp8 in blocks": (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "fp8 a tensor": (fp8, {"quant_method": "fp8"}),
    "fp8 a row": (fp8, {"quant_method": "fbgemm_fp8"}),
    "fp8 without settings": (fp8, {}),
}
