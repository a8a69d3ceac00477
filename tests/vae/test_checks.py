from contextlib import contextmanager

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from h3gen.attention import grouped
from h3gen.engine import InputError
from h3gen.engine.measure.metrics import compare_frames
from h3gen.engine.runtime.device import Device
from h3gen.vae.catalog import H3_DECODERS
from h3gen.vae.decoder import Chunk, Decoder
from h3gen.vae.h3 import network
from h3gen.vae.h3.auto import AutoDecoder
from h3gen.vae.h3.checkpoint import open_full
from h3gen.vae.options import MIN_PSNR, MIN_PSNR_FULL, faults


def clip_and_noisy_copy(deviation):
    random = np.random.default_rng(0)
    clip = random.integers(60, 200, (40, 200, 330, 3), dtype=np.uint8)
    return clip, (clip + deviation * random.standard_normal(clip.shape)).round().astype(np.uint8)


def test_scores_are_scikit_images():
    clip, copy = (frames[:2] for frames in clip_and_noisy_copy(5))
    overall = compare_frames(copy, clip).overall
    assert overall.psnr == pytest.approx(peak_signal_noise_ratio(clip, copy))
    similarity = [structural_similarity(a, b, channel_axis=2) for a, b in zip(clip, copy, strict=True)]
    assert overall.ssim == pytest.approx(np.mean(similarity), abs=1e-4)


@pytest.mark.parametrize(
    ("limit", "deviation", "part", "shift", "fault"),
    [
        (MIN_PSNR, 0.5, np.s_[:0], 0, None),
        (MIN_PSNR, 0.5, np.s_[17, ::2], 4, "frame 17 is at"),
        (MIN_PSNR, 0.5, np.s_[3, 64:128, 256:], 5, "the region at (256, 64) of frame 3"),
        (MIN_PSNR, 0.5, np.s_[..., 0], 1, "colour is off"),
        (MIN_PSNR_FULL, 7, np.s_[:0], 0, None),
        (MIN_PSNR_FULL, 7, np.s_[..., 2], 5, "colour is off"),
        (MIN_PSNR_FULL, 7, np.s_[9, :64, :64], 45, "the region at (0, 0) of frame 9"),
    ],
)
def test_a_local_fault_fails_though_the_mean_passes(limit, deviation, part, shift, fault):
    clip, copy = clip_and_noisy_copy(deviation)
    copy[part] += shift
    difference = compare_frames(copy, clip, ssim=False)
    assert difference.overall.psnr > limit
    found = faults(difference, limit)
    assert any(fault in text for text in found) if fault else not found


class Altered(Decoder):
    """The full decoder's own frames as a fast decoder, so that any difference is the check's or the change's."""

    name = "fast"

    def __init__(self, full, change):
        self.full, self.change, self.config, self.device = full, change, full.config, full.device

    def chunks(self, latent):
        return (Chunk.from_levels(self.change(chunk.frames.float())) for chunk in self.full.chunks(latent))

    def report(self):
        return {"name": self.name}


@pytest.fixture
def full(tiny_model, cpu):
    return H3_DECODERS["full"].build(open_full(tiny_model / "vae", lambda: None), "auto", cpu)


@pytest.mark.parametrize("shape", [(12, 17, 29), (1, 2, 2), (8, 2, 2)])
def test_auto_compares_exactly_what_the_full_decoder_shows(full, shape):
    auto = AutoDecoder(lambda: Altered(full, lambda x: x), lambda: full, MIN_PSNR_FULL)
    auto(torch.randn(24, *shape))
    assert auto.report()["name"] == "fast" and auto.notice() is None
    assert auto.report()["check"]["worst_region"] > 80


@pytest.mark.parametrize(("change", "cause"), [(lambda x: x + 6, "colour"), (lambda x: x * torch.nan, "non-finite")])
def test_auto_falls_back_and_says_why(full, change, cause):
    latent = torch.randn(24, 7, 4, 4)
    auto = AutoDecoder(lambda: Altered(full, change), lambda: full, MIN_PSNR_FULL)
    assert np.array_equal(auto(latent), full(latent))
    assert auto.report()["name"] == "full" and cause in auto.notice()


def test_the_callers_device_is_current_between_runs(full, monkeypatch):
    entered = []

    @contextmanager
    def current(device):
        entered.append(device)
        yield
        entered.pop()

    monkeypatch.setattr(Device, "current", current)
    assert [len(entered) for _ in full.stream(torch.randn(24, 12, 2, 2))] == [0, 0, 0]


def test_an_attention_kernel_that_gives_noise_is_refused(kernel_device, monkeypatch):
    network.self_test.__wrapped__(kernel_device, 64, torch.float16)
    monkeypatch.setattr(grouped, "attend", lambda q, *_: torch.randn_like(q))
    with pytest.raises(InputError, match="kernel is wrong"):
        network.self_test.__wrapped__(kernel_device, 64, torch.float16)
