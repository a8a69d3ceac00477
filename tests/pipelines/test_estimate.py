"""A CPU poses as the H100, so that its forecasts can be held against runs on one.

Most of those are in benchmarks/results/. The figures of the others are written here.
"""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from h3gen.attention import sol
from h3gen.engine.measure import rates
from h3gen.engine.measure.record import Run
from h3gen.engine.ops.group_norm import Passes
from h3gen.engine.runtime.device import Device
from h3gen.engine.runtime.memory import GIB, Memory
from h3gen.pipelines import Latents, Request, load
from h3gen.pipelines.pipeline import runner_of

RESULTS = Path(__file__).parents[2] / "benchmarks/results"
H100 = Device(torch.device("cpu"), rates.H100_NAME, "sm_90", 79 * GIB, kernels=True)
ONE_STEP = Request(prompt="a" * 512, steps=1, dense_steps=0, dense_layers=0, tau=0.9)
LARGE = Request(prompt="a fox", size=(1344, 768), decoder="fast")


@pytest.fixture
def posing(monkeypatch):
    monkeypatch.setattr("h3gen.pipelines.pipeline.find_device", lambda name: H100)
    monkeypatch.setattr("h3gen.pipelines.weights.tested", lambda scheme, *_, **__: scheme)
    monkeypatch.setattr("h3gen.vae.ltx2.conv.self_test", lambda *_: None)
    monkeypatch.setattr("h3gen.vae.decoder.tested", lambda scheme, device: scheme)
    monkeypatch.setattr("h3gen.vae.h3.network.self_test", lambda *_: None)
    monkeypatch.setattr("h3gen.attention.providers.fault", lambda *_, **__: None)
    monkeypatch.setattr("h3gen.attention.interface.provider_function", lambda *_: None)


@pytest.fixture
def planned(posing, monkeypatch):
    monkeypatch.setattr(Memory, "fit", lambda *_: None)  # this machine's host memory is not the H100's
    return lambda request, model="synthetic", **options: load(model, **options).plan(request)


def measured(file, name):
    return next(row for row in json.loads((RESULTS / file).read_text())["rows"] if row["name"] == name)


def measured_forward(name):
    row = measured("forward.json", name)
    return name, row["seconds"], row["peak_gib"]


@pytest.mark.parametrize(
    ("name", "seconds", "peak_gib"),
    [
        *map(measured_forward, ["bf16/dense:cudnn", "fp8/sage:h3gen", "fp8/sparse:h3gen"]),
        *map(measured_forward, ["int8/dense:cudnn", "int8/sage:h3gen", "int8/sparse:h3gen"]),
        ("bf16/dense:fa4", 5.25, 39.5),
        ("mxfp8/dense:cudnn", 4.973, 21.6),
        ("mxfp8-emulated/dense:cudnn", 6.262, 22.51),
    ],
)
def test_a_forward(planned, name, seconds, peak_gib):
    precision, attention = name.split("/")
    stage = planned(replace(ONE_STEP, attention=attention), precision=precision)["stages"]["denoise"]
    assert stage["seconds"] == pytest.approx(seconds, rel=0.05)
    assert stage["peak_bytes"] / GIB == pytest.approx(peak_gib, rel=0.05)


@pytest.mark.parametrize("name", ["full/auto", "fast/auto", "fast/fp8", "fast/int8", "fast-ref/auto"])
def test_a_decode(planned, name):
    decoder, precision = name.split("/")
    plan = planned(replace(ONE_STEP, decoder=decoder), decoder_precision=precision)
    assert plan["stages"]["decode"]["seconds"] == pytest.approx(measured("decoders.json", name)["seconds"], rel=0.15)


def test_a_whole_run_with_the_transformer_kept_while_it_decodes(planned):
    real, plan = measured("memory.json", "resident"), planned(replace(ONE_STEP, attention="sparse", steps=2))
    assert plan["rates"] == "benchmarks"
    for name in ("denoise", "decode"):
        assert plan["stages"][name]["peak_bytes"] / GIB == pytest.approx(real["gib"][name]["allocated"], rel=0.1)
    assert plan["seconds"] == pytest.approx(real["seconds"]["denoise"] + real["seconds"]["decode"], rel=0.1)


def test_every_phase_of_ten_steps_with_the_fast_decoder(planned):
    plan = planned(replace(LARGE, prompt=ONE_STEP.prompt, steps=10, attention="sparse"))
    assert (plan["attention"]["calls"], plan["attention"]["rows"]) == ({"sage:h3gen": 116, "sparse:h3gen": 384}, 38222)
    peak_gib = {"encode": 18.81, "load": 21.97, "denoise": 21.43, "decode": 24.49}
    for name, stage in plan["stages"].items():
        assert stage["peak_bytes"] / GIB == pytest.approx(peak_gib[name], rel=0.1), name
    assert plan["seconds"] == pytest.approx(21.71 + 0.96, rel=0.1)


def test_a_small_clip(planned):
    real = measured("request.json", "small")
    plan = planned(replace(LARGE, prompt="a" * real["text"]["tokens"], size=(832, 480), steps=4, attention="sparse"))
    assert all(plan["attention"][key] == real[key] for key in ("calls", "rows"))
    assert plan["seconds"] == pytest.approx(real["by_stage"]["denoise"] + real["by_stage"]["decode"], rel=0.1)


@pytest.mark.parametrize(("frames", "seconds", "peak_gib"), [(243, 25.58, 27.05), (345, 43.77, 29.49)])
def test_a_long_clip(planned, frames, seconds, peak_gib):
    plan = planned(replace(LARGE, prompt=ONE_STEP.prompt, steps=4, frames=frames, attention="sparse"), precision="fp8")
    assert plan["attention"]["calls"] == {"sage:h3gen": 392, "sparse:h3gen": 1008}
    assert plan["stages"]["denoise"]["seconds"] == pytest.approx(seconds, rel=0.05)
    assert plan["peak_bytes"] / GIB == pytest.approx(peak_gib, rel=0.1)


def test_under_a_cap_blocks_are_offloaded_and_the_transformer_goes_before_decoding(planned):
    real = measured("memory.json", "capped")
    plan = planned(replace(ONE_STEP, attention="sparse", steps=2, dense_layers=2), max_vram=10.7)  # less the context
    assert plan["memory"]["streamed_blocks"] == pytest.approx(real["streamed_blocks"], abs=1)
    assert plan["stages"]["denoise"]["seconds"] == pytest.approx(real["seconds"]["denoise"], rel=0.1)
    for name in ("denoise", "decode"):
        assert plan["stages"][name]["peak_bytes"] / GIB == pytest.approx(real["gib"][name]["allocated"], rel=0.1)


@pytest.fixture
def card(posing, host_memory):
    """A pipeline on a small card, and a call that gives the offloaded blocks of each load that some requests cause."""
    host_memory(64 * GIB, 56 * GIB)

    def opened(model="synthetic", gb=24):
        pipeline = load(model, max_vram=gb - 1.3)  # less the context
        runner = runner_of(pipeline)

        def loads(*requests):
            built = []
            for request in requests:
                plan, phases = runner._prepare(request, False, Run(H100))
                denoise = phases["denoise"]
                runner.memory.make_room(phases["encode"])
                runner._denoiser._transformers.drop_unused(plan.stages)
                for stage in plan.stages:
                    build = partial(built.append, denoise.offloaded)
                    runner._denoiser._transformers.load(stage.weights, denoise, build)
                runner.memory.keep(request.decoder, phases["decode"], object)
            return built

        return pipeline, loads

    return opened


@pytest.mark.parametrize(
    ("model", "decoder"), [("synthetic", "fast"), ("synthetic", "full"), ("synthetic:ltx2", "full")]
)
def test_on_a_24_gb_card_a_second_clip_leaves_room_to_decode(card, model, decoder):
    (pipeline, loads), request = card(model), replace(LARGE, decoder=decoder)
    (first,) = loads(request)
    planned = pipeline.plan(request)["memory"]["streamed_blocks"]
    assert loads(*[request] * 3) == [planned] and planned > first
    pipeline.close()
    assert loads(request) == [first]


@pytest.mark.parametrize("other", [{"decoder": "full"}, {"size": (832, 480)}])
def test_one_load_serves_requests_that_alternate_and_both_lack_room(card, other):
    (_, loads), pair = card(gb=16), [LARGE, replace(LARGE, **other)]
    loads(*pair)
    assert loads(*pair * 2) == []


def test_a_large_clip_between_small_ones_costs_one_load(card):
    (_, loads), small = card(gb=26), replace(LARGE, size=(832, 480))
    assert loads(small, *[LARGE, small] * 3) == [0] * 4


def test_a_transformer_that_has_room_is_loaded_once(card):
    assert card()[1](*[replace(LARGE, size=(832, 480))] * 3) == [0]


def test_a_transformer_that_is_replaced_anyway_offloads_no_more(card, tmp_path):
    (_, loads), requests = card(), []
    shapes = {"lora_A": (1, 5376), "lora_B": (7168, 1)}
    for name in "ab":
        tensors = {f"transformer_blocks.0.attn.to_q.{key}.weight": torch.ones(shape) for key, shape in shapes.items()}
        save_file(tensors, file := tmp_path / f"{name}.safetensors")
        requests.append(replace(LARGE, loras=[str(file)]))
    first, *later = loads(*requests * 2)
    assert later == [first] * 3


def test_two_transformers_that_take_turns_offload_no_more(card, tmp_path):
    shapes = {"lora_A": (1, 4096), "lora_B": (4096, 1)}
    tensors = {f"transformer_blocks.0.attn1.to_q.{key}.weight": torch.ones(shape) for key, shape in shapes.items()}
    save_file(tensors, file := tmp_path / "distilled.safetensors")
    request = Request(prompt="a fox", size=(1920, 1080), stages=2, recipe="dev", distilled_lora=str(file))
    first, *later = card("synthetic:ltx2")[1](request, request)
    assert later == [first] * 3


def test_a_small_offloaded_clip_waits_for_its_weights(planned):
    small = replace(ONE_STEP, size=(256, 256), frames=22)
    resident, capped = planned(small), planned(small, max_vram=6)
    copying = capped["memory"]["host_bytes"] / rates.H100["host_bytes"]
    assert capped["stages"]["denoise"]["seconds"] == copying > 2 * resident["stages"]["denoise"]["seconds"]


def test_ltx2_at_1080p_offloads_to_stay_under_16_gib(planned):
    request = Request(prompt="a fox", size=(1920, 1080), stages=2, attention="sparse")
    roomy, capped = (planned(request, "synthetic:ltx2", max_vram=cap) for cap in (None, 14.7))  # less the context
    assert capped["peak_bytes"] < 14.7 * GIB < roomy["peak_bytes"]
    assert roomy["memory"]["streamed_blocks"] == 0 < capped["memory"]["streamed_blocks"]
    parts = {name: part["seconds"] for name, part in roomy["stages"]["denoise"]["parts"].items()}
    assert parts["upsample"] < parts["stage_1"] < parts["stage_2"]
    assert sum(parts.values()) == pytest.approx(roomy["stages"]["denoise"]["seconds"])


def test_2k_takes_under_36_gib_and_offloads_to_stay_under_24(planned, monkeypatch, tmp_path):
    monkeypatch.setattr("h3gen.pipelines.h3.upscaler.tested_passes", lambda *_: Passes())
    Latents(video=torch.zeros(24, 37, 48, 84), audio=torch.zeros(2, 32, 207)).save(tmp_path / "draft.safetensors")
    request = replace(ONE_STEP, upscale=tmp_path / "draft.safetensors", size="2560x1440", attention="sparse")
    roomy, capped = (planned(request, max_vram=cap) for cap in (None, 22.7))  # less the context
    assert capped["peak_bytes"] < 22.7 * GIB < roomy["peak_bytes"] < 34.7 * GIB
    assert capped["memory"]["streamed_blocks"] < 50 and capped["seconds"] == roomy["seconds"]
    assert roomy["stages"]["denoise"]["parts"]["upscale"]["seconds"] > 234e12 / rates.H100["bf16"]


def test_a_kernel_that_the_benchmarks_lack_needs_this_releases_doctor(planned, monkeypatch):
    request = replace(ONE_STEP, attention="dense:fa3")
    plan = planned(request)
    assert plan["seconds"] is None and "no timings of dense:fa3" in plan["warnings"][-1]
    rates.save(H100, {**rates.H100, "dense:fa3": rates.H100["dense:fa4"]})
    assert (planned(request)["rates"], planned(ONE_STEP)["rates"]) == ("doctor", "benchmarks")
    monkeypatch.setattr(rates, "version", lambda package: "a later one")
    assert planned(request)["seconds"] is None


@pytest.mark.parametrize(("prefix", "sinks", "tau"), [(926, 0, 1.0), (6000, 0, 1.3), (64, 0, 0.0), (926, 9000, 1.0)])
def test_the_assumed_density_is_that_of_gaussian_blocks(prefix, sinks, tau):
    q, k = torch.randn(2, 4, 300, 128)
    forced = sol.block_count(prefix)
    real = sol.select_blocks(q, k, tau, max(forced, sol.block_count(sinks)), range(forced)).float().mean().item()
    assumed = sol.expected_density(300 * sol.BLOCK, prefix, tau, trained=False, sinks=sinks)
    assert assumed == pytest.approx(real, rel=0.02)
