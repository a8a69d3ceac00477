"""Weights quantised by other people's libraries, each with what that library decodes it to."""

import json

import pytest
import torch

# name: ComfyUI's marker
COMFY = {
    "fp8": {"format": "float8_e4m3fn"},
    "fp8-e5m2": {"format": "float8_e5m2"},
    "int8": {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64},
    "int8-g16": {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 16}},
    "int8-g1": {"format": "int8_tensorwise"},
    "mxfp8": {"format": "mxfp8"},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4-awq": {"format": "nvfp4", "full_precision_matrix_mult": True},
}
SCHEMES = [*COMFY, "nf4", "fp4"]


def as_bytes(marker):
    return torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)


def quantised(layer, weight, scheme, **marked):
    """The layer's tensors in a file, and the weight that they stand for."""
    if scheme in COMFY:
        marker = COMFY[scheme] | marked
        tensors, decoded = _by_comfy_kitchen(weight, scheme, marker)
        tensors["comfy_quant"] = as_bytes(marker)
    else:
        tensors, decoded = _by_bitsandbytes(weight, scheme)
    return {f"{layer}.{name}": tensor.contiguous() for name, tensor in tensors.items()}, decoded


def _by_comfy_kitchen(weight, scheme, marker):
    eager = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    if scheme.startswith("fp8"):
        dtype = getattr(torch, marker["format"])
        scale = weight.abs().max() / torch.finfo(dtype).max
        values = eager.quantize_per_tensor_fp8(weight, scale, dtype)
        tensors = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
        return tensors, eager.dequantize_per_tensor_fp8(values, scale, torch.float32)
    if scheme == "int8-g1":
        values, scale = eager.quantize_int8_tensorwise(weight)
        return {"weight": values, "weight_scale": scale}, eager.dequantize_int8_simple(values, scale)
    if scheme.startswith("int8"):
        group = marker.get("params", marker)["convrot_groupsize"]
        values, scale = eager.quantize_int8_convrot_weight(weight, group)
        return {"weight": values, "weight_scale": scale}, eager.dequantize_int8_convrot_weight(values, scale, group)
    if scheme == "mxfp8":
        values, scale = eager.quantize_mxfp8(weight)
        return {"weight": values, "weight_scale": scale}, eager.dequantize_mxfp8(values, scale, torch.float32)
    gains = (0.5 + torch.rand(weight.shape[1])).bfloat16() if scheme == "nvfp4-awq" else torch.tensor(1.0)
    overall = (weight / gains).abs().max() / (448 * 6)
    codes, scale = eager.quantize_nvfp4(weight / gains, overall)
    tensors = {"weight": codes, "weight_scale": scale, "weight_scale_2": overall}
    tensors |= {"pre_quant_scale": gains} if gains.ndim else {}
    return tensors, eager.dequantize_nvfp4(codes, overall, scale, torch.float32) * gains


def _by_bitsandbytes(weight, scheme):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(weight, quant_type=scheme, compress_statistics=scheme == "nf4")
    tensors = {f"weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    return {"weight": codes, **tensors}, functional.dequantize_4bit(codes, state)


def write_gguf(path, tensors, fields=()):
    """`tensors` holds arrays, or pairs of an array of bytes and its ggml type."""
    import gguf

    writer = gguf.GGUFWriter(path, "minimax_h3")
    for name, value in dict(fields).items():
        writer.add_array(name, value)
    for key, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
