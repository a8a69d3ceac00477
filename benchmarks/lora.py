"""What a rank-128 Turbo LoRA adds to the four linears of one full-size block, and how true its change comes out.

`kept` is the change found in the result, along the direction of the fp32 one, and should be 1. `change_error` is its
error with the weight set to zero, so that the result's own rounding does not hide it.
"""

import tempfile
from pathlib import Path

import torch
from common import Report, argument_parser, kernel_times, measure
from safetensors.torch import save_file

from h3gen.engine.numerics import relative_error
from h3gen.engine.ops.formats import quantize
from h3gen.engine.ops.linear import Linear
from h3gen.engine.ops.precision import choose_scheme
from h3gen.engine.runtime.device import find_device
from h3gen.engine.weights.keymap import stored_shapes
from h3gen.pipelines.h3.checkpoint import in_diffusers
from h3gen.pipelines.h3.lora import H3Loras
from h3gen.pipelines.h3.model import H3Model
from h3gen.pipelines.request import LoraSpec

LINEARS = ("attn.qkv_proj.weight", "attn.out_proj.weight", "mlp.fc1.weight", "mlp.fc2.weight")
RANK, ALPHA = 128, 8
SAMPLE = 512  # the last tokens, on which the change is checked


def write_turbo(path, config, weights, prefix="", size=0.01):
    """A random LoRA with the keys and shapes of the Turbo files, which changes each weight under `prefix` by `size`."""
    device, tensors = find_device("auto").torch_device, {}
    generator = torch.Generator(device).manual_seed(0)
    large = {key: shape for key, shape in weights.shapes.items() if key.startswith(prefix) and key.endswith(LINEARS)}
    for key, (n, k) in stored_shapes(large, in_diffusers).items():
        for side, shape, deviation in (("A", (RANK, k), k**-0.5), ("B", (n, RANK), size * RANK**0.5 / ALPHA)):
            factor = torch.randn(shape, generator=generator, device=device) * deviation
            tensors[key.replace(".weight", f".lora_{side}.default.weight")] = factor.bfloat16().cpu()
    save_file(tensors, path, {"alpha": str(ALPHA)})


def fidelity(weight, lora, scheme, device, x):
    rounded, expected = quantize(x, scheme.inputs), x.float() @ lora.down.T @ lora.up.T
    found = Linear(weight, scheme, device, lora=lora)(rounded).float() - Linear(weight, scheme, device)(rounded)
    alone = Linear(torch.zeros_like(weight), scheme, device, lora=lora)(rounded)
    return {
        "kept": ((found * expected).sum() / expected.square().sum()).item(),
        "change_error": relative_error(alone, expected),
    }


def compare(name, weight, lora, scheme, device, options):
    """The figures of one linear, on inputs that are already rounded, as the kernel before it leaves them."""
    x = torch.randn(options.rows, weight.shape[1], device=device.torch_device, dtype=torch.bfloat16)
    rounded, merged = quantize(x, scheme.inputs), weight.float() + lora.up @ lora.down
    base, adapted = Linear(weight, scheme, device), Linear(weight, scheme, device, lora=lora)

    def call(linear):
        return linear.swiglu(rounded, scheme.outputs).values if "fc1" in name else linear(rounded)

    def burst(linear):  # several in a row, so that launches overlap the work as they do in a forward
        for _ in range(options.burst):
            call(linear)

    expected = x[-SAMPLE:].float() @ merged.T
    if "fc1" in name:
        gate, value = expected.chunk(2, 1)
        expected = torch.nn.functional.silu(gate) * value
    errors = [relative_error(call(linear)[-SAMPLE:], expected) for linear in (base, adapted)]
    # In turns, since a GPU at its power limit changes speed as it warms.
    turns = [[measure(lambda: burst(linear), 1, warm=True)[1] for linear in (base, adapted)] for _ in range(5)]  # noqa: B023
    base_ms, lora_ms = (1000 * torch.tensor(turns).median(0).values / options.burst).tolist()
    return {
        "base_ms": base_ms,
        "extra_ms": lora_ms - base_ms,
        "error_without": errors[0],
        "error_with": errors[1],
        **fidelity(weight, lora, scheme, device, x[-SAMPLE:]),
        "kernel_ms": kernel_times(lambda: call(adapted)),
    }


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("precisions", nargs="*", default=["mxfp8"])
    parser.add_argument("--rows", type=int, default=38222)
    parser.add_argument("--size", type=float, default=0.01, help="of the change, relative to the weight")
    parser.add_argument("--burst", type=int, default=8)
    parser.add_argument("--write", type=Path, help="only write a whole random LoRA to this file")
    options = parser.parse_args()

    config, weights = H3Model("synthetic", {}).transformer
    if options.write:
        return write_turbo(options.write, config, weights, size=options.size)
    device = find_device("cuda")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "block.safetensors"
        write_turbo(path, config, weights, "blocks.0.", options.size)
        loras = H3Loras.opened([LoraSpec(path)], config, weights)
        changes = {name: loras.factors(f"blocks.0.{name}", device.torch_device) for name in LINEARS}

    report = Report(options.json, device, rows=options.rows, rank=RANK, size=options.size)
    for precision in options.precisions:
        scheme, rows = choose_scheme(precision, device, []), []
        for name, lora in changes.items():
            weight = weights.read(f"blocks.0.{name}", device.torch_device)
            rows.append(compare(name, weight, lora, scheme, device, options))
            report.add(f"{scheme.name} {name.removesuffix('.weight')}", **rows[-1])
        report.add(f"{scheme.name} block", **{key: sum(row[key] for row in rows) for key in ("base_ms", "extra_ms")})


if __name__ == "__main__":
    main()
