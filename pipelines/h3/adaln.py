"""AdaLN as tables. It depends on the time alone, so its 13 B parameters pass through once a schedule, in fp32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.measure.record import Run, version
from ...engine.ops.rowwise import Norm
from ...engine.tensor_cache import TensorCache
from ...engine.weights.checkpoint import Checkpoint
from .config import H3Config
from .layout import MODALITIES
from .lora import END_EMBEDDER, UNPRUNED, H3Loras
from .sampler import H3Schedule

Read = Callable[[str], Tensor]
Branch = tuple[Tensor, Tensor]  # a LoRA's: the time features after its factor A, and its factor B
CACHED_STEPS = 10  # a longer schedule has large tables, and hardly notices the wait
CACHED_SCHEDULES = 8


class H3Modulation(NamedTuple):
    """One sub-layer at one step: how each kind of row is normalised going in, and gated coming out."""

    norm: Norm
    gate: Tensor | None = None


class StepTable(NamedTuple):
    blocks: list[tuple[H3Modulation, H3Modulation]]  # attention, then feed-forward
    final: Norm


@dataclass(frozen=True)
class Tables:
    """In host memory, at 19 MB a step. A gain is the norm's weight times (1 + scale)."""

    config: H3Config
    blocks: Tensor  # [steps, layers, 2 sub-layers, (shift, gain, gate), kinds, width]
    final: Tensor  # [steps, (shift, gain), kinds, width]

    def step(self, index: int, device: torch.device) -> StepTable:
        def modulation(shift: Tensor, gain: Tensor, gate: Tensor) -> H3Modulation:
            return H3Modulation(Norm(gain, self.config.eps, shift), gate)

        blocks = [(modulation(*first), modulation(*second)) for first, second in self.blocks[index].to(device)]
        shift, gain = self.final[index].to(device)
        return StepTable(blocks, Norm(gain, self.config.final_eps, shift))


def cached_tables(
    config: H3Config,
    weights: Checkpoint,
    schedule: H3Schedule,
    token_types: int,
    device: torch.device,
    loras: H3Loras,
    run: Run,
) -> Tables:
    """From disk, which spares a new process 26 GB of reading. Unless a LoRA changes them, as it counts its uses."""
    adapted = loras.identity_at({key for key in weights.shapes if ".attn." not in key and ".mlp." not in key})
    if adapted or loras.end_gate is not None or config.pruned or schedule.steps > CACHED_STEPS:
        return tabulate(config, weights, schedule, token_types, device, loras)
    cache = TensorCache("tables", "AdaLN's tables", run.warn, CACHED_SCHEDULES)
    arithmetic = device.type, torch.backends.cuda.matmul.fp32_precision
    key = version("h3gen"), weights.identity, config, schedule.times()[:, :token_types].tolist(), arithmetic
    if stored := cache.get(key):
        return Tables(config, **stored)
    tables = tabulate(config, weights, schedule, token_types, device, loras)
    cache.put(key, {"blocks": tables.blocks, "final": tables.final})
    return tables


def tabulate(
    config: H3Config, weights: Checkpoint, schedule: H3Schedule, token_types: int, device: torch.device, loras: H3Loras
) -> Tables:
    """The tables of every step, for the first `kinds` kinds of row."""

    def read(name: str) -> Tensor:
        return loras.read(weights, name, device)

    times = schedule.times()[:, :token_types].to(device)
    if config.pruned:
        features = unpruned = _on_curve(read("adaln_t_table"), times)
        if embedder := loras.time_embedder:
            unpruned = F.silu(_embedded(lambda name: embedder.read(name, device).float(), "time_embedder", times))
    else:
        features = _embedded(read, "time_embedder", times)
        if loras.end_gate is not None:
            ends = _embedded(read, END_EMBEDDER, schedule.end_times()[:, :token_types].to(device))
            features = features.lerp(ends, loras.end_gate)
        features = unpruned = F.silu(features)

    def branches(key: str) -> list[Branch]:
        pairs = (features, loras.factors(key, device)), (unpruned, loras.factors(UNPRUNED + key, device))
        return [(x @ lora.down.T, lora.up) for x, lora in pairs if lora]

    blocks = torch.empty(schedule.steps, config.layers, 2, 3, token_types, config.width)
    for n in range(config.layers):
        weight, bias = (f"blocks.{n}.adaln_proj.linear.{part}" for part in ("weight", "bias"))
        table = _block_table(features, loras.merged(weight, weights.read(weight, device)), read(bias), branches(weight))
        norms = torch.stack([read(f"blocks.{n}.norm{i}.weight") for i in (1, 2)])
        table[:, :, 1] = (1 + table[:, :, 1]) * norms[:, None]
        blocks[:, n] = table

    final = _linear(read, "final_layer.adaln_proj.linear", features)
    if lora := loras.factors(f"{UNPRUNED}final_layer.adaln_proj.linear.weight", device):
        final += unpruned @ lora.down.T @ lora.up.T
    shift, scale = final.chunk(2, -1)
    return Tables(config, blocks, torch.stack([shift, (1 + scale) * read("final_layer.norm.weight")], 1).cpu())


def _block_table(features: Tensor, weight: Tensor, bias: Tensor, branches: Sequence[Branch]) -> Tensor:
    """Each kind of row takes its modality's third of the weight, which is too large to widen to fp32 whole."""
    entries = []
    for kind, (x, third) in enumerate(zip(features.unbind(1), MODALITIES, strict=False)):
        entry = F.linear(x, weight.chunk(3)[third].float(), bias.chunk(3)[third])
        for inner, up in branches:
            entry += inner[:, kind] @ up.chunk(3)[third].T
        entries.append(entry.view(len(x), 2, 3, -1))
    return torch.stack(entries, 3)


def _linear(read: Read, name: str, x: Tensor) -> Tensor:
    return F.linear(x, read(f"{name}.weight"), read(f"{name}.bias"))


def _embedded(read: Read, name: str, times: Tensor) -> Tensor:
    weight = read(f"{name}.proj_in.weight")
    half = weight.shape[1] // 2
    angles = times[..., None] * torch.exp(-math.log(10000) * torch.arange(half, device=times.device) / half)
    hidden = F.linear(torch.cat([angles.cos(), angles.sin()], -1), weight, read(f"{name}.proj_in.bias"))
    return _linear(read, f"{name}.proj_out", F.silu(hidden))


def _on_curve(curve: Tensor, times: Tensor) -> Tensor:
    """A pruned model has, for its time embedder and the SiLU after it, a few coordinates at evenly spaced times."""
    place = times.clamp(0, 1) * (len(curve) - 1)
    below = place.long().clamp(max=len(curve) - 2)
    return curve[below].lerp(curve[below + 1], (place - below)[..., None])
