"""What is H3's own in a LoRA file: recipes, the order of q, k and v, HyperFlow's embedder and pruned models."""

import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from ...engine.checkpoint import Checkpoint, Shapes
from ...engine.errors import InputError
from ...engine.headers import as_named
from ...engine.keymap import stack_heads
from ...engine.lora_alpha import Alpha, stated_alpha
from ..lora_spec import LoraSpec
from ..models.lora_files import LoraFile, LoraTarget, Module, targets
from . import qkv_order
from .config import H3Config
from .keys import in_diffusers
from .qkv_order import Evidence
from .recipes import H3Recipe, find_recipe

END_EMBEDDER = "endpoint_time_embedder"  # HyperFlow's: the model's time embedder, with changes of its own
UNPRUNED = "unpruned."  # before the name of an AdaLN weight: that weight at the full width, in a pruned model

EmbedderFinder = Callable[[Path], Checkpoint]  # the time embedder that this LoRA needs of a pruned model


class H3LoraFile(LoraFile):
    family = "MiniMax H3"

    def __init__(self, spec: LoraSpec, config: H3Config, shapes: Shapes, find_embedder: EmbedderFinder | None) -> None:
        self._config, self._find_embedder = config, find_embedder
        self.time_embedder: Checkpoint | None = None
        known = targets(shapes, in_diffusers, as_named)
        known |= {
            f"endpoint_{name}": target._replace(module=f"endpoint_{target.module}")
            for name, target in known.items()
            if name.startswith("time_embedder")
        }
        ends = {f"endpoint_{key}": shape for key, shape in shapes.items() if key.startswith("time_embedder")}
        super().__init__(spec, {**shapes, **ends}, known)

    @cached_property
    def recipe(self) -> H3Recipe | None:
        return find_recipe(self.path, self.source.metadata, any(END_EMBEDDER in key for key in self.source.shapes))

    @property
    def identity(self) -> tuple[object, ...]:
        return *super().identity, self.facts.get("qkv_layout"), self.time_embedder and self.time_embedder.identity

    @property
    def recipe_name(self) -> str | None:
        return self.recipe.name if self.recipe else None

    def _alpha(self) -> Alpha:
        # A conversion may have changed the rank, or folded alpha into the factors.
        converted = re.search("comfy|resized|avg.rank", self.path.name, re.IGNORECASE)
        known = self.recipe.alpha if self.recipe and not converted else None
        return stated_alpha(self.path, self.source.metadata) or (Alpha("known file", known) if known else Alpha("rank"))

    def _style(self, key: re.Match[str], target: LoraTarget) -> str:
        if not target.original:
            return "diffusers"
        return "kohya" if key["flat"] else "diffsynth" if key["peft"] else "comfyui"

    def _in_order(self, modules: list[Module], stated: str | None) -> list[Module]:
        fused = [module for module in modules if module.target.original and module.target.module.endswith("qkv_proj")]
        if not fused:
            return super()._in_order(modules, stated)
        ups = [module.keys["up"] for module in fused if "up" in module.keys and self._is_float(module.keys["up"])]
        evidence = qkv_order.in_lora(self.source, self.source.metadata, ups, self._config.heads)
        if not any(item.source == "metadata" for item in evidence):
            evidence += self._origin(modules)
        words = f"--lora {self._spec._replace(qkv_layout='stacked')}, or the same with :interleaved"
        if not evidence and not stated:
            raise InputError(
                f"{self.path} has DiffSynth-Studio's keys, which do not tell the order of q, k and v; give {words} "
                "(stacked if it was trained on a Comfy-Org or pruned base, "
                "interleaved if on the original shards or an unpruned NF4 file)"
            )
        found, notices = qkv_order.settled(self.path, evidence, Evidence(stated, "--lora") if stated else None, words)
        self.notices += notices
        self.facts |= {"qkv_layout": found.order, "qkv_evidence": found.source}
        if found.order == "stacked":
            return modules
        stack = partial(stack_heads, heads=self._config.heads)
        return [x._replace(target=x.target._replace(reorder=stack)) if x in fused else x for x in modules]

    def _origin(self, modules: list[Module]) -> list[Evidence]:
        """DiffSynth-Studio keeps the order of the base that it trains on, and every pruned base of its is stacked."""
        if self.style != "diffsynth":
            return [Evidence("stacked", f"{self.style} keys")]
        if self._config.pruned and self._config.time_width in map(self._adaln_width, modules):
            return [Evidence("stacked", "trained on a pruned transformer")]
        return []

    def _adaln_width(self, module: Module) -> int | None:
        """The columns of the factor A, if this is a LoRA of AdaLN."""
        shape = self.source.shapes.get(module.keys.get("down", ""), ())
        return shape[1] if "adaln" in module.target.module and len(shape) == 2 else None

    def _low_rank_target(self, module: Module) -> str:
        """A pruned model's AdaLN reads a few coordinates, so wider factors read the time embedder beside it."""
        key, config = super()._low_rank_target(module), self._config
        if not (config.pruned and self._find_embedder and (self._adaln_width(module) or 0) > config.time_width):
            return key
        if self.time_embedder is None:
            self.time_embedder = self._find_embedder(self.path)
            self.facts["time_embedder"] = self.time_embedder.name
        width = self.time_embedder.shapes["time_embedder.proj_out.weight"][0]
        self._shapes[UNPRUNED + key] = self._shapes[key][0], width
        return UNPRUNED + key

    def _misfit(self, key: str, shape: tuple[int, ...], tensor: str) -> InputError:
        found = self.source.shapes[key]
        if "adaln" in tensor and len(found) == len(shape) == 2 and found[0] == shape[0]:
            if self._config.pruned and not tensor.startswith(UNPRUNED) and found[1] > shape[1]:
                return self._pruned(key)
            if found[1] < shape[1] == self._shapes[tensor][1]:
                return InputError(
                    f"{key} in {self.path} is {found[1]} wide, so it was made for a pruned transformer's AdaLN; "
                    "give --transformer that pruned file, or use the LoRA's original"
                )
        return super()._misfit(key, shape, tensor)

    def _foreign(self, key: str) -> InputError:
        return self._pruned(key) if self._config.pruned and "time_embedder" in key else super()._foreign(key)

    def _pruned(self, key: str) -> InputError:
        return InputError(
            f"{key} in {self.path} needs the time embedder, which this pruned transformer lacks; "
            "give --transformer an unpruned file, or use a version of the LoRA made for pruned ones"
        )
