"""Whole requests with a new prompt each, from a text encoder's file of the real size, which this script writes.

`turbo` is clip.py's Turbo clip, and `small` four steps at 832x480 with no LoRA. Each gives its first call and the
median of --repeat more. `images` and `video` are one sparse step with two reference images, or with a reference video:
after a first call, one for each value of --route-references. A pipeline's second call, from which it keeps the text
encoder, is listed apart too. Any of the four may be followed by /PRECISION, or by /GIB for --max-vram. `stock` is the
Turbo clip with diffusers, after transformers' text encoder, whose error it gives beside ours, against fp32.
"""

import itertools
import json
import secrets
import statistics
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import psutil
import stock
import torch
from clip import LORAS, PROMPT, TEXT_TOKENS, free, timed_clip
from common import Report, argument_parser
from lora import write_turbo
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.device import find_device
from h3gen.engine.runtime.layers import LayerStore
from h3gen.engine.runtime.memory import GIB
from h3gen.engine.weights.writer import write_layers
from h3gen.pipelines import Request, load
from h3gen.pipelines.h3.config import FPS
from h3gen.pipelines.h3.lora import find_recipe
from h3gen.pipelines.h3.plan import make_h3_clip_spec
from h3gen.pipelines.h3.synthetic import SYNTHETIC_MODELS
from h3gen.pipelines.request import ROUTINGS
from h3gen.pipelines.text.layers import Placement

PARTS = ["turbo", "small", "images", "video", "stock", "turbo/24"]
STEPS = 4
SPECIAL_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<d>", "</d>"]


def write_text_encoder(synthetic, folder, device):
    """The language layers and the vision tower in bf16, and a tokenizer with a token for each byte."""
    vocabulary = max(synthetic.text_encoder["vocab_size"], 512)
    synthetic = replace(synthetic, text_encoder=synthetic.text_encoder | {"vocab_size": vocabulary})
    encoder, tokenizer = folder / "text_encoder", folder / "tokenizer"
    files = {
        encoder / "config.json": {"text_config": synthetic.text_encoder, "vision_config": synthetic.vision_tower},
        tokenizer / "vocab.json": {character: n for n, character in enumerate(sorted(ByteLevel.alphabet()))},
        tokenizer / "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "additional_special_tokens": SPECIAL_TOKENS,
        },
    }
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))
    (tokenizer / "merges.txt").write_text("#version: 0.2\n")
    if not (file := encoder / "model.safetensors").exists():
        parts = {"model.": synthetic.open_text_encoder().weights, "visual.": synthetic.open_vision_tower()[1]}
        tensors = ({prefix + key: x.read(key, device)} for prefix, x in parts.items() for key in x.shapes)
        write_layers(file, tensors, sum(len(x.shapes) for x in parts.values()), {})
    return {"text_encoder": encoder, "tokenizer": tokenizer}


def write_references(folder, size, frames):
    """Two images and a silent video, of smooth colours."""
    coarse = np.random.default_rng(0).integers(256, size=(2, 24, 42, 3), dtype=np.uint8)
    images = [Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC) for pixels in coarse]
    for n, image in enumerate(images):
        image.save(folder / f"{n}.png")
    with av.open(folder / "reference.mp4", "w") as file:
        stream = file.add_stream("libx264", FPS, {"preset": "ultrafast"}, width=size[0], height=size[1])
        for n in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(images[0], 4 * n, 1))))
        file.mux(stream.encode())
    return [folder / "0.png", folder / "1.png"], [folder / "reference.mp4"]


@contextmanager
def watching_memory():
    """Yield the most GiB that the process has held so far in the block, sampled 20 times a second."""
    peaks, done = {"host": 0.0, "device_reserved": 0.0}, threading.Event()

    def watch():
        while True:
            peaks["host"] = max(peaks["host"], psutil.Process().memory_info().rss / GIB)
            peaks["device_reserved"] = max(peaks["device_reserved"], torch.cuda.memory_reserved() / GIB)
            if done.wait(0.05):
                return

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def generate(pipeline, request, output, number):
    """One call's figures. Its prompt is in no cache, and has a length that no earlier call had."""
    prompt = f"{secrets.token_hex(4)} {PROMPT[: len(PROMPT) - 9 - number]}"
    with watching_memory() as peaks:
        record = timed_clip(pipeline, replace(request, prompt=prompt), output)
    return {
        "seconds": record["seconds"],
        "by_stage": {name: stage["seconds"] for name, stage in record["stages"].items()},
        "peak_gib": peaks | {"device": max(stage["peak_bytes"] for stage in record["stages"].values()) / GIB},
        "text_encoder_gib": {
            name.removesuffix("_bytes"): size / GIB for name, size in record["memory"]["text_encoder"].items()
        },
        "streamed_blocks": record["memory"]["streamed_blocks"],
        "linears": record["linears"],
        "mb": record["mb"],
        "text": record["text"],
        **record["attention"],
    }


def run_ours(name, pipeline, request, output, repeat, report, is_new):
    for n, ordinal in enumerate(["first", "second"] if is_new else ["first"]):
        report.add(f"{name}: {ordinal} call", **generate(pipeline, request, output, n))
    if request.references:
        for n, routing in enumerate(ROUTINGS, 2):
            routed = replace(request, route_references=routing)
            report.add(f"{name}, routing {routing}", **generate(pipeline, routed, output, n))
        return
    runs = [generate(pipeline, request, output, 2 + n) for n in range(repeat)]
    middle = statistics.median_high(run["seconds"] for run in runs)
    report.add(
        name,
        **next(run for run in runs if run["seconds"] == middle),
        runs=[round(run["seconds"], 3) for run in runs],
        encodes=[round(run["by_stage"]["encode"], 3) for run in runs],
    )


def run_stock(synthetic, device, plan, output, report):
    """The transformer and the text encoder do not fit on the GPU together. Only the encoder's way in is charged."""
    recipe = find_recipe(LORAS["turbo"], {}, False)
    ids = np.random.default_rng(0).integers(synthetic.text_encoder["vocab_size"], size=TEXT_TOKENS).tolist()
    theirs, stages = stock.encode(synthetic, device, ids)
    free()
    ours, exact = (
        synthetic.open_text_encoder()(
            [ids], Placement(device.torch_device, dtype, LayerStore(device)), lambda *_: None
        )[0]
        for dtype in (theirs.dtype, torch.float32)
    )
    report.add("text error", transformers=relative_error(theirs, exact), h3gen=relative_error(ours, exact))
    shifts = recipe.video_shift, recipe.audio_shift
    clip = stock.clip(synthetic, device, replace(plan, steps=recipe.steps), TEXT_TOKENS, shifts, output)
    seconds = {name: stages[name]["seconds"] for name in ("load", "encode")}
    seconds |= {name: clip[name]["seconds"] for name in ("denoise", "decode", "write")}
    peak = max(stage["peak_bytes"] for stage in (*stages.values(), *clip.values())) / GIB
    figures = {"by_stage": seconds, "peak_gib": {"device": peak}, "mb": output.stat().st_size / 1e6}
    report.add("diffusers", seconds=sum(seconds.values()), **figures)


def loading_options(part):
    """The options of `load` that a part names, or None for `stock`."""
    name, _, option = part.partition("/")
    if name == "stock":
        return None
    return {"max_vram": float(option)} if option[:1].isdigit() else {"precision": option or "auto"}


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--model", choices=["synthetic", "synthetic:tiny"], default="synthetic")
    parser.add_argument("--folder", type=Path, help="keeps the text encoder's 51 GB for the next run")
    parser.add_argument("--size")
    parser.add_argument("--small-size", default="832x480")
    parser.add_argument("--frames", type=int, default=124)
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    if not {part.partition("/")[0] for part in options.parts} <= set(PARTS) or options.repeat < 1:
        parser.error(f"the parts are {', '.join(PARTS[:5])}, and --repeat is at least 1")

    synthetic, device = SYNTHETIC_MODELS[options.model], find_device()
    base = Request(prompt=PROMPT, seed=1, size=options.size, frames=options.frames, attention="sparse", decoder="fast")
    plan = make_h3_clip_spec(base, synthetic.defaults, synthetic.vae.patch)
    workload = {"size": "{}x{}".format(*plan.size), "frames": plan.frames, "steps": STEPS}
    report = Report(options.json, device, **workload, repeat=options.repeat)
    with tempfile.TemporaryDirectory() as name:
        folder, output, transformer = Path(name), Path(name, "clip.mp4"), synthetic.open_transformer()
        write_turbo(folder / LORAS["turbo"], transformer.config, transformer.weights)
        images, video = write_references(folder, plan.size, plan.frames)
        one_step = replace(base, steps=1, dense_steps=0, route_references="all")
        requests = {
            "turbo": replace(base, loras=[folder / LORAS["turbo"]]),
            "small": replace(base, size=options.small_size, steps=STEPS),
            "images": replace(one_step, references=images),
            "video": replace(one_step, references=video),
        }
        for loading, parts in itertools.groupby(options.parts, loading_options):
            if loading is None:
                run_stock(synthetic, device, plan, output, report)
            else:
                files = write_text_encoder(synthetic, options.folder or folder, device.torch_device)
                pipeline = load(options.model, **files, **loading)
                for n, part in enumerate(parts):
                    run_ours(part, pipeline, requests[part.partition("/")[0]], output, options.repeat, report, not n)
                pipeline.close()
            free()


if __name__ == "__main__":
    main()
