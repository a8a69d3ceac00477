import copy
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from h3gen.engine.errors import InputError, RunError
from h3gen.engine.measure.metrics import psnr
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.memory import GIB
from h3gen.engine.weights.checkpoint import RandomWeights
from h3gen.engine.weights.diffusers_modules import empty_module, module_shapes
from h3gen.vae import VideoDecoder, load_decoder
from h3gen.vae.catalog import LTX2_DECODERS
from h3gen.vae.ltx2 import conv, diffusion, diffusion_network, neighbours, norm_act
from h3gen.vae.ltx2.audio import AudioChain
from h3gen.vae.ltx2.checkpoint import conv_source, diffusion_source
from h3gen.vae.ltx2.config import ConvConfig, DiffusionConfig

from .. import ltx2_models
from ..conftest import OWN_ARCH, kernel_device_for
from ..oracle import State, randomise

FULL, DIFFUSION = LTX2_DECODERS["full"], LTX2_DECODERS["diffusion"]
FULL_HD = 16, 34, 60


def part(module):
    return dict(module.config), State(module)


def levels_of(model, latent, **options):
    start = latent.movedim(0, 3) * model.latents_std + model.latents_mean
    pixels = model.decode(start.movedim(3, 0)[None].to(model.dtype), **options).sample[0].float()
    return (127.5 * (pixels.clamp(-1, 1) + 1)).movedim(0, 3).numpy()


@pytest.fixture(scope="module", params=["2.0", "2.3"])
def vae(request):
    torch.manual_seed(0)
    return ltx2_models.tiny_vae(request.param)


@pytest.fixture(scope="module")
def device():
    return kernel_device_for(OWN_ARCH)


def manifest(test_data, version, kind):
    return json.loads((test_data / f"manifests/ltx2/ltx-{version}.diffusers_{kind}.json").read_text())


@pytest.mark.parametrize(("frames", "run"), [(1, 8), (2, 8), (5, 2), (19, 8)])
def test_the_streamed_clip_is_diffusers_untiled_one(vae, cpu, monkeypatch, frames, run):
    monkeypatch.setattr(conv, "RUN", run)
    latent = torch.randn(8, frames, 2, 3)
    decoder = FULL.build(conv_source(*part(vae)), "fp32", cpu)
    runs = list(decoder.stream(latent))
    clip = np.concatenate(runs)
    assert clip.shape == (8 * frames - 7, 64, 96, 3) and clip.std() > 20
    assert np.abs(clip - levels_of(vae, latent)).max() < 0.52
    assert max(map(len, runs)) <= run and decoder.notice() is None


def test_the_first_frames_come_long_before_the_last_are_computed(vae, cpu):
    decoder, latent = FULL.build(conv_source(*part(vae)), "fp32", cpu), torch.randn(8, 33, 2, 2)
    calls = [decoder.report()["norms"]["torch"] for _ in decoder.stream(latent)]
    assert calls[0] < calls[-1] / 4


@pytest.mark.parametrize("grid", [(2, 2, 25), (2, 25, 2), (1, 9, 9)])
def test_tiles_leave_no_seam(vae, cpu, monkeypatch, grid):
    monkeypatch.setattr(conv, "MOST_VALUES", 0)
    latent, decoder = torch.randn(8, *grid), FULL.build(conv_source(*part(vae)), "fp32", cpu)
    assert np.abs(decoder(latent) - levels_of(vae, latent)).max() < 0.52
    assert decoder.report()["tiles"] == 4 and "4 tiles" in decoder.notice()


def test_a_saved_vae_loads_alone_and_says_when_it_tiles(vae, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(conv, "MOST_VALUES", 0)
    vae.save_pretrained(tmp_path)
    latent = torch.randn(8, 1, 2, 9)
    clip = load_decoder("full", tmp_path, family="ltx2", device="cpu")(latent)
    assert np.abs(clip - levels_of(vae, latent)).max() < 0.52 and "2 tiles" in caplog.text


def test_a_frame_of_one_cell_decodes(vae, cpu):
    assert FULL.build(conv_source(*part(vae)), "fp32", cpu)(torch.randn(8, 2, 1, 1)).shape == (9, 32, 32, 3)


def test_a_nan_is_an_error_and_not_a_black_clip(vae, cpu):
    with pytest.raises(RunError, match="non-finite"):
        FULL.build(conv_source(*part(vae)), "fp32", cpu)(torch.full((8, 1, 2, 2), math.nan))


@pytest.mark.parametrize("field", ["decoder_causal", "timestep_conditioning", "decoder_inject_noise"])
def test_a_vae_that_would_be_decoded_wrongly_is_refused(vae, field):
    with pytest.raises(InputError, match=field):
        conv_source(dict(vae.config) | {field: True}, State(vae))


@pytest.mark.parametrize(("version", "tflop"), [("2.0", 320), ("2.3", 624), ("2.5", 624)])
def test_the_released_sizes(test_data, version, tflop):
    config = ConvConfig.from_diffusers(manifest(test_data, version, "configs")["vae"])
    shapes = manifest(test_data, version, "shapes")["vae"]
    assert config.shapes() == {key: tuple(x) for key, x in shapes.items() if not key.startswith("encoder.")}
    assert (config.patch, config.frames(16), round(config.flops(FULL_HD) / 1e12)) == (32, 121, tflop)


def test_tiles_are_used_only_when_memory_or_cudnn_needs_them(test_data, cpu):
    config = ConvConfig.from_diffusers(manifest(test_data, "2.5", "configs")["vae"])
    whole, footprint = conv.choose_tile(config, FULL_HD, 2, 14.5 * GIB)
    assert len(whole) == 1 and conv.choose_tile(config, (61, 34, 60), 2, 14.5 * GIB)[1] == footprint
    cut, smaller = conv.choose_tile(config, FULL_HD, 2, 5 * GIB)
    assert len(cut) > 1 and smaller.reserved(1.3) <= 5 * GIB
    assert len(conv.choose_tile(config, (16, 136, 240), 2, math.inf)[0]) > 1


@pytest.mark.parametrize(
    ("stride", "width", "adds", "normed"),
    [
        ((1, 1, 1), 128, True, True),
        ((2, 2, 2), 16, False, True),
        ((2, 1, 1), 24, None, True),
        ((1, 2, 2), 512, True, False),
    ],
)
def test_the_kernel_between_convolutions_is_its_reference(device, stride, width, adds, normed):
    cells = math.prod(stride)
    values = torch.randn(2, 2, 19, cells * width, device=device.torch_device).bfloat16()
    output = norm_act.ConvOutput(values, torch.randn(cells * width, device=device.torch_device), stride, stride[0] - 1)
    frames, height, across, _ = output.shape
    ring, results = torch.randn(4, height, across, width, device=device.torch_device).bfloat16(), []
    for kernels in (True, False):
        stream, out = ring.clone(), ring.new_ones((frames, height + 2, across + 2, width))
        residual = None if adds is None else norm_act.Shortcut(stream, 7, adds)
        norm_act.norm_act(output, residual, normed, out[:, 1:-1, 1:-1], replace(device, kernels=kernels))
        results.append((out, stream))
    assert all(relative_error(*pair) < 1e-3 for pair in zip(*results, strict=True))


def test_the_clip_in_16_bits_on_the_kernel(vae, device):
    latent, decoder = torch.randn(8, 1, 2, 2), FULL.build(conv_source(*part(vae)), "fp16", device)
    assert psnr(float(np.square(decoder(latent) - levels_of(vae, latent)).mean())) > 55
    assert decoder.report()["norms"].keys() == {"h3gen"}


@pytest.mark.gpu
def test_the_kernel_reaches_past_2_to_the_31_values(device):
    values = torch.randn(1, 512, 1024, 128, device="cuda", dtype=torch.bfloat16).repeat(34, 1, 1, 1)
    output, ring = norm_act.ConvOutput(values, torch.randn(128, device="cuda")), values.clone()
    out = norm_act.norm_act(output, norm_act.Shortcut(ring, 0, True), True, torch.empty_like(values), device)
    assert torch.equal(out[-1], out[0]) and torch.equal(ring[-1], ring[0]) and not torch.equal(ring[0], values[0])


@pytest.mark.parametrize(
    ("grid", "window"),
    [((6, 5, 11), (3, 3, 5)), ((3, 13, 12), (3, 11, 11)), ((9, 2, 2), (7, 1, 1)), ((5, 10, 10), (3, 5, 5))],
)
def test_the_neighbourhood_kernel_is_its_reference(device, grid, window):
    q, k, v = torch.randn(3, *grid, 2, 16, device=device.torch_device).bfloat16()
    expected = neighbours.reference(q.float(), k.float(), v.float(), window)
    assert relative_error(neighbours.attend(q, k, v, window, device), expected) < 0.005


@pytest.mark.parametrize("size", [16, 24, 40, 64])
def test_the_norm_and_rope_are_diffusers(device, size):
    from diffusers.models.autoencoders.ltx2_diffusion_decoder import LTX2VideoVaeRotaryPosEmbed3D

    qk, weights = torch.randn(2, 3, 5, 107, 3, size).bfloat16(), torch.randn(2, size)
    expected = LTX2VideoVaeRotaryPosEmbed3D(size)(
        torch.nn.functional.rms_norm(qk.float(), [size], eps=1e-6) * weights.view(2, 1, 1, 1, 1, size)
    )
    settings = weights.to(device.torch_device), 1e-6, neighbours.rope_frequencies(size).to(device.torch_device)
    for dtype, limit in (torch.float32, 1e-5), (torch.bfloat16, 0.002):
        ours = qk.to(device.torch_device, dtype, copy=True)
        neighbours.normalise(*ours, *settings, device)
        assert relative_error(ours.cpu(), expected) < limit


@pytest.mark.gpu
def test_the_neighbourhood_kernels_reach_past_2_to_the_31_values(device):
    q, k, v = torch.randn(3, 1, 256, 256, 4, 64, device="cuda", dtype=torch.bfloat16).repeat(1, 132, 1, 1, 1, 1)
    timeless = neighbours.rope_frequencies(64).cuda() * torch.tensor([[0], [1], [1]], device="cuda")
    neighbours.normalise(q, k, torch.full((2, 64), 0.4, device="cuda"), 1e-6, timeless, device)
    out = neighbours.attend(q, k, v, (3, 11, 11), device)
    assert torch.equal(q[-1], q[0]) and relative_error(out[-1], out[0]) < 0.005


@pytest.fixture(scope="module")
def diffusion_model():
    """With diffusers' own mask, made dense so that nothing is compiled."""
    from diffusers.models.autoencoders import ltx2_diffusion_decoder as module

    def dense(layer, x, _):
        q, k, v = (part.flatten(1, 3).transpose(1, 2) for part in layer.project_qkv(x))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("torch.nn.attention.flex_attention.create_block_mask", lambda rule, **_: rule)
            rule = module._neighborhood_block_mask(*x.shape[1:4], layer.kernel_size, x.device)
        cells = torch.arange(q.shape[2], dtype=torch.int16)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, rule(0, 0, cells[:, None], cells), scale=1.0)
        return layer.to_out[0](mixed.transpose(1, 2).reshape(x.shape))

    torch.manual_seed(0)
    model = ltx2_models.tiny_diffusion_decoder(ltx2_models.tiny_vae("2.5"))
    model.set_attn_processor(dense)
    return model


@pytest.fixture(scope="module")
def deeper_model(diffusion_model):
    """As the released one, it has several heads and blocks, and repeats the last latent frame."""
    config = {"decoder_stage_channels": (64, 32, 32, 32, 32), "decoder_upsample_channel_reductions": (2, 1, 1, 1)}
    config |= {
        "decoder_stage_kernels": ((3, 1, 1), (3, 1, 1), (3, 1, 1), (3, 3, 3)),
        "decoder_stage5_kernel": (5, 3, 3),
    }
    torch.manual_seed(0)
    model = type(diffusion_model).from_config(diffusion_model.config, **config, decoder_stage_depths=(1, 1, 1, 2, 2))
    model.set_attn_processor(diffusion_model.decoder.diff_blocks[0].attn.processor)
    return randomise(model)


@pytest.mark.parametrize(
    ("grid", "pixels", "frames", "overlap", "tiles"),
    [
        ((2, 2, 2), 32, 16, (8, 4), 4),  # corners, and a remnant that joins the tile before
        ((2, 2, 2), 40, 16, (24, 4), 9),  # three tiles meet in one place
        ((4, 1, 1), 32, 10, (8, 6), 6),  # the same in time
        ((4, 1, 2), 48, 18, (8, 8), 6),  # a last tile that is no longer than the overlap
    ],
)
def test_the_diffusion_decoders_tiles_are_diffusers(
    deeper_model, cpu, monkeypatch, grid, pixels, frames, overlap, tiles
):
    monkeypatch.setattr(diffusion, "TILINGS", [diffusion.DiffusionTiling(pixels, frames)])
    monkeypatch.setattr(diffusion, "OVERLAP", diffusion.DiffusionTiling(*overlap))
    monkeypatch.setattr(diffusion_network, "CHUNK_VALUES", 32 * 300)
    model, latent = copy.deepcopy(deeper_model), torch.randn(8, *grid)
    model.enable_tiling(pixels, pixels, frames, pixels - overlap[0], pixels - overlap[0], frames - overlap[1])
    decoder = DIFFUSION.build(diffusion_source(*part(model)), "fp32", cpu)
    clip, expected = decoder(latent), levels_of(model, latent, generator=torch.Generator().manual_seed(0))
    assert clip.shape == expected.shape and clip.std() > 20 and np.abs(clip - expected).max() < 0.52
    assert decoder.report()["attention"] == {"neighbours:sdpa": 3 + 4 * tiles}


@pytest.mark.parametrize(("steps", "prediction"), [(3, "x0"), (1, "v"), (2, "v")])
def test_a_diffusion_decoder_of_several_steps_or_velocities_is_diffusers(
    diffusion_model, cpu, monkeypatch, steps, prediction
):
    monkeypatch.setattr(diffusion, "TILINGS", [diffusion.DiffusionTiling(32, 6)])
    monkeypatch.setattr(diffusion, "OVERLAP", diffusion.DiffusionTiling(8, 2))
    torch.manual_seed(0)
    changes = {"decoder_num_inference_steps": steps, "decoder_model_output_type": prediction}
    model, latent = (
        randomise(type(diffusion_model).from_config(diffusion_model.config, **changes)),
        torch.randn(8, 2, 2, 2),
    )
    model.set_attn_processor(diffusion_model.decoder.diff_blocks[0].attn.processor)
    model.enable_tiling(32, 32, 6, 24, 24, 4)
    decoder = DIFFUSION.build(diffusion_source(*part(model)), "fp32", cpu)
    clip, expected = decoder(latent), levels_of(model, latent, generator=torch.Generator().manual_seed(0))
    assert clip.shape == expected.shape and clip.std() > 20 and np.abs(clip - expected).max() < 0.52
    assert decoder.report()["attention"] == {"neighbours:sdpa": 3 + 8 * (1 + steps)}


def test_the_diffusion_decoders_first_frames_come_before_its_last_tiles(diffusion_model, cpu):
    decoder = DIFFUSION.build(diffusion_source(*part(diffusion_model)), "fp32", cpu)
    calls = [decoder.report()["attention"]["neighbours:sdpa"] for _ in decoder.stream(torch.randn(8, 12, 2, 2))]
    assert (calls[0], calls[-1]) == (5, 7)


def test_the_diffusion_decoder_on_its_kernels_errs_less_than_diffusers_in_16_bits(deeper_model, device, monkeypatch):
    torch.manual_seed(0)
    few_cells = {
        "decoder_upsample_strides": ((1, 2, 2), (2, 1, 1), (1, 2, 2), (2, 1, 1)),
        "decoder_stage_depths": [1] * 5,
    }
    model = type(deeper_model).from_config(deeper_model.config, **few_cells, temporal_compression_ratio=4)
    model.set_attn_processor(deeper_model.decoder.diff_blocks[0].attn.processor)
    noise, latent = torch.randn(3 * 5 * 16 * 16).bfloat16(), torch.randn(8, 2, 1, 1)
    decoder = DIFFUSION.build(diffusion_source(*part(randomise(model))), "bf16", device).unrounded()
    monkeypatch.setattr(torch, "randn", lambda shape, *, dtype, device, **_: noise.view(shape).to(device, dtype))
    exact, stock = levels_of(model, latent), levels_of(model.bfloat16(), latent)
    assert np.square(decoder(latent) / 257 - exact).mean() < np.square(stock - exact).mean() < 4
    assert decoder.report()["attention"] == {"neighbours:h3gen": 5}


@pytest.mark.parametrize(
    "change",
    [
        {"decoder_num_inference_steps": 0},
        {"decoder_model_output_type": "epsilon"},
        {"decoder_upsample_strides": [[3, 2, 2]] * 4},
        {"decoder_stage_kernels": [[3, 3, 3]]},
        {"decoder_head_dim": 24},
    ],
)
def test_a_diffusion_decoder_that_would_be_decoded_wrongly_is_refused(diffusion_model, change):
    with pytest.raises(InputError, match=next(iter(change))):
        diffusion_source(dict(diffusion_model.config) | change, State(diffusion_model))


def test_the_released_diffusion_decoder_runs_on_the_meta_device(test_data, cpu, monkeypatch):
    stated, meta = manifest(test_data, "2.5", "configs")["diffusion_decoder"], torch.device("meta")
    shapes = {key: tuple(x) for key, x in manifest(test_data, "2.5", "shapes")["diffusion_decoder"].items()}
    config = DiffusionConfig.from_diffusers(stated)
    assert config.shapes() == shapes == module_shapes(empty_module("LTX2VideoDiffusionDecoderModel", stated))
    assert diffusion.stage_cells(config, FULL_HD, diffusion.TILINGS[0])[3:] == [81 * 144 * 256, 145 * 288 * 512]

    weights = RandomWeights("random", shapes, torch.bfloat16)
    weights.read = lambda key, device: torch.empty(shapes[key], device=meta)
    monkeypatch.setattr(torch, "Generator", lambda device: torch.default_generator)
    monkeypatch.setattr(neighbours, "normalise_in_torch", lambda *_: None)
    monkeypatch.setattr(neighbours, "reference", lambda q, *_: q)
    scheme = diffusion.DiffusionDecoder.scheme("bf16", config, cpu)
    decoder = diffusion.DiffusionDecoder(config, weights, scheme, replace(cpu, torch_device=meta))
    runs = [chunk.frames for chunk in decoder.chunks(torch.empty(128, 3, 7, 8, device=meta))]
    assert torch.cat(runs).shape == (17, 224, 256, 3) and decoder.report()["attention"] == {"neighbours:sdpa": 24}


def test_the_diffusion_decoder_is_diffusers_with_the_same_seed(diffusion_model, cpu):
    decoder, latent = DIFFUSION.build(diffusion_source(*part(diffusion_model)), "fp32", cpu), torch.randn(8, 2, 2, 2)
    clip = VideoDecoder(decoder)(latent, seed=5)
    expected = levels_of(diffusion_model, latent, generator=torch.Generator().manual_seed(5))
    assert clip.std() > 20 and np.abs(clip - expected).max() < 0.52
    assert not np.array_equal(decoder(latent), clip) and decoder.notice() is None
    assert decoder.report()["attention"] == {"neighbours:sdpa": 5}


def test_the_diffusion_decoder_says_when_it_shrinks_its_tiles(diffusion_model, cpu):
    decoder = DIFFUSION.build(diffusion_source(*part(diffusion_model)), "fp32", cpu, budget=0)
    assert decoder(torch.randn(8, 2, 2, 9)).shape == (9, 64, 288, 3)
    assert "tiles of 256" in decoder.notice() and decoder.report()["attention"] == {"neighbours:sdpa": 7}


def test_the_released_diffusion_decoder_fits_16_gib_and_refuses_a_clip_under_its_windows(test_data, cpu):
    shapes = {key: tuple(x) for key, x in manifest(test_data, "2.5", "shapes")["diffusion_decoder"].items()}
    config = manifest(test_data, "2.5", "configs")["diffusion_decoder"]
    file = diffusion_source(config, RandomWeights("random", shapes, torch.bfloat16))
    assert DIFFUSION.footprint(file, "bf16", cpu, FULL_HD, 14.5 * GIB).reserved(1.3) <= 14.5 * GIB
    for grid in [(2, 34, 60), (16, 6, 60)]:
        with pytest.raises(InputError, match="--decoder full"):
            DIFFUSION.footprint(file, "bf16", cpu, grid, math.inf)


@pytest.mark.parametrize(("version", "rate"), [("2.0", 24000), ("2.3", 48000)])
def test_the_audio_is_diffusers_fitted_to_the_video(cpu, version, rate):
    vae, vocoder, latent = ltx2_models.tiny_audio_vae(), ltx2_models.tiny_vocoder(version), torch.randn(8, 9, 16)
    packed = latent.transpose(0, 1).flatten(1) * vae.latents_std + vae.latents_mean
    expected = vocoder(vae.decode(packed.unflatten(1, (8, 16)).transpose(0, 1)[None]).sample)[0].numpy()
    chain = AudioChain(part(vae), part(vocoder), cpu)
    waveform, made = chain(latent, 9 / 24), expected.shape[1]
    assert chain.sample_rate == rate and waveform.shape == (2, rate * 9 // 24) and expected.std() > 1e-3
    assert np.allclose(waveform[:, :made], expected, atol=1e-5) and not waveform[:, made:].any()
    assert np.array_equal(chain(latent, 0.25), waveform[:, : rate // 4])
