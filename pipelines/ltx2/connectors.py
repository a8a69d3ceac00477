"""LTX-2's connectors from any layout, which turn Gemma's hidden states into the text that each stream attends to."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.runtime.memory import Footprint
from ...engine.weights.checkpoint import Checkpoint, Shapes, config_errors
from ...engine.weights.diffusers_modules import empty_module
from ...engine.weights.keymap import Component, ConfigFinder, Header, Joined, count, own_config
from ...engine.weights.loader import open_weights
from ..models.lora import Loras
from ..text.encoder import DECODING_BYTES
from .checkpoint import count_heads, in_official, official_config, to_diffusers

STREAMS = "video", "audio"
_THIRDS = "text_proj_in", "video_connector", "audio_connector"
_DEFAULTS = {  # diffusers'
    "caption_channels": 3840,
    "text_proj_in_factor": 49,
    "per_modality_projections": False,
    "proj_bias": False,
    "video_hidden_dim": 4096,
    "audio_hidden_dim": 2048,
} | {
    f"{stream}_{name}": value
    for stream in STREAMS
    for name, value in {
        "connector_num_attention_heads": 30,
        "connector_attention_head_dim": 128,
        "connector_num_layers": 2,
        "connector_num_learnable_registers": 128,
        "gated_attn": False,
    }.items()
}


def connector_shapes(config: dict[str, Any]) -> Shapes:
    config = _DEFAULTS | config
    shapes: dict[str, tuple[int, ...]] = {}

    def linear(name: str, outputs: int, inputs: int, bias: bool = True) -> None:
        shapes.update({f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {}))

    features = config["caption_channels"] * config["text_proj_in_factor"]
    if not config["per_modality_projections"]:
        linear("text_proj_in", config["caption_channels"], features, config["proj_bias"])
    for stream in STREAMS:
        name = f"{stream}_connector"
        heads = config[f"{name}_num_attention_heads"]
        width = heads * config[f"{name}_attention_head_dim"]
        if config["per_modality_projections"]:
            linear(f"{stream}_text_proj_in", config[f"{stream}_hidden_dim"], features, config["proj_bias"])
        shapes[f"{name}.learnable_registers"] = config[f"{name}_num_learnable_registers"], width
        for block in (f"{name}.transformer_blocks.{n}" for n in range(config[f"{name}_num_layers"])):
            shapes |= {f"{block}.attn1.norm_{x}.weight": (width,) for x in "qk"}
            for part in ("to_q", "to_k", "to_v", "to_out.0"):
                linear(f"{block}.attn1.{part}", width, width)
            if config[f"{stream}_gated_attn"]:
                linear(f"{block}.attn1.to_gate_logits", heads, width)
            linear(f"{block}.ff.net.0.proj", 4 * width, width)
            linear(f"{block}.ff.net.2", width, 4 * width)
    return shapes


@dataclass(frozen=True)
class Connectors:
    config: dict[str, Any]
    weights: Checkpoint
    loras: Loras
    length: int  # of the result, in tokens

    @property
    def takes(self) -> tuple[int, int]:
        """The layers and the width of the Gemma that they were trained on."""
        config = _DEFAULTS | self.config
        return config["text_proj_in_factor"] - 1, config["caption_channels"]

    @property
    def registers(self) -> list[tuple[int, ...]]:
        """For each stream, the count of the learned tokens that fill what a prompt leaves, and the width."""
        return [self.weights.shapes[f"{stream}_connector.learnable_registers"] for stream in STREAMS]

    def footprint(self, dtype: torch.dtype) -> Footprint:
        """Of the largest third, as it is read or as it runs the longest prompt."""
        (layers, width), footprints = self.takes, []
        rows = [6 * (layers + 1) * width, *(16 * stream for _, stream in self.registers)]  # temporaries, a token
        for third, row in zip(_THIRDS, rows, strict=True):
            sizes = {key: math.prod(self.weights.shapes[key]) for key in self._keys(third)}
            # A file may hold a weight in fp32, and a LoRA is merged in fp32.
            reading = max(
                size * (DECODING_BYTES if key in self.weights.encodings else 4) for key, size in sizes.items()
            )
            working = max(reading, self.length * row * dtype.itemsize)
            footprints.append(Footprint(fixed=sum(sizes.values()) * dtype.itemsize, working=working))
        return max(footprints, key=Footprint.reserved)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[dict[str, Tensor]]:
        """From each prompt's [layers + 1, tokens, width], its [length, width] for each stream, on the CPU."""
        module = empty_module("LTX2TextConnectors", self.config)
        stacks = {stream: getattr(module, f"{stream}_connector") for stream in STREAMS}
        self._fill(module, _THIRDS[0], device, dtype)
        for stack in stacks.values():  # so that the module stops at its projections, and needs no padding for them
            stack.forward = lambda x, mask: (x, mask)

        def project(states: Tensor) -> dict[str, Tensor]:
            if not states.shape[1]:
                return {name: states.new_empty(0, x) for name, (_, x) in zip(STREAMS, self.registers, strict=True)}
            states = states.to(device).permute(1, 2, 0).contiguous()
            *results, _ = module(states[None], torch.ones(1, len(states), dtype=torch.long, device=device))
            return {stream: x[0].cpu() for stream, x in zip(STREAMS, results, strict=True)}

        texts = [project(states) for states in prompts]
        for stream, stack in stacks.items():
            del stack.forward
            self._fill(module.to_empty(device="meta"), f"{stream}_connector", device, dtype)
            for text in texts:
                padding = self.length - len(text[stream])
                mask = torch.zeros(1, 1, 1, self.length, dtype=dtype, device=device)
                mask[..., :padding] = torch.finfo(dtype).min
                text[stream] = stack(F.pad(text[stream].to(device), (0, 0, padding, 0))[None], mask)[0][0].cpu()
        module.to_empty(device="meta")
        return texts

    def _keys(self, third: str) -> list[str]:
        return [key for key in self.weights.shapes if third in key]

    def _fill(self, module: Any, third: str, device: torch.device, dtype: torch.dtype) -> None:
        def read(key: str) -> Tensor:
            return (
                self.loras.read(self.weights, key, device)
                if self.loras.changes(key)
                else self.weights.read(key, device)
            )

        module.load_state_dict({key: read(key).to(dtype) for key in self._keys(third)}, strict=False, assign=True)


ROLE = "LTX-2's connectors"

_WIDTH, _STATES = 3840, 49  # of Gemma 12B
_HEAD_SIZE = 128
_BLOCKS = ("video_connector.learnable_registers",)
_PROJECTIONS = "video_text_proj_in.weight", "text_proj_in.weight"


def open_connectors(
    of_blocks: Path, of_projection: Path, text_width: Callable[[], int], model_config: ConfigFinder
) -> Component:
    """`text_width` gives Gemma's, which the shape of a projection of another size than the released does not tell."""
    files = {path: open_weights(path) for path in (of_blocks, of_projection)}
    blocks, projection = (
        Header(files[path], ROLE, *map(in_official, anchors), *anchors, rename=to_diffusers)
        for path, anchors in ((of_blocks, _BLOCKS), (of_projection, _PROJECTIONS))
    )
    metadata = files[of_blocks].metadata
    with config_errors(of_blocks, ROLE):
        config = json.loads(metadata.get("h3gen_connectors", "{}"))
        config = config or own_config(of_blocks, ROLE, "text_proj_in_factor")
        config = config or _measured(blocks, projection, official_config(metadata), text_width, model_config)
        shapes = connector_shapes(config)

    def part(header: Header, mark: str) -> Checkpoint:
        return header.present({key: x for key, x in shapes.items() if mark in key}, spare=lambda key: mark not in key)

    return config, Joined(part(blocks, "_connector."), part(projection, "text_proj_in."))


def _measured(
    blocks: Header,
    projection: Header,
    official: dict[str, Any],
    text_width: Callable[[], int],
    model_config: ConfigFinder,
) -> dict[str, Any]:
    apart = _PROJECTIONS[0] in projection.shapes
    name = _PROJECTIONS[0 if apart else 1]
    outputs, features = projection.sizes(name, 2)
    caption = outputs if not apart else _WIDTH if features == _WIDTH * _STATES else text_width()
    config = {
        "caption_channels": caption,
        "text_proj_in_factor": features // caption,
        "per_modality_projections": apart,
        "proj_bias": name.replace("weight", "bias") in projection.shapes,
        "rope_type": official.get("rope_type", "split"),
        "connector_rope_base_seq_len": official.get("connector_positional_embedding_max_pos", [4096])[0],
    }
    for stream in "video", "audio":
        connector, attention = f"{stream}_connector", f"{stream}_connector.transformer_blocks.0.attn1"
        registers, width = blocks.sizes(f"{connector}.learnable_registers", 2)
        stated = {f"{connector}_attention_head_dim": official.get("connector_attention_head_dim")} | official
        heads = count_heads(blocks, attention, f"{connector}_", stated, model_config, _HEAD_SIZE)
        config |= {
            f"{connector}_num_attention_heads": heads,
            f"{connector}_attention_head_dim": width // heads,
            f"{connector}_num_layers": count(blocks.shapes, f"{connector}.transformer_blocks"),
            f"{connector}_num_learnable_registers": registers,
            f"{stream}_gated_attn": f"{attention}.to_gate_logits.weight" in blocks.shapes,
            f"{stream}_hidden_dim": width,
        }
    return config
