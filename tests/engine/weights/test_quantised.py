"""The readers against comfy-kitchen, gguf and bitsandbytes, and the scheme that each layer then takes."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine.errors import InputError
from h3gen.engine.numerics import relative_error
from h3gen.engine.ops import formats
from h3gen.engine.ops.formats import Format, Operand, as_packed
from h3gen.engine.ops.linear import Linear
from h3gen.engine.ops.precision import choose_schemes, read_weight, weight_bytes
from h3gen.engine.runtime.device import find_device
from h3gen.engine.weights.gguf_file import DECODERS
from h3gen.engine.weights.keymap import Remapped, Stored, swap_halves
from h3gen.engine.weights.loader import open_weights

from ...quantisers import COMFY, ENCODINGS, as_bytes, grouped, quantised, write_gguf

DEVICE = find_device("auto")
TORCH_DEVICE = DEVICE.torch_device


def uneven(rows=160, columns=192):
    """Make a weight whose rows and columns differ in size, so that a scale in the wrong place shows."""
    return torch.randn(rows, columns) * (0.1 + torch.rand(rows, 1)) * (0.1 + torch.rand(columns))


def posing_as(arch):
    return replace(find_device("cpu"), arch=arch, name=arch)


@pytest.fixture
def opened(tmp_path):
    def save(tensors, metadata=None):
        save_file(tensors, tmp_path / "w.safetensors", metadata)
        return open_weights(tmp_path / "w.safetensors")

    return save


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(formats, "SLICE", 5000)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_weight_reads_as_its_library_decodes_it(opened, encoding):
    tensors, expected = quantised("a", uneven(), encoding)
    weights = opened(tensors | {"a.bias": torch.ones(160)})
    assert weights.shapes == {"a.weight": (160, 192), "a.bias": (160,)}
    assert weights.encodings["a.weight"].name == encoding.removesuffix("-awq")
    assert relative_error(weights.read("a.weight", TORCH_DEVICE).cpu(), expected) < 1e-6


@pytest.mark.parametrize(
    "options",
    [{"bits": 3}, {"bits": 5}, {"codebook": False}, {"symmetric": False}, {"scale_dtype": torch.float32}],
    ids=str,
)
def test_every_variant_of_w4a8_reads_as_comfy_kitchen_decodes_it(opened, options):
    tensors, expected = grouped(uneven(), COMFY["w4a8"], **options)
    if tensors["weight_s_rel"].itemsize == 1:  # as some writers type it
        tensors["weight_s_rel"] = tensors["weight_s_rel"].view(torch.uint8)
    weights = opened({f"a.{name}": x for name, x in tensors.items()} | {"a.comfy_quant": as_bytes(COMFY["w4a8"])})
    assert relative_error(weights.read("a.weight", TORCH_DEVICE).cpu(), expected) < 1e-6


@pytest.mark.parametrize("encoding", [encoding for encoding in COMFY if "convrot" in encoding])
def test_a_rotated_float_weight_is_the_weight_that_was_quantised(opened, encoding):
    weight = uneven()
    assert (
        relative_error(opened(quantised("a", weight, encoding)[0]).read("a.weight", TORCH_DEVICE).cpu(), weight) < 0.12
    )


@pytest.mark.parametrize(
    ("encoding", "field", "value"),
    [
        ("fp8", "transposed", True),
        ("int8", "tiled", True),
        ("int8", "hadamard_seed", 7),
        ("mxfp8", "group_size", 64),
        ("mxfp8", "orig_shape", [150, 192]),
        ("nvfp4", "hi_first", False),
        ("int4", "quant_group_size", 32),
        ("int4", "convrot", False),
        ("w4a8", "mma_packed", True),
        ("w4a8", "bits", 6),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_marker_field_that_would_change_the_values_is_refused(opened, encoding, field, value, nested):
    fields = {"params": {field: value}} if nested else {field: value}
    with pytest.raises(InputError, match=f'the marker of a.weight has "{field}"'):
        opened(quantised("a", uneven(), encoding, **fields)[0])


def test_marker_fields_that_only_describe_the_weight_are_passed_over(opened):
    fields = {"orig_dtype": "torch.bfloat16", "orig_shape": [160, 192], "group_size": 16, "transposed": False}
    tensors, expected = quantised("a", uneven(), "nvfp4", **fields, convrot=False, params=None, made_by="a tool")
    assert relative_error(opened(tensors).read("a.weight", TORCH_DEVICE).cpu(), expected) < 1e-6


def test_a_field_outweighs_its_namesake_under_params_as_in_comfyui(opened):
    tensors, expected = quantised("a", uneven(), "int8")
    tensors["a.comfy_quant"] = as_bytes(COMFY["int8"] | {"params": {"convrot_groupsize": 16}})
    assert relative_error(opened(tensors).read("a.weight", TORCH_DEVICE).cpu(), expected) < 1e-6


@pytest.mark.parametrize("encoding", ["int8", "fp8-convrot"])
def test_a_rotation_that_only_the_header_states_is_undone(opened, encoding):
    tensors, expected = quantised("a", uneven(), encoding)
    header = {"_quantization_metadata": json.dumps({"layers": {"a": COMFY[encoding]}})}
    bare = {"format": COMFY[encoding]["format"]}
    weights = opened(tensors | {"a.comfy_quant": as_bytes(bare)}, header)
    assert relative_error(weights.read("a.weight", TORCH_DEVICE).cpu(), expected) < 1e-6
    with pytest.raises(InputError, match='disagree about "convrot"'):
        opened(tensors | {"a.comfy_quant": as_bytes(bare | {"convrot": False})}, header)


def test_a_header_left_from_another_format_says_nothing_of_a_layer(opened):
    tensors, expected = quantised("a", uneven(), "fp8")
    weights = opened(tensors, {"_quantization_metadata": json.dumps({"layers": {"a": COMFY["int8"]}})})
    assert relative_error(weights.read("a.weight", TORCH_DEVICE).cpu(), expected) < 1e-6


@pytest.mark.parametrize("encoding", ["fp8", "int8"])
@pytest.mark.parametrize("shape", [(1, 64), (8, 8)])
def test_scales_of_columns_or_blocks_are_not_taken_for_those_of_rows(opened, encoding, shape):
    with pytest.raises(InputError, match="not one scale for each row"):
        opened(quantised("a", uneven(64, 64), encoding)[0] | {"a.weight_scale": torch.ones(shape)})


@pytest.mark.parametrize("name", DECODERS)
def test_ggml_blocks_read_as_gguf_decodes_them(tmp_path, name):
    """Any bytes are a block. Drawing them until the scales are finite reaches every bit."""
    ggml_type = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = np.random.default_rng(0).integers(0, 256, (400, size), dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        data = blocks[np.isfinite(gguf.dequantize(blocks, ggml_type)).all(1)][:192].reshape(64, -1)
    write_gguf(
        tmp_path / "w.gguf",
        {"a.weight": (data, ggml_type), "b.weight": (data, ggml_type), "a.bias": np.arange(64, dtype=np.float16)},
        {"comfy.gguf.orig_shape.b.weight": [values * 24, 8]},
    )
    weights, expected = open_weights(tmp_path), torch.from_numpy(gguf.dequantize(data, ggml_type))
    assert torch.equal(weights.read("a.weight", TORCH_DEVICE).cpu(), expected)
    assert torch.equal(weights.read("b.weight", TORCH_DEVICE).cpu(), expected.view(-1, 8))
    assert weights.read("a.bias", TORCH_DEVICE).tolist() == list(range(64))
    assert weights.encodings["a.weight"].size == data.size


@pytest.mark.parametrize(("layer", "named"), [("model.diffusion_model.a", "a"), ("a", "diffusion_model.a")])
def test_markers_in_the_header_may_have_another_prefix(opened, layer, named):
    tensors, expected = quantised(layer, uneven(), "fp8-convrot")
    del tensors[f"{layer}.comfy_quant"]
    weights = opened(tensors, {"_quantization_metadata": json.dumps({"layers": {named: COMFY["fp8-convrot"]}})})
    assert relative_error(weights.read(f"{layer}.weight", TORCH_DEVICE).cpu(), expected) < 1e-6


@pytest.mark.parametrize(
    ("encoding", "marker"), [("int8", {"convrot": True, "convrot_groupsize": 64}), ("nvfp4", "nvfp4")]
)
def test_terse_markers(opened, encoding, marker):
    tensors, expected = quantised("a", uneven(), encoding)
    weights = opened(tensors | {"a.comfy_quant": as_bytes(marker)})
    assert relative_error(weights.read("a.weight", TORCH_DEVICE).cpu(), expected) < 1e-6


def test_older_fp8_files_have_no_marker(opened):
    values = uneven().to(torch.float8_e4m3fn)
    tensors = {"a.weight": values, "a.scale_weight": torch.tensor([3.0]), "scaled_fp8": values[0, :2].clone()}
    weights = opened(tensors | {"b.weight": values.clone(), "b.bias": values[0].clone()})
    assert weights.shapes.keys() == {"a.weight", "b.weight", "b.bias"}
    assert torch.equal(weights.read("a.weight", TORCH_DEVICE).cpu(), 3 * values.float())
    assert torch.equal(weights.read("b.weight", TORCH_DEVICE).cpu(), values.float())
    assert weights.read("b.bias", TORCH_DEVICE).dtype == torch.float32


@pytest.mark.parametrize(
    "encodings", [*((encoding, encoding) for encoding in ENCODINGS), ("int8", "nvfp4"), ("mxfp8", None)]
)
def test_joining_and_reordering_rows_keeps_the_stored_weight(opened, encodings):
    first, second = (
        quantised(name, weight, encoding) if encoding else ({f"{name}.weight": weight}, weight)
        for name, weight, encoding in zip("qk", (uneven(), 9 * uneven()), encodings, strict=True)
    )
    layout = Stored(("q.weight", "k.weight"), lambda rows: swap_halves(rows).roll(3, 0))
    weights = Remapped(opened(first[0] | second[0]), {"qk": (320, 192)}, lambda _: layout, "a test")
    stored = weights.stored("qk", TORCH_DEVICE)
    assert relative_error(as_packed(stored).decode().cpu(), layout.assemble(first[1], second[1])) < 1e-6
    assert isinstance(stored, Operand) == (
        encodings[0] == encodings[1] and encodings[0] in ("fp8", "int8", "mxfp8", "nvfp4")
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90", "sm_120", "gfx1100"])
def test_a_file_keeps_its_size_and_its_values_on_every_gpu(opened, encoding, arch):
    tensors, expected = quantised("a", uneven(512, 640), encoding)
    weights = opened(tensors)
    scheme = choose_schemes("auto", posing_as(arch), weights, ["a.weight"])["a.weight"]
    held = as_packed(read_weight(weights, "a.weight", scheme, TORCH_DEVICE))
    size = sum(tensor.untyped_storage().nbytes() for tensor in held.tensors)
    assert size == pytest.approx(sum(tensor.nbytes for tensor in tensors.values()), rel=0.02)
    assert size == pytest.approx(weight_bytes(weights, "a.weight", scheme), rel=0.02)
    assert relative_error(held.decode().cpu(), expected) < 1e-6


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_linear_adds_no_rounding_of_its_own_to_the_weight(opened, encoding):
    tensors, expected = quantised("a", uneven(), encoding)
    weights = opened(tensors)
    scheme = choose_schemes("auto", DEVICE, weights, ["a.weight"])["a.weight"]
    linear = Linear(read_weight(weights, "a.weight", scheme, TORCH_DEVICE), scheme, DEVICE)
    x = formats.quantize(torch.randn(40, 192, device=TORCH_DEVICE), scheme.inputs)
    limit = 1e-6 if scheme.outputs is Format.FP32 else 4e-3
    assert relative_error(linear(x).cpu(), formats.dequantize(x).cpu() @ expected.T) < limit


def test_a_row_of_zeros_survives_folding(opened):
    weight = uneven().index_fill(0, torch.tensor([5]), 0)
    tensors, expected = quantised("a", weight, "mxfp8")
    folded = formats.fold_exponents(opened(tensors).stored("a.weight", TORCH_DEVICE))
    assert relative_error(formats.dequantize(folded).cpu(), expected) < 1e-5


@pytest.mark.parametrize(
    ("precision", "arch", "names", "rounded_again"),
    [
        ("auto", "sm_90", "fp8 fp8-storage int8 int8-g16-storage mxfp8-folded nvfp4-storage bf16", ""),
        ("auto", "sm_120", "fp8 fp8-storage int8 int8-g16-storage mxfp8 nvfp4-storage bf16", ""),
        ("auto", "sm_86", "fp8-storage fp8-storage int8 int8-g16-storage mxfp8-storage nvfp4-storage bf16", ""),
        ("bf16", "sm_90", "fp8-storage fp8-storage int8-storage int8-g16-storage mxfp8-storage nvfp4-storage bf16", ""),
        ("fp32", "sm_90", "fp32 " * 7, ""),
        ("fp8", "sm_90", "fp8 " * 7, "cdef"),
        ("int8", "sm_86", "int8 " * 7, "abdef"),
    ],
)
def test_each_layer_has_its_own_scheme(opened, precision, arch, names, rounded_again):
    tensors = {"g.weight": uneven()}
    for layer, encoding in zip("abcdef", ["fp8", "fp8", "int8", "int8-g16", "mxfp8", "nvfp4"], strict=True):
        tensors |= quantised(layer, uneven(), encoding, full_precision_matrix_mult=layer == "b")[0]
    schemes = choose_schemes(precision, posing_as(arch), opened(tensors), [f"{layer}.weight" for layer in "abcdefg"])
    assert [scheme.name for scheme in schemes.values()] == names.split()
    assert "".join(key[0] for key, scheme in schemes.items() if "second time" in (scheme.notice or "")) == rounded_again


INT8 = {"a.weight": torch.ones(8, 64, dtype=torch.int8), "a.weight_scale": torch.ones(8, 1)}
FP8 = torch.ones(8, 64).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (INT8 | {"a.comfy_quant": as_bytes({"format": "awq_w4a16"})}, "'awq_w4a16'"),
        (INT8 | {"a.comfy_quant": as_bytes(COMFY["w4a8"]), "a.weight_s_rel": FP8.clone()}, "group_size does not fit"),
        ({"a.weight._data": INT8["a.weight"], "a.weight._scale": torch.ones(1, 64)}, "one scale for each row"),
        ({"a.weight._data._data": INT8["a.weight"], "a.weight._shift": torch.ones(8, 1)}, "quanto's INT4"),
        (INT8 | {"a.comfy_quant": as_bytes(COMFY["int8"] | {"convrot_groupsize": 32})}, "group is 32"),
        (INT8 | {"a.comfy_quant": as_bytes(COMFY["fp8"])}, "weight is I8"),
        (INT8 | {"a.comfy_quant": as_bytes(COMFY["int8"]), "a.weight_zero": torch.ones(8)}, "weight_zero"),
        (INT8 | {"a.comfy_quant": as_bytes(COMFY["int8"])[:9]}, "not as ComfyUI"),
        ({"a.weight": FP8.view(8, 8, 8), "a.weight_scale": torch.ones(())}, "belongs to no quantised matrix"),
        (INT8, "nothing to say how"),
        ({"a.weight": FP8, "a.comfy_quant": as_bytes(COMFY["fp8"])}, "no weight_scale"),
        (INT8 | {"a.SCB": torch.ones(8)}, "LLM.int8"),
        ({"a.weight": FP8, "a.comfy_quant": as_bytes(COMFY["mxfp8"])}, "no weight_scale"),
        ({"a.weight": FP8, "a.weight_scale": torch.ones(8, 2)}, r"weight_scale is F32 \[8, 2\]"),
        ({"a.weight": FP8, "a.weight_scale_inv": torch.ones(1, 1)}, "block-wise FP8"),
        ({"a._weight_qdata": FP8}, "torchao"),
        ({"a.qweight": INT8["a.weight"], "a.wscales": torch.ones(8)}, "SVDQuant"),
        ({"a.weight": INT8["a.weight"], "a.weight.quant_state.bitsandbytes__nf4": as_bytes({})}, "bitsandbytes"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name(opened, tensors, cause):
    with pytest.raises(InputError, match=rf"w\.safetensors: .*{cause}.*; use a"):
        opened(tensors)


def test_a_ggml_type_that_we_cannot_read_is_refused_by_name(tmp_path):
    write_gguf(tmp_path / "w.gguf", {"a.weight": (np.zeros((2, 50), np.uint8), gguf.GGMLQuantizationType.IQ1_S)})
    with pytest.raises(InputError, match=r"w\.gguf: a\.weight is IQ1_S; use a GGUF in Q8_0"):
        open_weights(tmp_path / "w.gguf")
