"""A few-step clip on `synthetic` weights, from an encoded prompt to a closed MP4 with audio.

The clips are `turbo` (4 steps, `sparse`), `sla` (Turbo-SLA: 4 steps, `sla`), `fasth3` (V2: 8 steps, `vsa`) and `ltx2`
(distilled, two stages to 1920x1088, `sparse`). H3's have the fast decoder. `h3gen` times whole warm calls of
`Pipeline.generate`, and gives the phases of the median one. For H3, `kernels` splits one more by kind of kernel, beside
each kind's floor.
Each further length in --frames then runs once, so its decode includes capturing a graph.
"""

import gc
import math
import statistics
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from common import Report, argument_parser
from lora import write_turbo

from h3gen.attention.methods import SPARSE_METHODS
from h3gen.engine.measure.rates import GEMM_RATES
from h3gen.engine.measure.timing import ATTENTION, seconds_by_kind, traced
from h3gen.engine.runtime.device import find_device
from h3gen.pipelines import Request, load
from h3gen.pipelines.h3.cost import forward_work
from h3gen.pipelines.h3.lora import H3Loras
from h3gen.pipelines.h3.plan import clip_layout, make_h3_clip_spec
from h3gen.pipelines.h3.synthetic import SYNTHETIC_MODELS
from h3gen.pipelines.h3.weights import H3Weights
from h3gen.pipelines.pipeline import runner_of
from h3gen.pipelines.request import LoraSpec

PARTS = ["h3gen", "kernels"]
CLIPS = {  # what each asks for, beyond what its files choose
    "turbo": {"attention": "sparse", "decoder": "fast"},
    "sla": {"decoder": "fast"},
    "fasth3": {"decoder": "fast"},
    "ltx2": {"attention": "sparse", "decoder": "full", "size": "1920x1088"},
}
LORAS = {  # a name sets the schedule, and any trained sparsity
    "turbo": Path("fl2v_turbo_4step_v1.2_768p.safetensors"),
    "sla": Path("fl2v_turbo_4step_v0.1_768p_sla.safetensors"),
}
MODELS = {  # by --model, for the clips that need another
    "synthetic": {"fasth3": "synthetic:fasth3", "ltx2": "synthetic:ltx2"},
    "synthetic:tiny": {"fasth3": "synthetic:tiny-fasth3"},
}
PROMPT = Path(__file__).with_name("prompt.txt").read_text().strip()
TEXT_TOKENS = len(PROMPT.encode())
FLOOR_8_BIT, FLOOR_16_BIT = 1400e12, 700e12  # operations a second on an H100
PHASES = "denoise", "decode", "write"


def timed_clip(pipeline, request, output):
    """Make a clip as the command would. Return its record, with the wall-clock seconds and the file's size."""
    output.unlink(missing_ok=True)  # ext4 starts to write a file out before it replaces another
    start = time.perf_counter()
    record = pipeline.generate(request, output=output, keep_frames=False).record
    return record | {"seconds": time.perf_counter() - start, "mb": output.stat().st_size / 1e6}


class Clip:
    """A model, any LoRA, and the request that every part runs. The files choose the steps."""

    def __init__(self, name, options, folder):
        self.model = MODELS[options.model].get(name, options.model)
        self.pipeline = load(self.model, precision=options.precision, max_vram=options.max_vram)
        self.runner = runner_of(self.pipeline)
        self.device, self.output = self.runner.device, folder / "clip.mp4"
        self.loras = [folder / LORAS[name]] if name in LORAS else []
        self.label = "" if name == "turbo" else f"{name}: "
        request = Request(prompt=PROMPT, seed=1, **CLIPS[name])
        self.request = replace(request, size=options.size or request.size)

    def plan(self, frames):
        synthetic = SYNTHETIC_MODELS[self.model]
        return make_h3_clip_spec(replace(self.request, frames=frames), synthetic.defaults, synthetic.vae.patch)

    def generate(self, frames, step_cache=0):
        request = replace(self.request, frames=frames, loras=self.loras, step_cache=step_cache)
        return timed_clip(self.pipeline, request, self.output)

    def floors(self, record):
        """The seconds that a run's operations alone would take. Attention counts only the pairs that it computed."""
        config, checkpoint = self.runner.model.transformer
        loras = H3Loras.opened(list(map(LoraSpec, self.loras)), config, checkpoint)
        weights = H3Weights.planned(config, checkpoint, self.runner.options.precision, loras, self.device)
        plan, attention = self.plan(record["request"]["frames"]), record["attention"]
        forward, calls = forward_work(weights, clip_layout(plan, TEXT_TOKENS)), Counter(attention["calls"])
        sparse = sum(count for name, count in calls.items() if name.startswith(SPARSE_METHODS)) / calls.total()
        computed = 1 - sparse * (1 - attention["density"])
        return {
            "linears": record["forwards"] * floor(forward.work),
            ATTENTION: record["forwards"] * computed * forward.step_cost().attention_flops / FLOOR_8_BIT,
            "decoder": sum(map(floor, self.runner.decoders.work(plan))),
        }


def floor(work):
    operations = {name: count for name, count in work.serial.items() if name in GEMM_RATES or ":" in name}
    return sum(count / (FLOOR_8_BIT if name in ("fp8", "int8") else FLOOR_16_BIT) for name, count in operations.items())


def split(stages, seconds):
    """A call's seconds by phase. `other` is planning, and the cached prompt through the text refiner."""
    named = {name: stages[name]["seconds"] for name in PHASES}
    return named | ({"other": seconds - sum(named.values())} if seconds > sum(named.values()) else {})


def peaks(stages):
    return {name: stages[name]["peak_bytes"] / 2**30 for name in PHASES[:2]}


def figures(record, first):
    """A call's figures. Decoding's peak is the `first` call's, since a graph's replay allocates nothing."""
    return {
        **{name: record["request"][name] for name in ("size", "frames")},
        "seconds": record["seconds"],
        "by_stage": split(record["stages"], record["seconds"]),
        "denoise_parts": {name: part["seconds"] for name, part in record["stages"]["denoise"].get("parts", {}).items()},
        "compile_seconds": record["stages"]["compile"]["seconds"],
        "peak_gib": peaks(record["stages"] | {"decode": first["stages"]["decode"]}),
        "mb": record["mb"],
        **record["attention"],
    }


def run_first(clip, report, frames, quick):
    """The call that loads and compiles. If it is `quick`, the step cache skips most of each step after the first."""
    for lora in clip.loras:
        write_turbo(lora, *clip.runner.model.transformer)
    first = clip.generate(frames, step_cache=1e6 if quick else 0)
    compiling = first["stages"]["compile"]["seconds"]
    report.add(f"{clip.label}first call", seconds=first["seconds"], compile_seconds=compiling)
    return first


def run_ours(clip, report, first, repeat):
    runs = [clip.generate(first["request"]["frames"]) for _ in range(repeat)]
    middle = statistics.median_high(run["seconds"] for run in runs)
    record = next(run for run in runs if run["seconds"] == middle)
    report.add(
        f"{clip.label}h3gen",
        **figures(record, first),
        runs=[round(run["seconds"], 3) for run in runs],
        other_by_stage={name: record["stages"][name]["seconds"] for name in ("plan", "load", "encode")},
        **{name: record[name] for name in ("forwards", "linears", "decoder", "text", "warnings")},
        memory={key: value for key, value in record.get("memory", {}).items() if key != "estimated_bytes"},
    )
    return record


def run_kernels(clip, report, frames):
    """Report one call by kind of kernel. Return the share of denoising's kernel time that is attention's own loop."""
    events = []
    with traced("clip", clip.device, events):
        record = clip.generate(frames)
    spans = [x for x in events if x.get("ph") == "X"]
    # The timer waits for the device before it opens a phase, so times tell the phases' kernels apart.
    denoise, decode = (
        min(x["ts"] for x in spans if (x.get("cat"), x["name"]) == ("user_annotation", name)) for name in PHASES[:2]
    )
    before, during, after = (
        seconds_by_kind([x for x in spans if start <= x["ts"] < stop], on_gpu=clip.device.is_gpu)
        for start, stop in ((-math.inf, denoise), (denoise, decode), (decode, math.inf))
    )
    loop = Counter({name: seconds for name, seconds in during[ATTENTION].items() if "attend" in name})
    kinds = {
        "linears": during["gemm"],
        ATTENTION: loop,
        "attention's preparation": during[ATTENTION] - loop,
        "row work": during["rows"] + during["copies"],
        "decoder": sum(after.values(), Counter()),
        "text refiner": sum(before.values(), Counter()),
    }
    floors = clip.floors(record)
    for kind, kernels in kinds.items():
        report.add(
            f"{clip.label}kernels: {kind}",
            ms=1000 * kernels.total(),
            floor_ms=1000 * floors[kind] if kind in floors else None,
            kernel_ms={name[:60]: 1000 * seconds for name, seconds in kernels.most_common(4)},
        )
    total = sum(x.total() for x in kinds.values())
    report.add(f"{clip.label}kernels", ms=1000 * total, floor_ms=1000 * sum(floors.values()))
    return loop.total() / sum(x.total() for x in during.values())


def run_length(clip, report, frames, base, attention_share):
    """Run another length once, beside a prediction of its denoising time from the first length's.

    Attention's share of that time, which `kernels` measures, grows with attention's operations, and the rest with the
    linears'.
    """
    record = clip.generate(frames)
    short, long = clip.floors(base), clip.floors(record)
    growth, predicted = {kind: long[kind] / short[kind] for kind in long}, None
    if attention_share is not None:
        factor = attention_share * growth[ATTENTION] + (1 - attention_share) * growth["linears"]
        predicted = factor * base["stages"]["denoise"]["seconds"]
    name = f"{clip.label}{record['request']['frames']} frames"
    report.add(name, **figures(record, record), growth_of_operations=growth, predicted_denoise=predicted)


def run_clip(name, options, folder, report):
    """Run the parts for one clip. Return those that failed."""
    clip, (frames, *further), failed = Clip(name, options, folder), options.frames, []

    def attempt(part, *arguments):
        """One part's failure does not cost the others their rows."""
        try:
            return part(clip, report, *arguments)
        except Exception:
            traceback.print_exc()
            failed.append(f"{clip.label}{part.__name__}")

    if first := attempt(run_first, frames, options.quick):
        base = attempt(run_ours, first, options.repeat) if "h3gen" in options.parts else None
        attention_share = attempt(run_kernels, frames) if "kernels" in options.parts else None
        for length in further:
            attempt(run_length, length, base, attention_share)
    return failed


def free():
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--clips", nargs="+", choices=CLIPS, default=["turbo"])
    parser.add_argument("--model", choices=MODELS, default="synthetic")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--max-vram", type=float)
    parser.add_argument("--size")
    parser.add_argument("--frames", type=int, nargs="+", default=[None])
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="the first call, which warms up, runs one whole step")
    options = parser.parse_args()
    parts = set(options.parts)
    if not parts <= set(PARTS) or options.repeat < 1 or (options.frames[1:] and "h3gen" not in parts):
        parser.error(f"the parts are {', '.join(PARTS)}; further lengths need h3gen; --repeat is at least 1")

    if "ltx2" in options.clips and ("kernels" in parts or options.frames[1:] or options.model != "synthetic"):
        parser.error("ltx2 takes only the part h3gen, one length, and the real size")

    report, failed = Report(options.json, find_device(), precision=options.precision, repeat=options.repeat), []
    for name in options.clips:
        with tempfile.TemporaryDirectory() as folder:
            failed += run_clip(name, options, Path(folder), report)
        free()
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
