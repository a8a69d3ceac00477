"""What every video and audio decoder offers, and the self-test that a decoder's kernel must pass."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.errors import InputError, RunError, brief
from ..engine.numerics import relative_error, require_finite
from ..engine.ops.formats import Format
from ..engine.ops.linear import tested
from ..engine.ops.precision import LinearScheme, plain_scheme
from ..engine.runtime.device import Device
from ..engine.runtime.memory import Footprint
from ..engine.runtime.ranks import Ranks
from ..engine.weights.checkpoint import Checkpoint
from .options import FUSED_PRECISIONS

Frames = NDArray[np.uint8]  # [frames, height, width, 3]
Grid = Sequence[int]  # a latent's T, h, w


class Geometry(Protocol):
    """What any decoder's config says of the latents that it takes."""

    @property
    def channels(self) -> int: ...

    @property
    def patch(self) -> int:
        """Pixels a latent cell, each way."""

    def frames(self, latent_frames: int) -> int: ...


@dataclass(frozen=True)
class DecoderFile:
    config: Any  # a `Geometry`, of the type that its decoder takes
    weights: Checkpoint  # under canonical names
    notice: str | None = None

    @classmethod
    def of(cls, config: Geometry, weights: Checkpoint) -> "DecoderFile":
        notice = f"{weights.name} is quantised; its weights are expanded, and then run as --decoder-precision says"
        return cls(config, weights, notice if weights.encodings else None)


class Chunk(NamedTuple):
    """Frames still on the device. Bytes cannot show a NaN, so the sum of the levels goes with them."""

    frames: Tensor
    checksum: Tensor

    @classmethod
    def from_levels(cls, levels: Tensor) -> "Chunk":
        return cls(levels.clamp(0, 255).round_().to(torch.uint8), levels.sum(dtype=torch.float32))

    def to_host(self) -> "Chunk":
        """A copy that is whole once the device has caught up."""
        return Chunk(*(part.to("cpu", non_blocking=True) for part in self))


class Decoder(ABC):
    name: str
    half_format: Format  # its 16-bit format
    config: Geometry
    shares_tiles = False

    def __init__(self, config: Any, weights: Checkpoint, scheme: LinearScheme, device: Device) -> None:
        self.config, self.device, self._format = config, device, scheme.outputs

    @classmethod
    def footprint(cls, config: Any, weights: Checkpoint, scheme: LinearScheme, device: Device, grid: Grid) -> Footprint:
        """The memory that decoding a latent of that size takes. `auto` has only those of its two decoders."""
        raise NotImplementedError

    @classmethod
    def scheme(cls, precision: str, config: Any, device: Device) -> LinearScheme:
        """What `--decoder-precision` means for this decoder here."""
        if precision in FUSED_PRECISIONS:
            raise InputError(
                f"the {cls.name} decoder has no {precision} form here: only H3's fast and full have one; "
                "use --decoder-precision auto"
            )
        if precision == "auto":
            return plain_scheme(
                cls.half_format
                if device.has_bf16 or (device.is_gpu and cls.half_format is Format.FP16)
                else Format.FP32
            )
        return plain_scheme(Format(precision))

    @classmethod
    def tested_scheme(cls, precision: str, config: Any, device: Device) -> LinearScheme:
        """That route, once every kernel that it needs has passed a test here."""
        return tested(cls.scheme(precision, config, device), device)

    def seeded(self, seed: int) -> "Decoder":
        """The same decoder, drawing its noise from that seed if it draws any."""
        return self

    def shared(self, ranks: Ranks) -> "Decoder":
        """The same decoder, dealing out its tiles if it `shares_tiles`. Every rank must then make each decode."""
        return self

    def __call__(self, latent: Tensor) -> Frames:
        """A normalised latent [C, T, h, w] as the whole clip."""
        return np.concatenate(list(self.stream(latent)))

    def stream(self, latent: Tensor) -> Iterator[Frames]:
        """The clip in runs of frames. The device decodes the next run while the caller handles this one."""
        if latent.ndim != 4 or len(latent) != self.config.channels or not latent.numel():
            raise InputError(f"the latent must be [{self.config.channels}, T, h, w], not {list(latent.shape)}")
        chunks = self.chunks(latent.detach().to(self.device.torch_device, torch.float32))

        def advance() -> _Transfer | None:
            with self.device.current():  # never across a yield, where the caller's own device is current
                return _Transfer(chunk) if (chunk := next(chunks, None)) else None

        waiting = advance()
        while waiting:
            arrived, waiting = waiting, advance()
            yield arrived.frames(self.name)

    @abstractmethod
    def chunks(self, latent: Tensor) -> Iterator[Chunk]:
        """The same on the device, from an fp32 latent there. A chunk may be overwritten by the next decode."""

    def report(self) -> dict[str, Any]:
        """What the last decode ran, for the run record."""
        return {"name": self.name, "precision": self._format.value}

    def notice(self) -> str | None:
        """What the user must be told about the last decode."""
        return None


class TiledDecoder(Decoder):
    """It fits a `budget` of bytes by working in tiles, where others stream their layers."""

    def __init__(self, config: Any, weights: Checkpoint, scheme: LinearScheme, device: Device, budget: float) -> None:
        super().__init__(config, weights, scheme, device)
        self.budget = budget

    @classmethod
    @abstractmethod
    def footprint(
        cls,
        config: Any,
        weights: Checkpoint,
        scheme: LinearScheme,
        device: Device,
        grid: Grid,
        budget: float = math.inf,
    ) -> Footprint: ...


class _Transfer:
    """A chunk on its way to the host, beside the decoding of the next."""

    def __init__(self, chunk: Chunk) -> None:
        self._source = self._chunk = chunk  # the source is held, so that the next run cannot take its memory
        self._copied = None
        if chunk.frames.is_cuda:
            copier = torch.cuda.Stream(priority=-1)  # of another pool than the streams that graphs must have alone
            copier.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(copier):
                self._chunk = chunk.to_host()
            self._copied = copier.record_event()

    def frames(self, decoder: str) -> Frames:
        if self._copied:
            self._copied.synchronize()
        if not self._chunk.checksum.isfinite():
            raise RunError(
                f"non-finite values in the decode stage ({decoder} decoder); "
                "check the VAE's file, or try --decoder-precision fp32"
            )
        return self._chunk.frames.numpy()


Waveform = NDArray[np.float32]  # [channels, samples], within [-1, 1]


def fitted(wave: Tensor, samples: int) -> Waveform:
    require_finite(wave, "the decode stage (sound)", "check the audio VAE's file")
    return torch.nn.functional.pad(wave, (0, samples - wave.shape[1])).clamp(-1, 1).cpu().numpy()


def require_agreement(kernel: Callable[[], Tensor], expected: Tensor, device: Device, limit: float = 0.01) -> None:
    advice = "use --decoder-precision fp32"
    try:
        error = relative_error(kernel(), expected)
    except Exception as fault:
        raise InputError(f"the decoder's kernel does not run on {device.name} ({brief(fault)}); {advice}") from fault
    if not error < limit:
        raise InputError(f"the decoder's kernel is wrong on {device.name} (error {error:.2g}); {advice}")
