"""LoRAs for LTX-2's transformer and connectors, under the official names or diffusers'."""

import re
from collections.abc import Sequence

from ...engine.weights.keymap import Stored
from ..models.lora import Alpha, LoraFile, Loras, LoraTarget, stated_alpha, targets
from ..request import LoraSpec
from .checkpoint import in_diffusers, in_official
from .model import Ltx2Model


def open_loras(specs: Sequence[LoraSpec], model: Ltx2Model) -> Loras:
    """Open a request's LoRAs from their headers, and check them against the model's shapes."""
    if not specs:
        return Loras()
    shapes = {**model.transformer[1].shapes, **model.connectors[1].shapes}
    known = targets(shapes, in_diffusers, lambda key: Stored(tuple(map(in_official, in_diffusers(key).keys))))
    opened = [Ltx2LoraFile(spec, shapes, known) for spec in specs]
    notices = [
        f"{file.path.name} was made for LTX-{file.version}, and this is LTX-{model.version}; quality may suffer"
        for file in opened
        if file.strength and file.version not in ("", model.version)
    ]
    return Loras(opened, notices)


class Ltx2LoraFile(LoraFile):
    """A LoRA for LTX-2's transformer and connectors."""

    family = "LTX-2"

    @property
    def version(self) -> str:
        """The version of LTX-2 that it was trained on, or an empty text if the file does not say."""
        return ".".join(self.source.metadata.get("model_version", "").split(".")[:2])

    def _alpha(self) -> Alpha:
        """Ignore the alpha that official files state, which nothing applies: 450, even for modules of rank 32."""
        metadata = {name: x for name, x in self.source.metadata.items() if name not in ("alpha", "lora_alpha")}
        return stated_alpha(self.path, metadata) or Alpha("rank")

    def _style(self, key: re.Match[str], target: LoraTarget) -> str:
        return "kohya" if key["flat"] else "comfyui" if target.original or "diffusion_model" in key[0] else "diffusers"
