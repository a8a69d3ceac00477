"""One LoRA file, in any trainer's key style, as changes to the transformer's canonical tensors."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.checkpoint import FLOAT_TYPES, Safetensors, Shapes
from ...engine.errors import InputError
from ...engine.keymap import stack_heads
from ...engine.lora import Delta
from ...engine.lora_alpha import Alpha, stated_alpha
from ...engine.weight_files import weight_files
from .config import TransformerConfig
from .keys import in_diffusers
from .recipes import find_recipe

END_EMBEDDER = "endpoint_time_embedder"  # HyperFlow's: the model's time embedder, with changes of its own

_KEY = re.compile(
    r"(?:(?:base_model|model|diffusion_model|transformer|transformer_ref|pipe|dit)\.)*(?P<flat>lora_unet_)?"
    r"(?P<module>.+?)\.(?:(?P<factor>lora_(?:A|B|down|up))(?P<peft>\.default)?(?:\.weight)?|(?P<other>alpha|diff|diff_b))"
)
_ROLES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up"}


class _Target(NamedTuple):
    """Where a module's rows lie in a canonical one."""

    module: str
    original: bool  # named as in the original release, not as in diffusers
    part: int = 0
    parts: int = 1
    reorder: Callable[[Tensor], Tensor] | None = None


def base_key(key: str) -> str:
    """The model's tensor that `key` starts from."""
    return key.replace(END_EMBEDDER, "time_embedder")


def _targets(shapes: Shapes) -> dict[str, _Target]:
    """By name with underscores for dots, as kohya writes it."""
    targets = {}
    for key in (key for key in shapes if key.endswith(".weight")):
        module, stored = key.removesuffix(".weight"), in_diffusers(key)
        for part, name in enumerate(stored.keys):
            targets[name.removesuffix(".weight")] = _Target(module, False, part, len(stored.keys), stored.reorder)
        targets.setdefault(module, _Target(module, True))
    for name, target in list(targets.items()):
        if name.startswith("time_embedder"):
            targets[f"endpoint_{name}"] = target._replace(module=f"endpoint_{target.module}")
    return {name.replace(".", "_"): target for name, target in targets.items()}


class LoraFile:
    """Opening reads the header and any alphas, and refuses a file that has a tensor which would go unused."""

    def __init__(self, path: Path, strength: float, config: TransformerConfig, shapes: Shapes) -> None:
        self.strength, self._config, self._shapes = strength, config, shapes
        self.path = weight_files(path, bool)[0]  # a folder's name tells no recipe
        self.source = Safetensors(path)
        modules = self._modules()
        self.recipe = find_recipe(self.path, self.source.metadata, any(END_EMBEDDER in name for name in modules))
        self.alpha = stated_alpha(self.path, self.source.metadata) or self._known_alpha()
        self.alpha_sources: Counter[str] = Counter()
        self.deltas: dict[str, list[Delta]] = defaultdict(list)
        for name, (target, keys) in modules.items():
            if self.style == "diffsynth" and target.module.endswith("qkv_proj") and target.original:
                target = target._replace(reorder=partial(stack_heads, heads=config.heads))
            self._add_module(name, target, keys)

    def _modules(self) -> dict[str, tuple[_Target, dict[str, str]]]:
        """Each module's target, and its keys by role. Also finds the file's style."""
        targets, styles = _targets(self._shapes), set()
        modules: dict[str, tuple[_Target, dict[str, str]]] = {}
        if not any(_KEY.fullmatch(key) for key in self.source.shapes):
            raise InputError(f"{self.path} holds no LoRA tensors; give --lora a LoRA, and a model its own flag")
        for key in sorted(self.source.shapes):
            match = _KEY.fullmatch(key)
            if not match:
                raise self._unused(key, "it is no LoRA factor, alpha or diff", "use a plain LoRA")
            if not (target := targets.get(match["module"].replace(".", "_"))):
                raise self._pruned(key) if self._config.pruned and "time_embedder" in key else self._foreign(key)
            keys = modules.setdefault(match["module"], (target, {}))[1]
            if (first := keys.setdefault(match["other"] or _ROLES[match["factor"]], key)) != key:
                raise self._unused(key, f"it repeats {first}", "save one adapter to a file")
            if target.original:
                styles.add("kohya" if match["flat"] else "diffsynth" if match["peft"] else "comfyui")
        self.style = next((style for style in ("diffsynth", "kohya", "comfyui") if style in styles), "diffusers")
        return modules

    def _known_alpha(self) -> Alpha:
        # A conversion may have changed the rank, or folded alpha into the factors.
        if self.recipe and self.recipe.alpha and "comfyui" not in self.path.name.lower():
            return Alpha("known file", self.recipe.alpha)
        return Alpha("rank")

    def _add_module(self, name: str, target: _Target, keys: dict[str, str]) -> None:
        def add(tensor: str, up: str, down: str | None = None, scale: float = 1.0) -> None:
            delta = Delta(self.source, up, down, scale * self.strength, target.part, target.parts, target.reorder)
            self._require_fit(delta, base_key(f"{target.module}.{tensor}"))
            self.deltas[f"{target.module}.{tensor}"].append(delta)

        if keys.keys() & {"down", "up", "alpha"}:
            if not keys.keys() >= {"down", "up"}:
                lone = keys.get("down") or keys.get("up") or keys["alpha"]
                raise self._unused(lone, "its module lacks a factor", "fetch the LoRA again")
            rank = max((*self.source.shapes[keys["down"]], 0)[0], 1)
            alpha = Alpha("tensor", self._scalar(keys["alpha"])) if "alpha" in keys else self.alpha
            self.alpha_sources[alpha.source] += 1
            add("weight", keys["up"], keys["down"], alpha.scale(name, rank))
        for role, tensor in (("diff", "weight"), ("diff_b", "bias")):
            if role in keys:
                add(tensor, keys[role])

    def _scalar(self, key: str) -> float:
        if math.prod(self.source.shapes[key]) == 1:
            value = float(self.source.read(key, torch.device("cpu")))
            if math.isfinite(value):
                return value
        raise InputError(f"{key} in {self.path} is not one finite number; fetch the LoRA again")

    def _require_fit(self, delta: Delta, tensor: str) -> None:
        if tensor not in self._shapes:
            raise self._foreign(delta.up)
        rows, *columns = self._shapes[tensor]
        expected = {delta.up: (rows // delta.parts, *columns)}
        if delta.down:
            rank = max((*self.source.shapes[delta.down], 0)[0], 1)
            expected = {delta.up: (rows // delta.parts, rank), delta.down: (rank, *(columns or [0]))}
        for key, shape in expected.items():
            if self.source.dtypes[key] not in (*FLOAT_TYPES, "F8_E4M3", "F8_E5M2"):
                raise InputError(f"{key} in {self.path} is {self.source.dtypes[key]}; use a 16-bit or 32-bit LoRA")
            if (found := self.source.shapes[key]) == shape:
                continue
            if "adaln" in tensor and len(found) == 2 and found[0] == shape[0] and key == (delta.down or delta.up):
                if self._config.pruned:
                    raise self._pruned(key)
                if found[1] < shape[-1]:
                    raise InputError(
                        f"{key} in {self.path} is {found[1]} wide, so it was made for a pruned transformer's AdaLN; "
                        "give --transformer that pruned file, or use the LoRA's original"
                    )
            raise InputError(
                f"{key} in {self.path} is {list(found)}, not {list(shape)}, so it is a LoRA for another model; "
                "use one made for this MiniMax H3 transformer"
            )

    def _unused(self, key: str, reason: str, advice: str) -> InputError:
        return InputError(f"{self.path} has a tensor that would go unused, {key}: {reason}; {advice}")

    def _foreign(self, key: str) -> InputError:
        return self._unused(key, "the transformer has no such layer", "use a LoRA made for this MiniMax H3 model")

    def _pruned(self, key: str) -> InputError:
        return InputError(
            f"{key} in {self.path} needs the time embedder, which this pruned transformer lacks; "
            "give --transformer an unpruned file, or use a version of the LoRA made for pruned ones"
        )
