"""GEMMs that libraries provide. Each computes x @ weight.T + bias from two operands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import Format, Operand, dequantize, in_slices


def plain(
    x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype, side: tuple[Operand, Operand] | None = None
) -> Tensor:
    """Decode, then multiply, and add the product of the `side` operands.

    In fp32 this is every other GEMM's reference.
    """
    rows, matrix = dequantize(x, dtype), dequantize(weight, dtype)
    if side:  # as one GEMM: cuBLAS's addmm rounds its product before adding, which loses half of a small change
        rows, matrix = (torch.cat([a, dequantize(b, dtype)], 1) for a, b in zip((rows, matrix), side, strict=True))
    return F.linear(rows, matrix, None if bias is None else bias.to(dtype))


def scaled_mm(x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Torch's GEMM for row-scaled FP8 and for MXFP8. It tells them apart by the scales' type and shape."""
    assert x.scales is not None and weight.scales is not None
    blocked = x.format is Format.MXFP8
    if blocked:
        x_scales, weight_scales = x.scales.view(torch.float8_e8m0fnu), weight.scales.view(torch.float8_e8m0fnu)
    else:
        x_scales, weight_scales = x.scales[:, None], weight.scales[None]
    # Row-wise scaling gives bf16 alone on the oldest torch we support.
    bias = None if bias is None else bias.bfloat16()
    return torch._scaled_mm(
        x.values, weight.values.T, x_scales, weight_scales, bias, out_dtype=torch.bfloat16, use_fast_accum=not blocked
    ).to(dtype)


def fp4_sums(x: Operand, weight: Operand) -> Tensor:
    """The bf16 product of two NVFP4 operands, before their row scales, which torch's GEMM has no place for."""
    assert x.blocks is not None and weight.blocks is not None
    values, matrix = (part.values.view(torch.float4_e2m1fn_x2) for part in (x, weight))
    blocks = x.blocks.view(torch.float8_e4m3fn), weight.blocks.view(torch.float8_e4m3fn)
    return torch._scaled_mm(values, matrix.T, *blocks, out_dtype=torch.bfloat16)


def rescale(
    sums: Tensor, x: Operand, weight: Operand, bias: Tensor | None, side: tuple[Operand, Operand] | None
) -> Tensor:
    """Finish `fp4_sums` in fp32: apply both row scales, then add the bias and the product of the 16-bit `side`."""
    assert x.scales is not None and weight.scales is not None
    column_scales, up = weight.scales, side and side[1].values.float().T

    def finish(sums: Tensor, scales: Tensor, down: Tensor | None = None) -> Tensor:
        y = (sums * scales[:, None]).mul_(column_scales)
        y = y if down is None or up is None else y.addmm_(down.float(), up)
        return y if bias is None else y.add_(bias)

    return in_slices(finish, sums.shape[1], sums.dtype, sums, x.scales, *([side[0].values] if side else []))


def int_mm(x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Torch's INT8 GEMM, followed by both operands' row scales."""
    assert x.scales is not None and weight.scales is not None
    rows = len(x.values)
    padded = x.values if rows > 16 else F.pad(x.values, (0, 0, 0, 32 - rows))  # cuBLAS refuses 16 rows or fewer
    y = (torch._int_mm(padded, weight.values.T)[:rows] * x.scales[:, None]).mul_(weight.scales)
    return (y if bias is None else y.add_(bias)).to(dtype)


def quack(x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype, *, swiglu: bool = False) -> Tensor:
    """The 16-bit GEMM of the optional quack-kernels. Its autotuner stays off: that takes minutes for each shape."""
    from quack.gemm_interface import gemm, gemm_gated

    if not swiglu:
        return gemm(x.values, weight.values.T, bias=bias, out_dtype=dtype, tuned=False)
    options = {"activation": "swiglu", "concat_layout": ("B", "bias"), "store_preact": False, "tuned": False}
    return gemm_gated(x.values, weight.values.T, bias=bias, postact_dtype=dtype, **options)[1]
