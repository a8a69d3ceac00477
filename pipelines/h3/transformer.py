"""H3's transformer: one definition for every precision, attention method, length and device."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...attention.call import HeadTransform, Rope
from ...attention.libraries import attend_short
from ...attention.ulysses import across_ranks
from ...engine.measure.record import Progress
from ...engine.measure.timing import ATTENTION, label
from ...engine.ops.formats import Format
from ...engine.ops.linear import Linear
from ...engine.ops.residual import ResidualStream
from ...engine.ops.rowwise import Norm
from ...engine.runtime.offload import Linears, OffloadedBlocks
from ...engine.runtime.step_cache import StepCache, layers_to_run
from .adaln import H3Modulation, StepTable
from .cost import Chunking, choose_chunking
from .layout import COND_VIDEO, H3Layout
from .weights import H3Weights


@dataclass(frozen=True)
class H3Context:
    """What stays the same for every step of a request."""

    layout: H3Layout
    cond: Tensor  # the refined text, and the conditions
    token_types: Tensor  # of this rank's rows
    rope: Rope
    chunking: Chunking


class H3Transformer:
    def __init__(self, weights: H3Weights, offloaded: int, progress: Progress) -> None:
        """`streamed` blocks stay in host memory."""
        self.config, self.device, self.weights = weights.config, weights.device, weights
        self.linear_calls: Counter[str] = Counter()
        self._video_in, self._audio_in = weights.affine("video_patch_proj"), weights.affine("audio_patch_proj")
        self._video_out, self._audio_out = (
            weights.affine("final_layer.video_out"),
            weights.affine("final_layer.audio_out"),
        )
        self._gains = [self._head_gains(f"blocks.{n}") for n in range(self.config.layers)]

        def load(n: int) -> Linears:
            linears = weights.linears(f"blocks.{n}", self.linear_calls)
            progress("load", n + 1, self.config.layers)
            return linears

        self._blocks = OffloadedBlocks(load, self.config.layers, offloaded, self.device)

    def __call__(
        self,
        video: Tensor,
        audio: Tensor,
        context: H3Context,
        table: StepTable,
        attention: Callable[..., Tensor],
        step: int,
        cache: StepCache | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The velocities of the fp32 video and audio rows. Ranks each compute a share, and all get the whole."""
        layout, dtype, (groups, chunks) = context.layout, context.cond.dtype, context.chunking
        ranks = self.device.ranks
        rows = torch.cat([context.cond, self._audio_in(audio).to(dtype), self._video_in(video).to(dtype)])
        rows, attention = ranks.share(rows), across_ranks(attention, ranks, layout.tokens)
        first = ranks.span(layout.tokens).start
        streams, mixed = [], layout.prefix - first
        for x, token_types in zip(rows.tensor_split(chunks), context.token_types.tensor_split(chunks), strict=True):
            streams.append(ResidualStream(x, self.device, token_types, max(mixed, 0)))
            mixed -= len(x)

        def generated() -> Sequence[Tensor]:
            """This rank's sound and picture, up to date."""
            for stream in streams:
                stream.flush()
            return rows.tensor_split([max(start - first, 0) for start in (layout.audio_start, layout.prefix)])[1:]

        layers = zip(self._blocks, self._gains, table.blocks, strict=True)
        for layer, (linears, gains, pair) in layers_to_run(layers, cache, generated):
            attend = partial(attention, prefix=layout.prefix, step=step, layer=layer)
            with label(f"block {layer}"):
                self._run_block(streams, linears, *pair, self._with_transforms(attend, gains, context.rope), groups)
        heads = [self._heads(stream.norm(table.final, Format.FP32).values) for stream in streams]
        video, audio = (ranks.gather(_joined(parts), layout.tokens) for parts in zip(*heads, strict=True))
        return video[layout.prefix :], audio[layout.audio_start : layout.prefix]

    def _run_block(
        self,
        streams: list[ResidualStream],
        linears: Linears,
        first: H3Modulation,
        second: H3Modulation,
        attend: Callable[..., Tensor],
        groups: int = 1,
    ) -> None:
        """`streams` are the chunks of one sequence."""
        qkv, out, up, down = linears
        mixed = list(self._attend(streams, first.norm, qkv, attend, groups).tensor_split(len(streams)))
        for stream in streams:
            stream.add_product(out, mixed.pop(0), first.gate)
            with label("feed-forward"):
                stream.add_product(down, up.swiglu(stream.norm(second.norm, up.takes), down.takes), second.gate)

    def _attend(
        self, streams: list[ResidualStream], norm: Norm, qkv: Linear, attend: Callable[..., Tensor], groups: int
    ) -> Tensor:
        """Heads are independent, so each group of them is projected and attended by itself."""
        heads = 3, self.config.heads // groups, self.config.head_size

        def mix(projected: Tensor) -> Tensor:
            with label(ATTENTION):
                return attend(*projected.view(1, -1, *heads).unbind(2))[0].flatten(1)

        if groups == 1:
            return mix(_joined([qkv(stream.norm(norm, qkv.takes)) for stream in streams]))
        normed = [stream.norm(norm, qkv.takes) for stream in streams]
        columns = torch.arange(3 * self.config.attention_width, device=self.device.torch_device).view(3, groups, -1)
        shape = sum(len(x.values) for x in normed), self.config.attention_width
        mixed = columns.new_empty(shape, dtype=self.weights.compute_format.dtype)
        for own, place in zip(columns.unbind(1), mixed.chunk(groups, 1), strict=True):
            project = qkv.select(own.flatten())
            place.copy_(mix(_joined([project(x) for x in normed])))
        return mixed

    def _heads(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._video_out(rows), self._audio_out(rows)

    def prepare(
        self, text_states: Tensor, layout: H3Layout, conditions: Sequence[tuple[int, Tensor]] = ()
    ) -> H3Context:
        """Refine the text, embed the conditions' rows (by kind), and build the rope tables."""
        device, dtype = self.device.torch_device, self.weights.compute_format.dtype
        embedded = [
            (self._video_in if kind == COND_VIDEO else self._audio_in)(rows.to(device)).to(dtype)
            for kind, rows in conditions
        ]
        given = torch.cat([self._refine(text_states), *embedded])
        rope = layout.rope(self.config, device, dtype)
        token_types = self.device.ranks.share(layout.token_types().to(device))
        return H3Context(layout, given, token_types, rope, choose_chunking(self.weights, layout.tokens))

    def _refine(self, text_states: Tensor) -> Tensor:
        """The refiner runs once, so its weights only pass through."""
        config, weights = self.config, self.weights
        rows = weights.affine("condition_proj")(text_states.to(self.device.torch_device, torch.float32)).to(
            weights.compute_format.dtype
        )
        stream = ResidualStream(rows, self.device)
        for n in range(config.refiner_layers):
            block = f"token_refiner.blocks.{n}"
            first, second = (
                H3Modulation(Norm(weights.read(f"{block}.norm{i}.weight")[None], config.eps)) for i in (1, 2)
            )
            attend = self._with_transforms(partial(attend_short, device=self.device), self._head_gains(block), None)
            self._run_block([stream], weights.linears(block), first, second, attend)
        final = Norm(weights.read("token_refiner.final_norm.weight")[None], config.final_eps)
        return stream.norm(final, weights.compute_format).values

    def _with_transforms(
        self, attend: Callable[..., Tensor], gains: list[Tensor], rope: Rope | None
    ) -> Callable[..., Tensor]:
        q, k = (HeadTransform(self.config.qk_eps, gain, rope) for gain in gains)
        return partial(attend, q_transform=q, k_transform=k)

    def _head_gains(self, block: str) -> list[Tensor]:
        return [self.weights.read(f"{block}.attn.{name}_norm.weight") for name in "qk"]


def _joined(chunks: Sequence[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))
