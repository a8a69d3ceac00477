"""A small GIF of the clip as the sampler now sees it, rewritten while denoising goes on."""

import math
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.errors import RunError
from ...engine.record import Run
from ...vae.decoder import Decoder, Frames
from .destination import Destination
from .writers import Clip, open_writer

LONGEST_SIDE = 448


class LivePreview:
    """Denoising never waits for the GIF encoder: a step that finds it busy is skipped, unless it is the last."""

    def __init__(self, destination: Destination, decoder: Decoder, fps: float, run: Run) -> None:
        self._destination, self._decoder, self._fps, self._run = destination, decoder, fps, run
        self._writing: Future[None] | None = None
        run.facts["preview"] = {"refreshes": 0}

    def __call__(self, latent: Tensor, last: bool) -> None:
        if self._writing and not self._writing.done() and not last:
            return
        with self._run.stage("preview"):
            frames = torch.cat([_shrink(chunk.frames) for chunk in self._decoder.chunks(latent)]).cpu().numpy()
            self._finish()
            worker = ThreadPoolExecutor(1)
            self._writing = worker.submit(self._write, frames)
            worker.shutdown(wait=False)
            if last:
                self._finish()

    def _write(self, frames: Frames) -> None:
        count, height, width, _ = frames.shape
        with open_writer(self._destination, Clip(count, width, height, self._fps)) as write:
            write(frames)

    def _finish(self) -> None:
        """A preview that cannot be written is no reason to lose the clip."""
        if self._writing:
            try:
                self._writing.result()
                self._run.facts["preview"]["refreshes"] += 1
            except RunError as error:
                self._run.warn(f"the preview is not refreshed: {error}")


def _shrink(frames: Tensor) -> Tensor:
    factor = min(math.ceil(max(frames.shape[1:3]) / LONGEST_SIDE), *frames.shape[1:3])
    return F.avg_pool2d(frames.movedim(3, 1).float(), factor).movedim(1, 3).round().to(torch.uint8)
