"""LTX-2's transformer, for every version, precision and device. Guidance passes share tokens until they differ."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.interface import Attention, CrossAttention
from ...attention.providers import CAPTURABLE
from ...attention.qk_norm_rope import Rotary
from ...attention.ulysses import across_ranks
from ...engine.measure.record import Progress
from ...engine.measure.timing import label
from ...engine.ops.formats import Format
from ...engine.ops.residual import ResidualStream
from ...engine.runtime.graphs import GraphCache
from ...engine.runtime.offload import Linears, OffloadedBlocks
from ...engine.runtime.step_cache import StepCache, layers_to_run
from .block import Block, Modulator, Side
from .cost import launches_dominate
from .layout import Ltx2Layout, rotary
from .weights import Ltx2Weights


class Text(NamedTuple):
    """What the connectors make of a prompt."""

    video: Tensor
    audio: Tensor


@dataclass(frozen=True)
class Pass:
    text: Text
    perturbed: tuple[int, ...] = ()  # the blocks whose self-attention is left out
    isolated: bool = False  # picture and sound do not meet

    def until(self, layer: int) -> Hashable:
        """Passes for which this is equal have had the same rows so far."""
        return id(self.text.video), self.isolated, frozenset(block for block in self.perturbed if block <= layer)


class Branches:
    """Each pass's video and audio stream. Passes hold the same ones for as long as they agree."""

    def __init__(self, passes: Sequence[Pass], start: Callable[[], list[ResidualStream]]) -> None:
        first = {history: start() for history in dict.fromkeys(one.until(-1) for one in passes)}
        self._passes, self.streams = passes, [first[one.until(-1)] for one in passes]

    def at(self, layer: int) -> list[tuple[Pass, list[ResidualStream]]]:
        """What that block must run."""
        distinct: dict[Hashable, tuple[Pass, list[ResidualStream]]] = {}
        for one, streams in zip(self._passes, self.streams, strict=True):
            if one.until(layer) not in distinct:
                distinct[one.until(layer)] = one, [x.copy() for x in streams] if layer in one.perturbed else streams
        self.streams = [distinct[one.until(layer)][1] for one in self._passes]
        return list(distinct.values())

    def tokens(self) -> list[Tensor]:
        return [stream.flush() for streams in self.streams for stream in streams]

    def unshared_tokens(self) -> list[Tensor]:
        """The same, after giving each pass its own."""
        self.streams = [[stream.copy() for stream in streams] for streams in self.streams]
        return self.tokens()


STREAMS = ("", "audio_")
Velocities = list[tuple[Tensor, Tensor]]


@dataclass
class Ltx2Context:
    """What stays the same for every step of a stage."""

    layout: Ltx2Layout
    compat: bool
    token_types: Tensor | None
    rotaries: list[tuple[Rotary, Rotary]]  # each stream's own, and in time alone
    texts: dict[int, tuple[Text, list[Tensor]]] = field(default_factory=dict)  # as given, and as the blocks read them
    last_step: object = None
    graph: GraphCache[Velocities] | None = None  # of `last_step`


class Ltx2Transformer:
    def __init__(self, weights: Ltx2Weights, offloaded: int, progress: Progress) -> None:
        """`streamed` blocks stay in host memory."""
        self.config, self.device, self.weights = weights.config, weights.device, weights
        self.linear_calls: Counter[str] = Counter()
        self.replays = 0  # steps that ran as a CUDA Graph
        config, dtype = self.config, weights.compute_format.dtype
        self._inputs = [weights.affine(f"{stream}proj_in") for stream in STREAMS]
        self._outputs = [weights.affine(f"{stream}proj_out") for stream in STREAMS]
        self._captions = [
            [weights.affine(f"{stream}caption_projection.linear_{n}", dtype) for n in (1, 2) if config.caption_width]
            for stream in STREAMS
        ]
        self._keyframe = weights.read("keyframes_abs_pos_embedding") if config.keyframes else None
        self._modulators = [Modulator(weights, stream) for stream in STREAMS]
        self._gains = [weights.norm_weights(n) for n in range(config.layers)]
        self._cross = CrossAttention(self.device, config.head_size, dtype)
        self._capturable = not offloaded and not self.device.ranks.joined

        def load(n: int) -> Linears:
            linears = weights.linears(n, self.linear_calls)
            progress("load", n + 1, config.layers)
            return linears

        self._blocks = OffloadedBlocks(load, config.layers, offloaded, self.device)

    def prepare(self, layout: Ltx2Layout, *, compat: bool) -> Ltx2Context:
        """`compat` asks for diffusers' reading of the model where it differs from the official one."""
        config, device, share, token_types = (
            self.config,
            self.device.torch_device,
            self.device.ranks.share,
            layout.token_types(),
        )
        streams = (share(layout.video_positions()), config.width), (layout.audio_positions(), config.audio_width)
        rotaries = [(rotary(x, width, device), rotary(x[:, :1], config.audio_width, device)) for x, width in streams]
        return Ltx2Context(layout, compat, None if token_types is None else share(token_types).to(device), rotaries)

    def __call__(
        self,
        video: Tensor,
        audio: Tensor,
        sigma: float,
        passes: Sequence[Pass],
        context: Ltx2Context,
        attention: Callable[..., Tensor],
        step: int,
        cache: StepCache | None = None,
    ) -> Velocities:
        """Each pass's velocities of the fp32 video and audio rows. Ranks share out the video, and all get the whole."""
        packed = torch.cat([video.flatten(), audio.flatten(), video.new_full((1,), float(sigma))])
        attend = partial(across_ranks(attention, self.device.ranks, len(video)), step=step)
        tables = replace(context, graph=None)  # the graph keeps `forward`, which must not keep the graph

        def forward(x: Tensor, rehearsal: bool = False) -> Velocities:
            if rehearsal:  # the step before was one
                return []
            rows, sound, level = x.split([video.numel(), audio.numel(), 1])
            return self._forward(rows.view_as(video), sound.view_as(audio), level, passes, tables, attend, cache)

        if cache or not (graph := self._graph(passes, context, attention, step)):
            return forward(packed)
        self.replays += 1
        return [(rows.clone(), sound.clone()) for rows, sound in graph.run(packed, lambda: forward)]

    def _forward(
        self,
        video: Tensor,
        audio: Tensor,
        sigma: Tensor,
        passes: Sequence[Pass],
        context: Ltx2Context,
        attention: Callable[..., Tensor],
        cache: StepCache | None,
    ) -> Velocities:
        """A block serves every pass before the next is fetched, and passes part only where they differ."""
        levels = sigma if context.token_types is None else F.pad(sigma, (0, 1)), sigma  # given rows are clean
        (video_tables, video_final), (audio_tables, audio_final) = (
            modulator(sigmas, exchange_by_kind=not context.compat)
            for modulator, sigmas in zip(self._modulators, levels, strict=True)
        )
        branches = Branches(passes, lambda: self._embed(video, audio, context))
        layers = zip(self._blocks, self._gains, video_tables, audio_tables, strict=True)
        due = layers_to_run(layers, cache, branches.tokens, branches.unshared_tokens)
        for layer, (linears, gains, video_table, audio_table) in due:
            named = dict(zip(self.config.block_linears, linears, strict=True))
            block, attend = Block(self.config, named, gains, self._cross, self.device), partial(attention, layer=layer)
            for one, (seen, heard) in branches.at(layer):
                texts, rotaries = self._texts(one.text, context), context.rotaries
                picture = Side("", seen, texts[0], video_table, *rotaries[0], attend, len(video))
                sound = Side("audio_", heard, texts[1], audio_table, *rotaries[1], self._cross)
                with label(f"block {layer}"):
                    block(picture, sound, perturbed=layer in one.perturbed, isolated=one.isolated)

        def velocities(seen: ResidualStream, heard: ResidualStream) -> tuple[Tensor, Tensor]:
            picture = self._outputs[0](seen.norm(video_final, Format.FP32).values)
            sound = self._outputs[1](heard.norm(audio_final, Format.FP32).values)
            return self.device.ranks.gather(picture, len(video)), sound

        return [velocities(*streams) for streams in branches.streams]

    def _embed(self, video: Tensor, audio: Tensor, context: Ltx2Context) -> list[ResidualStream]:
        video, audio, dtype = self._inputs[0](video), self._inputs[1](audio), self.weights.compute_format.dtype
        if self._keyframe is not None and not context.compat:
            video[: context.layout.frame_tokens] += self._keyframe
        video = self.device.ranks.share(video.to(dtype))
        return [ResidualStream(video, self.device, context.token_types), ResidualStream(audio.to(dtype), self.device)]

    def _texts(self, text: Text, context: Ltx2Context) -> list[Tensor]:
        if id(text.video) not in context.texts:
            rows = [x.to(self.device.torch_device, self.weights.compute_format.dtype).contiguous() for x in text]
            if self.config.caption_width:
                pairs = zip(rows, self._captions, strict=True)
                rows = [second(F.gelu(first(x), approximate="tanh")) for x, (first, second) in pairs]
            context.texts[id(text.video)] = text, rows
        return context.texts[id(text.video)][1]

    def _graph(
        self, passes: Sequence[Pass], context: Ltx2Context, attention: Callable[..., Tensor], step: int
    ) -> GraphCache[Velocities] | None:
        """A short step that launches what the last one did is a graph. Routing and copies are never captured."""
        layers = range(self.config.layers)
        if not self._capturable or not isinstance(attention, Attention) or torch.autograd._profiler_enabled():
            return None
        if attention.provider not in CAPTURABLE or not launches_dominate(self.weights, context.layout.tokens):
            return None
        if any(attention.policy.method_at(attention.method, step, layer) == "sparse" for layer in layers):
            return None
        this_step = attention, [one.until(len(layers)) for one in passes]
        if this_step != context.last_step:
            context.last_step, context.graph = this_step, None
        elif context.graph is None:
            context.graph = GraphCache(self.device, [self.linear_calls, attention.calls])
        return context.graph
