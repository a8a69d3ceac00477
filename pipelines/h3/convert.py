"""The transformer or the text encoder, from any layout, as one quantised file in ComfyUI's."""

import json
import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from ...engine.checkpoint import Checkpoint
from ...engine.device import Device
from ...engine.errors import InputError
from ...engine.formats import MX_GROUP, Format, Operand
from ...engine.numerics import require_finite
from ...engine.quantised.writer import as_comfy, as_nf4, rounded, write_layers
from ...engine.record import Progress, log
from ...engine.weights import FORMAT_VERSION
from .model import Model

_LARGE = re.compile(r"(blocks|model\.layers)\.\d+\.(attn|self_attn|mlp)\.(\w+_proj|fc\d)\.weight")


@dataclass(frozen=True)
class _Contents:
    tensors: dict[str, tuple[Checkpoint, str]]  # where each of the new file's keys comes from
    metadata: dict[str, str] = field(default_factory=dict)
    extras: dict[str, Tensor] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def convert(model: Model, component: str, precision: str, output: Path, device: Device, progress: Progress) -> None:
    """Under `auto`, a layer that is already in an 8-bit format is copied as it is."""
    if precision == "nf4" and not find_spec("bitsandbytes"):
        raise InputError("writing NF4 needs bitsandbytes; run `pip install bitsandbytes`")
    if output.resolve() in {file.resolve() for file in model.weight_files()}:
        raise InputError(f"{output} is one of the model's own files and would be overwritten; name another output")
    contents = _transformer(model) if component == "transformer" else _text_encoder(model)
    notices, targets, size = list(contents.notices), {}, 0.0
    if component.replace("-", "_") not in model.overrides and model.defaults.notice:
        notices.append(model.defaults.notice)
    for name, (weights, key) in contents.tensors.items():
        encoding, shape = weights.encodings.get(key), weights.shapes[key]
        own = encoding.format.value if encoding and encoding.format else None
        if _LARGE.fullmatch(name):
            if shape[1] % MX_GROUP:
                raise InputError(f"{key} is {shape[1]} wide, and quantising needs a multiple of 32; use it as it is")
            targets[name] = (own or _best_for(device)) if precision == "auto" else precision
            if encoding and own != targets[name]:
                notices.append(f"the {encoding.name} weights of {weights.name} are rounded a second time")
        elif own:
            targets[name] = own
        size += math.prod(shape) * (2 if name not in targets else 0.5 if targets[name] == "nf4" else 1)
    if size > (free := shutil.disk_usage(output.resolve().parent).free):
        raise InputError(f"{output} needs about {size / 1e9:.1f} GB, and its disk has {free / 1e9:.1f}; make room")
    for notice in dict.fromkeys(notices):
        log.warning("%s", notice)

    def layers() -> Iterator[dict[str, Tensor]]:
        yield contents.extras
        for done, (name, (weights, key)) in enumerate(contents.tensors.items(), 1):
            yield _layer(name, weights, key, targets.get(name), device.where)
            progress("convert", done, len(contents.tensors))

    metadata = {"format": "pt", "h3gen_format": FORMAT_VERSION, **contents.metadata}
    write_layers(output, layers(), len(contents.tensors) + 1, metadata)
    formats = dict.fromkeys(targets.values())
    log.warning("wrote %.3g GB, with the large linears in %s", output.stat().st_size / 1e9, " and ".join(formats))


def _best_for(device: Device) -> str:
    """The format with this GPU's fastest GEMM. Every other GPU has one for INT8."""
    return "mxfp8" if device.has_mxfp8 else "fp8" if device.has_fp8 else "int8"


def _layer(name: str, weights: Checkpoint, key: str, target: str | None, where: torch.device) -> dict[str, Tensor]:
    encoding = weights.encodings.get(key)
    if encoding and encoding.format and encoding.format.value == target:
        stored = weights.stored(key, where)
        assert isinstance(stored, Operand)
        return as_comfy(name, stored, encoding.full_precision)
    weight = weights.read(key, where)
    require_finite(weight, f"{key} in {weights.name}", "download it again")
    if target is None:
        return {name: weight.bfloat16() if encoding else weight}
    return as_nf4(name, weight) if target == "nf4" else as_comfy(name, rounded(weight, Format(target)))


def _transformer(model: Model) -> _Contents:
    config, weights = model.transformer
    metadata = {"qkv_layout": "stacked", "h3gen_config": json.dumps(asdict(config))}
    metadata |= {"partition": model.partition} if model.partition else {}
    metadata |= {"h3gen_random": "true"} if model.has_random_transformer else {}
    frequencies = config.rope_theta ** -(torch.arange(config.rope_frequencies) / config.rope_frequencies)
    notices = list(model.file_notices)
    if model.facts.get("qkv_layout") in ("stacked", "interleaved"):  # the new file will state it as a fact
        notices.append("q, k and v are read as {qkv_layout} (evidence: {qkv_evidence})".format(**model.facts))
    return _Contents({key: (weights, key) for key in weights.shapes}, metadata, {"rope.inv_freq": frequencies}, notices)


def _text_encoder(model: Model) -> _Contents:
    weights = model.text_encoder.weights
    tensors = {f"model.{key}": (weights, key) for key in weights.shapes}
    try:
        _, tower = model.vision_tower
    except InputError as error:
        return _Contents(tensors, notices=[f"the new file will encode no pictures: {error}"])
    return _Contents(tensors | {f"visual.{key}": (tower, key) for key in tower.shapes})
