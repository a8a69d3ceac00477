from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine import InputError
from h3gen.engine.ops import linear
from h3gen.engine.ops.formats import Format
from h3gen.engine.ops.precision import choose_scheme, choose_schemes
from h3gen.engine.weights.checkpoint import Encoding, Safetensors
from h3gen.pipelines.ltx2.weights import Ltx2Weights
from h3gen.pipelines.models.lora import Loras

from .test_linear import posing_as

KEY = "audio_ff.weight"


@pytest.fixture
def weights(tmp_path):
    save_file({KEY: torch.ones(64, 64, dtype=torch.bfloat16)}, tmp_path / "weights.safetensors")
    return Safetensors(tmp_path / "weights.safetensors")


@pytest.fixture
def breaking(cpu, monkeypatch):
    """Gives the CPU posing as a GPU on which those of torch's GEMMs raise."""

    def device(arch, *gemms):
        for gemm in gemms:
            monkeypatch.setitem(linear._TORCH_GEMMS, gemm, lambda *_: 1 / 0)
        return replace(cpu, arch=arch, name=f"{arch} without {' and '.join(gemms)}")

    return device


@pytest.mark.parametrize(
    ("arch", "words"),
    [
        ("sm_100", "to MXFP8; --precision int8 is more exact"),
        ("sm_90", None),
        ("sm_86", "to INT8; --precision bf16 is more exact, but slower"),
        ("gfx1100", "--precision bf16 is more exact and as fast"),
        ("sm_89", None),
        ("sm_120", None),
        ("cpu", None),
    ],
)
def test_auto_says_when_another_flag_is_more_exact(weights, arch, words):
    scheme = choose_schemes("auto", posing_as(arch), weights, [KEY])[KEY]
    assert words in scheme.notice if words else scheme.notice is None
    assert choose_schemes(scheme.name, posing_as(arch), weights, [KEY])[KEY].notice is None


@pytest.mark.parametrize(
    ("arch", "gemms", "runs"),
    [("sm_100", ["scaled_mm"], "int8"), ("sm_100", ["scaled_mm", "int_mm"], "bf16"), ("sm_86", ["int_mm"], "bf16")],
)
def test_an_automatic_choice_that_fails_gives_way_to_the_next(weights, breaking, monkeypatch, arch, gemms, runs):
    monkeypatch.setattr(Ltx2Weights, "_large_keys", lambda config: [KEY])
    device = breaking(arch, *gemms)
    scheme = Ltx2Weights.planned(None, weights, "auto", Loras(), device).schemes[KEY]
    assert scheme.name == runs and scheme.few_rows
    assert scheme.notice.count("linears do not run") == len(gemms) and scheme.notice.endswith(f"{runs} runs instead")
    assert "more exact" not in scheme.notice
    with pytest.raises(InputError, match="choose another precision"):
        Ltx2Weights.planned(None, weights, choose_scheme("auto", device, []).name, Loras(), device)


def test_a_quantised_file_whose_gemm_fails_keeps_its_format(weights, breaking):
    weights.encodings, device = {KEY: Encoding("mxfp8", 0, Format.MXFP8)}, breaking("sm_120", "scaled_mm")
    scheme = linear.tested(choose_schemes("auto", device, weights, [KEY])[KEY], device)
    assert (scheme.name, scheme.as_stored) == ("mxfp8-storage", True) and "mxfp8 linears do not run" in scheme.notice


@pytest.mark.parametrize("precision", ["fp8", "mxfp8"])
@pytest.mark.parametrize(
    ("version", "kernels", "gemm"),
    [("2.11.0+cu130", True, "triton"), ("2.9.1", False, "plain"), ("2.12.0+cu130", True, "scaled_mm")],
)
def test_ada_avoids_the_torch_gemm_that_is_unsafe_in_graphs(monkeypatch, precision, version, kernels, gemm):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    assert choose_scheme(precision, replace(posing_as("sm_89"), kernels=kernels), []).gemm == gemm
