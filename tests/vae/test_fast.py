from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from h3gen.engine.measure.metrics import compare_frames
from h3gen.engine.runtime.device import find_device
from h3gen.pipelines.h3.synthetic import TINY
from h3gen.vae import load_decoder
from h3gen.vae.catalog import H3_DECODERS
from h3gen.vae.decoder import Chunk
from h3gen.vae.h3.checkpoint import open_fast
from h3gen.vae.h3.fast import FastDecoder
from h3gen.vae.h3.network import PIXEL_MEAN, PIXEL_STD


def psnr(a, b):
    return compare_frames(a, b, ssim=False).overall.psnr


@pytest.mark.parametrize("case", ["a", "b"])
@pytest.mark.parametrize("name", ["fast-ref", "fast"])
def test_golden_pixels_in_fp32(golden, monkeypatch, name, case):
    stored = load_file(golden / f"case_{case}.safetensors")
    decoder = H3_DECODERS[name].build(open_fast(golden, lambda: None), "fp32", find_device())
    latent = stored["latent"].to(decoder.device.torch_device)
    if name == "fast":
        monkeypatch.setattr(Chunk, "from_levels", lambda levels, dtype: levels)  # to compare them unrounded
        levels = torch.cat(list(decoder.chunks(latent)))
        pixels = (levels.cpu() / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)
    else:
        pixels = torch.cat(list(decoder.pixels(latent))).cpu()
    pixels, (down, across) = pixels.movedim(3, 0), stored["stride"].tolist()
    assert list(pixels.shape) == stored["full_shape"].tolist()
    assert (pixels[:, :, ::down, ::across] - stored["pixels"]).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["fast-ref", "fast"])
def test_golden_bytes(golden, case_a, name):
    frames = load_decoder(name, golden, precision="fp32")(case_a["latent"])
    assert np.abs(frames.astype(int) - case_a["frames_u8"].numpy()).max() <= 1


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 9, 2), (23, 3, 17), (9, 11, 12)])
def test_fast_is_fast_ref_at_any_shape(golden, shape):
    """The last block ends at any frame, and the last strip is ragged."""
    latent = torch.randn(24, *shape)
    fast, reference = (load_decoder(name, golden, precision="fp32")(latent) for name in ("fast", "fast-ref"))
    assert fast.shape == (4 * shape[0] - 3 * -(-shape[0] // 5), 16 * shape[1], 16 * shape[2], 3)
    assert np.abs(fast.astype(int) - reference).max() <= 1 and psnr(fast, reference) > 80


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8"])
def test_kernels_err_no_more_than_their_references(golden, case_a, fp8_device, without_kernels, precision):
    file, scores = open_fast(golden, lambda: None), []
    for device in (fp8_device, without_kernels(precision)):
        decoder = FastDecoder(
            file.config, file.weights, FastDecoder.scheme(precision, file.config, device), device, graphs=False
        )
        scores.append(psnr(decoder(case_a["latent"]), case_a["frames_u8"].numpy()))
        assert decoder.report()["attention"] == {"dense:h3gen" if device.kernels else "dense:sdpa": 6}
    assert scores[0] > scores[1] - 0.5 > {"bf16": 52, "int8": 42, "fp8": 32}[precision]


def test_frames_come_as_soon_as_they_can_and_offloaded_layers_give_the_same(cpu):
    """Each pair of layers needs a block more than the next, so the first frames take 2 x (3 + 2 + 1) of 36 steps."""
    file, latent = replace(TINY, fast_layers=6).open_decoder("fast_vae"), torch.randn(24, 27, 2, 3)
    resident, offloaded = (H3_DECODERS["fast"].build(file, "fp32", cpu, layers) for layers in (0, 5))
    steps = [resident.report()["attention"]["dense:sdpa"] for _ in resident.chunks(latent)]
    assert steps == [12, 18, 24, 30, 34, 36]
    assert np.array_equal(resident(latent), offloaded(latent))


def test_on_a_cpu_no_graph_runs(golden, case_a):
    decoder = load_decoder("fast", golden, device="cpu")
    decoder(case_a["latent"])
    assert decoder.report()["graphs"] == {"captured": 0, "replayed": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp8", "int8"])
def test_a_b_a_through_graphs_is_eager(golden, precision):
    file, device = open_fast(golden, lambda: None), find_device("cuda")
    scheme = FastDecoder.scheme(precision, file.config, device)
    graphed, eager = (FastDecoder(file.config, file.weights, scheme, device, graphs=on) for on in (True, False))
    a, b = torch.randn(2, 24, 17, 20, 30)
    held = [list(graphed.stream(latent)) for latent in (a, b, torch.randn(24, 2, 5, 5), a)]
    for chunks, latent in zip([held[0], held[1], held[3]], (a, b, a), strict=True):
        assert np.array_equal(np.concatenate(chunks), eager(latent))
    assert graphed.report() == eager.report() | {"graphs": {"captured": 0, "replayed": 1}}


@pytest.mark.gpu
def test_quack_runs_the_widening_layers_inside_the_graph(golden, case_a):
    pytest.importorskip("quack")
    decoder = load_decoder("fast", golden, precision="quack")
    decoder(torch.randn_like(case_a["latent"]))
    assert psnr(decoder(case_a["latent"]), case_a["frames_u8"].numpy()) > 52
    assert decoder.report()["linears"] == {"bf16:quack": 12, "bf16": 12}
