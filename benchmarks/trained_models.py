"""What `switch_attention` and `swap_linears` change in the outputs of two trained models, against their own in fp32.

DINOv2 embeds three of scikit-image's photos at 448x448, which is 1,025 tokens. Whisper transcribes speech.opus, which
is `SPOKEN` as eSpeak NG 1.51 reads it (`espeak-ng -v en-us -s 150`). Both models download on first use.
"""

import argparse
import copy
import difflib
import re
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from skimage import data
from transformers import Dinov2Model, WhisperForConditionalGeneration, WhisperProcessor

from h3gen.attention import switch_attention
from h3gen.engine import swap_linears
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.device import find_device

SPOKEN = (
    "The old fisherman walked down to the harbor before the sun came up. He checked his nets, started the engine, "
    "and waited for the tide to turn. By noon the wind was strong, so he came home early with a small basket of fish. "
    "His daughter cooked them with lemon and rice, and they ate together in the garden."
)
# name: the arguments of switch_attention, and the precision of swap_linears
SETTINGS = {
    "dense": ({"spec": "dense"}, None),
    "sage": ({"spec": "sage"}, None),
    "sparse": ({"spec": "sparse"}, None),
    "sparse, prefix=0": ({"spec": "sparse", "prefix": 0}, None),
    "sparse, tau=0": ({"spec": "sparse", "tau": 0.0}, None),
    "int8": (None, "int8"),
    "fp8": (None, "fp8"),
    "mxfp8-emulated": (None, "mxfp8-emulated"),
    "nvfp4-emulated": (None, "nvfp4-emulated"),
}


class Trial:
    """A trained model and its input. `run` gives a model's outputs, and `compare` sets them against the stock ones."""

    def __init__(self, model, device):
        self.model = model.to(device).eval().requires_grad_(False)
        self.stock = self.run(self.model)

    def measure(self, setting):
        (attention, precision), model = SETTINGS[setting], copy.deepcopy(self.model)
        calls = (
            switch_attention(model, **attention) if attention else swap_linears(model, precision, min_width=256).calls
        )
        return self.compare(self.run(model)) | {"calls": dict(calls)}


class Dinov2(Trial):
    def __init__(self, device, photos=("astronaut", "chelsea", "coffee")):
        images = [torch.tensor(getattr(data, name)()).permute(2, 0, 1)[None] / 255 for name in photos]
        pixels = torch.cat([F.interpolate(x, (448, 448), mode="bicubic", antialias=True) for x in images])
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        self._pixels = ((pixels - mean) / deviation).to(device)
        super().__init__(Dinov2Model.from_pretrained("facebook/dinov2-small"), device)

    def run(self, model):
        return model(self._pixels).last_hidden_state

    def compare(self, states):
        cosines = F.cosine_similarity(states[:, 0], self.stock[:, 0], dim=-1)
        return {"error": relative_error(states, self.stock), "class_cosine": float(cosines.min())}


class Whisper(Trial):
    def __init__(self, device):
        self._processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
        with av.open(Path(__file__).with_name("speech.opus")) as file:
            resampler = av.AudioResampler("flt", "mono", 16000)
            parts = [part.to_ndarray()[0] for frame in file.decode(audio=0) for part in resampler.resample(frame)]
        features = self._processor(np.concatenate(parts), sampling_rate=16000, return_tensors="pt").input_features
        self._features = features.to(device)
        super().__init__(WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"), device)

    def run(self, model):
        encoded = model.model.encoder(self._features)
        tokens = model.generate(encoder_outputs=encoded, language="en", task="transcribe", max_new_tokens=100)
        return encoded.last_hidden_state, self._processor.decode(tokens[0], skip_special_tokens=True)

    def compare(self, outputs):
        (states, text), (stock_states, stock_text) = outputs, self.stock
        words = {"words_changed": word_edits(text, stock_text), "words_wrong": word_edits(text, SPOKEN)}
        return {"error": relative_error(states, stock_states), **words}


def word_edits(text, reference):
    """The words that were replaced, added or dropped, ignoring case and punctuation."""
    matcher = difflib.SequenceMatcher(None, *(re.findall(r"[\w']+", x.lower()) for x in (text, reference)))
    return sum(max(i2 - i1, j2 - j1) for change, i1, i2, j1, j2 in matcher.get_opcodes() if change != "equal")


def main():
    from common import Report  # here, because the tests import this file from another folder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json")
    options = parser.parse_args()
    device = find_device(options.device)
    report = Report(options.json, device, words=len(SPOKEN.split()))
    for trial in (Dinov2(device.torch_device), Whisper(device.torch_device)):
        for setting in SETTINGS:
            report.add(f"{type(trial).__name__.lower()}/{setting}", **trial.measure(setting))


if __name__ == "__main__":
    main()
