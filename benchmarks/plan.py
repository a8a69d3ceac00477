"""`plan` against real runs, by stage and overall, and what it says when it has only `doctor`'s timings.

Each size is loaded afresh. Memory is that of its first run, and time that of a second. The real overall
time is all the stages of that run. A ratio is the estimate over the real figure.
"""

import gc
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from common import Report, argument_parser

from h3gen.engine.measure.rates import RateSource
from h3gen.engine.runtime.device import find_device
from h3gen.engine.runtime.memory import GIB
from h3gen.pipelines import Request, estimate, load
from h3gen.pipelines.measuring.doctor import calibrate

PROMPT = (Path(__file__).parent / "prompt.txt").read_text().strip()


def doctors(plan, device):
    """Its timings of the kernels that this plan needs. Nothing is saved."""
    providers = {*plan["attention"]["calls"], "dense:sdpa"}
    precisions = {*plan["routes"], "bf16" if device.has_bf16 else "fp32"}
    with device.current():
        return calibrate(device, sorted(providers), sorted(precisions)).rates


def by_stage(report, figure, overall):
    figures = {name: stage[figure] for name, stage in report["stages"].items() if stage[figure]}
    return figures | {"overall": overall(figures.values())} if figures else {}


def beside(real, unit=1, **estimates):
    rows = {}
    for name, figures in estimates.items():
        for stage, figure in figures.items():
            rows.setdefault(stage, {"real": real[stage] / unit})
            rows[stage] |= {name: figure / unit, f"{name}_ratio": figure / real[stage]}
    return rows


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="synthetic")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sizes", default="832x480x124x4,1344x768x124x2,1344x768x243x1", help="WxHxFRAMESxSTEPS,...")
    parser.add_argument("--attention", default="sparse")
    parser.add_argument("--decoder", default="fast")
    options = parser.parse_args()
    device, rates = find_device(options.device), None
    report = Report(options.json, device, model=options.model, attention=options.attention, decoder=options.decoder)
    usual = Request(prompt=PROMPT, seed=1, attention=options.attention, decoder=options.decoder)

    for size in options.sizes.split(","):
        width, height, frames, steps = map(int, size.split("x"))
        request = replace(usual, size=(width, height), frames=frames, steps=steps, dense_steps=steps // 4)
        pipeline, start = load(options.model, device=options.device), time.perf_counter()
        plan = pipeline.plan(request)
        planning = time.perf_counter() - start
        if rates is None:
            report.add("doctor", rates=(rates := doctors(plan, device)))
        with patch.object(estimate, "sources", return_value=[RateSource("doctor", rates)]):
            guess = pipeline.plan(request)

        first = pipeline.generate(request, keep_frames=False).record
        warm = pipeline.generate(request, keep_frames=False).record
        took, planned, guessed = (by_stage(each, "seconds", sum) for each in (warm, plan, guess))
        held, expected = (by_stage(each, "peak_bytes", max) for each in (first, plan))
        report.add(
            size,
            rates=plan["rates"],
            planning_seconds=planning,
            attention={"plan": plan["attention"], "real": warm["attention"]},
            seconds=beside(took, plan=planned, doctor=guessed),
            gib=beside(held, GIB, plan=expected),
        )
        del pipeline
        gc.collect()


if __name__ == "__main__":
    main()
