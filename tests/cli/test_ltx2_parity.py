"""LTX-2 through the command: diffusers' clip with `--compat diffusers`, and the official sampling without."""

import copy
import json
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from h3gen.engine.numerics import relative_error

from .. import ltx2_models, ltx2_oracle

PROMPT, NEGATIVE, SEED, SIZE, FRAMES, DEV_STEPS = "a red fox runs in snow", "blurry night", 7, (192, 128), 9, 3
CLIP = {"prompt": PROMPT, "seed": SEED, "size": SIZE, "frames": FRAMES}
components = cache(ltx2_models.tiny_components)


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    """Taller than the canvas, and odd on both sides."""
    path = tmp_path_factory.mktemp("photo") / "fox.png"
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (30, 25, 3), np.uint8)).resize((251, 301)).save(path)
    return path


@pytest.fixture
def generate(h3gen, ltx2_folder):
    def run(version, recipe, stages, image, *flags):
        done = h3gen(
            *("--model", ltx2_folder(version), "--prompt", PROMPT, "--seed", SEED, "--size", "{}x{}".format(*SIZE)),
            *("--frames", FRAMES, "--recipe", recipe, "--stages", stages, *(("--first-frame", image) if image else ())),
            *(("--steps", DEV_STEPS) if recipe == "dev" else ()),
            *("--device", "cpu", "--save-latents", "latents.safetensors", "-o", "clip.mkv", *flags),
        )
        assert done.code == 0, done.err
        return load_file("latents.safetensors")

    return run


def assert_latents(latents, video, audio):
    assert latents["video"].shape == video.shape and relative_error(latents["video"], video) < 1e-4
    assert latents["audio"].shape == audio.shape and relative_error(latents["audio"], audio) < 1e-4


def assert_clip(want, fps=24):
    with av.open("clip.mkv") as clip:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])
    assert frames.shape == (FRAMES, *SIZE[::-1], 3) and frames.std() > 20
    assert np.abs(frames - want.frames).max() < 0.55
    with av.open("clip.mkv") as clip:
        rate = clip.streams.audio[0].rate
        waveform = np.concatenate([frame.to_ndarray().reshape(-1, 2) for frame in clip.decode(audio=0)]).T
    assert waveform.shape == (2, round(FRAMES / fps * rate)) and waveform.std() > 1e-3
    assert np.abs(waveform[:, : want.sound.shape[1]] - want.sound).max() < 1e-4


@pytest.mark.parametrize("start", ["text", "image"])
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("recipe", ["distilled", "dev"])
@pytest.mark.parametrize("version", ltx2_models.VERSIONS)
def test_compat_gives_diffusers_clip(generate, photo, version, recipe, stages, start):
    """Guided clips from an image leave the negative prompt at diffusers' default."""
    image = photo if start == "image" else None
    options, flags = {"steps": DEV_STEPS} if recipe == "dev" else {}, ["--compat", "diffusers"]
    if (recipe, start) == ("dev", "text"):
        options["negative_prompt"] = NEGATIVE
        flags += ["--negative-prompt", NEGATIVE]
    want = ltx2_oracle.run_diffusers(components(version), **CLIP, stages=stages, image=image, **options)
    assert_latents(generate(version, recipe, stages, image, *flags), want.video, want.audio)
    assert_clip(want)


def test_the_frame_rate_and_the_scales_reach_the_model(generate):
    scales = {"guidance_scale": 1, "audio_guidance_scale": 2, "stg_scale": 0.5, "audio_stg_scale": 0.5}
    scales |= {"modality_scale": 1, "audio_modality_scale": 1}
    want = ltx2_oracle.run_diffusers(components("2.3"), **CLIP, steps=DEV_STEPS, fps=12.5, **scales)
    flags = "--fps 12.5 --guidance 1 --audio-guidance 2 --stg 0.5 --modality-guidance 1 --compat diffusers"
    assert_latents(generate("2.3", "dev", 1, None, *flags.split()), want.video, want.audio)
    assert_clip(want, fps=12.5)
    assert json.loads(Path("clip.mkv.json").read_text())["forwards"] == 3 * DEV_STEPS


def test_the_distilled_lora_changes_only_the_second_stage(generate):
    refiner, factors = copy.deepcopy(components("2.5")["transformer"]), {}
    for name in ("transformer_blocks.0.attn1.to_k", "transformer_blocks.2.audio_ff.net.2", "proj_out"):
        weight = refiner.get_submodule(name).weight
        down, up = 0.2 * torch.randn(4, weight.shape[1]), 0.2 * torch.randn(len(weight), 4)
        factors |= {f"transformer.{name}.lora_A.weight": down, f"transformer.{name}.lora_B.weight": up}
        weight += 0.5 * up @ down
    save_file(factors, "distilled.safetensors")
    want = ltx2_oracle.run_diffusers(components("2.5"), **CLIP, stages=2, steps=DEV_STEPS, refiner=refiner)
    flags = "--compat", "diffusers", "--distilled-lora", "distilled.safetensors:0.5"
    assert_latents(generate("2.5", "dev", 2, None, *flags), want.video, want.audio)


@pytest.mark.parametrize(
    ("version", "recipe", "stages", "start"),
    [
        ("2.5", "distilled", 1, "text"),  # the ancestral step, and the first frame's marker
        ("2.5", "distilled", 2, "image"),  # no noise in stage 2's steps; the image cropped, clean and encoded again
        ("2.3", "distilled", 2, "text"),  # nothing departs
        ("2.3", "dev", 2, "image"),  # the fixed shift, rescaling with clean tokens, and stage 1's audio
        ("2.0", "dev", 1, "text"),  # STG does something
    ],
)
def test_users_get_the_official_sampling(generate, photo, version, recipe, stages, start):
    image, guided = photo if start == "image" else None, recipe == "dev"
    official = ltx2_oracle.Official(components(version), version, seed=SEED, frames=FRAMES, image=image)
    want = official(PROMPT, SIZE, stages=stages, **{"steps": DEV_STEPS, "negative": NEGATIVE} if guided else {})
    assert_latents(generate(version, recipe, stages, image, *("--negative-prompt", NEGATIVE) * guided), *want)
