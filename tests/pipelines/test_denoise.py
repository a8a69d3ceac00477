"""The loop that runs a stage, and the transformers that stay loaded between requests."""

import shutil
import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from h3gen.attention import Attention
from h3gen.engine import RunError
from h3gen.engine.measure.record import Run
from h3gen.engine.runtime.memory import Memory
from h3gen.pipelines import Request, load
from h3gen.pipelines.denoise import Denoising, Probe, Stage, Streams
from h3gen.pipelines.h3 import pipeline as h3
from h3gen.pipelines.h3.sampler import H3Schedule, sample
from h3gen.pipelines.ltx2 import pipeline as ltx2
from h3gen.pipelines.models.lora import Loras
from h3gen.pipelines.pipeline import runner_of

REQUEST = Request(prompt="a fox", seed=1, size=(64, 64), frames=5, steps=1)
LAYERS = {"h3": "blocks.0.attn.out_proj", "ltx2": "transformer_blocks.0.attn1.to_out.0"}


def run_h3_stages(device, steps, velocity, probe):
    """Runs a stage for each count of `steps` on H3's sampler. Gives the record and the progress."""
    weights, layout = SimpleNamespace(device=device, loras=Loras()), SimpleNamespace(tokens=1)
    stages = [Stage(weights, H3Schedule(n, 12.0, 3.0), Attention(device=device), layout, f"of {n}") for n in steps]
    progress, transformer = [], SimpleNamespace(linear_calls=Counter(earlier=1))
    run = Run(device, lambda phase, done, total: progress.append(f"{done}/{total}"))

    def counted(*arguments):
        transformer.linear_calls["fp32"] += 1
        return velocity(*arguments)

    denoising, tokens = Denoising(stages, 0, None, probe, run), Streams(torch.ones(1), torch.ones(1))
    for stage in stages:
        tokens = denoising.run_stage(stage, transformer, tokens, lambda x, to, *_: sample(counted, x, to), stage.name)
    denoising.write_record()
    return run.as_json(), " ".join(progress)


@pytest.mark.parametrize(
    ("one_step", "forwards", "progress"), [(False, 3, "0/3 1/3 2/3 2/3 3/3"), (True, 2, "0/2 1/2 1/2 2/2")]
)
def test_progress_and_counts_run_through_all_stages(cpu, one_step, forwards, progress):
    probe = Probe(one_step=one_step)
    record, reported = run_h3_stages(cpu, (2, 1), lambda video, audio, step: (video, audio), probe)
    assert (record["forwards"], record["linears"], reported) == (forwards, {"fp32": forwards}, progress)
    assert list(record["stages"]["denoise"]["parts"]) == ["of 2", "of 1"] and probe.work == "of 1"


def test_a_nan_in_the_audio_stops_the_run_at_its_step(cpu):
    def velocity(video, audio, step):
        return video, audio * (torch.nan if step == 1 else 1)

    with pytest.raises(RunError, match=r"denoise stage at step 2 of 4 \(sound\)"):
        run_h3_stages(cpu, (4,), velocity, Probe())


@pytest.fixture
def builds(monkeypatch):
    """The arguments of each transformer that is loaded."""
    built = []
    for module, name in (h3, "H3Transformer"), (ltx2, "Ltx2Transformer"):
        transformer = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, make=transformer: built.append(x) or make(*x))
    return built


def write_lora(path, pipeline, family):
    layer = LAYERS[family]
    rows, columns = runner_of(pipeline).model.transformer[1].shapes[f"{layer}.weight"]
    factors = {f"{layer}.lora_A.weight": torch.randn(2, columns), f"{layer}.lora_B.weight": torch.randn(rows, 2)}
    save_file(factors, path)
    return path


def assert_planning_changes_nothing(pipeline, request, other, builds):
    """Generates `request`, plans `other`, and generates `request` again. Gives that plan and the last result."""
    first, loads = pipeline.generate(request), len(builds)
    plan = pipeline.plan(other)
    again = pipeline.generate(request)
    assert len(builds) == loads
    assert torch.equal(again.latents.video, first.latents.video) and torch.equal(
        again.latents.audio, first.latents.audio
    )
    # The times, what the text cache and the CUDA Graphs had, and the files opened so far, which may now be more.
    varying = dict.fromkeys(("date", "stages", "text", "graph_replays", "weights"))
    assert all(file in again.record["weights"] for file in first.record["weights"])
    assert again.record["memory"]["text_encoder"]["read_bytes"] == 0
    for result in first, again:
        del result.record["memory"]["text_encoder"]["read_bytes"]
        result.record["decoder"].pop("graphs", None)  # on a GPU, the first decode captures what the second replays
    assert again.record | varying == first.record | varying
    return plan, again


@pytest.mark.parametrize("family", ["h3", "ltx2"])
def test_planning_with_a_lora_keeps_the_transformer_and_running_replaces_it(family, ltx2_folder, builds, tmp_path):
    pipeline = load("synthetic:tiny" if family == "h3" else ltx2_folder())
    styled = replace(REQUEST, loras=[write_lora(tmp_path / "style.safetensors", pipeline, family)])
    _, plain = assert_planning_changes_nothing(pipeline, REQUEST, styled, builds)
    _, changed = assert_planning_changes_nothing(pipeline, styled, REQUEST, builds)
    assert not torch.equal(changed.latents.video, plain.latents.video) and changed.record["loras"][0]["modules"] == 1
    pipeline.generate(REQUEST)
    assert len(builds) == 3


def test_planning_for_the_other_partition_keeps_the_transformer(tiny_model, builds, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copytree(model / "transformer", model / "transformer_ref")
    Image.new("RGB", (64, 64)).save(tmp_path / "cat.png")
    referring = replace(REQUEST, references=[tmp_path / "cat.png"])
    plan, result = assert_planning_changes_nothing(load(model), REQUEST, referring, builds)
    assert (plan["model"]["partition"], result.record["model"]["partition"]) == ("ref2va", "fl2va")


def test_planning_for_the_other_recipe_keeps_the_transformer(ltx2_folder, builds, tmp_path):
    model = shutil.copytree(ltx2_folder(), tmp_path / "model")
    shutil.copytree(model / "transformer", model / "transformer_full")
    plan, result = assert_planning_changes_nothing(load(model), REQUEST, replace(REQUEST, recipe="dev"), builds)
    assert (plan["model"]["trained_for"], result.record["model"]["trained_for"]) == ("dev", "distilled")


def test_a_second_stages_transformer_outlasts_a_request_that_loads_nothing(ltx2_folder, builds, tmp_path):
    pipeline = load(ltx2_folder(distilled=False))
    two_stages = replace(REQUEST, stages=2, distilled_lora=write_lora(tmp_path / "lora.safetensors", pipeline, "ltx2"))
    for request in two_stages, REQUEST, two_stages:
        pipeline.generate(request)
    assert len(builds) == 2


def test_an_evicted_transformer_is_gone_before_the_next_stage_loads_its_own(ltx2_folder, monkeypatch, tmp_path):
    alive, alive_at_each_load, build = weakref.WeakSet(), [], ltx2.Ltx2Transformer

    def watched(*arguments):
        alive_at_each_load.append(len(alive))
        alive.add(transformer := build(*arguments))
        return transformer

    monkeypatch.setattr(ltx2, "Ltx2Transformer", watched)
    monkeypatch.setattr(Memory, "_surplus", lambda self, kept, footprint: range(len(kept)))
    pipeline = load(ltx2_folder(distilled=False))
    lora = write_lora(tmp_path / "lora.safetensors", pipeline, "ltx2")
    pipeline.generate(replace(REQUEST, stages=2, distilled_lora=lora))
    assert alive_at_each_load == [0, 0]
