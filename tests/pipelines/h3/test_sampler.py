from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from h3gen.engine.numerics import relative_error
from h3gen.engine.weights.checkpoint import Safetensors
from h3gen.pipelines.denoise import Streams
from h3gen.pipelines.h3.adaln import tabulate
from h3gen.pipelines.h3.layout import H3Layout, Span
from h3gen.pipelines.h3.lora import H3Loras
from h3gen.pipelines.h3.model import H3Model
from h3gen.pipelines.h3.sampler import H3Schedule, sample
from h3gen.pipelines.request import LoraSpec

ALL_TYPES = H3Layout(1, 1, (1, 2, 2), conditions=(Span(1, (1, 2, 2)),))


def sampled(velocity, start, schedule):
    *_, (tokens, _) = sample(velocity, Streams(start, start), schedule)
    return tokens


def test_video_and_audio_follow_their_own_noise_levels():
    levels = []

    def velocity(video, audio, step):
        levels.append((video.item(), audio.item()))
        return -torch.ones(1), -torch.ones(1)

    end = sampled(velocity, torch.ones(1), H3Schedule(4, 12.0, 3.0))
    video, audio = zip(*levels, strict=True)
    assert video == pytest.approx([1, 0.973, 0.9231, 0.8], abs=1e-4)
    assert audio == pytest.approx([1, 0.9, 0.75, 0.5], abs=1e-4)
    assert torch.cat(end).abs().max() < 1e-6


@pytest.mark.parametrize("modality", [0, 1], ids=["video", "audio"])
def test_res_multistep_is_the_published_formula(modality):
    def prediction(x, sigma):
        return torch.sin(x) * (1 - sigma)

    schedule, start = H3Schedule(6, 12.0, 3.0, "res_multistep"), torch.randn(50)
    levels = schedule.sigmas()

    def velocity(video, audio, step):
        return [(prediction(x, s[step]) - x) / s[step] for x, s in zip((video, audio), levels, strict=True)]

    x, earlier, sigmas = start, None, levels[modality]
    for step in range(5):
        now, h = prediction(x, sigmas[step]), (sigmas[step] / sigmas[step + 1]).log()
        phi1 = (-h).expm1() / -h
        b2 = (phi1 - 1) / -h / ((sigmas[step] / sigmas[step - 1]).log() / h) if step else 0
        x, earlier = (-h).exp() * x + h * ((phi1 - b2) * now + (b2 * earlier if step else 0)), now
    expected = prediction(x, sigmas[5])
    found, euler = (
        sampled(velocity, start, replace(schedule, sampler=name))[modality] for name in ("res_multistep", "euler")
    )
    assert relative_error(found, expected) < 1e-5 and relative_error(euler, expected) > 1e-3


def test_hyperflow_blends_the_start_and_the_end_of_each_step(components, tiny_model, tmp_path, cpu):
    theirs, tensors, embedders = components["transformer"], {}, []
    for name in ("time_embedder", "endpoint_time_embedder"):
        embedders.append(deepcopy(theirs.time_embedder))
        for layer in ("linear_1", "linear_2"):
            weight = embedders[-1].get_submodule(layer).weight
            a, b = torch.randn(2, weight.shape[1]) / 4, torch.randn(len(weight), 2) / 4
            tensors |= {f"transformer.{name}.{layer}.lora_A.weight": a, f"transformer.{name}.{layer}.lora_B.weight": b}
            weight += b @ a
    save_file(tensors, tmp_path / "a.safetensors", {"hyperflow_gate": "0.4", "hyperflow_sigmas": "[1, 0.75, 0.5, 0]"})
    config, weights = H3Model(str(tiny_model), {}).transformer
    loras = H3Loras.opened([LoraSpec(tmp_path / "a.safetensors")], config, weights)
    schedule, _ = loras.schedule(steps=None, shift=1.0, audio_shift=3.0, sampler="euler", default=H3Schedule(9, 9, 9))
    gates = tabulate(config, weights, ALL_TYPES.time_table(schedule.levels()), cpu.torch_device, loras).blocks[
        1, 2, 0, 2
    ]

    # The second step, for video, text, audio, a video condition and an audio condition.
    times = torch.tensor([[0.25, 0.25, 0.1, 0.999, 1], [0.5, 0.5, 0.25, 0.999, 1]])
    start, end = (embed(theirs.time_proj(t)) for embed, t in zip(embedders, times, strict=True))
    table = theirs.transformer_blocks[2].adaln_proj.linear(F.silu(start + 0.4 * (end - start))).view(5, 3, 6, -1)
    assert relative_error(gates, table[range(5), [0, 1, 2, 0, 2], 2]) < 1e-5
    assert loras.record()[0]["modules"] == 4


def test_a_curve_sampled_from_the_time_embedder_gives_its_tables(components, tiny_model, tmp_path, cpu):
    theirs, (config, weights) = components["transformer"], H3Model(str(tiny_model), {}).transformer
    tensors = {key: weights.read(key, cpu.torch_device) for key in weights.shapes if "time_embedder" not in key}
    tensors["adaln_t_table"] = F.silu(theirs.time_embedder(theirs.time_proj(torch.linspace(0, 1, 257))))
    save_file(tensors, tmp_path / "pruned.safetensors")
    pruned = replace(config, curve_points=257), Safetensors(tmp_path / "pruned.safetensors")
    change = {"lora_A.weight": torch.randn(2, 32), "lora_B.weight": torch.randn(18 * 64, 2)}
    save_file({f"blocks.1.adaln_proj.linear.{key}": x for key, x in change.items()}, tmp_path / "a.safetensors")

    def tables(model, files):
        table = ALL_TYPES.time_table(H3Schedule(7, 12.0, 3.0).levels())
        return tabulate(*model, table, cpu.torch_device, H3Loras.opened(files, *model))

    for files in ([], [LoraSpec(tmp_path / "a.safetensors")]):
        found, expected = tables(pruned, files), tables((config, weights), files)
        assert relative_error(found.blocks, expected.blocks) < 1e-5
        assert relative_error(found.final, expected.final) < 1e-5
    assert relative_error(found.blocks, tables(pruned, []).blocks) > 0.1
