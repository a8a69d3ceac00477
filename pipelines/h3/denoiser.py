"""Prompt to latents: the encode and denoise stages, and the weights that they keep between requests."""

from functools import cached_property

from torch import Tensor

from ...attention.interface import Attention
from ...engine.device import Device
from ...engine.errors import InputError
from ...engine.linear import tested
from ...engine.record import Run
from ...engine.routes import Route, choose_route
from ..live_preview import LivePreview
from ..request import Request
from ..text_cache import cached_states
from .adaln import Tables, tabulate
from .model import Model
from .plan import Plan, make_plan
from .sampler import Schedule, denoise, draw_noise
from .transformer import Transformer

ROW_COPIES = 12  # a block's peak, in multiples of the residual stream


class Denoiser:
    def __init__(self, model: Model, precision: str, device: Device) -> None:
        self._model, self._precision, self._device = model, precision, device
        choose_route(precision, device, [])  # what the device rules out is refused before anything downloads
        self._transformer: Transformer | None = None
        self._tables: tuple[Schedule, Tables] | None = None

    @cached_property
    def route(self) -> Route:
        config, device = self._model.transformer[0], self._device
        route = choose_route(self._precision, device, (config.width, config.attention_width, config.hidden))
        if (needed := config.block_parameters * route.weights.dtype.itemsize) > device.memory:
            advice = "use a device with more memory" if route.weights.is_8bit else "try --precision fp8 or a larger GPU"
            raise InputError(
                f"the transformer takes {needed / 2**30:.1f} GiB as {route.name}, "
                f"and {device.name} has {device.memory / 2**30:.1f}; {advice}"
            )
        return tested(route, device)

    def bytes_to_load(self, rows: int) -> int:
        """About what denoising will add to the device's memory."""
        config = self._model.transformer[0]
        weights = 0 if self._transformer else config.block_parameters * self.route.weights.dtype.itemsize
        return weights + ROW_COPIES * rows * config.width * self.route.outputs.dtype.itemsize

    def release(self) -> None:
        self._transformer = None

    def plan(self, request: Request, pixels_a_cell: int) -> tuple[Plan, Attention]:
        config, model = self._model.transformer[0], self._model
        plan = make_plan(request, model.defaults, pixels_a_cell, config.layers)
        if (width := model.text_encoder.config["hidden_size"]) != config.text_width:
            raise InputError(
                f"the text encoder is {width} wide and the transformer takes {config.text_width}; "
                "give --text-encoder the one that belongs to it"
            )
        _ = model.tokenizer, model.shifts  # opening them checks them
        attention = Attention(
            request.attention,
            device=self._device,
            head_size=config.head_size,
            dtype=self.route.outputs.dtype,
            policy=plan.policy,
        )
        return plan, attention

    def encode(self, prompt: str, run: Run) -> Tensor:
        encoder, tokenizer = self._model.text_encoder, self._model.tokenizer
        where, dtype = self._device.where, self.route.outputs.dtype
        key = prompt, tokenizer.identity, encoder.weights.identity, encoder.config, where.type, dtype
        with run.stage("encode"):
            return cached_states(key, lambda: encoder(tokenizer(prompt), where, dtype, run.progress), run)

    def denoise(
        self, text_states: Tensor, plan: Plan, attention: Attention, preview: LivePreview | None, run: Run
    ) -> tuple[Tensor, Tensor]:
        """The video and audio latents, on the CPU."""
        where, schedule = self._device.where, Schedule(plan.steps, *self._model.shifts)
        with run.stage("load"):
            tables, transformer = self._load(schedule, run)
        layout = plan.layout(len(text_states))
        with run.stage("encode"):
            context = transformer.prepare(text_states, layout)

        def velocity(video: Tensor, audio: Tensor, step: int) -> tuple[Tensor, Tensor]:
            return transformer(video, audio, context, tables.step(step, where), attention, step)

        def on_step(done: int, predicted: Tensor) -> None:
            if preview:
                preview(layout.video_latent(predicted), last=done == plan.steps)
            run.progress("denoise", done, plan.steps)

        transformer.linear_calls.clear()
        with run.stage("denoise"):
            run.progress("denoise", 0, plan.steps)
            video, audio = (rows.to(where) for rows in draw_noise(plan.seed, layout, transformer.config))
            video, audio = denoise(velocity, video, audio, schedule, on_step)
        density = {} if attention.density is None else {"density": attention.density}
        run.facts["attention"] = {"calls": dict(attention.calls), "rows": layout.rows, **density}
        run.facts["linears"] = dict(transformer.linear_calls)
        return layout.video_latent(video.cpu()), layout.audio_latent(audio.cpu())

    def _load(self, schedule: Schedule, run: Run) -> tuple[Tables, Transformer]:
        config, weights = self._model.transformer
        run.progress("load", 0 if self._transformer is None else config.layers, config.layers)
        if self._tables is None or self._tables[0] != schedule:
            self._tables = schedule, tabulate(config, weights, schedule.times(), self._device.where)
        if self._transformer is None:
            self._transformer = Transformer(config, weights, self.route, self._device, run.progress)
        return self._tables[1], self._transformer
