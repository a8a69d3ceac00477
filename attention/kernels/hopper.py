"""Launches `cuda/attend.cu`, the attention loop on Hopper."""

import ctypes
import functools
from pathlib import Path

import torch
from torch import Tensor

from ...engine.device import Device
from ...engine.kernels.nvrtc import Kernel
from .. import sol
from .operands import Form, Operands

SOURCE = Path(__file__).with_name("cuda") / "attend.cu"
THREADS = 384
SHARED_BYTES = 227 * 1024


class _Problem(ctypes.Structure):
    _fields_ = (("tensors", ctypes.c_void_p * 16), ("sizes", ctypes.c_int * 4), ("scale", ctypes.c_float))


def form(device: Device) -> Form:
    return Form(torch.float8_e4m3fn, torch.float8_e4m3fn, swizzled=True, in_twos=True)


def options(size: int, dtype: torch.dtype) -> tuple[str, ...]:
    return "-arch=sm_90a", f"-DSIZE={size}", f"-DOutput={str(dtype).removeprefix('torch.')}"


@functools.cache
def _edge_bias(last_rows: int, where: torch.device) -> Tensor:
    live = torch.arange(sol.BLOCK) < torch.tensor([[sol.BLOCK], [last_rows], [0]])
    return torch.where(live, 0.0, -torch.inf).to(where, torch.float16)


def forward(out: Tensor, operands: Operands, device: Device) -> None:
    """Fill `out` [batch, rows, heads, size]."""
    batch, rows, heads, size = out.shape
    tensors = (
        *operands.queries,
        *operands.exact,
        *(operands.tail or [None] * 3),
        *(operands.routes or [None] * 4),
        _edge_bias(rows % sol.BLOCK, out.device),
        operands.tops,
        out,
        out.new_zeros(1, dtype=torch.int32),
    )
    addresses = tuple(None if x is None else x.data_ptr() for x in tensors)
    problem = _Problem(addresses, (rows, batch * heads, heads, operands.prefix_blocks), sol.log2_scale(size))
    kernel = Kernel(SOURCE, "attend_hopper", options(size, out.dtype), SHARED_BYTES, out.device)
    kernel(device.processors, THREADS, problem)
