"""ggml's block formats in torch. Each decoder takes [blocks, bytes] and gives fp32 [blocks, groups, values]."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..packed import bit_fields, constant

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(data: Tensor) -> Tensor:
    return data.view(torch.float16).float()


def _centred(codes: Tensor, zero: int) -> Tensor:
    return codes.view(torch.int8) - zero


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each of a block's equal groups of codes has a scale, and perhaps an offset."""
    values = codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return values if offsets is None else values.add_(offsets[..., None])


def _q8_0(blocks: Tensor) -> Tensor:
    return _scaled(blocks[:, 2:].view(torch.int8), _half(blocks[:, :2]))


def _q4_0(blocks: Tensor) -> Tensor:
    return _scaled(_centred(bit_fields(blocks[:, 2:], 4, 16), 8), _half(blocks[:, :2]))


def _q4_1(blocks: Tensor) -> Tensor:
    return _scaled(bit_fields(blocks[:, 4:], 4, 16), *_half(blocks[:, :4]).split(1, 1))


def _five_bits(data: Tensor) -> Tensor:
    return bit_fields(data[:, 4:], 4, 16).add_(bit_fields(data[:, :4], 1, 1), alpha=16)


def _q5_0(blocks: Tensor) -> Tensor:
    return _scaled(_centred(_five_bits(blocks[:, 2:]), 16), _half(blocks[:, :2]))


def _q5_1(blocks: Tensor) -> Tensor:
    return _scaled(_five_bits(blocks[:, 4:]), *_half(blocks[:, :4]).split(1, 1))


def _q2_k(blocks: Tensor) -> Tensor:
    groups, codes, scale, floor = blocks.split([16, 64, 2, 2], 1)
    return _scaled(bit_fields(codes, 2, 32), _half(scale) * (groups & 15), -_half(floor) * (groups >> 4))


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, groups_low, groups_high, scale = blocks.split([32, 64, 8, 4, 2], 1)
    groups = bit_fields(groups_low, 4, 8).add_(bit_fields(groups_high, 2, 4), alpha=16)
    codes = bit_fields(low, 2, 32).add_(bit_fields(high, 1, 32), alpha=4)
    return _scaled(_centred(codes, 4), _half(scale) * _centred(groups, 32))


def _k_groups(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight 6-bit scales and floors. Four of each fill a byte's low bits; the others use what is left."""
    whole, nibbles = blocks[:, 4:12], bit_fields(blocks[:, 12:16], 4, 4)
    halves = (whole & 63).unflatten(1, (2, 4)), nibbles.add_(whole >> 6, alpha=16).unflatten(1, (2, 4))
    scales, floors = (torch.cat(halves, 2) * _half(blocks[:, :4])[..., None]).unbind(1)
    return scales, -floors


def _q4_k(blocks: Tensor) -> Tensor:
    return _scaled(bit_fields(blocks[:, 16:], 4, 32), *_k_groups(blocks))


def _q5_k(blocks: Tensor) -> Tensor:
    return _scaled(
        bit_fields(blocks[:, 48:], 4, 32).add_(bit_fields(blocks[:, 16:48], 1, 32), alpha=16), *_k_groups(blocks)
    )


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, groups, scale = blocks.split([128, 64, 16, 2], 1)
    codes = bit_fields(low, 4, 64).add_(bit_fields(high, 2, 32), alpha=16)
    return _scaled(_centred(codes, 32), _half(scale) * groups.view(torch.int8))


def _iq4_levels(data: Tensor) -> Tensor:
    return constant(_IQ4_LEVELS, torch.int8, data.device)[bit_fields(data, 4, 16).int()]


def _iq4_nl(blocks: Tensor) -> Tensor:
    return _scaled(_iq4_levels(blocks[:, 2:]), _half(blocks[:, :2]))


def _iq4_xs(blocks: Tensor) -> Tensor:
    scale, groups_high, groups_low, codes = blocks.split([2, 2, 4, 128], 1)
    groups = bit_fields(groups_low, 4, 1).add_(bit_fields(groups_high, 2, 1), alpha=16)
    return _scaled(_iq4_levels(codes), _half(scale) * _centred(groups, 32))


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q6_K": _q6_k,
    "Q5_K": _q5_k,
    "Q5_1": _q5_1,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q4_1": _q4_1,
    "Q4_0": _q4_0,
    "IQ4_XS": _iq4_xs,
    "IQ4_NL": _iq4_nl,
    "Q3_K": _q3_k,
    "Q2_K": _q2_k,
}
