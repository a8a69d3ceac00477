import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from h3gen.engine.errors import InputError
from h3gen.engine.weights.checkpoint import RandomWeights
from h3gen.vae import load_decoder
from h3gen.vae.catalog import LTX2_DECODERS
from h3gen.vae.h3.preview import preview_shapes
from h3gen.vae.ltx2.preview import ltx2_preview_shapes, ltx2_preview_source


def whole_clip(weights, latent, pixels):
    """Layer by layer in the published order, on all frames at once."""

    def conv(name, x):
        weight, bias = weights[f"decoder.{name}.weight"], weights.get(f"decoder.{name}.bias")
        return F.conv2d(x, weight, bias, padding="same", groups=x.shape[1] // weight.shape[1])

    x = conv(1, 3 * torch.tanh(latent.transpose(0, 1) / 3)).relu()
    for first in (3, 9, 15):
        for n in (first, first + 1, first + 2):
            both = torch.cat([x, F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1))], 1)
            y = conv(f"{n}.conv.4", conv(f"{n}.conv.2", conv(f"{n}.conv.0", both).relu()).relu())
            x = (x + (conv(f"{n}.conv.6", y.relu()) if "decoder.3.conv.6.bias" in weights else y)).relu()
        x = F.interpolate(x, scale_factor=2)
        x = conv(first + 5, conv(f"{first + 4}.conv", x).reshape(-1, *x.shape[1:]))
    return F.pixel_shuffle(conv(22, x.relu()), pixels).clamp(0, 1).movedim(1, 3).numpy() * 255


def test_the_released_size():
    assert sum(map(math.prod, preview_shapes(24).values())) == 9_868_236
    assert sum(map(math.prod, ltx2_preview_shapes(128).values())) == 10_194_160
    assert sum(map(math.prod, ltx2_preview_shapes(128, (1024, 512, 256, 64), wide=True).values())) == 28_607_536


def test_streaming_by_block_is_the_whole_clip(tmp_path):
    source = RandomWeights("taeh3", preview_shapes(24, (16, 8, 8, 8)), torch.float32)
    weights = {key: source.read(key, torch.device("cpu")) for key in source.shapes}
    save_file(weights | {"encoder.0.weight": torch.ones(1)}, tmp_path / "taeh3.safetensors")
    latent = 3 * torch.randn(24, 12, 2, 3)
    frames = load_decoder("preview", tmp_path / "taeh3.safetensors", device="cpu")(latent)
    assert frames.shape == (39, 32, 48, 3) and frames.std() > 20
    assert np.abs(frames - whole_clip(weights, latent, 2)[np.arange(48) % 20 >= 3]).max() < 0.52


@pytest.mark.parametrize("wide", [False, True])
def test_taeltx_drops_only_the_first_seven_frames(cpu, wide):
    stored = RandomWeights("taeltx", ltx2_preview_shapes(8, (128, 16, 8, 8), wide), torch.float32)
    weights, latent = {key: stored.read(key, cpu.torch_device) for key in stored.shapes}, 3 * torch.randn(8, 3, 2, 3)
    frames = LTX2_DECODERS["preview"].build(ltx2_preview_source(stored), "auto", cpu)(latent)
    assert frames.shape == (17, 64, 96, 3) and frames.std() > 20
    assert np.abs(frames - whole_clip(weights, latent, 4)[7:]).max() < 0.52


def test_taeh3_is_not_taken_for_taeltx():
    with pytest.raises(InputError, match="taeltx"):
        ltx2_preview_source(RandomWeights("taeh3", preview_shapes(24), torch.float32))
