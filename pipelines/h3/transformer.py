"""H3's transformer: one definition for every precision, attention method and device."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.heads import HeadTransform, Rope
from ...attention.interface import Attention
from ...attention.sdpa import attend_short
from ...engine.checkpoint import Checkpoint
from ...engine.device import Device
from ...engine.formats import Format
from ...engine.linear import Linear
from ...engine.record import Progress
from ...engine.routes import Route, plain_route
from ...engine.rows import Norm
from ...engine.stream import Stream
from .adaln import Modulation, StepTable
from .config import TransformerConfig
from .layout import Layout


@dataclass(frozen=True)
class Block:
    qkv: Linear
    out: Linear
    up: Linear
    down: Linear
    q_gain: Tensor
    k_gain: Tensor


@dataclass(frozen=True)
class Context:
    """What stays the same for every step of a request."""

    layout: Layout
    text: Tensor  # refined
    kinds: Tensor
    rope: Rope


class Transformer:
    def __init__(
        self, config: TransformerConfig, weights: Checkpoint, route: Route, device: Device, progress: Progress
    ) -> None:
        self.config, self.route, self.device, self._weights = config, route, device, weights
        self.linear_calls: Counter[str] = Counter()
        self._video_in, self._audio_in = self._affine("video_patch_proj"), self._affine("audio_patch_proj")
        self._video_out, self._audio_out = self._affine("final_layer.video_out"), self._affine("final_layer.audio_out")
        self._blocks = []
        for n in range(config.layers):
            self._blocks.append(self._load_block(f"blocks.{n}", route, self.linear_calls))
            progress("load", n + 1, config.layers)

    def __call__(
        self, video: Tensor, audio: Tensor, context: Context, table: StepTable, attention: Attention, step: int
    ) -> tuple[Tensor, Tensor]:
        """The velocities of the fp32 video and audio rows."""
        layout, dtype = context.layout, self.route.outputs.dtype
        rows = torch.cat([context.text, self._audio_in(audio).to(dtype), self._video_in(video).to(dtype)])
        stream = Stream(rows, self.device, context.kinds)
        for layer, (block, modulations) in enumerate(zip(self._blocks, table.blocks, strict=True)):
            attend = partial(attention, prefix=layout.prefix, step=step, layer=layer)
            self._run_block(stream, block, *modulations, context.rope, attend)
        out = stream.norm(table.final, Format.FP32).values
        return self._video_out(out[layout.prefix :]), self._audio_out(out[layout.text_rows : layout.prefix])

    def _run_block(
        self,
        stream: Stream,
        block: Block,
        first: Modulation,
        second: Modulation,
        rope: Rope | None,
        attend: Callable[..., Tensor],
    ) -> None:
        heads, eps = (3, self.config.heads, self.config.head_size), self.config.qk_eps
        mixed = attend(
            *block.qkv(stream.norm(first.norm, block.qkv.takes)).view(1, -1, *heads).unbind(2),
            q_transform=HeadTransform(eps, block.q_gain, rope),
            k_transform=HeadTransform(eps, block.k_gain, rope),
        )
        stream.add(block.out(mixed[0].flatten(1)), first.gate)
        hidden = block.up.swiglu(stream.norm(second.norm, block.up.takes), block.down.takes)
        stream.add(block.down(hidden), second.gate)

    def prepare(self, text_states: Tensor, layout: Layout) -> Context:
        """Refine the text and build the rope tables. The refiner runs once, so its weights only pass through."""
        config, wide, where = self.config, self.route.outputs, self.device.where
        rows = self._affine("condition_proj")(text_states.to(where, torch.float32)).to(wide.dtype)
        stream = Stream(rows, self.device)
        attend = partial(attend_short, device=self.device)
        for n in range(config.refiner_layers):
            prefix = f"token_refiner.blocks.{n}"
            first, second = (Modulation(Norm(self._read(f"{prefix}.norm{i}.weight")[None], config.eps)) for i in (1, 2))
            self._run_block(stream, self._load_block(prefix, plain_route(wide)), first, second, None, attend)
        text = stream.norm(Norm(self._read("token_refiner.final_norm.weight")[None], config.final_eps), wide).values
        return Context(layout, text, layout.kinds().to(where), layout.rope(config, where, wide.dtype))

    def _load_block(self, prefix: str, route: Route, calls: Counter[str] | None = None) -> Block:
        qkv, out, up, down = (
            Linear(self._weights.read(f"{prefix}.{name}.weight", self.device.where), route, self.device, calls=calls)
            for name in ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")
        )
        q_gain, k_gain = (self._read(f"{prefix}.attn.{name}_norm.weight") for name in "qk")
        return Block(qkv, out, up, down, q_gain, k_gain)

    def _affine(self, name: str) -> Callable[[Tensor], Tensor]:
        """One of the small layers, which stay in fp32."""
        return partial(F.linear, weight=self._read(f"{name}.weight"), bias=self._read(f"{name}.bias"))

    def _read(self, name: str) -> Tensor:
        return self._weights.read(name, self.device.where).float()
