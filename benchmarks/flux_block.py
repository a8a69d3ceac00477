"""One full-size Flux block with random weights: stock diffusers, then with our attention and linears.

`graph_ms` is the same call replayed from a CUDA graph, which leaves out the cost of launching.
Random weights give attention no structure, so the `sparse` rows say little about a trained model.
"""

import copy
from functools import partial

import torch
from common import Report, argument_parser, measure
from diffusers.models.transformers.transformer_flux import FluxPosEmbed, FluxTransformerBlock

from h3gen.attention import switch_attention
from h3gen.engine import swap_linears
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.device import find_device

HEAD_SIZE, ROPE_AXES, TEXT_TOKENS, PIXELS_PER_TOKEN = 128, (16, 56, 56), 512, 16


def block_inputs(width, side, device):
    grid = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    ids = torch.cat([torch.zeros(TEXT_TOKENS, 3), grid]).to(device)
    shapes = {"hidden_states": (1, side**2), "encoder_hidden_states": (1, TEXT_TOKENS), "temb": (1,)}
    inputs = {name: torch.randn(*shape, width).to(device, torch.bfloat16) for name, shape in shapes.items()}
    return inputs | {"image_rotary_emb": FluxPosEmbed(10000, ROPE_AXES)(ids)}


def run(stock, pixels, options, report, device):
    width = options.heads * HEAD_SIZE
    inputs = block_inputs(width, pixels // PIXELS_PER_TOKEN, device.torch_device)

    def update(block):
        """What the block adds to the image tokens. The residual would hide its error."""
        return block(**inputs)[1].float() - inputs["hidden_states"].float()

    def add_row(name, block, *counters):
        error = relative_error(update(block), exact)
        calls = {key: count for counter in counters for key, count in counter.items()}
        call = partial(block, **inputs)
        _, seconds = measure(call, options.repeat)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        graph_ms = 1000 * measure(graph.replay, options.repeat)[1]
        report.add(name, pixels=pixels, ms=1000 * seconds, graph_ms=graph_ms, error=error, calls=calls)

    exact = update(stock)
    add_row("stock", stock)
    for precision in options.precision.split(","):
        for spec in options.attention.split(","):
            block = copy.deepcopy(stock)
            counters = [switch_attention(block, spec, tau=options.tau, prefix=TEXT_TOKENS)]
            if precision != "bf16":
                counters.append(swap_linears(block, precision, min_width=width, skip=["norm*"]).calls)
            add_row(f"{spec} {precision}", block, *counters)


@torch.no_grad()
def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--attention", default="dense,sage:h3gen,sparse:h3gen")
    parser.add_argument("--precision", default="bf16,auto", help="bf16 leaves the linears as they are")
    parser.add_argument("--pixels", type=int, nargs="+", default=[1024, 2048], help="side of the square image")
    parser.add_argument("--heads", type=int, default=24)
    parser.add_argument("--tau", type=float, default=1.0)
    parser.add_argument("--repeat", type=int, default=9)
    options = parser.parse_args()

    device = find_device("cuda")
    torch.manual_seed(0)
    width = options.heads * HEAD_SIZE
    stock = FluxTransformerBlock(width, options.heads, HEAD_SIZE).to(device.torch_device, torch.bfloat16).eval()
    report = Report(options.json, device, width=width, tau=options.tau, repeat=options.repeat)
    for pixels in options.pixels:
        run(stock, pixels, options, report, device)


if __name__ == "__main__":
    main()
