"""The tiny models that the releases' files were made with. They cannot change, since those files cannot."""

import re
import zlib
from unittest.mock import patch

import numpy as np
import torch

from .. import ltx2_models, oracle


def settled_tensor(key, shape):
    """A weight that its name alone decides. It takes few values, so its file compresses well."""
    signs = torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).randint(-1, 2, shape))
    inputs = signs[0].numel()
    return (signs * inputs**-0.5 if inputs > 1 else signs / 8 + bool(re.search("weight|std", key))).float()


def settled(module):
    drawn = {key: x for key, x in module.named_buffers() if re.search("latents_|mel_stft", key)}
    for key, x in (dict(module.named_parameters()) | drawn).items():
        x.data = settled_tensor(key, x.shape)
    return module


def save_models(folder):
    oracle.save(oracle.lasting_components(), folder / "h3")
    with patch.multiple(ltx2_models, HEAD_SIZE=16, AUDIO_HEAD_SIZE=16):
        components = ltx2_models.tiny_components("2.5") | {
            "transformer": ltx2_models.tiny_transformer("2.5", num_layers=1)
        }
    ltx2_models.save(
        {name: settled(x) if isinstance(x, torch.nn.Module) else x for name, x in components.items()}, folder / "ltx2"
    )
