import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from h3gen.engine.measure.metrics import compare_frames
from h3gen.engine.runtime.ranks import Ranks
from h3gen.vae import load_decoder
from h3gen.vae.catalog import H3_DECODERS
from h3gen.vae.h3 import full
from h3gen.vae.h3.full import Axis
from h3gen.vae.h3.network import PIXEL_MEAN, PIXEL_STD


def test_tiles_start_where_diffusers_puts_them(components):
    assert [16 * start for start in Axis.of(84, 16).starts] == [0, 176, 352, 528, 704, 896, 1088]
    for cells in range(1, 300):
        starts, sizes, _ = components["vae"]._split_tiles(16 * cells, 256, 64)
        assert Axis.of(cells, 16) == Axis(tuple(start // 16 for start in starts), sizes[0] // 16)


@pytest.mark.parametrize("shape", [(7, 29, 17), (9, 3, 41), (3, 2, 2), (16, 2, 2)])
def test_frames_are_diffusers(components, tiny_model, shape, monkeypatch):
    """Overlaps that cover a whole tile, a padded last batch, and lengths off the grid."""
    monkeypatch.setattr(full, "MAX_BATCH", 3)
    vae, latent = components["vae"], torch.randn(24, *shape)
    mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    pixels = vae.decode((latent * std + mean)[None]).sample[0].movedim(0, 3)
    want = (pixels * torch.tensor(PIXEL_STD) + torch.tensor(PIXEL_MEAN)).clamp(0, 1).numpy() * 255
    frames = load_decoder("full", tiny_model / "vae", precision="fp32")(latent)
    assert frames.shape == want.shape and np.abs(frames - want).max() < 0.52


@pytest.mark.parametrize(("latent_frames", "frames"), [(1, 1), (2, 5)])
def test_clips_too_short_for_diffusers(tiny_model, latent_frames, frames):
    assert load_decoder("full", tiny_model / "vae")(torch.randn(24, latent_frames, 2, 3)).shape == (frames, 32, 48, 3)


def test_a_decoder_alone_says_when_it_runs_another_scheme(tiny_model, caplog):
    decoder = load_decoder("full", tiny_model / "vae", precision="fp8", device="cpu")
    assert decoder.report()["precision"] == "fp8-storage" and "no FP8 GEMM" in caplog.text


def test_ranks_share_the_tiles_even_if_one_has_none(tiny_model, cpu, monkeypatch):
    barrier, posted = threading.Barrier(3, timeout=60), {}

    def gather(ranks, tiles, total):
        posted[ranks.rank] = tiles
        barrier.wait()
        assert len({part.dtype for part in posted.values()}) == 1
        return torch.cat([posted[rank] for rank in range(3)])

    monkeypatch.setattr(Ranks, "gather", gather)
    file, latent = H3_DECODERS["full"].open(tiny_model / "vae", lambda: None), torch.randn(24, 7, 1, 17)
    alone = H3_DECODERS["full"].build(file, "bf16", cpu)
    decoders = [H3_DECODERS["full"].build(file, "bf16", cpu).shared(Ranks(n, 3, joined=True)) for n in range(3)]
    clips = list(ThreadPoolExecutor(3).map(lambda decoder: decoder(latent), decoders))
    assert all(compare_frames(clip, alone(latent), ssim=False).worst_region.psnr > 55 for clip in clips)
    assert [decoder.report()["tiles"] for decoder in (*decoders, alone)] == [1, 1, 0, 2]


@pytest.mark.gpu
def test_one_graph_serves_every_batch(tiny_model):
    latent = torch.randn(24, 12, 48, 84)
    decoder = load_decoder("full", tiny_model / "vae")
    frames, exact = decoder(latent), load_decoder("full", tiny_model / "vae", precision="fp32")(latent)
    assert decoder.report()["graphs"] == {"captured": 1, "replayed": 2}
    assert compare_frames(frames, exact, ssim=False).worst_region.psnr > 58
