"""The four bf16 linears of a decoder layer, ours beside quack-kernels' (`pip install "quack-kernels[cu13]"`).

An H100 slows down as it heats, so the contestants take turns, and each turn is long enough to reach the power limit.
"""

import statistics
from functools import partial

import torch
from common import Report, argument_parser, measure
from quack.gemm_config import GemmConfig
from quack.gemm_interface import gemm, gemm_act

from h3gen.engine.numerics import relative_error
from h3gen.engine.ops.formats import Format, Operand
from h3gen.engine.ops.linear import Linear
from h3gen.engine.runtime.device import find_device
from h3gen.vae.h3.config import RELEASED
from h3gen.vae.h3.fast import FastDecoder

TOKENS = 20165  # one block of a 1344x768 clip
LAYERS = {"qkv": (6144, 2048), "out": (2048, 2048), "swiglu": (16384, 2048), "down": (2048, 8192)}
# quack's default (a ping-pong kernel), and its larger cooperative tile. Its autotuner takes minutes a shape.
QUACK = {
    "quack": {"tuned": False},
    "quack 128x256": {"config": GemmConfig(tile_m=128, tile_n=256, pingpong=False, is_dynamic_persistent=False)},
}


def contestants(name, device):
    outputs, inputs = LAYERS[name]
    x, weight = (torch.randn(n, inputs, device=device.torch_device).bfloat16() for n in (TOKENS, outputs))
    weight, bias = weight / inputs**0.5, torch.randn(outputs, device=device.torch_device)
    linear = Linear(weight, FastDecoder.scheme("bf16", RELEASED, device), device, bias=bias)
    if name != "swiglu":
        return {"h3gen": partial(linear, x), "quack": partial(gemm, x, weight.T, bias=bias, tuned=False)}
    weight, bias = (part.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1) for part in (weight, bias))
    fused = partial(gemm_act, x, weight.T, bias=bias, activation="swiglu", store_preact=False)
    theirs = {label: lambda tuning=tuning: fused(**tuning)[1] for label, tuning in QUACK.items()}
    return {"h3gen": lambda: linear.swiglu(Operand(x, Format.BF16), Format.BF16).values, **theirs}


def repeated(function, calls):
    for _ in range(calls):
        function()


def main():
    parser = argument_parser(__doc__)
    options = parser.parse_args()

    device = find_device("cuda")
    report = Report(options.json, device, rows=TOKENS)
    for name, (outputs, inputs) in LAYERS.items():
        functions, work = contestants(name, device), 2 * TOKENS * outputs * inputs
        errors = {label: relative_error(function(), functions["h3gen"]()) for label, function in functions.items()}
        calls, times = round(1e14 / work), {label: [] for label in functions}
        for _ in range(5):
            for label, function in functions.items():
                times[label].append(measure(partial(repeated, function, calls), 1, warm=True)[1] / calls)
        for label, seconds in times.items():
            median = statistics.median(seconds)
            report.add(f"{name}: {label}", ms=1000 * median, tflops=work / median / 1e12, error=errors[label])


if __name__ == "__main__":
    main()
