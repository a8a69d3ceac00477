"""LTX-2's transformer: one definition for every version, precision, attention method, length and device."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.across import Rotary
from ...attention.cross import CrossAttention
from ...attention.interface import Attention
from ...engine.formats import Format
from ...engine.graphs import GraphCache
from ...engine.record import Progress
from ...engine.residency import Linears, Residency
from ...engine.stream import Stream
from ...engine.trace import label
from .block import Block, Side
from .footprint import launches_dominate
from .layout import Layout, rotary
from .modulation import Modulator
from .parts import Parts

STREAMS = ("", "audio_")
Velocities = list[tuple[Tensor, Tensor]]


class Text(NamedTuple):
    """What the connectors make of a prompt."""

    video: Tensor
    audio: Tensor


@dataclass(frozen=True)
class Pass:
    """One of the predictions that guidance combines."""

    text: Text
    perturbed: tuple[int, ...] = ()  # the blocks whose self-attention is left out
    isolated: bool = False  # picture and sound do not meet

    def until(self, layer: int) -> Hashable:
        """Passes for which this is equal have had the same rows so far."""
        return id(self.text.video), self.isolated, frozenset(block for block in self.perturbed if block <= layer)


@dataclass
class Context:
    """What stays the same for every step of a stage."""

    layout: Layout
    compat: bool
    kinds: Tensor | None
    rotaries: list[tuple[Rotary, Rotary]]  # each stream's own, and in time alone
    texts: dict[int, tuple[Text, list[Tensor]]] = field(default_factory=dict)  # as given, and as the blocks read them
    last_step: object = None
    graph: GraphCache[Velocities] | None = None  # of `last_step`


class Transformer:
    def __init__(self, parts: Parts, streamed: int, progress: Progress) -> None:
        """`streamed` blocks stay in host memory."""
        self.config, self.device, self.parts = parts.config, parts.device, parts
        self.linear_calls: Counter[str] = Counter()
        self.replays = 0  # steps that ran as a CUDA Graph
        config, dtype = self.config, parts.wide.dtype
        self._inputs = [parts.affine(f"{stream}proj_in") for stream in STREAMS]
        self._outputs = [parts.affine(f"{stream}proj_out") for stream in STREAMS]
        self._captions = [
            [parts.affine(f"{stream}caption_projection.linear_{n}", dtype) for n in (1, 2) if config.caption_width]
            for stream in STREAMS
        ]
        self._keyframe = parts.read("keyframes_abs_pos_embedding") if config.keyframes else None
        self._modulators = [Modulator(parts, stream) for stream in STREAMS]
        self._gains = [parts.gains(n) for n in range(config.layers)]
        self._cross = CrossAttention(self.device, config.head_size, dtype)
        self._streams_weights = streamed > 0

        def load(n: int) -> Linears:
            linears = parts.linears(n, self.linear_calls)
            progress("load", n + 1, config.layers)
            return linears

        self._blocks = Residency(load, config.layers, streamed, self.device)

    def prepare(self, layout: Layout, *, compat: bool) -> Context:
        """`compat` asks for diffusers' reading of the model where it differs from the official one."""
        config, where, kinds = self.config, self.device.where, layout.kinds()
        rotaries = [
            (rotary(positions, width, where), rotary(positions[:, :1], config.audio_width, where))
            for positions, width in (
                (layout.video_positions(), config.width),
                (layout.audio_positions(), config.audio_width),
            )
        ]
        return Context(layout, compat, None if kinds is None else kinds.to(where), rotaries)

    def __call__(
        self,
        video: Tensor,
        audio: Tensor,
        sigma: float,
        passes: Sequence[Pass],
        context: Context,
        attention: Callable[..., Tensor],
        step: int,
    ) -> Velocities:
        """Each pass's velocities of the fp32 video and audio rows."""
        if context.compat and not self.config.perturbable:
            passes = [Pass(one.text, isolated=one.isolated) for one in passes]
        packed = torch.cat([video.flatten(), audio.flatten(), video.new_full((1,), float(sigma))])

        def forward(x: Tensor, rehearsal: bool = False) -> Velocities:
            if rehearsal:  # the step before was one
                return []
            rows, sound, level = x.split([video.numel(), audio.numel(), 1])
            return self._forward(
                rows.view(video.shape), sound.view(audio.shape), level, passes, context, attention, step
            )

        if not (graph := self._graph(passes, context, attention, step)):
            return forward(packed)
        self.replays += 1
        return [(rows.clone(), sound.clone()) for rows, sound in graph.run(packed, lambda: forward)]

    def _forward(
        self,
        video: Tensor,
        audio: Tensor,
        sigma: Tensor,
        passes: Sequence[Pass],
        context: Context,
        attention: Callable[..., Tensor],
        step: int,
    ) -> Velocities:
        """A block serves every pass before the next is fetched, and passes part only where they differ."""
        levels = sigma if context.kinds is None else F.pad(sigma, (0, 1)), sigma  # given rows are clean
        tables = [
            modulator(sigmas, exchange_by_kind=not context.compat)
            for modulator, sigmas in zip(self._modulators, levels, strict=True)
        ]
        states = {one.until(-1): self._embed(video, audio, context) for one in _distinct(passes, -1)}
        for layer, (linears, gains) in enumerate(zip(self._blocks, self._gains, strict=True)):
            named = dict(zip(self.config.block_linears, linears, strict=True))
            block = Block(self.config, named, gains, self._cross, self.device)
            attends = partial(attention, step=step, layer=layer), self._cross
            states = {
                one.until(layer): [x.copy() if layer in one.perturbed else x for x in states[one.until(layer - 1)]]
                for one in _distinct(passes, layer)
            }
            for one in _distinct(passes, layer):
                streams, texts = states[one.until(layer)], self._texts(one.text, context)
                sides = (
                    Side(prefix, streams[n], texts[n], tables[n][0][layer], *context.rotaries[n], attends[n])
                    for n, prefix in enumerate(STREAMS)
                )
                with label(f"block {layer}"):
                    block(*sides, perturbed=layer in one.perturbed, isolated=one.isolated)

        def velocity(one: Pass, n: int) -> Tensor:
            stream = states[one.until(self.config.layers - 1)][n]
            return self._outputs[n](stream.norm(tables[n][1], Format.FP32).values)

        return [(velocity(one, 0), velocity(one, 1)) for one in passes]

    def _embed(self, video: Tensor, audio: Tensor, context: Context) -> list[Stream]:
        video, audio, dtype = self._inputs[0](video), self._inputs[1](audio), self.parts.wide.dtype
        if self._keyframe is not None and not context.compat:
            video[: context.layout.frame_rows] += self._keyframe
        return [Stream(video.to(dtype), self.device, context.kinds), Stream(audio.to(dtype), self.device)]

    def _texts(self, text: Text, context: Context) -> list[Tensor]:
        if id(text.video) not in context.texts:
            rows = [x.to(self.device.where, self.parts.wide.dtype).contiguous() for x in text]
            if self.config.caption_width:
                pairs = zip(rows, self._captions, strict=True)
                rows = [second(F.gelu(first(x), approximate="tanh")) for x, (first, second) in pairs]
            context.texts[id(text.video)] = text, rows
        return context.texts[id(text.video)][1]

    def _graph(
        self, passes: Sequence[Pass], context: Context, attention: Callable[..., Tensor], step: int
    ) -> GraphCache[Velocities] | None:
        """A short step that launches what the last one did is a graph. Routing and streaming are never captured."""
        layers = range(self.config.layers)
        if self._streams_weights or not isinstance(attention, Attention) or torch.autograd._profiler_enabled():
            return None
        if not launches_dominate(self.parts, context.layout.rows):
            return None
        if any(attention.policy.method_at(attention.method, step, layer) == "sparse" for layer in layers):
            return None
        this_step = attention, [one.until(len(layers)) for one in passes]
        if this_step != context.last_step:
            context.last_step, context.graph = this_step, None
        elif context.graph is None:
            context.graph = GraphCache(self.device, [self.linear_calls, attention.calls])
        return context.graph


def _distinct(passes: Sequence[Pass], layer: int) -> list[Pass]:
    return list({one.until(layer): one for one in passes}.values())
