"""One block of LTX-2: each stream attends to itself, to the text and to the other stream, and then feeds forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...attention.across import Rotary, normalise
from ...engine.device import Device
from ...engine.formats import Operand
from ...engine.linear import Linear
from ...engine.stream import ResidualStream, row_ops
from ...engine.trace import ATTENTION, label
from .config import Ltx2Config
from .modulation import Ltx2Modulation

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
    shared_rows: int = 0  # of the whole sequence, where `stream` is this rank's share of it


@dataclass(frozen=True)
class Block:
    config: Ltx2Config
    linears: dict[str, Linear]
    gains: dict[str, Tensor]  # of each attention's q and k, [2, width]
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
                normalise(qkv[:, :2], self.gains[name], self.config.eps, side.rotary, self.device)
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
            return self._attend_across(name, x, source, asking.in_time, asked.in_time, asked.shared_rows)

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
        shared_rows: int = 0,
    ) -> Product:
        q = self._heads(name, self.linears[f"{name}.to_q"](x))
        kv = self._heads(name, self.linears[f"{name}.to_kv"](source))
        with label(ATTENTION):
            q_gain, k_gain = self.gains[name].split(1)
            normalise(q, q_gain, self.config.eps, q_rotary, self.device)
            normalise(kv[:, :1], k_gain, self.config.eps, k_rotary, self.device)
            kv = self.device.ranks.gather(kv, shared_rows) if shared_rows else kv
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
