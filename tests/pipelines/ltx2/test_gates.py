"""The layers that gate LTX-2's heads read the queries' rounded input, whatever its format and width."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from h3gen.engine.numerics import relative_error
from h3gen.engine.ops.formats import dequantize, quantize
from h3gen.engine.ops.lora import Factors
from h3gen.engine.weights.checkpoint import RandomWeights
from h3gen.pipelines.ltx2.config import Ltx2Config
from h3gen.pipelines.ltx2.weights import Ltx2Weights
from h3gen.pipelines.models.lora import Loras


@pytest.mark.parametrize("heads", [32, 2])
@pytest.mark.parametrize(("precision", "most"), [("int8", 2e-4), ("mxfp8-emulated", 1e-3), ("nvfp4-emulated", 0.012)])
def test_a_gate_keeps_its_weight_beside_queries_with_a_lora(cpu, monkeypatch, heads, precision, most):
    """Rounded once, its weight would err by 0.006 in INT8, 0.027 in MXFP8 and 0.095 in NVFP4."""
    config = Ltx2Config(layers=1, heads=heads, head_size=128 // heads, audio_heads=2, audio_head_size=32)
    checkpoint, loras = RandomWeights("tiny", config.shapes(), torch.float32), Loras()
    lora = Factors(torch.randn(4, 128), torch.randn(3 * 128, 4))
    monkeypatch.setattr(loras, "factors", lambda key, device: lora if ".attn1.to_qkv" in key else None)
    weights = Ltx2Weights.planned(config, checkpoint, precision, loras, cpu)
    linears = dict(zip(config.block_linears, weights.linears(0, Counter()), strict=True))

    x = quantize(torch.randn(50, 128), linears["attn1.to_qkv"].takes)
    weight, bias = (weights.read(f"transformer_blocks.0.attn1.to_gate_logits.{name}") for name in ("weight", "bias"))
    expected = F.linear(dequantize(x)[:, :128], weight, bias)
    linears["attn1.to_qkv"](x)
    assert relative_error(linears["attn1.to_gate_logits"](x), expected) < most
