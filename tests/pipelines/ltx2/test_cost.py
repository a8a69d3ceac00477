from dataclasses import replace

import pytest
import torch

from h3gen.engine.ops.precision import choose_scheme
from h3gen.engine.runtime.device import Device
from h3gen.engine.weights.checkpoint import RandomWeights
from h3gen.pipelines.ltx2.config import Ltx2Config
from h3gen.pipelines.ltx2.cost import forward_work, transformer_footprint
from h3gen.pipelines.ltx2.layout import Ltx2Layout
from h3gen.pipelines.ltx2.sampler import Guidance
from h3gen.pipelines.ltx2.weights import Ltx2Weights
from h3gen.pipelines.models.lora import Loras

H100 = Device(torch.device("meta"), "H100", "sm_90", 2**36, kernels=True)


@pytest.fixture(scope="module")
def released():
    config = Ltx2Config()
    names = [name for name in config.block_linears if "gate" not in name]
    keys = [f"transformer_blocks.{n}.{name}.weight" for n in range(config.layers) for name in names]
    weights = RandomWeights("ltx2", config.shapes(), torch.bfloat16)
    return Ltx2Weights(config, weights, dict.fromkeys(keys, choose_scheme("fp8", H100, [])), Loras(), H100)


@pytest.mark.parametrize(("grid", "tflop"), [((16, 22, 30), [277.6, 87.7, 9.6]), ((16, 34, 60), [847.4, 837.8, 29.6])])
def test_the_flops_are_those_that_torch_counts_in_diffusers_model(released, grid, tflop):
    cost = forward_work(released, Ltx2Layout(grid, 126, 24), 1024).step_cost()
    assert [flops / 1e12 for flops in cost[:3]] == pytest.approx(tflop, rel=0.005)


def test_the_stg_pass_starts_at_its_block_and_skips_its_attention(released):
    layout = Ltx2Layout((16, 22, 30), 126, 24)
    plain, guided = (forward_work(released, layout, 1024, guides) for guides in ([], [Guidance(1, 1, perturbed=(28,))]))
    assert guided.layers == [*range(48), *range(29, 48)]
    assert guided.step_cost().gemm_flops == plain.step_cost().gemm_flops * (48 + 20) / 48


def test_the_heads_gates_count_with_their_blocks_alone(released):
    config = replace(released.config, gated=False)
    ungated = replace(released, config=config, checkpoint=RandomWeights("ltx2", config.shapes(), torch.bfloat16))
    more, less = (transformer_footprint(weights, Ltx2Layout((16, 22, 30), 126, 24)) for weights in (released, ungated))
    assert more.layers[0] > less.layers[0] and more.fixed - less.fixed == 48 * 6 * 32 * 4  # their fp32 biases
