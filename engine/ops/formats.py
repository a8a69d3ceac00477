"""The number formats of a linear's operands, rounding to and from them, and packed weights that no GEMM takes."""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_MAX = 448.0
INT8_MAX = 127.0
FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of E2M1's codes 0 to 7; adding 8 makes one negative
FP4_MAX = FP4_SIZES[-1]
FP8_LEAST = 2.0**-9
MX_GROUP = 32
NVFP4_GROUP = 16
SCALE_TILE = 4 * MX_GROUP  # columns of an MXFP8 operand whose exponents lie in one swizzled tile
SLICE = 1 << 25  # values decoded at once, which bounds the fp32 temporaries
TINY = 1e-30  # stands in for the magnitude of an all-zero row, so that nothing divides by zero


class Format(enum.Enum):
    """How a GEMM's operand is stored: its values' type, and the scales that come with them."""

    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"  # E4M3, one fp32 scale a row
    INT8 = "int8"  # rotated by `rotate`, one fp32 scale a row
    MXFP8 = "mxfp8"  # E4M3, one E8M0 exponent per 32 columns, swizzled
    NVFP4 = "nvfp4"  # E2M1, two to a byte, with one E4M3 scale per 16 columns, swizzled, and one fp32 scale a row

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self]

    @property
    def is_8bit(self) -> bool:
        """Whether values are rounded to 8 bits or fewer, and so come with scales."""
        return self.dtype.itemsize == 1


_DTYPES = {
    Format.FP32: torch.float32,
    Format.BF16: torch.bfloat16,
    Format.FP16: torch.float16,
    Format.FP8: torch.float8_e4m3fn,
    Format.INT8: torch.int8,
    Format.MXFP8: torch.float8_e4m3fn,
    Format.NVFP4: torch.uint8,
}


class Padded(NamedTuple):
    """MXFP8 with `spare` columns of zeros at the end of each row, where a linear puts its LoRA's activations."""

    spare: int


Target = Format | Padded  # what a linear asks of the kernel before it


def format_and_spare(into: Target) -> tuple[Format, int]:
    return (Format.MXFP8, into.spare) if isinstance(into, Padded) else (into, 0)


@dataclass(frozen=True)
class Operand:
    """Activations [tokens, K] or weights [N, K], ready for a GEMM. Whichever kernel precedes a linear makes one."""

    values: Tensor
    format: Format
    scales: Tensor | None = None
    blocks: Tensor | None = None  # NVFP4's swizzled E4M3 scales, as bytes

    @property
    def width(self) -> int:
        """K, which for NVFP4 is twice the bytes of a row."""
        return self.values.shape[1] * (2 if self.format is Format.NVFP4 else 1)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The values and whichever scales the format has, in the order of the fields."""
        return tuple(x for x in (self.values, self.scales, self.blocks) if x is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Operand":
        """A copy with `change` applied to each of its tensors."""
        values, *scales = map(change, self.tensors)
        return Operand(values, self.format, *scales)


@dataclass(frozen=True)
class Packed:
    """A quantised weight in a form that no GEMM takes, so it is decoded at each use."""

    tensors: tuple[Tensor, ...]
    shape: tuple[int, ...]
    decoder: Callable[..., Tensor]  # (dtype, *tensors) to the values in row-major order; it holds no tensor itself
    by_rows: bool = False  # each tensor holds the rows one after another, and nothing else

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.decoder(dtype, *self.tensors).view(self.shape)

    def decode_rows(self, numbers: Sequence[int]) -> Tensor:
        """Some rows of a matrix, in fp32."""
        if not (self.by_rows and numbers):
            return self.decode()[list(numbers)]
        rows = (x.unflatten(0, (self.shape[0], -1))[list(numbers)].flatten(0, 1) for x in self.tensors)
        return self.decoder(torch.float32, *rows).view(len(numbers), -1)


Held = Tensor | Operand | Packed  # a weight as its file holds it


def quantize(x: Tensor, into: Target) -> Operand:
    """Round a matrix to a format. This is the torch reference of the kernels' rounding."""
    if isinstance(into, Padded):
        return widened(quantize(x, Format.MXFP8), into.spare)
    if not into.is_8bit:
        return Operand(x.to(into.dtype), into)
    x = x.float()
    if into is Format.NVFP4:
        return _quantize_nvfp4(x)
    if into is Format.MXFP8:
        groups = x.unflatten(1, (-1, MX_GROUP))
        exponents = _ceil_exponent(groups.abs().amax(2).clamp_min(TINY))
        values = (groups / _power_of_two(exponents)[..., None]).flatten(1)
        return Operand(values.to(into.dtype), into, swizzle(exponents))
    limit = INT8_MAX if into is Format.INT8 else FP8_MAX
    x = rotate(x) if into is Format.INT8 else x
    scales = x.abs().amax(1).clamp_min(TINY) / limit
    values = (x / scales[:, None]).clamp(-limit, limit)
    return Operand((values.round() if into is Format.INT8 else values).to(into.dtype), into, scales)


def dequantize(x: Operand, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix that an operand stands for, with its scales applied and its rotation undone."""
    if x.scales is None:
        return x.values.to(dtype)
    if x.format is Format.NVFP4:
        return in_slices(_decode_nvfp4, x.width, dtype, x.values, _blocks(x), x.scales)
    if x.format is Format.MXFP8:
        groups = x.values.to(dtype).unflatten(1, (-1, MX_GROUP))
        return groups.mul_(_power_of_two(_exponents(x)).to(dtype)[..., None]).flatten(1)
    return decode_rows(dtype, x.values, x.scales, rotation_group(x.values.shape[1]) if x.format is Format.INT8 else 1)


def stored_bytes(format: Format, rows: int, width: int) -> int:
    """The size of an operand with its scales, apart from their padding."""
    count = rows * width
    if format is Format.NVFP4:
        return count // 2 + count // NVFP4_GROUP + 4 * rows
    scales = count // MX_GROUP if format is Format.MXFP8 else 4 * rows if format.is_8bit else 0
    return count * format.dtype.itemsize + scales


def decode_rows(dtype: torch.dtype, values: Tensor, scales: Tensor, group: int) -> Tensor:
    """Decode values that have one scale a row, and were rotated in groups of `group` columns."""

    def decode(values: Tensor, scales: Tensor) -> Tensor:
        scaled = values.float().mul_(scales[:, None])
        return rotate(scaled, group) if group > 1 else scaled

    return in_slices(decode, values.shape[1], dtype, values, scales)


def in_slices(decode: Callable[..., Tensor], width: int, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
    """Apply `decode`, which turns each row of the tensors into `width` values, to a slice of rows at a time."""
    out = torch.empty(len(tensors[0]), width, dtype=dtype, device=tensors[0].device)
    rows = max(1, SLICE // width)
    for start in range(0, len(out), rows):
        out[start : start + rows] = decode(*(tensor[start : start + rows] for tensor in tensors)).flatten(1)
    return out


def combine_rows(parts: list[Operand], combine: Callable[..., Tensor]) -> Operand:
    """Join or reorder the rows of operands, exactly. `combine` takes one tensor for each part."""
    format = parts[0].format
    if parts[0].scales is None:
        return Operand(combine(*(part.values for part in parts)), format)
    values = combine(*(part.values.view(torch.uint8) for part in parts)).view(format.dtype)
    if format is Format.MXFP8:
        return Operand(values, format, swizzle(combine(*map(_exponents, parts))))
    blocks = swizzle(combine(*map(_blocks, parts))) if format is Format.NVFP4 else None
    return Operand(values, format, combine(*(part.scales for part in parts)), blocks)


def stack_rows(parts: list[Operand]) -> Operand:
    return parts[0] if len(parts) == 1 else combine_rows(parts, lambda *tensors: torch.cat(tensors))


def widened(x: Operand, spare: int) -> Operand:
    """A copy of an MXFP8 operand with more columns, which are zero."""
    values = F.pad(x.values.view(torch.uint8), (0, spare)).view(x.values.dtype)
    return Operand(values, x.format, swizzle(F.pad(_exponents(x), (0, spare // MX_GROUP))))


def fill_spare(x: Operand, more: Operand) -> None:
    """Overwrite the last columns of an MXFP8 operand. Both widths are multiples of `SCALE_TILE`."""
    assert x.scales is not None and more.scales is not None
    x.values[:, -more.width :] = more.values
    exponents, last = (scales.view(len(scales) // 128, -1) for scales in (x.scales, more.scales))  # tile after tile
    exponents[:, -last.shape[1] :] = last


def fold_exponents(x: Operand) -> Operand:
    """Turn MXFP8 into row-scaled FP8, for GPUs with no block-scaled GEMM.

    Each row keeps its largest exponent and the other groups are shifted down to it. A shift is exact until it passes
    E4M3's smallest normal number, so this is no second rounding, as requantising to max/448 would be.
    """
    scales = _power_of_two(_exponents(x).amax(1).clamp_min(1))  # other writers give a row of zeros the byte 0
    return Operand((dequantize(x) / scales[:, None]).to(x.values.dtype), Format.FP8, scales)


def rotation_group(width: int) -> int:
    """How many columns `rotate` mixes: the largest power of 4, up to 256, that divides the width."""
    return next(group for group in (256, 64, 16, 4, 1) if width % group == 0)


def rotate(x: Tensor, group: int | None = None) -> Tensor:
    """Spread outliers with a regular Hadamard matrix over each group of columns. It is its own inverse."""
    group = group or rotation_group(x.shape[1])
    return (x.unflatten(1, (-1, group)) @ _regular_hadamard(group, x.device)).flatten(1)


def reverse_groups(x: Tensor, group: int) -> Tensor:
    """Convert between ComfyUI's ConvRot and `rotate`: its matrix is ours with each group's columns reversed."""
    return x.unflatten(1, (-1, group)).flip(2).flatten(1)


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % 128, columns + -columns % 4


def swizzle(exponents: Tensor) -> Tensor:
    """Put scales [rows, groups] in the order that Blackwell reads: tiles of 128 x 4, each stored as [32][4][4]."""
    rows, columns = swizzled_shape(*exponents.shape)
    padded = F.pad(exponents, (0, columns - exponents.shape[1], 0, rows - exponents.shape[0]))
    return padded.view(rows // 128, 4, 32, columns // 4, 4).transpose(1, 3).reshape(rows, columns)


def unswizzle(swizzled: Tensor) -> Tensor:
    """The inverse of `swizzle`, padding included."""
    rows, columns = swizzled.shape
    return swizzled.view(rows // 128, columns // 4, 32, 4, 4).transpose(1, 3).reshape(rows, columns)


def as_packed(weight: Held) -> Packed:
    if isinstance(weight, Packed):
        return weight
    if isinstance(weight, Tensor):
        return Packed((weight,), weight.shape, lambda dtype, values: values.to(dtype))
    format = weight.format
    return Packed(
        weight.tensors,
        (len(weight.values), weight.width),
        lambda dtype, values, *scales: dequantize(Operand(values, format, *scales), dtype),
        by_rows=format in (Format.INT8, Format.FP8),
    )


def derived(weights: Sequence[Held], shape: tuple[int, ...], finish: Callable[..., Tensor]) -> Packed:
    """A weight that is computed at each use, by decoding `weights` and passing them to `finish`."""
    parts = [as_packed(weight) for weight in weights]
    decoders = [(len(part.tensors), part.shape, part.decoder) for part in parts]

    def decoder(dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        return finish(
            *(decode(dtype, *itertools.islice(remaining, count)).view(size) for count, size, decode in decoders)
        )

    return Packed(tuple(tensor for part in parts for tensor in part.tensors), shape, decoder)


def bit_fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Unpack fields of `bits` bits: within each `run` bytes, the lowest field of every byte, then the next."""
    shifts = constant(tuple(range(0, 8, bits)), torch.uint8, data.device)
    return (data.unflatten(1, (-1, 1, run)) >> shifts[:, None]).bitwise_and_(2**bits - 1).flatten(1)


def look_up_nibbles(codes: Tensor, levels: Tensor) -> Tensor:
    """Decode bytes [n, m] to [n, 2m] of the 16 fp32 `levels`, high nibble first. Each pair moves as one 64-bit word."""
    pairs = torch.stack(torch.meshgrid(levels, levels, indexing="ij"), 2).view(torch.int64).flatten()
    return pairs.index_select(0, codes.flatten().int()).view(torch.float32).view(len(codes), -1)


@functools.cache
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small tensor that is kept, because copying even a few numbers from the host makes it wait for the GPU."""
    return torch.tensor(values, dtype=dtype, device=device)


def _exponents(x: Operand) -> Tensor:
    """The E8M0 exponents [rows, groups] of an MXFP8 operand, unswizzled."""
    assert x.scales is not None
    return unswizzle(x.scales)[: x.values.shape[0], : x.values.shape[1] // MX_GROUP]


def _blocks(x: Operand) -> Tensor:
    """The E4M3 scales [rows, groups] of an NVFP4 operand, unswizzled."""
    assert x.blocks is not None
    return unswizzle(x.blocks)[: len(x.values), : x.width // NVFP4_GROUP]


def _quantize_nvfp4(x: Tensor) -> Operand:
    """Round to NVFP4, with an outer scale for each row.

    It usually has one for each tensor. Under that, a row in the millions would round all others to zero.

    The first value of a pair takes the high nibble, as in ComfyUI's files. Tensor cores read the low one first, which
    gives the same sum, since both operands are swapped alike and a pair shares its scale.
    """
    groups = x.unflatten(1, (-1, NVFP4_GROUP))
    maxima = groups.abs().amax(2).clamp_min(TINY)
    scales = maxima.amax(1) * (1 / (FP4_MAX * FP8_MAX))
    blocks = (maxima / (scales[:, None] * FP4_MAX)).clamp(FP8_LEAST, FP8_MAX).to(torch.float8_e4m3fn)
    sizes = (groups * (blocks.float() * scales[:, None]).reciprocal()[..., None]).abs_().flatten(1)
    codes = (x < 0).to(torch.uint8) << 3
    for code, (below, above) in enumerate(itertools.pairwise(FP4_SIZES)):
        codes += sizes >= (below + above) / 2 if code % 2 else sizes > (below + above) / 2  # ties go to even codes
    return Operand(codes[:, ::2] << 4 | codes[:, 1::2], Format.NVFP4, scales, swizzle(blocks.view(torch.uint8)))


def _decode_nvfp4(codes: Tensor, blocks: Tensor, scales: Tensor) -> Tensor:
    levels = _fp4_pairs(codes.device).index_select(0, codes.flatten().int()).view(torch.float32)
    steps = blocks.view(torch.float8_e4m3fn).float() * scales[:, None]
    return levels.view(*steps.shape, NVFP4_GROUP).mul_(steps[..., None])


@functools.cache
def _fp4_pairs(device: torch.device) -> Tensor:
    """Each byte's two fp32 values as one 64-bit word, so that one look-up moves both."""
    levels = torch.tensor([*FP4_SIZES, *(-size for size in FP4_SIZES)], dtype=torch.float32, device=device)
    return torch.cartesian_prod(levels, levels).view(torch.int64).flatten()


def _ceil_exponent(top: Tensor) -> Tensor:
    """The E8M0 byte of the first power of two at or above top / 448, so nothing clips. 448 is 1.75 x 2^8."""
    return (((top.view(torch.int32) + 0x1FFFFF) >> 23) - 8).to(torch.uint8)


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


@functools.cache
def _regular_hadamard(size: int, device: torch.device) -> Tensor:
    # With the -1 on the diagonal, a kernel needs only sums: y = sum(x) / 2 - x along each base-4 digit.
    if size == 1:
        return torch.ones(1, 1, device=device)
    return torch.kron(_regular_hadamard(size // 4, device), 0.5 - torch.eye(4, device=device))
