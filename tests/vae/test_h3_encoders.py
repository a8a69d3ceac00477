"""H3's VAE encoders against diffusers' modules, and the video encoder's kernels against their torch references."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from PIL import Image

from h3gen.engine.errors import InputError, RunError
from h3gen.engine.measure.record import Run
from h3gen.engine.numerics import relative_error
from h3gen.pipelines.h3.encoders import AudioEncoder, VideoEncoder
from h3gen.pipelines.h3.synthetic import SYNTHETIC, TINY
from h3gen.vae.h3 import causal_conv, encoder
from h3gen.vae.h3.causal_conv import Operations
from h3gen.vae.h3.network import PIXEL_MEAN, PIXEL_STD

from .. import oracle
from ..conftest import OWN_ARCH, kernel_device_for


@pytest.fixture(scope="module")
def vae():
    """With two blocks a level, and widths that change."""
    from diffusers import AutoencoderKLMiniMaxH3

    torch.manual_seed(0)
    sizes = {"block_out_channels": (4, 8, 8, 12, 12, 20), "norm_num_groups": 2, "decoder_num_layers": 1}
    return oracle.randomise(AutoencoderKLMiniMaxH3(**sizes, decoder_num_attention_heads=1, **oracle.statistics(24)))


@pytest.fixture(scope="module")
def shallow(vae):
    """Few enough layers for Triton's interpreter."""
    torch.manual_seed(0)
    strides = {"spatial_downsample_factors": (2, 2, 1), "temporal_downsample_factors": (2, 2, 1)}
    return oracle.randomise(vae.from_config(vae.config, block_out_channels=(4, 20, 20), layers_per_block=1, **strides))


def pixels(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8)


def theirs(vae, frames, sampled=False):
    normalised = (frames / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)
    posterior = vae.encode(normalised.movedim(3, 0)[None]).latent_dist
    latent = posterior.sample(torch.Generator().manual_seed(42)).half().float() if sampled else posterior.mode()
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    return (latent[0] - mean) / std


@pytest.fixture
def ours(monkeypatch, cpu):
    def encode(vae, frames, operations=None, device=cpu, dtype=torch.bfloat16, **options):
        if operations:
            monkeypatch.setattr("h3gen.pipelines.h3.encoders.tested_operations", lambda _: operations)
        run = Run(device)
        (latent,) = VideoEncoder(dict(vae.config), oracle.State(vae))(
            [frames], device.torch_device, dtype, run, **options
        )
        return latent, run

    return encode


def in_tf32(vae):
    """The module as a GPU runs it: each convolution's operands are rounded to 10 bits after the point."""

    def rounded(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    vae = copy.deepcopy(vae)
    for module in vae.encoder.modules():
        if isinstance(module, torch.nn.Conv3d):
            module.weight.data = rounded(module.weight)
            module.register_forward_pre_hook(lambda _, given: rounded(*given))
    return vae


@pytest.mark.parametrize("shape", [(1, 672, 864), (5, 32, 480), (3, 32, 32), (19, 64, 32), (39, 32, 64)])
def test_video_is_diffusers_in_tiles_blocks_and_stills(vae, ours, shape):
    frames = pixels(*shape)
    (latent, run), expected = ours(vae, frames), theirs(vae, frames)
    assert latent.shape == expected.shape and relative_error(latent, expected) < 1e-5
    assert list(run.record.encoder_convolutions) == ["fp32:torch"] and not run.warnings


def test_a_condition_is_diffusers_draw(vae, ours):
    frames = pixels(22, 32, 64)
    assert relative_error(ours(vae, frames, sampled=True)[0], theirs(vae, frames, sampled=True)) < 1e-4


def test_fp16_operands_err_as_tf32_does(vae, ours):
    frames = pixels(22, 96, 96)
    exact = theirs(vae, frames)
    error = relative_error(ours(vae, frames, Operations(dtype=torch.float16))[0], exact)
    assert error == pytest.approx(relative_error(theirs(in_tf32(vae), frames), exact), rel=0.1)


def test_the_kernels_run_the_network(shallow, ours):
    device, frames = kernel_device_for(OWN_ARCH), pixels(1, 8, 12)
    latent, run = ours(shallow, frames, causal_conv.tested_operations(device), device)
    assert run.record.encoder_convolutions == {"fp16:triton": 11} and not run.warnings
    assert relative_error(latent, theirs(shallow, frames)) < 2e-3


@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
@pytest.mark.parametrize(
    ("grid", "widths", "size", "border", "stride", "adds"),
    [
        ((2, 3, 16, 17), (16, 16), 3, (1, 1), (1, 1), True),
        ((1, 5, 6, 10), (32, 16), 3, (0, 1), (2, 2), False),
        ((2, 1, 2, 3), (144, 144), 3, (1, 1), (1, 1), False),
        ((1, 2, 4, 5), (80, 32), 1, (0, 0), (1, 1), False),
    ],
)
def test_the_kernels_are_their_references(arch, grid, widths, size, border, stride, adds):
    device = kernel_device_for(arch)
    kernels, on = causal_conv.kernel_operations(device), device.torch_device
    x, norm = torch.randn(*grid, widths[0]), tuple(torch.randn(2, *grid[:2], widths[0])) if border[0] else None
    expected = causal_conv.padded(x, norm, border, torch.float16).contiguous()
    padded = kernels.padded(x.to(on), norm and tuple(part.to(on) for part in norm), border, torch.float16)
    assert relative_error(padded.cpu(), expected) < 1e-4

    weight, bias = torch.randn(widths[1], size, size, size, widths[0]).half(), torch.randn(widths[1])
    residual = torch.randn(*grid, widths[1]) if adds else None
    given = expected.to(on), weight.to(on), bias.to(on), stride, residual.to(on, copy=True) if adds else None
    (values, sums), reference = kernels.convolve(*given), causal_conv.convolve(expected, weight, bias, stride, residual)
    assert relative_error(values.cpu(), reference.values) < 2e-5
    for ours, theirs in zip(sums.sum(2).cpu().unbind(2), reference.sums.sum(2).unbind(2), strict=True):
        assert relative_error(ours, theirs) < 2e-5


@pytest.mark.parametrize(("parts", "channels", "width", "groups"), [(1, 4, 16, 4), (70, 20, 32, 2), (3, 64, 64, 2)])
def test_the_norms_kernel_is_its_reference_beside_a_large_mean(parts, channels, width, groups):
    device = kernel_device_for(OWN_ARCH)
    values, (gain, bias) = 300 + torch.randn(2, 3, parts, 5, width), torch.randn(2, channels)
    sums = torch.stack([values.sum(3), values.square().sum(3)], 3)
    sums[1, 2, -1, 1, 0] = torch.nan
    given, on = (sums, 5 * parts, gain, bias, groups, 1e-6), device.torch_device
    found = causal_conv.kernel_operations(device).affine(*(x.to(on) if torch.is_tensor(x) else x for x in given))
    for ours, theirs in zip(found, causal_conv.affine(*given), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("convolve", lambda *x, tiling: causal_conv.convolve(*x[:4], None)),
        ("affine", lambda sums, cells, *rest: causal_conv.affine(sums, 19 * 20, *rest)),  # with the border
    ],
)
def test_a_wrong_kernel_gives_way_to_fp32_with_a_notice(monkeypatch, vae, ours, name, wrong):
    device = kernel_device_for(OWN_ARCH)
    monkeypatch.setattr(f"h3gen.vae.h3.kernels.causal_conv.{name}", wrong)
    _, run = ours(vae, pixels(1, 32, 32), causal_conv.tested_operations.__wrapped__(device))
    assert list(run.record.encoder_convolutions) == ["fp32:torch"] and "slower fp32 code" in run.warnings[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy
@pytest.mark.parametrize("kernels", [False, True])
def test_an_overflow_of_fp16_is_told_and_encoded_again_in_fp32(shallow, ours, cpu, kernels):
    loud, frames, device = copy.deepcopy(shallow), pixels(1, 8, 8), kernel_device_for(OWN_ARCH) if kernels else cpu
    loud.encoder.down_blocks[0].resnets[0].conv2.bias[0] = 7e4
    operations = causal_conv.tested_operations(device) if kernels else Operations(dtype=torch.float16)
    latent, run = ours(loud, frames, operations, device)
    assert "runs again in fp32" in run.warnings[0]
    assert torch.equal(latent, ours(loud, frames, device=device, dtype=torch.float32)[0])
    loud.encoder.conv_in.bias[0] = torch.nan
    with pytest.raises(RunError, match="check the file of H3's video VAE"):
        ours(loud, frames, Operations(dtype=torch.float16))


def test_an_encoder_of_another_design_is_refused(vae):
    with pytest.raises(InputError, match="does not pad and downsample as H3's"):
        VideoEncoder(dict(vae.config) | {"spatial_padding_mode": "replicate"}, oracle.State(vae))
    with pytest.raises(InputError, match="is not that of H3's video VAE"):
        VideoEncoder(dict(vae.config) | {"block_out_channels": [4, 8]}, oracle.State(vae))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
def test_at_full_size_fp16_is_near_fp32_in_any_batch_and_within_the_estimate(monkeypatch):
    device, video, frames = (
        kernel_device_for(OWN_ARCH),
        VideoEncoder(*SYNTHETIC.open_video_encoder()),
        pixels(22, 256, 640),
    )
    run, on = Run(device), device.torch_device
    encode = partial(video, [frames, frames[:1]], on, run=run)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    half, full = encode(torch.bfloat16), encode(torch.float32)
    assert torch.cuda.max_memory_allocated() - held < 1.3 * video.peak_bytes(frames.shape[:3]) and not run.warnings
    monkeypatch.setattr(encoder, "EARLY_FRAMES", 1)
    monkeypatch.setattr(encoder, "LATE_TILES", 1)
    for latent, expected, alone in zip(half, full, encode(torch.bfloat16), strict=True):
        assert relative_error(latent, expected) < 3e-3 and relative_error(latent, alone) < 1e-5


@pytest.mark.parametrize("samples", [1, 800, 9001])
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:std")
def test_audio_is_diffusers(samples):
    from diffusers import AutoencoderKLMiniMaxH3Audio

    sizes = TINY.audio_vae | {"latent_dim": 96} | oracle.statistics(32)
    vae, waveform = oracle.randomise(AutoencoderKLMiniMaxH3Audio(**sizes)), torch.randn(2, samples) / 4
    audio = AudioEncoder(dict(vae.config), oracle.State(vae))
    (latent,) = audio([waveform], waveform.device)
    mean, std = (torch.tensor(vae.config[name])[:, None] for name in ("latents_mean", "latents_std"))
    expected = (vae.encode(waveform[:, None]).latent_dist.mode() - mean) / std
    assert latent.shape == (2, 32, audio.latents(samples)) and relative_error(latent, expected) < 1e-5


def test_encoding_does_not_import_diffusers(tmp_path):
    Image.new("RGB", (64, 32), "red").save(tmp_path / "still.png")
    code = (
        "import sys, torch; from h3gen.pipelines import Request, load; from h3gen.pipelines.h3.synthetic import TINY; "
        "from h3gen.pipelines.h3.encoders import AudioEncoder; "
        "AudioEncoder(*TINY.open_audio_encoder())([torch.zeros(2, 800)], torch.device('cpu')); "
        "load(TINY.name).generate(Request(prompt='a', first_frame=sys.argv[1], size='64x32', frames=5, steps=1)); "
        "assert 'diffusers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "still.png"], check=True)
