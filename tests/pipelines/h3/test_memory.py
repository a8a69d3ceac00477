import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine.errors import InputError
from h3gen.engine.numerics import relative_error
from h3gen.engine.ops.precision import choose_scheme
from h3gen.engine.runtime.device import Device
from h3gen.engine.runtime.memory import GIB, Demand, Footprint, Memory
from h3gen.pipelines import Request, load
from h3gen.pipelines.h3 import cost
from h3gen.pipelines.h3.cost import choose_chunking, selection_bytes, transformer_footprint
from h3gen.pipelines.h3.layout import H3Layout
from h3gen.pipelines.h3.lora import H3Loras
from h3gen.pipelines.h3.model import H3Model
from h3gen.pipelines.h3.weights import H3Weights, linear_keys
from h3gen.vae.catalog import H3_DECODERS

SMALL = Request(prompt="a fox", seed=3, size=(64, 32), frames=5, steps=2)
H100 = Device(torch.device("meta"), "H100", "sm_90", 80 * GIB, kernels=True)
RESULTS = Path(__file__).parents[3] / "benchmarks/results"


@pytest.fixture
def cramped(monkeypatch):
    """Opens a model with room to spare, but plans as if there were none: all is offloaded, and models take turns."""

    def opened(*arguments, **options):
        monkeypatch.setattr(Footprint, "within", lambda stage, _: replace(stage, offloaded=len(stage.layers)))
        monkeypatch.setattr(Footprint, "idle", np.inf)
        return load(*arguments, **options)

    return opened


@pytest.fixture
def lora(tmp_path):
    shapes, tensors = H3Model("synthetic:tiny", {}).transformer[1].shapes, {}
    for key in (*linear_keys("blocks.1"), *linear_keys("blocks.2")):
        rows, columns = shapes[key]
        tensors[key.replace("weight", "lora_A.weight")] = torch.randn(4, columns) / 16
        tensors[key.replace("weight", "lora_B.weight")] = torch.randn(rows, 4) / 16
    save_file(tensors, tmp_path / "style.safetensors")
    return tmp_path / "style.safetensors"


@pytest.mark.parametrize(("precision", "decoder"), [("auto", "fast"), ("int8", "auto")])
def test_an_offloaded_run_is_the_resident_one_with_and_without_a_lora(cramped, lora, precision, decoder):
    plain = replace(SMALL, attention="sparse", decoder=decoder)
    requests = [replace(plain, loras=[lora]), replace(plain, loras=[lora]), plain]
    roomy = load("synthetic:tiny", precision=precision)
    expected = [roomy.generate(request) for request in requests]
    pipeline = cramped("synthetic:tiny", precision=precision)
    for request, resident in zip(requests, expected, strict=True):
        offloaded = pipeline.generate(request)
        assert torch.equal(offloaded.latents.video, resident.latents.video)
        assert torch.equal(offloaded.latents.audio, resident.latents.audio)
        assert np.array_equal(offloaded.frames, resident.frames)
        assert (offloaded.record["memory"]["streamed_blocks"], resident.record["memory"]["streamed_blocks"]) == (4, 0)
        assert offloaded.record["decoder"]["streamed_layers"] == 2
        assert all(offloaded.record[key] == resident.record[key] for key in ("linears", "attention", "loras"))
        assert len(pipeline._runner.memory._tenants) == 1 < len(roomy._runner.memory._tenants)
    assert not torch.equal(expected[0].latents.video, expected[2].latents.video)


@pytest.mark.parametrize(("precision", "most"), [("fp32", 1e-5), ("int8", 1e-2), ("mxfp8-emulated", 1e-2)])
def test_groups_of_heads_and_chunks_of_tokens_give_the_whole(monkeypatch, lora, precision, most):
    request = replace(SMALL, size=(320, 320), steps=1, loras=[lora], decoder="preview")
    whole = load("synthetic:tiny", precision=precision).generate(request)
    monkeypatch.setattr(cost, "PIECE_BYTES", 250_000)
    split = load("synthetic:tiny", precision=precision).generate(request)
    assert split.record["memory"]["head_groups"] == 2 and split.record["memory"]["row_chunks"] > 2
    assert sum(split.record["attention"]["calls"].values()) == 2 * sum(whole.record["attention"]["calls"].values())
    assert relative_error(split.latents.video, whole.latents.video) < most
    assert relative_error(split.latents.audio, whole.latents.audio) < most


def test_a_cap_that_is_too_low_names_one_that_works(h3gen):
    words = ("--prompt", "a fox", "--size", "64x32", "--frames", 5, "--steps", 1, "-o", "clip.npy", "--max-vram")
    refused = h3gen(*words, "0.0001")
    assert refused.code == 2 and len(refused.err.splitlines()) == 1
    assert h3gen(*words, refused.err.partition("raise it to ")[2].partition(",")[0]).code == 0


@pytest.fixture(scope="module")
def released():
    config, weights = H3Model("synthetic", {}).transformer
    keys = [key for n in range(config.layers) for key in linear_keys(f"blocks.{n}")]
    return H3Weights(config, weights, dict.fromkeys(keys, choose_scheme("fp8", H100, [])), H3Loras(), H100)


def test_the_standard_clip_runs_whole_and_the_longest_fits_in_12_gib(released):
    assert [choose_chunking(released, tokens) for tokens in (38_222, 104_500)] == [(1, 1), (7, 6)]
    for tokens in (38_222, 104_500):
        stage = transformer_footprint(released, tokens).within(10.75 * GIB)
        assert stage.reserved() <= 10.75 * GIB < replace(stage, offloaded=stage.offloaded - 1).reserved()


def test_the_refiner_and_the_condition_tokens_are_counted(released):
    text, tokens = 65_500, 146_000  # nine 16:9 references on a short clip
    assert transformer_footprint(released, tokens, text, text).working / GIB == pytest.approx(7.3, rel=0.02)
    plain, conditioned = (transformer_footprint(released, 40_000, 500, count).working for count in (500, 10_500))
    assert conditioned - plain == 10_000 * released.config.width * 2


@pytest.mark.parametrize(("method", "blocks"), [("sage", 0), ("vsa", 675), ("sla", 598)])
def test_choosing_the_best_blocks_holds_a_score_and_marks_for_each_pair(released, method, blocks):
    layout = H3Layout(512, 207, (37, 48, 84), tile=(4, 4, 4))
    selection = selection_bytes(SimpleNamespace(method=method), layout)
    plain, choosing = (transformer_footprint(released, layout.tokens, selection=x).working for x in (0, selection))
    assert choosing - plain == 56 * (4 + 2) * blocks**2


def test_offloaded_weights_must_fit_the_host_memory_that_was_available_at_the_start(monkeypatch):
    host = SimpleNamespace(total=64 * GIB, available=32 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    memory = Memory(H100, max_vram=3)
    host.available = GIB  # as it is once they are pinned
    assert memory.fit(Demand(Footprint(layers=(GIB,) * 28, working=0), "", ""))[0].host == 27 * GIB
    with pytest.raises(InputError, match=r"30\.0 GiB of host memory.*--precision int8"):
        memory.fit(Demand(Footprint(layers=(GIB,) * 31, working=0), "", "", can_round=True))


def measured(file, name):
    results = json.loads((RESULTS / file).read_text())
    return results["workload"], next(row["peak_gib"] for row in results["rows"] if row["name"].startswith(name))


def test_the_transformers_estimate_is_near_what_was_measured(released):
    workload, peak = measured("forward.json", "fp8/sparse")
    assert transformer_footprint(released, workload["rows"]).peak / GIB == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize(
    ("name", "workload", "peak"),
    [
        *((name, *measured("decoders.json", f"{name}/auto")) for name in ("full", "fast")),
        ("fast", {"latent": [24, 107, 48, 84]}, 9.537),  # 362 frames on an H100
    ],
)
def test_a_decoders_estimate_is_near_what_was_measured(name, workload, peak):
    file, spec = H3Model("synthetic", {}).decoder(name), H3_DECODERS[name]
    scheme = spec.decoder.scheme("auto", file.config, H100)
    stage = spec.decoder.footprint(file.config, file.weights, scheme, H100, workload["latent"][1:])
    assert stage.peak / GIB == pytest.approx(peak, rel=0.1)
