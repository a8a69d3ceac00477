"""The kernels of `../causal_conv.py`. Every size is an argument, so each is compiled once for the whole network.

The convolution is an implicit GEMM. torch's own would round its output to fp16, multiply the zeros before the first
frame, and leave the bias, the residual and the norm's sums to further passes over memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....engine.kernels.casts import dot, narrow
from ....engine.kernels.launch import launch
from ....engine.runtime.device import Device

MULTIPLE = 16  # of channels, so that whole vectors are loaded
AFFINE_PARTS, AFFINE_CHANNELS = 64, 8  # of the sums, that `_affine` loads at once
PAD_CELLS, PAD_CHANNELS = 16, 128  # that one program of `_pad` takes


class Tiling(NamedTuple):
    """The part of one frame that a program of the convolution computes, and how the program is launched."""

    channels: int
    cells: int
    depth: int  # of the sum, in each step of the loop
    warps: int
    stages: int


# Cells are the product's columns: Hopper's MMA is fastest with 256 of those, and the largest layers have 128 channels.
HOPPER = Tiling(128, 256, 64, warps=8, stages=3)
NVIDIA = Tiling(128, 128, 32, warps=4, stages=4)
AMD = Tiling(64, 128, 32, warps=8, stages=2)


def tiling_for(device: Device) -> Tiling:
    return AMD if device.is_amd else HOPPER if device.capability == 90 else NVIDIA


@triton.jit(do_not_specialize=["parts", "width", "members", "cells"])
def _affine(
    sums: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    parts: int,
    width: int,
    members: int,
    cells: int,
    eps: float,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One frame's scale and shift, for a group of so many `members`. fp32 would lose a variance beside a large mean."""
    frame, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * members
    total, squares = tl.zeros((PARTS, CHANNELS), tl.float64), tl.zeros((PARTS, CHANNELS), tl.float64)
    for start in range(0, members, CHANNELS):
        for top in range(0, parts, PARTS):
            part, member = top + tl.arange(0, PARTS)[:, None], start + tl.arange(0, CHANNELS)[None, :]
            own = sums + (frame * parts + part) * 2 * width + first + member
            inside = (part < parts) & (member < members)
            total += tl.load(own, inside, 0.0).to(tl.float64)
            squares += tl.load(own + width, inside, 0.0).to(tl.float64)
    count = tl.cast(members, tl.float64) * cells
    mean = tl.sum(total) / count
    variance = (tl.sum(squares) / count - mean * mean).to(tl.float32)
    unit = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
    for start in range(0, members, CHANNELS):
        channel = first + start + tl.arange(0, CHANNELS)
        in_group = channel < first + members
        factor = unit * tl.load(gain + channel, in_group)
        tl.store(scale + frame * width + channel, factor, in_group)
        offset = tl.load(bias + channel, in_group) - mean.to(tl.float32) * factor
        tl.store(shift + frame * width + channel, offset, in_group)


@triton.jit
def _mirrored(place: tl.tensor, length: tl.tensor) -> tl.tensor:
    return length - 1 - tl.abs(length - 1 - tl.abs(place))


@triton.jit(do_not_specialize=["height", "across", "before", "added", "normed"])
def _pad(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    width: int,
    height: int,
    across: int,
    before: int,
    added: int,
    normed: int,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    cell, frame = tl.program_id(0) * CELLS + tl.arange(0, CELLS), tl.program_id(2).to(tl.int64)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    line, cells = across + added, (height + added) * (across + added)
    source = _mirrored(cell // line - before, height) * across + _mirrored(cell % line - before, across)
    inside = (cell < cells)[:, None] & (channel < width)

    z = tl.load(x + frame * height * across * width + (source[:, None] * width + channel), inside, 0.0)
    place, is_read = frame * width + channel, (channel < width) & (normed != 0)
    unit = z * tl.load(scale + place, is_read, 0.0) + tl.load(shift + place, is_read, 0.0)
    z = tl.where(normed != 0, unit * tl.sigmoid(unit), z)
    tl.store(out + frame * cells * width + (cell[:, None] * width + channel), narrow(z, out.dtype.element_ty), inside)


@triton.jit
def _halves(x: tl.tensor) -> tl.tensor:
    return tl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))


_SIZES = ["frames_in", "height_in", "across_in", "frames", "cells", "across", "size", "time_step", "step", "adds"]


@triton.jit(do_not_specialize=_SIZES)
def _causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    width_in: int,
    width: int,
    frames_in: int,
    height_in: int,
    across_in: int,
    frames: int,
    cells: int,
    across: int,
    size: int,
    time_step: int,
    step: int,
    adds: int,
    CHANNELS: tl.constexpr,
    CELLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Programs that read the same cells run together, and share them in L2: all the channels, then all the frames.
    bands, part, tile = tl.cdiv(width, CHANNELS), tl.program_id(1), tl.program_id(2).to(tl.int64)
    channel, frame = tl.program_id(0) % bands * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(0) // bands
    cell, depth = part * CELLS + tl.arange(0, CELLS), tl.arange(0, DEPTH)

    # The taps along one line read a `run` of consecutive values, of the input as of the weight.
    run, line = size * width_in, across_in * width_in
    earliest = frame * time_step - (size - 1)
    x += (tile * frames_in + earliest) * height_in * line
    held = tl.minimum(cell, cells - 1)
    corners = (held // across * line + held % across * width_in)[None, :] * step + depth[:, None]
    rows = tl.minimum(channel, width - 1)[:, None] * (size * size * run) + depth[None, :]
    acc = tl.zeros((CHANNELS, CELLS), tl.float32)
    skipped = tl.maximum(-earliest, 0) * size  # lines of taps that fall before the first frame
    number, start = skipped, 0  # counted, since a division would hold up the MMAs
    for _ in range((size * size - skipped) * tl.cdiv(run, DEPTH)):
        within, down = depth < run - start, number // 3 * height_in + number % 3
        taps = tl.load(weight + (number * run + start) + rows, within[None, :], 0.0)
        acc = dot(taps, tl.load(x + (down * line + start) + corners, within[:, None], 0.0), acc)
        ends = start + DEPTH >= run
        number, start = number + ends.to(tl.int32), tl.where(ends, 0, start + DEPTH)

    frame += tile * frames
    out += frame * cells * width
    acc += tl.load(bias + channel, channel < width, 0.0)[:, None]
    left, right = _halves(acc)
    first, second = _halves(left)
    third, fourth = _halves(right)
    quarters = first, second, third, fourth  # finished in turn, to stay within the registers
    total, squares = tl.zeros((CHANNELS, CELLS // 4), tl.float32), tl.zeros((CHANNELS, CELLS // 4), tl.float32)
    for k in tl.static_range(4):
        own = part * CELLS + k * (CELLS // 4) + tl.arange(0, CELLS // 4)[None, :]
        place, inside = own * width + channel[:, None], (own < cells) & (channel < width)[:, None]
        z = tl.where(inside, quarters[k], 0.0) + tl.load(out + place, inside & (adds != 0), 0.0)
        tl.store(out + place, z, inside)
        total += z
        squares += z * z
    sums += (frame * tl.num_programs(1) + part) * 2 * width + channel
    tl.store(sums, tl.sum(total, 1), channel < width)
    tl.store(sums + width, tl.sum(squares, 1), channel < width)


def affine(sums: Tensor, cells: int, gain: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    tiles, frames, parts, _, width = sums.shape
    assert sums.is_contiguous()
    scale, shift = sums.new_zeros((2, tiles, frames, width))
    sizes = parts, width, len(gain) // groups, cells
    tile = {"PARTS": AFFINE_PARTS, "CHANNELS": AFFINE_CHANNELS}
    launch(_affine, (tiles * frames, groups), sums, gain, bias, scale, shift, *sizes, eps, **tile, num_warps=4)
    return scale, shift


def padded(x: Tensor, norm: tuple[Tensor, Tensor] | None, border: tuple[int, int], dtype: torch.dtype) -> Tensor:
    (tiles, frames, height, across, width), added = x.shape, sum(border)
    scale, shift = norm or (x, x)
    assert x.is_contiguous() and scale.is_contiguous() and shift.is_contiguous() and min(height, across) > max(border)
    out = x.new_empty((tiles, frames, height + added, across + added, width), dtype=dtype)
    grid = triton.cdiv((height + added) * (across + added), PAD_CELLS), triton.cdiv(width, PAD_CHANNELS), tiles * frames
    sizes = width, height, across, border[0], added, int(norm is not None)
    launch(_pad, grid, x, scale, shift, out, *sizes, CELLS=PAD_CELLS, CHANNELS=PAD_CHANNELS, num_warps=4)
    return out


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, stride: tuple[int, int], residual: Tensor | None, *, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    """Each program writes its own sums, so a tile's result is the same on every run and in any batch."""
    (tiles, *grid_in, width_in), (width, size, *_) = x.shape, weight.shape
    frames = triton.cdiv(grid_in[0], stride[0])
    height, across = ((side - size) // stride[1] + 1 for side in grid_in[1:])
    shape, parts = (tiles, frames, height, across, width), triton.cdiv(height * across, tiling.cells)
    out = bias.new_empty(shape) if residual is None else residual
    assert x.is_contiguous() and weight.is_contiguous() and out.is_contiguous() and out.shape == shape
    assert weight.shape[1:] == (size, size, size, width_in) and size in (1, 3)
    assert width % MULTIPLE == 0 == width_in % MULTIPLE
    sums = bias.new_empty((tiles, frames, parts, 2, width))
    launch(
        _causal_conv,
        (frames * triton.cdiv(width, tiling.channels), parts, tiles),
        *(x, weight, bias, out, sums, width_in, width, *grid_in),
        *(frames, height * across, across, size, *stride, int(residual is not None)),
        CHANNELS=tiling.channels,
        CELLS=tiling.cells,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out, sums
