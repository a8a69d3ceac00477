"""What a model family supplies. The stages, the commands and the record are the same for all of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from ..engine.measure.record import Run, RunRecord
from ..engine.runtime.device import Device
from ..engine.runtime.memory import Footprint, Memory
from ..engine.weights.checkpoint import Checkpoint
from ..vae.decoder import DecoderFile
from .clip_spec import ClipSpec
from .denoise import Probe
from .models.folders import Needed
from .models.locate import Sources
from .models.model import Download
from .outputs.writers import LivePreview
from .request import Defaults, LoadOptions, Request
from .weights import TransformerWeights

if TYPE_CHECKING:
    from .decoding import Decoders
    from .estimate import Workload


class Model(Protocol):
    """A model's components, each opened from its headers when it is first needed."""

    name: str
    named: bool  # by the user
    overrides: dict[str, Path]
    name_notices: list[str]

    @property
    def notices(self) -> list[str]: ...
    @property
    def facts(self) -> dict[str, Any]: ...
    @property
    def defaults(self) -> Defaults: ...
    @property
    def transformer(self) -> tuple[Any, Checkpoint]: ...
    @property
    def lacks_audio(self) -> bool: ...
    def has_decoder(self, name: str) -> bool: ...
    def decoder(self, name: str) -> DecoderFile: ...
    def draws_noise(self, decoder: str) -> bool: ...
    def weight_files(self) -> list[Path]: ...
    def sources(self) -> Sources: ...
    def with_own_loras(self, request: Request) -> Request: ...
    def download_of(self, components: dict[str, Needed]) -> Download | None: ...
    def without_downloads(self) -> AbstractContextManager[None]: ...


class Plan(Protocol):
    """A request that has passed every check. No weights have been read."""

    @property
    def clip(self) -> ClipSpec: ...
    @property
    def notices(self) -> list[str | None]: ...
    @property
    def forwards(self) -> int: ...
    @property
    def weights(self) -> TransformerWeights: ...

    def as_flags(self) -> dict[str, Any]: ...
    def write_record(self, record: RunRecord) -> None:
        """Add what only this family's plans have."""

    def footprints(self) -> tuple[Footprint, Footprint]:
        """Of encoding and of denoising, with nothing streamed yet."""


class Denoiser(Protocol):
    """Prompt to latents. It keeps its transformer between requests."""

    def before_download(self, request: Request) -> tuple[dict[str, Needed], Request]:
        """The components that a request reads, and the same request as the family's synthetic model takes it."""

    def plan(self, request: Request, cell: int, /) -> Plan:
        """`cell` is the pixels of a latent cell, each way."""

    def encode(self, job: Any, footprint: Footprint, run: Run) -> Any: ...
    def encode_ahead(self, jobs: Sequence[Any], run: Run) -> None:
        """Only fills the text cache."""

    def denoise(
        self, job: Any, prompt: Any, footprint: Footprint, preview: LivePreview | None, run: Run, probe: Probe
    ) -> tuple[Tensor, Tensor]:
        """The video and audio latents, on the CPU."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # in records and latent files
    open: Callable[[LoadOptions], Model]
    denoiser: Callable[[Any, LoadOptions, Device, Memory], Denoiser]
    decoders: "type[Decoders]"
    workload: "Callable[[Any, Any, Footprint], Workload]"  # of a job on its model, with its denoising as it fits
    check: Callable[[Any, Request], None] = lambda model, request: None  # comes before any download
