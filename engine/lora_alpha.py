"""Where trainers leave a LoRA's alpha, which scales each module's change by alpha / rank."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import InputError, brief
from .files import read_json

_METADATA_FIELDS = ("alpha", "lora_alpha", "ss_network_alpha")


@dataclass(frozen=True)
class Alpha:
    source: str
    value: float | None = None  # None stands for each module's rank
    by_module: Mapping[re.Pattern[str], float] = field(default_factory=dict)
    root_of_rank: bool = False  # rank-stabilised training divides by that instead
    rank: float | None = None  # as PEFT's config of a LoKr states it
    rank_by_module: Mapping[re.Pattern[str], float] = field(default_factory=dict)

    def scale(self, module: str, rank: float) -> float:
        value = _matching(self.by_module, module, self.value)
        return 1.0 if value is None else value / (math.sqrt(rank) if self.root_of_rank else rank)

    def stated_rank(self, module: str) -> float | None:
        return _matching(self.rank_by_module, module, self.rank)


def stated_alpha(path: Path, metadata: Mapping[str, str]) -> Alpha | None:
    """The alpha of a whole file, from its header or from the config that PEFT saves beside it."""
    beside = path.with_name("adapter_config.json")
    try:
        if "lora_adapter_metadata" in metadata:  # diffusers puts the component's name before each field
            config = {
                key.split(".", 1)[-1]: item for key, item in json.loads(metadata["lora_adapter_metadata"]).items()
            }
            return _from_peft("metadata lora_adapter_metadata", config)
        for name in _METADATA_FIELDS:
            if metadata.get(name, "None") not in ("None", "Dynamic"):  # kohya's words for none, and for one a module
                return Alpha(f"metadata {name}", _finite(metadata[name]))
        if path.name.lower().startswith("adapter_model") and beside.exists():
            return _from_peft(beside.name, read_json(beside))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, re.error) as error:
        raise InputError(f"cannot read the alpha of {path} ({brief(error)}); correct it, or fetch it again") from error
    return None


def _from_peft(source: str, config: dict[str, Any]) -> Alpha:
    def patterns(name: str) -> dict[re.Pattern[str], float]:
        return {re.compile(rf"(.*\.)?({pattern})"): _finite(x) for pattern, x in (config.get(name) or {}).items()}

    if config.get("peft_type") not in ("LOKR", "LOHA"):
        return Alpha(source, _finite(config["lora_alpha"]), patterns("alpha_pattern"), bool(config.get("use_rslora")))
    rank, ranks = _finite(config["r"]), patterns("rank_pattern")
    if min([rank, *ranks.values()]) < 1:
        raise ValueError("a rank is under 1")
    return Alpha(source, _finite(config["alpha"]), patterns("alpha_pattern"), rank=rank, rank_by_module=ranks)


def _matching(by_module: Mapping[re.Pattern[str], float], module: str, usual: float | None) -> float | None:
    return next((value for pattern, value in by_module.items() if pattern.fullmatch(module)), usual)


def _finite(text: str | float) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"it is {text}")
    return value
