"""A batch of prompts of different lengths: memory, compiles, and how long the GPU stands idle.

python benchmarks/batch.py --json benchmarks/results/batch.json

Idle time is what no kernel or copy covers in the device's own trace, from the first job's last frame to the last
job's. `between` is the part from a job's last frame to the next job's first step.
"""

import secrets
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import Report, argument_parser

from h3gen.engine.measure.compiling import compile_clock
from h3gen.pipelines import Request, load
from h3gen.pipelines.batch import BatchJob, run_batch
from h3gen.pipelines.pipeline import runner_of
from h3gen.pipelines.takes import Take

LENGTHS = 512, 31, 777, 64, 1300, 129, 256, 17, 1001, 400  # characters, which the synthetic tokenizer makes tokens
GIB = 2**30


class TracingListener:
    """Listens to the batch, and traces the device once the first job is decoded."""

    def __init__(self, jobs, device):
        self.marks, self.records, self._jobs, self._on_gpu = [], [], jobs, device.type == "cuda"
        activity = torch.profiler.ProfilerActivity  # on a CPU its operators stand in, to try this script
        self._trace = torch.profiler.profile(activities=[activity.CUDA if self._on_gpu else activity.CPU])

    @contextmanager
    def watching(self, _what):
        mark = {"loaded_blocks": 0, "compiles": -compile_clock.kernels}

        def progress(phase, done, total):
            mark["loaded_blocks"] += phase == "load" and 0 < done < total
            if phase == "denoise":
                mark.setdefault("first_step", time.time_ns())
            elif phase == "decode" and done == total:
                if not self.marks:
                    self._trace.start()
                mark["last_frame"] = time.time_ns()

        yield progress
        if "last_frame" in mark:
            mark["compiles"] += compile_clock.kernels
            mark["kept"], mark["reserved"] = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
            self.marks.append(mark)
            if len(self.marks) == self._jobs:
                self._trace.stop()

    def made(self, _job, record):
        self.records.append(record)

    def failed(self, *words):
        raise SystemExit(": ".join(words))

    warn = skipped = failed

    def busy(self):
        """When the device was busy: [events, 2] in wall-clock nanoseconds, in order, and cut so that none overlap."""
        kind = torch.autograd.DeviceType.CUDA if self._on_gpu else torch.autograd.DeviceType.CPU
        events = self._trace.profiler.kineto_results.events()
        spans = [(x.start_ns(), x.end_ns()) for x in events if x.device_type() == kind and not x.is_user_annotation()]
        starts, ends = np.array(sorted(spans)).T
        ends = np.maximum.accumulate(ends)
        return np.stack([np.maximum(starts, [starts[0], *ends[:-1]]), ends], 1)


def idle_seconds(busy, start, stop):
    return float(stop - start - np.diff(busy.clip(start, stop)).sum()) / 1e9


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="synthetic")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--size", default="1344x768")
    parser.add_argument("--frames", type=int, default=124)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--attention", default="sparse")
    parser.add_argument("--decoder", default="fast")
    parser.add_argument("--jobs", type=int, default=len(LENGTHS), choices=range(2, len(LENGTHS) + 1))
    workload = vars(parser.parse_args())
    path, lengths = workload.pop("json"), LENGTHS[: workload["jobs"]]
    clip = {name: workload[name] for name in ("size", "frames", "steps", "attention", "decoder")}
    request = Request(prompt="any", dense_steps=0, **clip)
    text = secrets.token_hex(4) + Path(__file__).with_name("prompt.txt").read_text() * 9  # none is in the cache

    with tempfile.TemporaryDirectory() as folder:
        runner = runner_of(load(workload["model"], precision=workload["precision"]))
        takes = [Take(replace(request, prompt=text[:n], seed=n), Path(folder, f"{n}.mp4")) for n in lengths]
        listener = TracingListener(len(takes), runner.device.torch_device)
        run_batch(runner, [BatchJob(f"job {n}", take) for n, take in enumerate(takes, 1)], listener)

    report, busy, marks, betweens = Report(path, runner.device, **workload), listener.busy(), listener.marks, []
    for length, record, before, mark in zip(lengths, listener.records, [None, *marks], marks, strict=False):
        figures = {name: mark[name] for name in ("compiles", "loaded_blocks")}
        figures["peak_gib"] = max(phase["peak_bytes"] for phase in record["stages"].values()) / GIB
        figures |= {"kept_gib": mark["kept"] / GIB, "reserved_gib": mark["reserved"] / GIB}
        if before:
            betweens.append(idle_seconds(busy, before["last_frame"], mark["first_step"]))
            figures["seconds"] = (mark["last_frame"] - before["last_frame"]) / 1e9
            figures["idle_seconds"] = idle_seconds(busy, before["last_frame"], mark["last_frame"])
            figures["idle_between_seconds"] = betweens[-1]
        stages = {name: phase["seconds"] for name, phase in record["stages"].items()}
        report.add(f"{length} characters", rows=record["attention"].get("rows"), **figures, stages=stages)
    start, stop = marks[0]["last_frame"], marks[-1]["last_frame"]
    seconds = (stop - start) / 1e9
    report.add(
        "after the first job",
        seconds=seconds,
        compiles=sum(mark["compiles"] for mark in marks[1:]),
        idle_share=idle_seconds(busy, start, stop) / seconds,
        idle_between_share=sum(betweens) / seconds,
        device_events=len(busy),
        last_event_to_last_frame_ms=float(stop - busy[-1, 1]) / 1e6,  # small if the two clocks agree
    )


if __name__ == "__main__":
    main()
