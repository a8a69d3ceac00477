"""A run under `--max-vram` against a resident one: denoising time, equal latents, and memory by stage.

`driver` is all that the driver reports in use, the CUDA context included. It counts other programs too, so use an
idle GPU. `host` is the size of the process.
"""

import gc
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
from common import Report, argument_parser
from PIL import Image

from h3gen.engine.measure.timing import StageTimer
from h3gen.engine.runtime.device import find_device
from h3gen.engine.runtime.memory import GIB
from h3gen.pipelines import Request, load

PROMPT = (Path(__file__).parent / "prompt.txt").read_text().strip()


@contextmanager
def watching(device):
    """Gives GiB by stage: torch's own peak of reserved memory, and the driver's and the host's, polled."""
    peaks, polled, done = defaultdict(dict), {}, threading.Event()
    take_peak, process = StageTimer._take_peak, psutil.Process()

    def poll():
        figures = {"host": process.memory_info().rss}
        if device.is_gpu:
            free, total = torch.cuda.mem_get_info(device.torch_device)
            figures["driver"] = total - free
        for name, size in figures.items():
            polled[name] = max(polled.get(name, 0), size)

    def book(timer):
        poll()
        figures = {name: polled.pop(name) for name in list(polled)}
        if device.is_gpu:
            figures["reserved"] = torch.cuda.max_memory_reserved(device.torch_device)
        for stage, _ in timer._open[-1:]:
            peaks[stage] = {name: max(size / GIB, peaks[stage].get(name, 0)) for name, size in figures.items()}
        return take_peak(timer)

    def watch():
        while not done.wait(0.02):
            poll()

    watcher = threading.Thread(target=watch)
    StageTimer._take_peak = book
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
        StageTimer._take_peak = take_peak


def run(report, name, device, call, against=None):
    with watching(device) as peaks:
        result = call(keep_frames=False)
    record, compared = result.record, {}
    seconds = {stage: figures["seconds"] for stage, figures in record["stages"].items() if figures["seconds"]}
    if against:
        pairs = (result.latents.video, against.latents.video), (result.latents.audio, against.latents.audio)
        compared["equal_latents"] = all(torch.equal(*pair) for pair in pairs)
        compared["denoise_ratio"] = seconds["denoise"] / against.record["stages"]["denoise"]["seconds"]
    memory = record.get("memory", {})
    for stage, figures in peaks.items():
        figures["allocated"] = record["stages"][stage]["peak_bytes"] / GIB if device.is_gpu else None
        figures["estimated"] = memory.get("estimated_bytes", {}).get(stage, 0) / GIB or None
    counts = {key: value for key, value in memory.items() if key != "estimated_bytes"}
    layers = record["decoder"].get("streamed_layers")
    report.add(name, **compared, **counts, streamed_decoder_layers=layers, seconds=seconds, gib=dict(peaks))
    return result


def compare(options, folder):
    device = find_device(options.device)
    request = Request(prompt=PROMPT, seed=1, steps=options.steps, attention="sparse", dense_steps=0, tau=0.9)
    report = Report(options.json, device, model=options.model, max_vram=options.max_vram, steps=options.steps)

    def generate(name, pipeline, request, against=None):
        shutil.rmtree(folder / "text", ignore_errors=True)  # so that the text encoder runs
        return run(report, name, device, partial(pipeline.generate, request), against)

    def decode(name, pipeline, latents, decoders):
        for decoder in filter(None, decoders.split(",")):
            run(report, f"{name}, {decoder}", device, partial(pipeline.decode, latents, decoder=decoder))

    pipeline = load(options.model, device=options.device)
    pipeline.generate(replace(request, steps=1, decoder="preview"), keep_frames=False)  # warms every kernel
    resident = generate("resident", pipeline, request)
    del pipeline
    gc.collect()

    pipeline = load(options.model, device=options.device, max_vram=options.max_vram)
    decode("capped", pipeline, generate("capped", pipeline, request, resident).latents, options.decoders)
    if options.long:
        Image.effect_noise((640, 360), 64).save(folder / "first.png")
        size = resident.record["request"]["size"]
        request = replace(request, size=size, frames=options.long, steps=1, first_frame=folder / "first.png")
        decode("long", pipeline, generate("long", pipeline, request).latents, "fast")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="synthetic")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-vram", type=float, default=12)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--decoders", default="fast", help="to run under the cap besides full, with commas between")
    parser.add_argument(
        "--long", type=int, nargs="?", const=345, help="also a capped step of this many frames, with a first frame"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["H3GEN_CACHE"] = folder
        compare(options, Path(folder))


if __name__ == "__main__":
    main()
