"""One LoRA file, in any trainer's key style, as changes to a model's canonical tensors."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine.checkpoint import FLOAT_TYPES, Safetensors, Shapes
from ...engine.errors import InputError
from ...engine.keymap import KeyMap
from ...engine.lora import Delta
from ...engine.lora_alpha import Alpha
from ...engine.lora_merge import Merge
from ...engine.weight_files import weight_files
from ..lora_spec import LoraSpec

_KEY = re.compile(
    r"(?:(?:base_model|model|diffusion_model|transformer|transformer_ref|connectors|pipe|dit)\.)*(?P<flat>lora_unet_)?"
    r"(?P<module>.+?)\.(?:(?P<factor>lora_(?:A|B|down|up))(?P<peft>\.default)?(?:\.weight)?|(?P<other>alpha|diff|diff_b))"
)
_ROLES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up"}
_STYLES = "diffsynth", "kohya", "comfyui", "diffusers"  # a file has the first that any of its keys has


class Target(NamedTuple):
    """Where a module's rows lie in a canonical one."""

    module: str
    original: bool  # named as in the original release, not as in diffusers
    part: int = 0
    parts: int = 1
    reorder: Callable[[Tensor], Tensor] | None = None


def targets(shapes: Shapes, in_diffusers: KeyMap, in_original: KeyMap) -> dict[str, Target]:
    """By name with underscores for dots, as kohya writes it."""
    found: dict[str, Target] = {}
    for original, key_map in ((False, in_diffusers), (True, in_original)):
        for key in (key for key in shapes if key.endswith(".weight")):
            stored = key_map(key)
            for part, name in enumerate(stored.keys):
                target = Target(key.removesuffix(".weight"), original, part, len(stored.keys), stored.reorder)
                found.setdefault(name.removesuffix(".weight").replace(".", "_"), target)
    return found


class LoraFile:
    """Opening reads the header and any alphas, and refuses a file that has a tensor which would go unused."""

    family: str  # for messages

    def __init__(self, spec: LoraSpec, shapes: Shapes, known: Mapping[str, Target]) -> None:
        self.strength, self._shapes = spec.strength, shapes
        self.path = weight_files(spec.path, bool)[0]  # a folder's name tells no recipe
        self.source = Safetensors(spec.path)
        self.notices: list[str] = []
        self.facts: dict[str, Any] = {}  # for the run record
        modules = self._modules(known)
        self.alpha = self._alpha()
        self.alpha_sources: Counter[str] = Counter()
        self.deltas: dict[str, list[Delta]] = defaultdict(list)
        self.merges: dict[str, list[Merge]] = defaultdict(list)
        for name, (target, keys) in modules.items():
            self._add_module(name, target, keys)

    @property
    def identity(self) -> tuple[object, ...]:
        return self.source.identity, self.path, self.strength, repr(self.alpha)

    @property
    def recipe_name(self) -> str | None:
        return None

    def _alpha(self) -> Alpha:
        """Of the modules that have none of their own."""
        raise NotImplementedError

    def _style(self, key: re.Match[str], target: Target) -> str:
        raise NotImplementedError

    def _modules(self, known: Mapping[str, Target]) -> dict[str, tuple[Target, dict[str, str]]]:
        """Each module's target, and its keys by role. Also finds the file's style."""
        modules: dict[str, tuple[Target, dict[str, str]]] = {}
        styles = set()
        if not any(_KEY.fullmatch(key) for key in self.source.shapes):
            raise InputError(f"{self.path} holds no LoRA tensors; give --lora a LoRA, and a model its own flag")
        for key in sorted(self.source.shapes):
            match = _KEY.fullmatch(key)
            if not match:
                raise self._unused(key, "it is no LoRA factor, alpha or diff", "use a plain LoRA")
            if not (target := known.get(match["module"].replace(".", "_"))):
                raise self._foreign(key)
            keys = modules.setdefault(match["module"], (target, {}))[1]
            if (first := keys.setdefault(match["other"] or _ROLES[match["factor"]], key)) != key:
                raise self._unused(key, f"it repeats {first}", "save one adapter to a file")
            styles.add(self._style(match, target))
        self.style = min(styles, key=_STYLES.index)
        return modules

    def _add_module(self, name: str, target: Target, keys: dict[str, str]) -> None:
        def add(tensor: str, up: str, down: str | None = None, scale: float = 1.0) -> None:
            delta = Delta(self.source, up, down, scale * self.strength, target.part, target.parts, target.reorder)
            self._require_fit(delta, f"{target.module}.{tensor}")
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
            if self.source.shapes[key] != shape:
                raise self._misfit(key, shape, tensor, reads_inputs=key == (delta.down or delta.up))

    def _misfit(self, key: str, shape: tuple[int, ...], tensor: str, *, reads_inputs: bool) -> InputError:
        return InputError(
            f"{key} in {self.path} is {list(self.source.shapes[key])}, not {list(shape)}, so it is a LoRA for "
            f"another model; use one made for this {self.family} transformer"
        )

    def _unused(self, key: str, reason: str, advice: str) -> InputError:
        return InputError(f"{self.path} has a tensor that would go unused, {key}: {reason}; {advice}")

    def _foreign(self, key: str) -> InputError:
        return self._unused(key, "the transformer has no such layer", f"use a LoRA made for this {self.family} model")
