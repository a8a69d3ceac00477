"""Weights in a format that no GEMM takes. They stay packed on the device, and are decoded there for each use."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .formats import Operand, dequantize


@dataclass(frozen=True)
class Packed:
    tensors: tuple[Tensor, ...]
    shape: tuple[int, ...]
    decoder: Callable[..., Tensor]  # (dtype, *tensors) to the values in row-major order; it holds no tensor itself

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.decoder(dtype, *self.tensors).view(self.shape)


Held = Tensor | Operand | Packed  # a weight as its file holds it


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
    )


def derived(weights: Sequence[Held], shape: tuple[int, ...], finish: Callable[..., Tensor]) -> Packed:
    """`finish` of the decoded weights, worked out at each use."""
    parts = [as_packed(weight) for weight in weights]
    recipes = [(len(part.tensors), part.shape, part.decoder) for part in parts]

    def decoder(dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        return finish(*(decode(dtype, *itertools.islice(remaining, n)).view(size) for n, size, decode in recipes))

    return Packed(tuple(tensor for part in parts for tensor in part.tensors), shape, decoder)


def bit_fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Unpack fields of `bits` bits: within each `run` bytes, the lowest field of every byte, then the next."""
    shifts = constant(tuple(range(0, 8, bits)), torch.uint8, data.device)
    return (data.unflatten(1, (-1, 1, run)) >> shifts[:, None]).bitwise_and_(2**bits - 1).flatten(1)


def look_up_nibbles(codes: Tensor, levels: Tensor) -> Tensor:
    """[n, m] bytes as [n, 2m] of the 16 fp32 `levels`, high nibble first. Both of a byte's move as one 64-bit word."""
    pairs = torch.stack(torch.meshgrid(levels, levels, indexing="ij"), 2).view(torch.int64).flatten()
    return pairs.index_select(0, codes.flatten().int()).view(torch.float32).view(len(codes), -1)


@functools.cache
def constant(values: tuple[float, ...], dtype: torch.dtype, where: torch.device) -> Tensor:
    """Kept, because copying even a few numbers from the host makes it wait for the GPU."""
    return torch.tensor(values, dtype=dtype, device=where)
