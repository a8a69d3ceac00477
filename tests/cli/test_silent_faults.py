"""Faults that would end with no error and a wrong clip, looked for in the outputs of both families."""

import json
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file

from h3gen.attention import Attention
from h3gen.attention.methods import SparsePolicy
from h3gen.attention.qk_norm_rope import normalise, normalised
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.memory import Footprint
from h3gen.engine.runtime.step_cache import StepCache
from h3gen.pipelines import Latents, Request, load
from h3gen.pipelines.denoise import Probe
from h3gen.pipelines.h3 import transformer as h3
from h3gen.pipelines.ltx2 import transformer as ltx2
from h3gen.pipelines.ltx2.layout import Ltx2Layout
from h3gen.pipelines.media.footage import read_frames
from h3gen.pipelines.pipeline import runner_of
from h3gen.vae import load_decoder
from h3gen.vae.decoder import fitted
from h3gen.vae.h3 import audio as h3_audio
from h3gen.vae.h3.full import FullDecoder
from h3gen.vae.ltx2 import audio as ltx2_audio

from .. import layouts, media
from ..pipelines.ltx2.test_transformer import Case

SMALL = Request(prompt="a fox", seed=3, size=(64, 64), frames=5, steps=2)
WORDS = "--size", "64x64", "--frames", 5, "--steps", 2


@pytest.fixture(params=["h3", "ltx2"])
def model(request, tiny_model, ltx2_folder):
    return tiny_model if request.param == "h3" else ltx2_folder()


def same(first, second):
    return torch.equal(first.video, second.video) and torch.equal(first.audio, second.audio)


def test_a_lora_on_a_pruned_bases_adaln_is_the_merge_and_leaves_no_table_behind(tiny_model, tmp_path):
    state, key = layouts.pruned(layouts.fused_transformer(tiny_model)), "blocks.1.adaln_proj.linear.weight"
    down, up = torch.randn(4, state[key].shape[1]), torch.randn(len(state[key]), 4)
    factors = {key.replace("weight", f"lora_{side}.weight"): x for side, x in (("A", down), ("B", up))}
    save_file(factors, lora := tmp_path / "lora.safetensors")
    pruned, merged = (
        load(tiny_model, transformer=layouts.write(tmp_path / f"{n}.safetensors", weights), precision="fp32")
        for n, weights in enumerate([state, state | {key: state[key] + up @ down}])
    )
    base, changed, after = (pruned.generate(replace(SMALL, loras=x)).latents for x in ([], [lora], []))
    want = merged.generate(SMALL).latents.video
    assert relative_error(changed.video, want) < 1e-4 < 1e-2 < relative_error(base.video, want)
    assert same(base, after)


def test_h3s_audio_attends_exactly_in_a_sparse_block(tiny_model):
    """Only the last block is sparse, so the video's error cannot reach the audio."""
    runner = runner_of(load(tiny_model, precision="fp32"))
    request = replace(SMALL, size=(224, 192), frames=56, steps=1, dense_steps=0, dense_layers=2, tau=3)
    sage, _ = runner.denoise(replace(request, attention="sage:torch"), Probe(), None)
    sparse, record = runner.denoise(replace(request, attention="sparse:torch"), Probe(), None)
    assert record["attention"]["rows"] % 64 and record["attention"]["density"] < 0.7
    assert relative_error(sparse.audio, sage.audio) < relative_error(sparse.video, sage.video) / 30


def test_ltx2s_audio_attends_exactly_under_sparse_attention(cpu):
    """In an isolated pass the video's error cannot reach the audio."""
    case = Case("2.5", Ltx2Layout((3, 12, 13), audio_tokens=400, fps=25.0))
    transformer, passes = case.transformer(cpu), [ltx2.Pass(case.text, isolated=True)]
    context, policy = transformer.prepare(case.layout, compat=False), SparsePolicy(tau=3, dense_steps=0, dense_layers=0)
    ((dense,), (sparse,)) = (
        transformer(case.video, case.audio, 0.5, passes, context, attention, 0)
        for attention in (Attention(x, device=cpu, dtype=torch.float32, policy=policy) for x in ("dense", "sparse"))
    )
    assert torch.equal(sparse[1], dense[1]) and relative_error(sparse[0], dense[0]) > 1e-3


def test_the_step_cache_judges_the_audio_by_itself(model, monkeypatch):
    judged, before = set(), StepCache.before
    monkeypatch.setattr(
        StepCache, "before", lambda self, states: judged.update(map(len, states)) or before(self, states)
    )
    latents = load(model).generate(replace(SMALL, step_cache=0.1)).latents
    video, audio = latents.video[0].numel(), latents.audio.numel()
    assert judged == ({video // 4, audio // 32} if latents.family == "h3" else {video, audio // 128})


def test_h3s_tiles_keep_their_size_under_the_lowest_cap(h3gen, tiny_model):
    Latents(video=torch.randn(24, 2, 2, 29)).save("l.safetensors")
    words = "decode", "l.safetensors", "--model", tiny_model
    assert h3gen(*words, "-o", "free.npy").code == 0  # first, since on a GPU a cap counts what it leaves reserved
    lowest = h3gen(*words, "--max-vram", "0.0001").err.partition("raise it to ")[2].partition(",")[0]
    assert h3gen(*words, "--max-vram", lowest, "-o", "capped.npy").code == 0
    assert json.loads(Path("capped.npy.json").read_text())["decoder"]["tiles"] == 3
    assert np.array_equal(np.load("capped.npy"), np.load("free.npy"))


def test_h3s_frames_leave_the_decoder_a_block_at_a_time(tiny_model, monkeypatch):
    windows, tiles = [], FullDecoder.tiles
    monkeypatch.setattr(FullDecoder, "tiles", lambda *arguments: windows.append(1) or tiles(*arguments))
    runs = [(len(x), len(windows)) for x in load_decoder("full", tiny_model / "vae").stream(torch.randn(24, 37, 2, 2))]
    assert runs == [(17, min(n + 2, 7)) for n in range(7)] + [(5, 7)]


def test_loud_audio_reaches_the_mp4_clipped_and_as_long_as_the_video(model, monkeypatch, tmp_path):
    def loud(wave, samples):
        return fitted(1.5 * torch.arange(wave.shape[1]).div(50).sin().expand(2, -1), samples)

    for module in h3_audio, ltx2_audio:
        monkeypatch.setattr(module, "fitted", loud)
    request = replace(SMALL, size=(32, 32), frames=124, steps=1)
    result = load(model).generate(request, output=tmp_path / "clip.mp4")
    with av.open(tmp_path / "clip.mp4") as clip:
        video, audio = (float(x.duration * x.time_base) for x in (clip.streams.video[0], clip.streams.audio[0]))
        waveform = np.concatenate([frame.to_ndarray() for frame in clip.decode(audio=0)], 1)[:, 2000:100_000]
    assert video == pytest.approx(len(result.frames) / 24) and audio == pytest.approx(video, abs=1e-3)
    # FFmpeg's AAC encoder turns full scale down by a tenth. Unclipped, the audio would be 0.5 away, and wrapped, 2.
    assert np.abs(waveform - np.clip(1.5 * np.sin(np.arange(2000, 100_000) / 50), -1, 1)).max() < 0.25


def test_a_turned_photo_gives_the_upright_ones_clip(model, monkeypatch, tmp_path):
    upright, exif = Image.fromarray(media.pattern(64, 128)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.save(tmp_path / "upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    upright.transpose(Image.Transpose.ROTATE_180).save(tmp_path / "other.png")
    pipeline, request = load(model), replace(SMALL, size=(64, 128), steps=1)

    def latents(name):
        monkeypatch.setenv("H3GEN_CACHE", str(tmp_path / name))
        return pipeline.generate(replace(request, first_frame=tmp_path / f"{name}.png")).latents

    want, turned, other = map(latents, ("upright", "turned", "other"))
    assert same(turned, want) and not same(other, want)


def test_a_batch_stops_only_the_job_with_a_nan_and_names_no_file_after_its_prompt(h3gen, model, monkeypatch):
    forwards = []

    def poison(owner, forward):
        def poisoned(self, video, audio, *rest):
            forwards.append(1)
            return forward(self, video, audio * torch.nan if len(forwards) == 2 else audio, *rest)

        monkeypatch.setattr(owner, "__call__", poisoned)

    for transformer in h3.H3Transformer, ltx2.Ltx2Transformer:
        poison(transformer, transformer.__call__)
    jobs = [{"prompt": "a fox", "steps": 4}, {"prompt": "a *:<>?/ " + "狐" * 300}]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    run = h3gen("batch", "jobs.jsonl", "--model", model, *WORDS)
    assert run.code == 1 and "error: line 1: non-finite values in the denoise stage at step 2 of 4" in run.err
    assert len(forwards) == 2 + 2 and [path.name for path in Path().glob("*.mp4")] == run.out.split()
    assert run.out.isascii() and len(run.out.split()) == 1


def test_a_batch_draws_and_records_a_seed_for_each_job_whatever_the_global_state(h3gen, model):
    jobs = [{"prompt": "a fox", "seed": -1, "output": f"{n}.npy", "save_latents": f"{n}.st"} for n in range(2)]
    Path("jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))
    assert h3gen("batch", "jobs.jsonl", "--model", model, *WORDS).code == 0
    first, second = (json.loads(Path(f"{n}.npy.json").read_text())["request"]["seed"] for n in range(2))
    torch.manual_seed(99)
    again = load(model).generate(replace(SMALL, seed=second))
    assert first != second and same(again.latents, Latents(**load_file("1.st")))
    assert np.array_equal(again.frames, np.load("1.npy")) and not np.array_equal(again.frames, np.load("0.npy"))


def test_ltx2_offloaded_with_a_lora_is_the_resident_run_twice_in_a_row(ltx2_folder, monkeypatch, tmp_path):
    names = (f"transformer.transformer_blocks.{n}.attn1.to_v" for n in (0, 2))
    sides = {"A": (4, 256), "B": (256, 4)}
    factors = {f"{name}.lora_{side}.weight": torch.randn(shape) / 8 for name in names for side, shape in sides.items()}
    save_file(factors, lora := tmp_path / "lora.safetensors")
    requests = [replace(SMALL, loras=loras) for loras in ([lora], [lora], [])]
    resident = [result.latents for result in map(load(ltx2_folder()).generate, requests)]
    monkeypatch.setattr(Footprint, "within", lambda stage, _: replace(stage, offloaded=len(stage.layers)))
    offloaded = list(map(load(ltx2_folder()).generate, requests))
    assert [result.record["memory"]["streamed_blocks"] for result in offloaded] == [3, 3, 3]
    assert all(same(result.latents, want) for result, want in zip(offloaded, resident, strict=True))
    assert same(resident[0], resident[1]) and not same(resident[0], resident[2])


@pytest.mark.parametrize("words", ["can't allocate memory", "not enough memory"], ids=["Linux", "Windows"])
def test_a_full_host_gets_one_line(h3gen, tiny_model, monkeypatch, words):
    def exhausted(*_):
        raise RuntimeError(f"[enforce fail at alloc_cpu.cpp:121] DefaultCPUAllocator: {words}: you tried to allocate 9")

    monkeypatch.setattr(h3.H3Transformer, "__init__", exhausted)
    run = h3gen("--model", tiny_model, "--prompt", "a fox", *WORDS)
    assert run.code == 1 and "free host memory" in run.err.splitlines()[-1]


@pytest.mark.gpu
def test_ltx2s_norm_of_q_and_k_reaches_tokens_past_two_to_the_31(fp8_device):
    projected = torch.randn(180_000, 3, 32, 128, device=fp8_device.torch_device, dtype=torch.bfloat16)
    norm_weights = torch.randn(2, 4096, device=fp8_device.torch_device)
    want = normalised(projected[-99:, :2], norm_weights, 1e-6, None)
    normalise(projected[:, :2], norm_weights, 1e-6, None, fp8_device)
    assert relative_error(projected[-99:, :2], want) < 3e-3


@pytest.mark.parametrize(
    ("matrix", "levels", "red"), [(1, 1, (63, 102, 240)), (6, 1, (81, 90, 240)), (1, 2, (54, 99, 255))]
)
def test_a_videos_own_colour_matrix_and_range_are_used(tmp_path, matrix, levels, red):
    """BT.709, BT.601, and BT.709 at full range."""
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        video = container.add_stream("ffv1", 24, width=16, height=16, pix_fmt="yuv444p")
        frame = av.VideoFrame.from_ndarray(np.tile(np.uint8(red)[:, None, None], (16, 16)), "yuv444p")
        for tagged in video.codec_context, frame:
            tagged.colorspace, tagged.color_range = matrix, levels
        container.mux([*video.encode(frame), *video.encode()])
    assert read_frames(tmp_path / "a.mkv", (8, 8), 24, 1)[0, 0, 0].tolist() == pytest.approx([255, 0, 0], abs=2)
