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
from ...engine.lora_merge import Kind, Merge
from ...engine.weight_files import weight_files
from ..lora_spec import LoraSpec

_KEY = re.compile(
    r"(?:(?:base_model|model|diffusion_model|transformer|transformer_ref|connectors|pipe|dit)\.)*"
    r"(?P<flat>(?:lora_unet|lycoris)_(?:model_)?)?(?P<module>.+?)\."
    r"(?P<role>lora_(?:A|B|down|up|magnitude_vector)|lokr_w[12](?:_[ab])?|hada_w[12]_[ab]"
    r"|dora_scale|magnitude|alpha|diff|diff_b)"
    r"(?P<peft>\.default)?(?:\.weight)?"
)
_ROLES = {  # any other keeps its name
    **dict.fromkeys(("lora_A", "lora_down"), "down"),
    **dict.fromkeys(("lora_B", "lora_up"), "up"),
    **dict.fromkeys(("lora_magnitude_vector", "dora_scale"), "magnitude"),
}
_FORMS: list[tuple[Kind, tuple[tuple[str, ...], ...]]] = [  # the roles of each matrix, whole or as two factors
    ("lora", (("up", "down"),)),
    ("loha", (("hada_w1_a", "hada_w1_b"), ("hada_w2_a", "hada_w2_b"))),
    *(
        ("lokr", (first, second))
        for first in (("lokr_w1",), ("lokr_w1_a", "lokr_w1_b"))
        for second in (("lokr_w2",), ("lokr_w2_a", "lokr_w2_b"))
    ),
]
_STYLES = "diffsynth", "kohya", "comfyui", "diffusers"  # a file has the first that any of its keys has


class LoraTarget(NamedTuple):
    """Where a module's rows lie in a canonical one."""

    module: str
    original: bool  # named as in the original release, not as in diffusers
    part: int = 0
    parts: int = 1
    reorder: Callable[[Tensor], Tensor] | None = None

    @property
    def placement(self) -> tuple[int, int, Callable[[Tensor], Tensor] | None]:
        return self.part, self.parts, self.reorder


class Module(NamedTuple):
    """The tensors of a file that change one layer."""

    name: str  # as the file has it, less any prefix
    target: LoraTarget
    keys: dict[str, str]  # by role


def targets(shapes: Shapes, in_diffusers: KeyMap, in_original: KeyMap) -> dict[str, LoraTarget]:
    """By name with underscores for dots, as kohya writes it."""
    found: dict[str, LoraTarget] = {}
    for original, key_map in ((False, in_diffusers), (True, in_original)):
        for key in (key for key in shapes if key.endswith(".weight")):
            stored = key_map(key)
            for part, name in enumerate(stored.keys):
                target = LoraTarget(key.removesuffix(".weight"), original, part, len(stored.keys), stored.reorder)
                found.setdefault(name.removesuffix(".weight").replace(".", "_"), target)
    return found


class LoraFile:
    """Opening reads the header and a few small tensors, and refuses a file that has a tensor which would go unused."""

    family: str  # for messages

    def __init__(self, spec: LoraSpec, shapes: Shapes, known: Mapping[str, LoraTarget]) -> None:
        self.strength, self._spec, self._shapes = spec.strength, spec, dict(shapes)
        self.path = weight_files(spec.path, bool)[0]
        self.source = Safetensors(spec.path)
        self.notices: list[str] = []
        self.facts: dict[str, Any] = {}  # for the run record
        modules = self._modules(known)
        self.alpha = self._alpha()
        self.alpha_sources: Counter[str] = Counter()
        self.deltas: dict[str, list[Delta]] = defaultdict(list)
        self.merges: dict[str, list[Merge]] = defaultdict(list)
        for module in self._in_order(modules, spec.qkv_layout):
            self._add_module(module)

    @property
    def identity(self) -> tuple[object, ...]:
        return self.source.identity, self.path, self.strength, repr(self.alpha)

    @property
    def recipe_name(self) -> str | None:
        return None

    def _alpha(self) -> Alpha:
        """Of the modules that have none of their own."""
        raise NotImplementedError

    def _style(self, key: re.Match[str], target: LoraTarget) -> str:
        raise NotImplementedError

    def _in_order(self, modules: list[Module], stated: str | None) -> list[Module]:
        """The modules, with the rows of any fused q, k and v put in the canonical order."""
        if stated:
            self.notices.append(f":{stated} is not used: {self.path.name} has no fused q, k and v")
        return modules

    def _low_rank_target(self, module: Module) -> str:
        """The weight that a plain LoRA's factors change."""
        return f"{module.target.module}.weight"

    def _modules(self, known: Mapping[str, LoraTarget]) -> list[Module]:
        """The file's keys, grouped by layer. Also finds the file's style."""
        modules: dict[str, Module] = {}
        styles = set()
        if not any(_KEY.fullmatch(key) for key in self.source.shapes):
            raise InputError(f"{self.path} holds no LoRA tensors; give --lora a LoRA, and a model its own flag")
        for key in sorted(self.source.shapes):
            match = _KEY.fullmatch(key)
            if not match:
                raise self._unused(key, "it is no part of a LoRA, LoKr, LoHa or DoRA", "use one of those")
            if not (target := known.get(match["module"].replace(".", "_"))):
                raise self._foreign(key)
            keys = modules.setdefault(match["module"], Module(match["module"], target, {})).keys
            if (first := keys.setdefault(_ROLES.get(match["role"], match["role"]), key)) != key:
                raise self._unused(key, f"it repeats {first}", "save one adapter to a file")
            styles.add(self._style(match, target))
        self.style = min(styles, key=_STYLES.index)
        return list(modules.values())

    def _add_module(self, module: Module) -> None:
        target, keys = module.target, module.keys
        if keys.keys() - {"diff", "diff_b"}:
            self._add_factors(module)
        for role, name in (("diff", "weight"), ("diff_b", "bias")):
            if role in keys:
                tensor = f"{target.module}.{name}"
                self._require_fit({keys[role]: self._sides(tensor, target, keys[role])}, tensor)
                self.deltas[tensor].append(Delta(self.source, keys[role], None, self.strength, *target.placement))

    def _add_factors(self, module: Module) -> None:
        target, (kind, matrices), magnitude = module.target, self._form(module), module.keys.get("magnitude")
        low_rank = kind == "lora" and magnitude is None
        tensor = self._low_rank_target(module) if low_rank else f"{target.module}.weight"
        rows, columns = (*self._sides(tensor, target, matrices[0][0]), 0)[:2]
        expected: dict[str, tuple[int, ...]] = {}
        sides, rank = [(rows, columns)] * len(matrices), None
        if kind == "lokr":
            outer = self._side(matrices[0][0], 0), self._side(matrices[0][-1], 1)
            if rows % outer[0] or columns % outer[1]:
                raise self._other_model(matrices[0][0], f"no Kronecker factor of {[rows, columns]}")
            sides = [outer, (rows // outer[0], columns // outer[1])]
        for matrix, (n, k) in zip(matrices, sides, strict=True):
            if len(matrix) == 2:
                rank = self._side(matrix[1], 0)
                expected |= {matrix[0]: (n, rank), matrix[1]: (rank, k)}
            else:
                expected[matrix[0]] = n, k
        if magnitude:
            found = self.source.shapes[magnitude]
            expected[magnitude] = found if found in ((rows,), (1, columns)) else (rows, 1)
        self._require_fit(expected, tensor)

        scale = self._scale(module, rank)
        if low_rank:
            ((up, down),) = matrices
            self.deltas[tensor].append(Delta(self.source, up, down, scale * self.strength, *target.placement))
        else:
            merge = Merge(self.source, kind, matrices, magnitude, scale, self.strength, *target.placement)
            self.merges[tensor].append(merge)

    def _form(self, module: Module) -> tuple[Kind, tuple[tuple[str, ...], ...]]:
        """The kind of a module, and the keys of its matrices."""
        roles = module.keys.keys() - {"alpha", "magnitude", "diff", "diff_b"}
        key = module.keys[min(roles or module.keys.keys() - {"diff", "diff_b"})]  # for messages
        lacking = False
        for kind, matrices in _FORMS:
            needed = {role for matrix in matrices for role in matrix}
            if roles == needed:
                return kind, tuple(tuple(module.keys[role] for role in matrix) for matrix in matrices)
            lacking |= roles < needed
        if lacking:
            raise self._unused(key, "its module lacks a factor", "fetch the LoRA again")
        raise self._unused(key, "its module has the factors of several adapters", "save one adapter to a file")

    def _scale(self, module: Module, rank: float | None) -> float:
        """Alpha over the rank. A LoKr of two whole matrices has no rank, and only PEFT scales one."""
        if rank is None and (rank := self.alpha.stated_rank(module.name)) is None:
            return 1.0
        alpha = Alpha("tensor", self._scalar(module.keys["alpha"])) if "alpha" in module.keys else self.alpha
        self.alpha_sources[alpha.source] += 1
        return alpha.scale(module.name, rank)

    def _scalar(self, key: str) -> float:
        if math.prod(self.source.shapes[key]) == 1:
            value = float(self.source.read(key, torch.device("cpu")))
            if math.isfinite(value):
                return value
        raise InputError(f"{key} in {self.path} is not one finite number; fetch the LoRA again")

    def _side(self, key: str, dimension: int) -> int:
        """A size of a matrix in the file. It is 1 where there is none, so that `_require_fit` refuses the tensor."""
        return max((*self.source.shapes[key], 0, 0)[dimension], 1)

    def _sides(self, tensor: str, target: LoraTarget, key: str) -> tuple[int, ...]:
        """The shape of the part of the model's `tensor` that the file's `key` changes."""
        if tensor not in self._shapes:
            raise self._foreign(key)
        rows, *columns = self._shapes[tensor]
        return rows // target.parts, *columns

    def _is_float(self, key: str) -> bool:
        return self.source.dtypes[key] in (*FLOAT_TYPES, "F8_E4M3", "F8_E5M2")

    def _require_fit(self, expected: Shapes, tensor: str) -> None:
        for key, shape in expected.items():
            if not self._is_float(key):
                raise InputError(f"{key} in {self.path} is {self.source.dtypes[key]}; use a 16-bit or 32-bit LoRA")
            if self.source.shapes[key] != shape:
                raise self._misfit(key, shape, tensor)

    def _misfit(self, key: str, shape: tuple[int, ...], tensor: str) -> InputError:
        return self._other_model(key, f"not {list(shape)}")

    def _other_model(self, key: str, fault: str) -> InputError:
        return InputError(
            f"{key} in {self.path} is {list(self.source.shapes[key])}, {fault}, so it is a LoRA for "
            f"another model; use one made for this {self.family} transformer"
        )

    def _unused(self, key: str, reason: str, advice: str) -> InputError:
        return InputError(f"{self.path} has a tensor that would go unused, {key}: {reason}; {advice}")

    def _foreign(self, key: str) -> InputError:
        return self._unused(key, "the transformer has no such layer", f"use a LoRA made for this {self.family} model")
