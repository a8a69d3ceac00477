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
    "fp8-convrot": {"format": "float8_e4m3fn", "convrot": True, "convrot_groupsize": 64},
    "mxfp8-convrot": {"format": "mxfp8", "convrot": True, "convrot_groupsize": 16},
    "nvfp4-convrot-awq": {"format": "nvfp4", "convrot": True, "convrot_groupsize": 64},
    "int4": {"format": "convrot_w4a4", "convrot_groupsize": 64, "linear_dtype": "int8"},
    "w4a8": {"format": "asym_w4a8_int8", "convrot_groupsize": 64},
    "w6a8": {"format": "w6a8_int8", "convrot_groupsize": 16, "group_size": 32},
}
ENCODINGS = [*COMFY, "nf4", "fp4", "quanto-int8"]


def as_bytes(marker):
    return torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)


def quantised(layer, weight, encoding, **marked):
    """Return a layer's tensors in a file, and the weight that they stand for."""
    if encoding in COMFY:
        marker = COMFY[encoding] | marked
        tensors, decoded = _by_comfy_kitchen(weight, encoding, marker)
        tensors["comfy_quant"] = as_bytes(marker)
    elif encoding == "quanto-int8":
        scale = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
        tensors = {"weight._data": (weight / scale).round().clamp(-127, 127).to(torch.int8), "weight._scale": scale}
        tensors |= {"input_scale": torch.ones(()), "output_scale": torch.ones(())}
        decoded = tensors["weight._data"] * scale.float()
    else:
        tensors, decoded = _by_bitsandbytes(weight, encoding)
    return {f"{layer}.{name}": tensor.contiguous() for name, tensor in tensors.items()}, decoded


def _by_comfy_kitchen(weight, encoding, marker):
    eager = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    if "-convrot" in encoding:
        group, input_scales = marker["convrot_groupsize"], _input_scales(weight, encoding)
        rotated = eager.rotate_int8_convrot_weight(weight / input_scales, group)
        tensors, decoded = _by_comfy_kitchen(rotated, encoding.partition("-")[0], marker)
        tensors |= {"pre_quant_scale": input_scales} if input_scales.ndim else {}
        return tensors, eager.rotate_int8_convrot_weight(decoded, group) * input_scales
    if encoding == "int4":
        from comfy_kitchen.backends.eager import convrot_w4a4

        codes, scale = convrot_w4a4.quantize_convrot_w4a4_weight(weight, marker["convrot_groupsize"])
        decoded = convrot_w4a4.dequantize_convrot_w4a4_weight(codes, scale, marker["convrot_groupsize"])
        return {"weight": codes, "weight_scale": scale}, decoded
    if encoding.endswith("a8"):
        return grouped(weight, marker, bits=int(encoding[1]))
    if encoding.startswith("fp8"):
        dtype = getattr(torch, marker["format"])
        scale = weight.abs().max() / torch.finfo(dtype).max
        values = eager.quantize_per_tensor_fp8(weight, scale, dtype)
        tensors = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
        return tensors, eager.dequantize_per_tensor_fp8(values, scale, torch.float32)
    if encoding == "int8-g1":
        values, scale = eager.quantize_int8_tensorwise(weight)
        return {"weight": values, "weight_scale": scale}, eager.dequantize_int8_simple(values, scale)
    if encoding.startswith("int8"):
        group = (marker | marker.get("params", {}))["convrot_groupsize"]
        values, scale = eager.quantize_int8_convrot_weight(weight, group)
        return {"weight": values, "weight_scale": scale}, eager.dequantize_int8_convrot_weight(values, scale, group)
    if encoding == "mxfp8":
        values, scale = eager.quantize_mxfp8(weight)
        return {"weight": values, "weight_scale": scale}, eager.dequantize_mxfp8(values, scale, torch.float32)
    input_scales = _input_scales(weight, encoding)
    overall = (weight / input_scales).abs().max() / (448 * 6)
    codes, scale = eager.quantize_nvfp4(weight / input_scales, overall)
    tensors = {"weight": codes, "weight_scale": scale, "weight_scale_2": overall}
    tensors |= {"pre_quant_scale": input_scales} if input_scales.ndim else {}
    return tensors, eager.dequantize_nvfp4(codes, overall, scale, torch.float32) * input_scales


def grouped(weight, marker, **options):
    from comfy_kitchen.backends.eager import w4a8_int8

    sizes = {"group_size": marker.get("group_size", 16), "convrot_groupsize": marker["convrot_groupsize"]}
    names = "weight", "weight_s_rel", "weight_s_channel", "weight_correction", "weight_codebook"
    *parts, correction, codebook = stored = w4a8_int8.quantize_w4a8_int8_weight(weight, **sizes, **options)
    decoded = w4a8_int8.dequantize_w4a8_int8_weight(*parts, codebook, correction, **sizes, output_dtype=torch.float32)
    return {name: tensor for name, tensor in zip(names, stored, strict=True) if tensor is not None}, decoded


def _input_scales(weight, encoding):
    return (0.5 + torch.rand(weight.shape[1])).bfloat16() if encoding.endswith("-awq") else torch.tensor(1.0)


def _by_bitsandbytes(weight, encoding):
    functional = pytest.importorskip("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(weight, quant_type=encoding, compress_statistics=encoding == "nf4")
    tensors = {f"weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    return {"weight": codes, **tensors}, _decoded_4bit(functional, codes, state)


def _decoded_4bit(functional, codes, state):
    """Decode as one row, because bitsandbytes' AVX-512 decoder takes the wrong scales where a block spans rows."""
    shape, state.shape = state.shape, torch.Size([1, state.shape.numel()])
    return functional.dequantize_4bit(codes, state).view(shape)


def write_gguf(path, tensors, fields=()):
    """`tensors` holds arrays, or pairs of an array of bytes and its ggml type."""
    import gguf

    writer = gguf.GGUFWriter(path, "minimax_h3")
    for name, value in dict(fields).items():
        writer.add_array(name, value)
    for key, tensor in tensors.items():
        data, ggml_type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(key, data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
