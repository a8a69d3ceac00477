import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine import InputError
from h3gen.engine.ops.precision import choose_scheme
from h3gen.engine.weights.checkpoint import RandomWeights
from h3gen.pipelines.h3.checkpoint import transformer_shapes
from h3gen.pipelines.h3.config import H3Config
from h3gen.pipelines.h3.lora import H3Loras
from h3gen.pipelines.h3.sampler import H3Schedule
from h3gen.pipelines.h3.synthetic import TINY
from h3gen.pipelines.request import LoraSpec

from ...headers import write_hollow

FULL = TINY.transformer
PRUNED = replace(FULL, curve_points=9, time_width=8)
DOWN = "transformer_blocks.0.ff.net.2"
ADALN = "blocks.0.adaln_proj.linear"


def pair(module=DOWN, n=128, k=256, rank=4):
    return {f"{module}.lora_A.weight": torch.ones(rank, k), f"{module}.lora_B.weight": torch.ones(n, rank)}


def lokr(*shapes):
    return {f"{DOWN}.lokr_w{n}": torch.ones(shape) for n, shape in enumerate(shapes, 1)}


def opened(*paths, config=FULL):
    weights = RandomWeights("model", transformer_shapes(config), torch.float32)
    return H3Loras.opened([LoraSpec(path) for path in paths], config, weights)


def saved(path, tensors, **metadata):
    save_file(tensors, path, metadata)
    return path


def planned(loras, steps=None):
    return loras.schedule(steps=steps, shift=None, audio_shift=None, sampler="euler", default=H3Schedule(49, 9.0, 2.0))


@pytest.mark.parametrize("pruned", [False, True])
def test_the_real_turbo_file_maps_onto_the_full_size_model(test_data, tmp_path, cpu, pruned):
    path = tmp_path / "minimax_h3_fl2v_turbo_4step_v0.1.safetensors"
    write_hollow(path, json.loads((test_data / "manifests/h3/lora_lightx2v_peft.json").read_text())["tensors"])
    config = H3Config(curve_points=1025, time_width=8) if pruned else H3Config()
    loras, scheme = opened(path, config=config), choose_scheme("bf16", cpu, [])
    assert loras.record()[0]["alpha_from"] == {"known file": 312}
    sizes = [size for key in transformer_shapes(config) if (size := loras.branch_bytes(key, scheme))]
    zeros_beside_qkv = 52 * 2 * 21504 * 128 * 2
    assert len(sizes) == 52 * 4 and sum(sizes) - zeros_beside_qkv == 1_383_596_032


PEFT = {"lora_alpha": 2, "alpha_pattern": {"attn.to_q": 1}}


@pytest.mark.parametrize(
    ("name", "alpha", "metadata", "scale"),
    [
        ("a", None, {}, 1),
        ("a", torch.tensor(2), {"alpha": "8"}, 0.5),
        ("a", None, {"alpha": "8"}, 2),
        ("a", None, {"lora_alpha": "8.0"}, 2),
        ("a", None, {"ss_network_alpha": "1"}, 0.25),
        ("a", None, {"ss_network_alpha": "None"}, 1),
        ("a", None, {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 12})}, 3),
        ("a", None, {"lora_adapter_metadata": json.dumps(PEFT | {"alpha_pattern": {"ff.net.2": 16}})}, 4),
        ("a", None, {"lora_adapter_metadata": json.dumps(PEFT | {"use_rslora": True})}, 1),
        ("adapter_model", None, {}, 0.5),
        ("MiniMax_H3_FL2V_Turbo_4step_v0.1 (1)", None, {}, 2),
        ("minimax_h3_fl2v_turbo_4step_v0.1", None, {"alpha": "1"}, 0.25),
        ("minimax_h3_fl2v_turbo_8step_v1.2_768p_pruned_avg_rank_24_bf16", None, {}, 1),
    ],
)
def test_alpha_is_found_wherever_it_is(tmp_path, cpu, name, alpha, metadata, scale):
    (tmp_path / "adapter_config.json").write_text(json.dumps(PEFT))
    tensors = pair() | ({} if alpha is None else {f"{DOWN}.alpha": alpha})
    loras = opened(saved(tmp_path / f"{name}.safetensors", tensors, **metadata))
    down, up = loras.factors("blocks.0.mlp.fc2.weight", cpu.torch_device)
    assert (up @ down).unique().tolist() == [4 * scale]


@pytest.mark.parametrize(
    ("tensors", "metadata", "config", "cause"),
    [
        (pair() | {f"{DOWN}.dora_scale": torch.ones(256)}, {}, FULL, r"dora_scale .* not \[128, 1\]"),
        ({f"{DOWN}.dora_scale": torch.ones(128)}, {}, FULL, "dora_scale: its module lacks a factor"),
        (lokr((4, 4), (32, 63)), {}, FULL, r"lokr_w2 .* not \[32, 64\]"),
        (lokr((5, 4), (32, 64)), {}, FULL, "no Kronecker factor"),
        (lokr((4,), (32, 64)), {}, FULL, "another model"),
        (lokr((4, 4)), {}, FULL, "lokr_w1: its module lacks a factor"),
        (lokr((4, 4), (32, 64)) | pair(), {}, FULL, "factors of several adapters"),
        (lokr((4, 4), (32, 64)) | {f"{DOWN}.lokr_t2": torch.ones(1)}, {}, FULL, "unused, .*lokr_t2"),
        (pair() | {f"{DOWN}.set_weight": torch.ones(128)}, {}, FULL, "unused, .*set_weight"),
        (pair() | {f"{DOWN}.diff_b": torch.ones(128)}, {}, FULL, "unused, .*diff_b"),
        (pair() | pair("transformer_blocks.4.ff.net.2"), {}, FULL, "unused, transformer_blocks.4"),
        (pair() | pair(f"transformer.{DOWN}"), {}, FULL, "repeats"),
        (pair() | {"blocks.1.mlp.fc2.alpha": torch.tensor(1.0)}, {}, FULL, "fc2.alpha: its module lacks a factor"),
        (dict([pair().popitem()]), {}, FULL, "lora_B.weight: its module lacks a factor"),
        (pair(k=255), {}, FULL, r"is \[4, 255\], not \[4, 256\], so it is a LoRA for another model"),
        (pair(rank=0), {}, FULL, "another model"),
        (pair("blocks.0.norm1", k=1), {}, FULL, "another model"),
        ({key: x.to(torch.int8) for key, x in pair().items()}, {}, FULL, "is I8"),
        ({"blocks.0.mlp.fc2.weight": torch.ones(128, 256)}, {}, FULL, "holds no LoRA"),
        (pair() | {f"{DOWN}.alpha": torch.tensor(torch.nan)}, {}, FULL, "not one finite number"),
        (pair(), {"alpha": "eight"}, FULL, "cannot read the alpha"),
        (pair(), {"hyperflow_sigmas": "[0, 0.5, 1]"}, FULL, "must fall"),
        (pair(ADALN, 2304, 8), {}, FULL, "made for a pruned"),
        (pair(ADALN, 2304, 64), {}, PRUNED, "needs the time embedder.*unpruned"),
        (pair("endpoint_time_embedder.linear_1", 64), {}, PRUNED, "needs the time embedder.*unpruned"),
    ],
)
def test_a_file_that_cannot_apply_whole_is_refused_by_name(tmp_path, tensors, metadata, config, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        opened(saved(tmp_path / "odd.safetensors", tensors, **metadata), config=config)
    assert "odd.safetensors" in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "schedule", "notice"),
    [
        ("minimax_h3_fl2v_turbo_8step_v1.0_bf16", H3Schedule(8, 12, 3), "alpha 8; using that"),
        ("minimax_h3_fl2v_turbo_8step_v1.0_768p_comfyui_bf16", H3Schedule(8, 6, 3), "audio shift 3; using that"),
        ("minimax-h3-fl2v-turbo-4step-v0_1", H3Schedule(4, 12, 3), "alpha 8; using that"),
        ("minimax_h3_fl2v_turbo_4step_v0.1_768p_sla_bf16", H3Schedule(4, 6, 3), "alpha 128; using that"),
        ("minimax_h3_fl2v_turbo_4step_v0.1_768p_sla_comfyui_bf16", H3Schedule(4, 6, 3), "shift 3; using that"),
        ("minimax_h3_fl2v_turbo_8step_v1.2_768p_pruned_avg_rank_24_bf16", H3Schedule(8, 12, 3), "shift 3; using that"),
        ("minimax_h3_fl2v_lightx2v_turbo_4step_v0.1_comfy", H3Schedule(4, 12, 3), "shift 3; using that"),
        ("minimax_h3_lightx2v_fl2v_turbo_4step_alpha128_v1.0_768p_bf16", H3Schedule(4, 6, 3), "alpha 128; using that"),
        ("minimax_h3_larryvrh_v4_step600_ema", H3Schedule(8, 12, 3), "using that"),
        ("minimax_h3_ref2v_turbo_4step_v0.1_768p", H3Schedule(4, 9, 2), "its name says 4 steps"),
        ("minimax_h3_fl2v_turbo_4step_v1.0_768p_sla", H3Schedule(4, 9, 2), "its name says 4 steps"),
        ("minimax_h3_fl2v_turbo_8step_v1.1_768p_bf16", H3Schedule(8, 9, 2), "its name says 8 steps"),
        ("minimax_h3_fl2va_4step_lora", H3Schedule(4, 9, 2), "its name says 4 steps"),
        ("minimax_h3_turbo_4step_ema_ckpt850", H3Schedule(4, 9, 2), "its name says 4 steps"),
        ("Ink-16-Steps_768p", H3Schedule(16, 9, 2), "its name says 16 steps"),
        ("flash8step_500steps", H3Schedule(8, 9, 2), "its name says 8 steps"),
        ("minimaxH3Flash_4stepV10", H3Schedule(4, 9, 2), "its name says 4 steps"),
        ("Flash8StepsLoRA", H3Schedule(8, 9, 2), "its name says 8 steps"),
        ("h3.flash.6step", H3Schedule(6, 9, 2), "its name says 6 steps"),
        ("fl2v4steplora", H3Schedule(4, 9, 2), "its name says 4 steps"),
        ("my_turbo", H3Schedule(49, 9, 2), "no recipe is known"),
        ("pika_h3_flex_fl2va_comfy_bf16", H3Schedule(49, 9, 2), "no recipe is known"),
    ],
)
def test_a_name_gives_the_schedule(tmp_path, name, schedule, notice):
    saved(tmp_path / f"{name}.safetensors", pair())
    found, (said, *_) = planned(opened(tmp_path))
    assert found == schedule and notice in said


@pytest.mark.parametrize(("name", "steps"), [("adapter_model", 4), ("pytorch_lora_weights", 4), ("ink", 49)])
def test_a_folder_gives_the_steps_of_a_file_that_has_no_name_of_its_own(tmp_path, name, steps):
    (tmp_path / "flash_4step").mkdir()
    path = saved(tmp_path / f"flash_4step/{name}.safetensors", pair(), alpha="4")
    assert planned(opened(path))[0] == H3Schedule(steps, 9, 2)


@pytest.mark.parametrize(
    "name",
    [
        "ink_v4_step600",
        "ink_500steps",
        "ink_17step",
        "ink_0step",
        "ink_v4step",
        "ink_1.5steps",
        "ink_h3_step",
        "epoch_4_step_600",
        "epoch_4_step_50",
        "v4step",
        "INK_4STEPS600",
        "ink_e4step600",
        "ink_1004steps",
        "3steppe",
    ],
)
def test_other_numbers_in_a_name_are_no_steps(tmp_path, name):
    assert planned(opened(saved(tmp_path / f"{name}.safetensors", pair(), alpha="4"))) == (H3Schedule(49, 9, 2), [])


def test_the_table_and_the_flag_win_over_the_steps_in_a_name(tmp_path):
    named, known = (saved(tmp_path / f"{x}.safetensors", pair()) for x in ("ink_6step", "fl2v_turbo_8step_v1.0"))
    schedule, notices = planned(opened(named, known))
    assert schedule == H3Schedule(8, 12, 3) and "ink_6step.safetensors is a few-step LoRA too" in notices[1]
    assert planned(opened(named), steps=20)[0] == H3Schedule(20, 9, 2)


def test_hyperflow_brings_its_grid_and_the_first_recipe_leads(tmp_path):
    stated = {"hyperflow_sigmas": "[1, 0.9, 0.5, 0.2, 0]", "hyperflow_video_shift": "1"}
    turbo = saved(tmp_path / "fl2v_turbo_4step_v0.1.safetensors", pair())
    loras = opened(saved(tmp_path / "renamed.safetensors", pair(), **stated), turbo)
    schedule, notices = planned(loras)
    assert schedule.sigmas()[0].tolist() == pytest.approx([1, 0.9, 0.5, 0.2, 0])
    assert schedule.sigmas()[1][2] == 0.75 and "the schedule is that of renamed" in notices[1]
    assert planned(loras, steps=2)[0].sigmas()[0].tolist() == [1, 0.5, 0]


def test_a_turbo_file_for_the_other_transformer_gets_a_notice(tmp_path):
    loras = opened(saved(tmp_path / "minimax_h3_ref2v_turbo_4step_v0.1_bf16.safetensors", pair()))
    assert "trained on the ref2va" in loras.mismatches("fl2va")[0]
    assert loras.mismatches("ref2va") == loras.mismatches(None) == []
