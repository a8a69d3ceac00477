"""H3's decoders: what is particular to them, and the work that they do."""

import math
from functools import partial
from typing import Any

from ...attention import sol
from ...engine.measure.rates import Work
from ...engine.measure.record import Run
from ...engine.runtime.memory import Footprint
from ...vae.catalog import H3_DECODERS
from ...vae.decoder import Decoder, Grid
from ...vae.h3 import auto, full, windows
from ...vae.h3.audio import AudioDecoder
from ...vae.h3.config import BLOCK_LATENTS, FRAMES_A_LATENT
from ...vae.h3.full import Axis
from ...vae.options import MIN_PSNR
from ..clip_spec import ClipSpec
from ..decoding import Choice, Decoders, Trial
from ..outputs.latents import Latents
from .config import FPS
from .cost import audio_footprint
from .model import H3Model
from .plan import audio_latents

# Row-wise work is counted in passes: a pass reads or writes each value once.
SWIGLU_PASSES = 1.5  # over the hidden layer, where the GEMM's epilogue cannot finish it
DECODER_PASSES = 18  # over the residual stream, for all of a layer
LEVEL_BYTES = 12  # for each colour of a pixel, on its way to a byte
UNFUSED = 7  # times as many in plain torch as in our kernels
AUDIO_BYTES = 45_000  # for each latent, channel of the decoder and residual unit of a level


class H3Decoders(Decoders):
    """H3's decoders. `--decoder auto` runs the fast one, and checks some of its tiles against the full one."""

    family, specs, min_psnr = "h3", H3_DECODERS, MIN_PSNR
    model: H3Model

    def fps(self, latents: Latents, run: Run) -> float:
        return FPS

    def audio_shape(self) -> tuple[int | None, ...]:
        return 2, self.audio_channels(), None

    def audio_channels(self) -> int:
        return len(self.model.audio_vae[0]["latents_mean"])

    def audio_footprint(self, seconds: float) -> Footprint:
        return audio_footprint(self.model.audio_vae[1], audio_latents(seconds))

    def audio_decoder(self) -> AudioDecoder:
        return AudioDecoder(*self.model.audio_vae, self.device)

    def choices(self, name: str) -> list[Choice]:
        return [("fast", self.precision), self.reference("full")] if name == "auto" else super().choices(name)

    def video(self, name: str, latents: Latents, min_psnr_full: float, run: Run) -> Decoder:
        def loaded(choice: Choice) -> Any:
            with run.stage("load"):
                return self.kept(choice, latents.video.shape[1:])

        first, *checker = (partial(loaded, choice) for choice in self.choices(name))
        return auto.AutoDecoder(first, checker[0], min_psnr_full) if checker else first()

    def trial(self, min_psnr: float, min_psnr_full: float, run: Run) -> Trial:
        choices = {"fast": ("fast", self.precision), "fast-ref": self.reference("fast-ref")}
        pairs: list[tuple[str, str, float | None]] = [("fast", "fast-ref", min_psnr)]
        self.model.decoder("fast")  # its absence is the first thing to report
        if self.model.has_decoder("full"):
            choices["full"] = self.reference("full")
            pairs.append(("fast", "full", min_psnr_full))
            if choices["full"][1] != self.precision:
                choices[f"full-{self.precision}"] = "full", self.precision
                pairs.append((f"full-{self.precision}", "full", min_psnr_full))
        else:
            run.warn("there is no full VAE, so fast is compared with fast-ref alone; give --model or --vae for both")
        if self.model.has_decoder("preview"):
            choices["preview"] = self.reference("preview")
            pairs.append(("preview", "full" if "full" in choices else "fast-ref", None))
        return Trial(choices, pairs)

    def work(self, clip: ClipSpec) -> list[Work]:
        """The work of decoding the audio and the video, and of `auto`'s check against the full decoder."""
        config, audio = self.model.audio_vae[0], Work()
        units = sum(map(len, config["resblock_dilation_sizes"]))
        audio.add("row_bytes", AUDIO_BYTES * audio_latents(clip.frames / FPS) * config["decoder_dim"] * units)
        first, *checkers = self.choices(clip.request.decoder)
        checks = [self._work(choice, clip.grid, auto.SAMPLES) for choice in checkers]
        return [audio, self._work(first, clip.grid), *checks]

    def _work(self, choice: Choice, grid: Grid, tiles: int | None = None) -> Work:
        """The work of one video decoder. The full one decodes so many `tiles`, or by default all."""
        name, file, device = choice[0], self.model.decoder(choice[0]), self.device
        config, scheme = file.config, self.scheme(choice)
        footprint, tokens, work = self.footprint(choice, grid), math.prod(grid), Work()
        itemsize = scheme.outputs.dtype.itemsize
        if name == "preview":
            return self.preview_work(choice, grid, BLOCK_LATENTS)

        keys, sweeps = math.prod(map(min, grid, windows.WINDOW)), 1
        if name == "full":
            down, across = (Axis.of(cells, config.patch) for cells in grid[1:])
            tiles = tiles or len(full.window_starts(grid[0])) * len(down.starts) * len(across.starts)
            keys = full.WINDOW_LATENTS * down.size * across.size
            tokens, sweeps = tiles * keys, math.ceil(tiles / full.MAX_BATCH)
        width, hidden = config.width, config.expansion * config.width
        levels = 3 * FRAMES_A_LATENT * config.patch**2
        work.multiply(scheme, tokens, width * (config.layers * (4 * width + 3 * hidden) + levels))
        in_fp32 = device.has_bf16 and itemsize == 4
        work.add("fp32" if in_fp32 else "dense:sdpa", config.layers * tokens / keys * sol.flops(keys, width))
        passes = DECODER_PASSES * (UNFUSED if name == "fast-ref" and device.kernels else 1)
        values = passes * width + (SWIGLU_PASSES * hidden if scheme.inputs.is_8bit else 0)
        work.add("row_bytes", tokens * (config.layers * itemsize * values + LEVEL_BYTES * levels))
        work.host_bytes = sweeps * footprint.host
        return work
