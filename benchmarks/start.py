"""Seconds from the start of this process to the start and end of the first step, with a transformer from a file.

Run it twice: the first run fills the page cache, and the caches of kernels and prompts.
"""

import argparse
import time
from pathlib import Path

import psutil
from common import Report

from h3gen.engine.device import find_device
from h3gen.pipelines import Request, load


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transformer", type=Path, help="as `h3gen convert` writes it")
    parser.add_argument("--model", default="synthetic")
    parser.add_argument("--json")
    options = parser.parse_args()
    born, marks = psutil.Process().create_time(), {}

    def progress(stage, done, _):
        if stage == "denoise":
            marks["step_ends" if done else "step_starts"] = time.time() - born

    prompt = Path(__file__).with_name("prompt.txt").read_text().strip()
    request = Request(prompt=prompt, seed=1, steps=1, attention="sparse", dense_steps=0, decoder="preview")
    record = load(options.model, transformer=options.transformer).generate(request, progress=progress).record
    report = Report(options.json, find_device(), file_bytes=options.transformer.stat().st_size)
    stages = {stage: figures["seconds"] for stage, figures in record["stages"].items()}
    report.add("start", **marks, stages=stages, prompt_cached=record["text"]["cached"], linears=record["linears"])


if __name__ == "__main__":
    main()
