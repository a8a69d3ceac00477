"""What is H3's own in a LoRA file: few-step recipes, HyperFlow's embedder, DiffSynth's rows and pruned models."""

import re
from functools import cached_property, partial

from ...engine.checkpoint import Shapes
from ...engine.errors import InputError
from ...engine.headers import as_named
from ...engine.keymap import stack_heads
from ...engine.lora_alpha import Alpha, stated_alpha
from ..lora_spec import LoraSpec
from ..models.lora_files import LoraFile, Target, targets
from .config import TransformerConfig
from .keys import in_diffusers
from .recipes import Recipe, find_recipe

END_EMBEDDER = "endpoint_time_embedder"  # HyperFlow's: the model's time embedder, with changes of its own


class H3LoraFile(LoraFile):
    family = "MiniMax H3"

    def __init__(self, spec: LoraSpec, config: TransformerConfig, shapes: Shapes) -> None:
        self._config, known = config, targets(shapes, in_diffusers, as_named)
        known |= {
            f"endpoint_{name}": target._replace(module=f"endpoint_{target.module}")
            for name, target in known.items()
            if name.startswith("time_embedder")
        }
        ends = {f"endpoint_{key}": shape for key, shape in shapes.items() if key.startswith("time_embedder")}
        super().__init__(spec, {**shapes, **ends}, known)

    @cached_property
    def recipe(self) -> Recipe | None:
        return find_recipe(self.path, self.source.metadata, any(END_EMBEDDER in key for key in self.source.shapes))

    @property
    def recipe_name(self) -> str | None:
        return self.recipe.name if self.recipe else None

    def _alpha(self) -> Alpha:
        # A conversion may have changed the rank, or folded alpha into the factors.
        known = self.recipe.alpha if self.recipe and "comfyui" not in self.path.name.lower() else None
        return stated_alpha(self.path, self.source.metadata) or (Alpha("known file", known) if known else Alpha("rank"))

    def _style(self, key: re.Match[str], target: Target) -> str:
        if not target.original:
            return "diffusers"
        return "kohya" if key["flat"] else "diffsynth" if key["peft"] else "comfyui"

    def _add_module(self, name: str, target: Target, keys: dict[str, str]) -> None:
        if self.style == "diffsynth" and target.module.endswith("qkv_proj") and target.original:
            target = target._replace(reorder=partial(stack_heads, heads=self._config.heads))
        super()._add_module(name, target, keys)

    def _misfit(self, key: str, shape: tuple[int, ...], tensor: str, *, reads_inputs: bool) -> InputError:
        found = self.source.shapes[key]
        if "adaln" in tensor and len(found) == 2 and found[0] == shape[0] and reads_inputs:
            if self._config.pruned:
                return self._pruned(key)
            if found[1] < shape[-1]:
                return InputError(
                    f"{key} in {self.path} is {found[1]} wide, so it was made for a pruned transformer's AdaLN; "
                    "give --transformer that pruned file, or use the LoRA's original"
                )
        return super()._misfit(key, shape, tensor, reads_inputs=reads_inputs)

    def _foreign(self, key: str) -> InputError:
        return self._pruned(key) if self._config.pruned and "time_embedder" in key else super()._foreign(key)

    def _pruned(self, key: str) -> InputError:
        return InputError(
            f"{key} in {self.path} needs the time embedder, which this pruned transformer lacks; "
            "give --transformer an unpruned file, or use a version of the LoRA made for pruned ones"
        )
