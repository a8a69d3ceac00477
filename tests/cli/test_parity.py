import av
import numpy as np
from safetensors.torch import load_file

from h3gen.engine.numerics import relative_error

from .. import oracle


def test_the_command_gives_diffusers_clip(h3gen, components, tiny_model):
    """Three tiles by two, and two windows in time."""
    want = oracle.run_diffusers(components, prompt="a fox says hi", seed=7, width=480, height=288, frames=39, steps=3)
    run = h3gen(
        *("--model", tiny_model, "--prompt", "a fox says hi", "--seed", 7, "--size", "480x288", "--frames", 39),
        *("--steps", 3, "--device", "cpu", "--save-latents", "latents.safetensors", "-o", "clip.mkv"),
    )
    assert run.code == 0, run.err

    latents = load_file("latents.safetensors")
    assert relative_error(latents["video"], want["latents"][0]) < 1e-5
    assert relative_error(latents["audio"], want["audio_latents"]) < 1e-5
    with av.open("clip.mkv") as clip:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])
    assert frames.shape == (39, 288, 480, 3) and frames.std() > 20
    assert np.abs(frames - 255 * want["videos"][0]).max() < 0.52
    with av.open("clip.mkv") as clip:
        waveform = np.concatenate([frame.to_ndarray().reshape(-1, 2) for frame in clip.decode(audio=0)]).T
    assert waveform.shape == (2, 52_000) and waveform.std() > 1e-3
    assert np.abs(waveform - want["audio"][0].numpy()).max() < 1e-4
