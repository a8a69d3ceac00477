"""How the noise level reaches LTX-2's blocks: embeddings that all share, added to a table in each."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.rows import Norm
from .config import TIME_FEATURES
from .parts import Ltx2Weights

TIMESTEPS = 1000


@dataclass(frozen=True)
class Ltx2Modulation:
    """Of one stream in one block. Tables are fp32 [kinds, width]."""

    itself: Norm
    itself_gate: Tensor
    reading: Norm  # of its queries to the text
    reading_gate: Tensor | None
    text: Norm
    to_video: Norm
    to_audio: Norm
    exchange_gate: Tensor
    feed_forward: Norm
    feed_forward_gate: Tensor


class Modulator:
    """For one stream, whose names start with `stream`: nothing for video, or `audio_`."""

    def __init__(self, parts: Ltx2Weights, stream: str) -> None:
        self._config, own = parts.config, stream or "video_"
        embedders = {
            "own": f"{stream}time_embed",
            "exchange": f"av_cross_attn_{own}scale_shift",
            "gate": f"av_cross_attn_{own}{'v2a' if stream else 'a2v'}_gate",
        }
        tables = {"own": f"{stream}scale_shift_table", "exchange": f"{own}a2v_cross_attn_scale_shift_table"}
        if self._config.modulates_text:
            embedders["text"], tables["text"] = f"{stream}prompt_adaln", f"{stream}prompt_scale_shift_table"
        layers = ("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")
        self._dtype = parts.wide.dtype
        self._mlps = {
            role: [parts.affine(f"{name}.{layer}", self._dtype) for layer in layers] for role, name in embedders.items()
        }
        self._tables = {
            role: torch.stack([parts.read(f"transformer_blocks.{n}.{name}") for n in range(self._config.layers)])
            for role, name in tables.items()
        }
        self._final = parts.read(f"{stream}scale_shift_table")
        steps = torch.arange(TIME_FEATURES // 2, device=parts.device.where)
        self._frequencies = torch.exp(-math.log(10000) * steps / len(steps))

    def __call__(self, sigmas: Tensor, *, exchange_by_kind: bool) -> tuple[Iterator[Ltx2Modulation], Norm]:
        """Each block's, and the last norm, for rows of these noise levels [kinds]. The first level is the step's.

        A block's is put together when it is asked for, while the device runs the block before.
        """
        eps, step = self._config.eps, sigmas[:1].expand_as(sigmas)
        embedded, own = self._embedded("own", sigmas)
        exchange = torch.cat(
            [self._embedded("exchange", sigmas if exchange_by_kind else step)[1], self._embedded("gate", step)[1]]
        )
        own, exchange = (self._tables[role][:, :, None] + rows for role, rows in (("own", own), ("exchange", exchange)))
        own[:, 1::3] += 1  # its rows are shift, scale and gate, for each sub-layer
        exchange[:, :4:2] += 1  # scale and shift, for each direction, and then the gate
        ones = torch.ones_like(embedded)
        texts: Iterable[Norm] = [Norm(ones, None)] * len(own)
        if self._config.modulates_text:
            text = self._tables["text"][:, :, None] + self._embedded("text", step)[1]
            texts = (Norm(gain, None, shift) for shift, gain in zip(text[:, 0], text[:, 1] + 1, strict=True))

        def block(own: tuple[Tensor, ...], exchange: tuple[Tensor, ...], text: Norm) -> Ltx2Modulation:
            return Ltx2Modulation(
                itself=Norm(own[1], eps, own[0]),
                itself_gate=own[2],
                reading=Norm(own[7], eps, own[6]) if own[6:] else Norm(ones, eps),
                reading_gate=own[8] if own[6:] else None,
                text=text,
                to_video=Norm(exchange[0], eps, exchange[1]),
                to_audio=Norm(exchange[2], eps, exchange[3]),
                exchange_gate=exchange[4],
                feed_forward=Norm(own[4], eps, own[3]),
                feed_forward_gate=own[5],
            )

        shift, scale = self._final[:, None] + embedded
        blocks = (block(a.unbind(), b.unbind(), c) for a, b, c in zip(own, exchange, texts, strict=True))
        return blocks, Norm(scale + 1, 1e-6, shift, centred=True)

    def _embedded(self, role: str, sigmas: Tensor) -> tuple[Tensor, Tensor]:
        """The embedding [kinds, width], and the rows made from it [rows, kinds, width]."""
        first, second, last = self._mlps[role]
        angles = sigmas[:, None] * TIMESTEPS * self._frequencies
        embedded = second(F.silu(first(torch.cat([angles.cos(), angles.sin()], 1).to(self._dtype))))
        rows = last(F.silu(embedded)).float().unflatten(1, (-1, embedded.shape[1]))
        return embedded.float(), rows.transpose(0, 1).contiguous()
