"""One forward of the full-size transformer on `synthetic` weights: time, memory, and error against stock diffusers.

A configuration is PRECISION/ATTENTION, with /twins to run it unfused. `sparse` is sparse in all 50 blocks.
"""

import argparse
import gc
import itertools
from dataclasses import replace
from functools import partial

import torch
from common import Report, kernel_times, measure

from h3gen.attention import Attention, SparsePolicy
from h3gen.engine.device import find_device
from h3gen.engine.keymap import stored_shapes
from h3gen.engine.numerics import relative_error
from h3gen.engine.routes import choose_route
from h3gen.pipelines import Request
from h3gen.pipelines.h3 import keys
from h3gen.pipelines.h3.adaln import tabulate
from h3gen.pipelines.h3.layout import AUDIO, VIDEO
from h3gen.pipelines.h3.model import Model
from h3gen.pipelines.h3.plan import make_plan
from h3gen.pipelines.h3.random_models import SYNTHETIC
from h3gen.pipelines.h3.sampler import Schedule, draw_noise
from h3gen.pipelines.h3.transformer import Transformer

TEXT_ROWS = 512


class Workload:
    """The middle step of a schedule, so that picture and sound are at different times."""

    def __init__(self, size, frames, device):
        model = Model("synthetic", {})
        self.device, (self.config, self.weights) = device, model.transformer
        request = Request(prompt="unused", size=size, frames=frames)
        self.layout = make_plan(request, model.defaults, SYNTHETIC.vae.patch, self.config.layers).layout(TEXT_ROWS)
        self.times = Schedule(2, *model.shifts).times()[1:]
        self.video, self.audio = (rows.to(device.where) for rows in draw_noise(0, self.layout, self.config))
        text = torch.randn(TEXT_ROWS, self.config.text_width, generator=torch.Generator().manual_seed(1))
        self.text = text.to(device.where, torch.bfloat16)

    def stock(self):
        """diffusers' model on the same weights, in the types that `from_pretrained` gives it, and a forward of it."""
        from diffusers import MiniMaxH3Transformer3DModel

        where = self.device.where
        with torch.device("meta"):
            model = MiniMaxH3Transformer3DModel().eval().requires_grad_(False)
        source = SYNTHETIC.weights(stored_shapes(self.weights.shapes, keys.in_diffusers))
        state = {key: source.read(key, where) for key in source.shapes}
        state |= {key: x.float() for key, x in state.items() if key.split(".")[0] in model._keep_in_fp32_modules}
        model.load_state_dict(state, assign=True)
        model.rope = type(model.rope)().to(where)
        kinds = self.layout.kinds().long().to(where)
        text, audio, video = torch.arange(len(kinds), device=where).tensor_split([TEXT_ROWS, self.layout.prefix])
        inputs = {
            "timestep": self.times[0, [VIDEO, AUDIO]].to(where),
            "timestep_indices": (kinds == AUDIO).long(),
            "token_tags": kinds,
            "position_ids": self.layout.positions().to(where),
            "video_indices": video,
            "audio_indices": audio,
            "text_indices": text,
        }
        return model, partial(model, self.video[None], self.audio[None], self.text[None], **inputs, return_dict=False)

    def ours(self, precision, device):
        """A forward that takes the attention and the step."""
        transformer = Transformer(self.config, self.weights, choose_route(precision, device, []), device, lambda *_: 0)
        tables = tabulate(self.config, self.weights, self.times, device.where)
        context = transformer.prepare(self.text, self.layout)
        return lambda attention: transformer(
            self.video, self.audio, context, tables.step(0, device.where), attention, 0
        )


def timed(forward, repeat):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    out, seconds = measure(forward, repeat)
    return out, {"seconds": seconds, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


def run_stock(workload, report, options):
    model, forward = workload.stock()
    reference, figures = timed(forward, options.repeat)
    report.add("diffusers bf16", **figures)
    if options.compile:
        model.compile_repeated_blocks()
        out, figures = timed(forward, options.repeat)
        report.add("diffusers bf16, compiled blocks", **figures, **errors(out, reference))
        torch.compiler.reset()
    return reference


def errors(out, reference):
    return {
        f"{name}_error": relative_error(x, y) for name, x, y in zip(("video", "audio"), out, reference, strict=True)
    }


def run_ours(workload, report, options, reference, precision, twins, methods):
    device = replace(workload.device, kernels=False) if twins else workload.device
    forward = workload.ours(precision, device)
    for method in methods:
        attention = Attention(method, device=device, policy=SparsePolicy(tau=options.tau))
        call = partial(forward, attention)
        out, figures = timed(call, 0 if twins else options.repeat)
        report.add(
            f"{precision}/{attention.method}:{attention.provider}{'/twins' * twins}",
            **figures,
            **(errors(out, reference) if reference else {}),
            density=attention.density,
            kernel_ms=kernel_times(call) if f"{precision}/{method}" in options.profile.split(",") else None,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configurations", nargs="*", default=["bf16/dense", "fp8/dense", "fp8/sage", "fp8/sparse"])
    parser.add_argument("--size", default="1344x768")
    parser.add_argument("--frames", type=int, default=124)
    parser.add_argument("--tau", type=float, default=0.9, help="0.9 gives random weights real H3's density")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time diffusers with compiled blocks")
    parser.add_argument("--no-stock", action="store_true", help="skip diffusers, and with it the errors")
    parser.add_argument("--profile", default="", help="configurations to split by kernel, with commas between")
    parser.add_argument("--json")
    options = parser.parse_args()

    device = find_device("cuda")
    workload = Workload(options.size, options.frames, device)
    report = Report(options.json, device, rows=workload.layout.rows, tau=options.tau, repeat=options.repeat)
    reference = None if options.no_stock else run_stock(workload, report, options)
    parts = [configuration.split("/") for configuration in options.configurations]
    for (precision, twins), group in itertools.groupby(parts, lambda part: (part[0], part[2:] == ["twins"])):
        gc.collect()
        run_ours(workload, report, options, reference, precision, twins, [part[1] for part in group])


if __name__ == "__main__":
    main()
