"""What a model family supplies. The phases of a request, the commands and the record are the same for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from ..engine.measure.record import Run, RunRecord
from ..engine.runtime.device import Device
from ..engine.runtime.memory import Footprint, Memory
from ..vae.decoder import Geometry
from .clip_spec import ClipSpec
from .cost import Workload
from .decoding import Decoders
from .denoise import AnyStage, Probe
from .editing.edit import Edit
from .editing.original import SourceEncoder
from .editing.source import Source, changes_a_clip, open_source
from .editing.timeline import SourceLatents, Timeline
from .models.folders import Needed
from .models.model import ModelBase
from .outputs.writers import LivePreview
from .request import LoadOptions, Request
from .weights import TransformerWeights

Model = ModelBase[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """All that a request will run. It has passed every check, and no weights have been read."""

    model: Model  # with the transformer that was trained for this request
    clip: ClipSpec
    stages: tuple[AnyStage, ...]
    notices: list[str | None]
    edit: Edit | None = None  # if the request changes a clip or follows a sound

    @property
    def weights(self) -> TransformerWeights:
        """The first stage's weights. The prompt is encoded in their compute format."""
        weights: TransformerWeights = self.stages[0].weights
        return weights

    @property
    def sole_weights(self) -> TransformerWeights | None:
        """The weights that every step runs, or None if there is no step or two transformers take turns."""
        used = [stage.weights for stage in self.stages if stage.schedule.steps]
        return used[0] if self.forwards and all(weights is used[0] for weights in used) else None

    @property
    def decoded(self) -> ClipSpec:
        """The clip that is decoded. It is the sampled one, unless that extends earlier latents."""
        if self.edit is None:
            return self.clip
        return replace(self.clip, frames=self.edit.decoded_frames, grid=self.edit.decoded_grid)

    @property
    def forwards(self) -> int:
        if self.edit and self.edit.kept.everything:
            return 0
        return sum(stage.schedule.steps * stage.schedule.passes for stage in self.stages)

    @property
    def tags(self) -> dict[str, str]:
        """The file for which each tag in the prompt stands, such as `<Picture 1>`."""
        return {}

    @property
    def wants_format(self) -> bool:
        """Whether the model does badly on a prompt that is not in its family's format."""
        return False

    @abstractmethod
    def as_flags(self) -> dict[str, Any]:
        """The settings that would repeat the request, under the names of `generate`'s flags."""

    @abstractmethod
    def write_record(self, record: RunRecord) -> None:
        """Add to the run record what only this family's plans have."""

    @abstractmethod
    def footprints(self) -> tuple[Footprint, Footprint]:
        """The memory of encoding and of denoising, with nothing offloaded yet."""

    @abstractmethod
    def workload(self, denoising: Footprint) -> Workload:
        """The arithmetic of encoding and denoising, with as many blocks offloaded as in `denoising`."""


class Denoiser(Protocol):
    """A family's way from a request to latents: plan, encode, denoise. It keeps transformers between requests."""

    def before_download(self, model: Any, request: Request) -> tuple[dict[str, Needed], Request]:
        """The components that a request reads, and the same request as the family's synthetic model takes it."""

    def plan(self, model: Any, request: Request, cell: int, source: Source | None = None) -> Plan:
        """Check a request from headers alone, loading and freeing nothing. A latent cell is `cell` pixels wide.

        With a `source`, the request is the source's, and the plan's `edit` is what the source makes of its clip.
        """

    def encode(self, plan: Any, footprint: Footprint, run: Run) -> Any:
        """The prompt and any conditions, as `denoise` takes them."""

    def source_encoder(self, plan: Any, run: Run) -> SourceEncoder:
        """The encoders for the source of the plan's `edit`. They load only when they are called."""

    def encode_ahead(self, plans: Sequence[Any], run: Run) -> None:
        """Put the plans' prompts into the text cache."""

    def denoise(
        self,
        plan: Any,
        prompt: Any,
        footprint: Footprint,
        preview: LivePreview | None,
        run: Run,
        probe: Probe,
        source: SourceLatents | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run the plan's stages, from the `source` of its `edit`, and return the video and audio latents on the CPU."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """The parts of a family that need torch. Its pipeline.py declares them as `FAMILY`."""

    name: str  # in records and latent files
    open: Callable[[LoadOptions], Model]
    check: Callable[[Request], None]  # refuses bad input files before any download
    denoiser: Callable[[LoadOptions, Device, Memory], Denoiser]
    decoders: type[Decoders]
    timeline: Callable[[Any], Timeline]  # of a model


def planned(
    family: Family, denoiser: Denoiser, decoders: Decoders, request: Request, config: Geometry, run: Run
) -> Plan:
    """Open any source of a request, and plan it on the model of `decoders`, whose latents `config` describes."""
    if not changes_a_clip(request):
        return denoiser.plan(decoders.model, request, config.patch)
    source = open_source(request, family.timeline(decoders.model), decoders, config, run)
    return denoiser.plan(decoders.model, source.request, config.patch, source)
