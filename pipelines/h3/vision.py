"""What the text encoder sees of a picture or a video: Qwen3-VL's vision tower, called from transformers."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...engine.borrowed import filled, module_shapes
from ...engine.checkpoint import Checkpoint, Shapes, anything, config_errors, require_shapes
from ...engine.files import read_json


class Sight(NamedTuple):
    """One picture, or one pair of a video's frames, as tokens on the CPU."""

    grid: tuple[int, int]  # tokens down and across
    features: Tensor  # [1 + early layers, tokens, width]: the embeddings, then what each early layer has added to it


@dataclass(frozen=True)
class PixelRange:
    """The tower is shown at least and at most this many pixels, over all of the frames."""

    least: int
    most: int

    def overridden_by(self, path: Path | None) -> "PixelRange":
        if path is None:
            return self
        with config_errors(path, "Qwen3-VL's processor"):
            size = read_json(path)["size"]
            return replace(self, least=int(size["shortest_edge"]), most=int(size["longest_edge"]))


PICTURE_PIXELS, VIDEO_PIXELS = PixelRange(2**16, 2**24), PixelRange(2**12, 3 * 2**23)


def vision_shapes(config: dict[str, Any]) -> Shapes:
    return module_shapes(_empty_model(config))


class VisionTower:
    """Checked from its headers when it is made. Its weights are on the device only during a call."""

    def __init__(self, config: dict[str, Any], weights: Checkpoint) -> None:
        model = _empty_model(config)
        shapes, full = module_shapes(model), model.config
        require_shapes(weights, shapes, "H3's text encoder with its vision tower", spare=anything)
        self._parameters = sum(map(math.prod, shapes.values()))
        self._config, self._weights = config, weights
        self.identity = weights.identity, config
        self._patch, self._merge, self._width = full.patch_size, full.spatial_merge_size, full.hidden_size
        self.depth: int = full.temporal_patch_size  # frames a token
        self.side: int = self._patch * self._merge  # pixels a token, each way

    def peak_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """The weights, and for each patch its pixels and a block's temporaries, which rope takes to fp32."""
        patch = 4 * (3 * self.depth * self._patch**2 + 7 * self._width) + 9 * self._width * dtype.itemsize
        return self._parameters * dtype.itemsize + tokens * self._merge**2 * patch

    def fit(self, frames: Tensor, pixels: PixelRange) -> Tensor:
        """uint8 [F, H, W, 3], resized as Qwen3-VL's processors do it."""
        count, *sides, _ = frames.shape
        count += -count % self.depth if count > 1 else 0
        size = [round(side / self.side) * self.side for side in sides]
        if count * math.prod(size) > pixels.most:
            shrink = math.sqrt(count * math.prod(sides) / pixels.most)
            size = [max(math.floor(side / shrink / self.side), 1) * self.side for side in sides]
        elif count * math.prod(size) < pixels.least:
            grow = math.sqrt(pixels.least / (count * math.prod(sides)))
            size = [math.ceil(side * grow / self.side) * self.side for side in sides]
        if size == sides:
            return frames
        if frames.is_meta:
            return frames.new_empty(len(frames), *size, 3)
        if count == 1:
            picture = Image.fromarray(frames[0].numpy()).resize((size[1], size[0]), Image.Resampling.BICUBIC)
            return torch.from_numpy(np.array(picture))[None]
        return F.interpolate(frames.movedim(3, 1), size, mode="bicubic", antialias=True).movedim(1, 3)

    @torch.no_grad()
    def __call__(self, views: list[Tensor], where: torch.device, dtype: torch.dtype) -> list[Sight]:
        """A view is `depth` fitted frames, or one that stands for them all."""
        model = _empty_model(self._config)
        filled(model, self._weights, module_shapes(model), where, dtype)
        for module in model.modules():
            if hasattr(module, "inv_freq"):  # the rope frequencies are in no file
                model._init_weights(module.to_empty(device=where))

        def look(frames: Tensor) -> Sight:
            down, across = (side // self.side for side in frames.shape[1:3])
            pixels = (frames.to(where) / 127.5 - 1).expand(self.depth, -1, -1, -1)
            cut = pixels.reshape(self.depth, down, self._merge, self._patch, across, self._merge, self._patch, 3)
            patches = cut.permute(1, 4, 2, 5, 7, 0, 3, 6).flatten(4).flatten(0, 3)
            grid = torch.tensor([[1, down * self._merge, across * self._merge]], device=where)
            out = model(patches.to(dtype), grid_thw=grid)
            return Sight((down, across), torch.stack([out.pooler_output, *out.deepstack_features]).cpu())

        return [look(frames) for frames in views]


def _empty_model(config: dict[str, Any]) -> Any:
    from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel

    with torch.device("meta"):
        return Qwen3VLVisionModel(Qwen3VLVisionConfig(**config)).eval()
