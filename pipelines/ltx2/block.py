"""One block of LTX-2, and its modulation: video and audio each attend to themselves, the text and each other."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.qk_norm_rope import Rotary, normalise
from ...engine.measure.timing import ATTENTION, label
from ...engine.ops.formats import Operand
from ...engine.ops.linear import Linear
from ...engine.ops.residual import ResidualStream, row_ops
from ...engine.ops.rowwise import Norm
from ...engine.runtime.device import Device
from .config import TIME_FEATURES, Ltx2Config
from .weights import Ltx2Weights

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

    def __init__(self, weights: Ltx2Weights, stream: str) -> None:
        self._config, own = weights.config, stream or "video_"
        embedders = {
            "own": f"{stream}time_embed",
            "exchange": f"av_cross_attn_{own}scale_shift",
            "gate": f"av_cross_attn_{own}{'v2a' if stream else 'a2v'}_gate",
        }
        tables = {"own": f"{stream}scale_shift_table", "exchange": f"{own}a2v_cross_attn_scale_shift_table"}
        if self._config.modulates_text:
            embedders["text"], tables["text"] = f"{stream}prompt_adaln", f"{stream}prompt_scale_shift_table"
        layers = ("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")
        self._dtype = weights.compute_format.dtype
        self._mlps = {
            role: [weights.affine(f"{name}.{layer}", self._dtype) for layer in layers]
            for role, name in embedders.items()
        }
        self._tables = {
            role: torch.stack([weights.read(f"transformer_blocks.{n}.{name}") for n in range(self._config.layers)])
            for role, name in tables.items()
        }
        self._final = weights.read(f"{stream}scale_shift_table")
        steps = torch.arange(TIME_FEATURES // 2, device=weights.device.torch_device)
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


Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # over [1, rows, heads, size]
Product = tuple[Linear, Operand | Tensor]  # still to be computed, so that the GEMM can add it to a stream


class Side(NamedTuple):
    """What a block is given of the video, or of the audio."""

    prefix: str  # of its layers' names
    stream: ResidualStream
    text: Tensor
    modulation: Ltx2Modulation
    rotary: Rotary
    in_time: Rotary  # for meeting the other side
    attend: Attend  # to itself
    shared_tokens: int = 0  # of the whole sequence, where `stream` is this rank's share of it


@dataclass(frozen=True)
class Block:
    config: Ltx2Config
    linears: dict[str, Linear]
    norm_weights: dict[str, Tensor]  # of each attention's q and k, [2, width]
    cross: Attend
    device: Device

    def __call__(self, video: Side, audio: Side, *, perturbed: bool, isolated: bool) -> None:
        for side in (video, audio):
            self._attend_itself(side, perturbed)
            self._read_text(side)
        if not isolated:
            self._exchange(video, audio)
        for side in (video, audio):
            self._feed_forward(side)

    def _attend_itself(self, side: Side, perturbed: bool) -> None:
        """Perturbed, each row keeps its own value."""
        name = f"{side.prefix}attn1"
        project = self.linears[f"{name}.to_qkv"]
        x = side.stream.norm(side.modulation.itself, project.takes)
        qkv = self._heads(name, project(x))
        if perturbed:
            mixed = qkv[:, 2]
        else:
            with label(ATTENTION):
                normalise(qkv[:, :2], self.norm_weights[name], self.config.eps, side.rotary, self.device)
                mixed = side.attend(*qkv[None].unbind(2))[0]
        side.stream.add_product(*self._output(name, mixed, x), side.modulation.itself_gate)

    def _read_text(self, side: Side) -> None:
        name, modulation = f"{side.prefix}attn2", side.modulation
        x = side.stream.norm(modulation.reading, self.linears[f"{name}.to_q"].takes)
        text = ResidualStream(side.text, self.device).norm(modulation.text, self.linears[f"{name}.to_kv"].takes)
        side.stream.add_product(*self._attend_across(name, x, text), modulation.reading_gate)

    def _exchange(self, video: Side, audio: Side) -> None:
        """Both directions read the streams as they were before either."""

        def update(name: str, asking: Side, asked: Side) -> Product:
            x, source = (
                side.stream.norm(
                    side.modulation.to_video if asking is video else side.modulation.to_audio,
                    self.linears[f"{name}.{linear}"].takes,
                )
                for side, linear in ((asking, "to_q"), (asked, "to_kv"))
            )
            return self._attend_across(name, x, source, asking.in_time, asked.in_time, asked.shared_tokens)

        updates = update("audio_to_video_attn", video, audio), update("video_to_audio_attn", audio, video)
        for side, product in zip((video, audio), updates, strict=True):
            side.stream.add_product(*product, side.modulation.exchange_gate)

    def _feed_forward(self, side: Side) -> None:
        up, down = self.linears[f"{side.prefix}ff.net.0.proj"], self.linears[f"{side.prefix}ff.net.2"]
        with label("feed-forward"):
            hidden = up.gelu(side.stream.norm(side.modulation.feed_forward, up.takes), down.takes)
            side.stream.add_product(down, hidden, side.modulation.feed_forward_gate)

    def _attend_across(
        self,
        name: str,
        x: Operand,
        source: Operand,
        q_rotary: Rotary | None = None,
        k_rotary: Rotary | None = None,
        shared_tokens: int = 0,
    ) -> Product:
        q = self._heads(name, self.linears[f"{name}.to_q"](x))
        kv = self._heads(name, self.linears[f"{name}.to_kv"](source))
        with label(ATTENTION):
            q_gain, k_gain = self.norm_weights[name].split(1)
            normalise(q, q_gain, self.config.eps, q_rotary, self.device)
            normalise(kv[:, :1], k_gain, self.config.eps, k_rotary, self.device)
            kv = self.device.ranks.gather(kv, shared_tokens) if shared_tokens else kv
            mixed = self.cross(q[None, :, 0], *kv[None].unbind(2))[0]
        return self._output(name, mixed, x)

    def _heads(self, name: str, projected: Tensor) -> Tensor:
        """[rows, parts, heads, size]."""
        heads = self.config.attentions[name]
        return projected.view(len(projected), -1, heads.number, heads.size)

    def _output(self, name: str, mixed: Tensor, x: Operand) -> Product:
        """The heads' gates are read from `x`, as the queries were."""
        out, rows = self.linears[f"{name}.to_out.0"], mixed.flatten(1)
        if not self.config.gated:
            return out, rows
        logits = self.linears[f"{name}.to_gate_logits"](x)
        return out, row_ops(self.device, out.takes).gate_heads(rows, logits, out.takes)
