import math

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from h3gen.engine.random_weights import RandomWeights
from h3gen.vae import load_decoder
from h3gen.vae.preview import preview_shapes


def whole_clip(weights, latent):
    """taeh3 layer by layer in its published order, on all frames at once."""

    def conv(name, x):
        return F.conv2d(x, weights[f"decoder.{name}.weight"], weights.get(f"decoder.{name}.bias"), padding="same")

    x = conv(1, 3 * torch.tanh(latent.transpose(0, 1) / 3)).relu()
    for first in (3, 9, 15):
        for n in (first, first + 1, first + 2):
            both = torch.cat([x, F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1))], 1)
            x = (x + conv(f"{n}.conv.4", conv(f"{n}.conv.2", conv(f"{n}.conv.0", both).relu()).relu())).relu()
        x = F.interpolate(x, scale_factor=2)
        x = conv(first + 5, conv(f"{first + 4}.conv", x).reshape(-1, *x.shape[1:]))
    frames = F.pixel_shuffle(conv(22, x.relu()), 2).clamp(0, 1)
    return frames[torch.arange(len(frames)) % 20 >= 3].movedim(1, 3).numpy() * 255


def test_the_released_size():
    assert sum(map(math.prod, preview_shapes(24).values())) == 9_868_236


def test_streaming_by_block_is_the_whole_clip(tmp_path):
    source = RandomWeights("taeh3", preview_shapes(24, (16, 8, 8, 8)), torch.float32)
    weights = {key: source.read(key, torch.device("cpu")) for key in source.shapes}
    save_file(weights | {"encoder.0.weight": torch.ones(1)}, tmp_path / "taeh3.safetensors")
    latent = 3 * torch.randn(24, 12, 2, 3)
    frames = load_decoder("preview", tmp_path / "taeh3.safetensors", device="cpu")(latent)
    assert frames.shape == (39, 32, 48, 3) and frames.std() > 20
    assert np.abs(frames - whole_clip(weights, latent)).max() < 0.52
