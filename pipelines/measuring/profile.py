"""`h3gen profile`: several configurations of one request, timed in turns and compared with the first."""

import itertools
import statistics
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...engine.errors import InputError, RunError, explained
from ...engine.files import write_json
from ...engine.measure.record import Progress, environment
from ...engine.measure.timing import ATTENTION, Event, seconds_by_kind, traced
from ...engine.runtime.memory import SharedMemory
from ..denoise import Probe, StepCost
from ..outputs.destination import Destination, Outputs
from ..outputs.latents import Latents
from ..outputs.result import Result
from ..pipeline import load, runner_of
from ..request import MAX_REPEAT, Request, require_count
from ..runner import CheckedRequest, Runner
from .compare import audio_distance, latent_distance, video_distance
from .configurations import Configuration
from .readers import Recording

Record = dict[str, Any]
Stages = dict[str, dict[str, Any]]  # as in a run record

ONCE = ("load", "compile")  # a process pays for these at their first use
EACH_CLIP = ("encode", "denoise", "decode", "write")


@dataclass
class ProfileRow:
    configuration: Configuration
    error: str | None = None
    warm_up: dict[str, float] = field(default_factory=dict)  # seconds by stage
    records: list[Record] = field(default_factory=list)  # of the timed runs
    extras: dict[str, Any] = field(default_factory=lambda: {"distance": None})

    def add_warm_up(self, stages: Stages) -> None:
        for name, stage in stages.items():
            self.warm_up[name] = self.warm_up.get(name, 0.0) + stage["seconds"]

    def summary(self, baseline: "ProfileRow | None") -> dict[str, Any]:
        head = asdict(self.configuration) | {"error": self.error}
        if not self.records or baseline is None:
            return head
        stages, against, record = self._stages(), baseline._stages(), self.records[-1]
        for name, stage in stages.items():
            stage["speedup"] = None if name in ONCE else against[name]["seconds"] / stage["seconds"]
        return head | {
            "tau": record["request"].get("tau") if self.configuration.attention.startswith("sparse") else None,
            "stages": stages,
            "speedup": stages["total"]["speedup"],
            "forward_seconds": stages["denoise"]["seconds"] / record["forwards"],
            "peak_bytes": max(stage["peak_bytes"] for stage in record["stages"].values()),
            "density": record["attention"].get("density"),
            "hits": record["step_cache"]["hits"],
            **self.extras,
            "warm_up": self.warm_up,
            "record": record,
        }

    def _stages(self) -> dict[str, dict[str, Any]]:
        names = EACH_CLIP if self.configuration.decoder else EACH_CLIP[:2]
        runs = {name: [record["stages"][name]["seconds"] for record in self.records] for name in names}
        runs["total"] = [sum(run) for run in zip(*runs.values(), strict=True)]
        stages: dict[str, dict[str, Any]] = {
            name: {"seconds": statistics.median(seconds), "spread": max(seconds) - min(seconds), "runs": seconds}
            for name, seconds in ({name: [self.warm_up[name]] for name in ONCE} | runs).items()
        }
        stages["total"]["seconds"] = sum(statistics.median(runs[name]) for name in names)  # so that the columns add up
        if parts := self.records[0]["stages"]["denoise"].get("parts"):
            timed = [record["stages"]["denoise"]["parts"] for record in self.records]
            medians = {part: {"seconds": statistics.median(run[part]["seconds"] for run in timed)} for part in parts}
            stages["denoise"]["parts"] = medians
        return stages


def with_peaks(stages: Stages, first: Stages) -> Stages:
    """A first use peaks higher: weights are rounded as they load, and a graph's replay allocates nothing."""
    return stages | {
        name: stages[name] | {"peak_bytes": max(stages[name]["peak_bytes"], first[name]["peak_bytes"])}
        for name in first
    }


def joined(denoised: Record, decoded: Record, beside: int) -> Record:
    """The record that `generate` would have written. `beside` is the bytes that the transformer still holds."""
    stages = {}
    for name, early in denoised["stages"].items():
        late = decoded["stages"][name]
        peak = max(early["peak_bytes"], late["peak_bytes"] and late["peak_bytes"] + beside)
        stages[name] = early | {"seconds": early["seconds"] + late["seconds"], "peak_bytes": peak}
    return denoised | {
        "request": denoised["request"] | {"decoder": decoded["request"]["decoder"]},
        "decoder": decoded["decoder"],
        "stages": stages,
        "warnings": list(dict.fromkeys(denoised["warnings"] + decoded["warnings"])),
    }


def kernel_figures(events: list[Event], work: StepCost, record: Record) -> dict[str, Any]:
    """Of the one forward that `events` and `record` describe. Attention's rate counts only the pairs it computed."""
    attention = record["attention"]
    sparse = sum(count for name, count in attention["calls"].items() if name.startswith("sparse"))
    share = 1 - sparse / sum(attention["calls"].values()) * (1 - attention.get("density", 1))
    amounts = {
        "gemm": {"tflops": work.gemm_flops / 1e12},
        ATTENTION: {"tflops": (share * work.attention_flops + work.cross_flops) / 1e12},
        "rows": {"gbps": work.row_bytes / 1e9},
    }
    groups = {}
    for kind, kernels in seconds_by_kind(events, on_gpu=record["environment"]["architecture"] != "cpu").items():
        if seconds := kernels.total():
            rates = {unit: amount / seconds for unit, amount in amounts.get(kind, {}).items()}
            groups[kind] = {"seconds": seconds, **rates, "kernels": dict(kernels.most_common())}
    return {"seconds": sum(group["seconds"] for group in groups.values()), "attention": attention, "groups": groups}


PROFILE_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class ProfileOptions:
    repeat: int
    kernels: bool
    trace: bool
    layers: bool
    keep_clips: bool
    outputs: Sequence[Outputs]  # for each row


class Study:
    """Planning happens here, and `run` measures. `options` are those of `load`."""

    def __init__(
        self, options: dict[str, Any], request: Request, configurations: Sequence[Configuration], wishes: ProfileOptions
    ) -> None:
        require_count("--repeat", wishes.repeat, MAX_REPEAT)
        self.events: list[Event] = []  # with `trace`
        self.clips: dict[str, Recording] = {}  # by row name, with `keep_clips`
        self._rows, self._wishes = [ProfileRow(configuration) for configuration in configurations], wishes
        options = options | {"precision": "auto"}
        self._opened = runner_of(load(**options))
        for configuration in configurations:
            self._opened.require_own({"decoder": configuration.decoder})
        self.input_files = self._opened.input_files(request)
        self._ledger = SharedMemory(self._opened.device, options.get("max_vram"))
        self._runners: dict[str, Runner] = {}
        self._loads: dict[str, Stages] = {}  # the first use of each precision
        self._first_decodes: dict[tuple[str | None, bool], Stages] = {}  # and of each decoder
        self._sound_load = 0.0
        self._baseline: tuple[ProfileRow, Latents, Result | None] | None = None
        self._request = request
        self._checked: CheckedRequest | None = None  # the request, in the first configuration that can run it
        self._progress: Progress | None = None
        self._plan()

    def run(self, announce: Callable[[str], None], progress: Progress | None = None) -> Iterator[None]:
        """Pauses whenever there are new `results`."""
        self._progress, wishes = progress, self._wishes
        turns = [(f"run {n + 1} of {wishes.repeat}", self._time) for n in range(wishes.repeat)]
        turns += [("kernels", self._trace)] * (wishes.kernels or wishes.trace)  # a profiler slows later launches
        turns += [("layers", self._audit)] * wishes.layers
        yield
        for title, measure in turns:
            working = [row for row in self._rows if row.error is None]
            for _, same in itertools.groupby(working, lambda row: replace(row.configuration, name="", decoder=None)):
                rows = list(same)
                announce(f"{title}: {', '.join(row.configuration.name for row in rows)}")
                with _failing(*rows):
                    measure(rows)
                yield

    def _plan(self) -> None:
        """A fault of the request itself, which no configuration escapes, is bad input."""
        for row, outputs in zip(self._rows, self._wishes.outputs, strict=True):
            with _failing(row):
                checked = self._runner(row).check(row.configuration.applied(self._request), outputs.clip)
                row.add_warm_up(checked.record["stages"])  # the self-tests compile here
                if not self._checked:
                    self._checked, self._request = checked, replace(self._request, seed=checked.plan.clip.seed)
        if not self._checked:
            try:
                self._opened.check(self._request, self._wishes.outputs[0].clip)
            except InputError as error:
                if str(error) in {row.error for row in self._rows}:
                    raise

    def _time(self, rows: list[ProfileRow]) -> None:
        """One denoising, and a decode of it for each row."""
        precision = rows[0].configuration.precision
        if not rows[0].records:
            self._warm_up(rows)
        if not (rows := [row for row in rows if row.error is None]):
            return
        latents, denoised, kept = self._denoise(rows[0], Probe())
        loading = {name: self._loads[precision][name] for name in ("load", "encode")}
        denoised["stages"] = with_peaks(denoised["stages"], loading)
        for row in rows:
            with _failing(row):
                self._finish(row, latents, denoised, kept)

    def _warm_up(self, rows: list[ProfileRow]) -> None:
        """One forward, and one decode with each decoder that has not run yet."""
        latents, record, _ = self._denoise(rows[0], Probe(one_step=True))
        loaded = self._loads.setdefault(rows[0].configuration.precision, record["stages"])
        for row in rows:
            row.add_warm_up(record["stages"] | {"load": loaded["load"]})
            if row.configuration.decoder:
                with _failing(row):
                    if _decoder(row) not in self._first_decodes:
                        self._first_decodes[_decoder(row)] = self._first_decode(row, latents)
                    row.add_warm_up(self._first_decodes[_decoder(row)])

    def _first_decode(self, row: ProfileRow, latents: Latents) -> Stages:
        """All decoders share the sound's, so each is charged for loading it."""
        stages = self._decode(row, latents).record["stages"]
        if "audio" in self._ledger.built:
            self._sound_load = self._ledger.built["audio"]
        else:
            stages["load"]["seconds"] += self._sound_load
        return stages

    def _finish(self, row: ProfileRow, latents: Latents, record: Record, kept: list[Hashable]) -> None:
        first, outputs, result = not row.records, self._wishes.outputs[self._rows.index(row)], None
        if first and outputs.latents:
            latents.save(outputs.latents)
        if row.configuration.decoder:
            result = self._decode(row, latents, outputs.clip, keep_frames=first)
            if self._ledger.built:  # the decoder had made room for another row, so that was a first call again
                result = self._decode(row, latents, outputs.clip, keep_frames=first)
            decoded = result.record | {
                "stages": with_peaks(result.record["stages"], self._first_decodes[_decoder(row)])
            }
            record = joined(record, decoded, sum(self._ledger.held.get(name, 0) for name in set(kept)))
            if outputs.clip:
                write_json(outputs.clip.record, record)
        row.records.append(record)
        if not first:
            return
        if result and result.frames is not None and self._wishes.keep_clips:
            self.clips[row.configuration.name] = Recording(result.frames, result.fps, result.sound, result.sample_rate)
        if self._baseline is None:
            self._baseline = row, latents, result
        else:
            row.extras["distance"] = _distance(latents, result, *self._baseline[1:])

    def _trace(self, rows: list[ProfileRow]) -> None:
        events: list[Event] = []
        device = self._opened.device
        probe = Probe(one_step=True, around=partial(traced, f"forward {rows[0].configuration.name}", device, events))
        latents, record, _ = self._denoise(rows[0], probe)
        if self._wishes.kernels:
            assert probe.work and probe.attention
            figures = kernel_figures(events, probe.work, record | {"attention": probe.attention.as_json()})
            if not figures["groups"]:
                raise RunError(f"torch's profiler sees no kernels on {device.name}; leave out --kernels")
            for row in rows:
                row.extras["kernels"] = figures
        if self._wishes.trace:
            self.events += events
            for row in (row for row in rows if row.configuration.decoder):
                with _failing(row), traced(f"decode {row.configuration.name}", device, self.events):
                    self._decode(row, latents)

    def _audit(self, rows: list[ProfileRow]) -> None:
        if not rows[0].configuration.attention.startswith("dense"):
            probe = Probe(audited=True)
            self._denoise(rows[0], probe)
            assert probe.audit
            for row in rows:
                row.extras["layers"] = probe.audit.cells()

    def _denoise(self, row: ProfileRow, probe: Probe) -> tuple[Latents, Record, list[Hashable]]:
        """With the names of what it keeps on the device."""
        assert self._checked
        request, planned = row.configuration.applied(self._request), self._checked.settings
        if probe.one_step and planned["dense_steps"] < self._steps():  # it stands for sparse and for dense steps
            dense_layers = planned["dense_layers"] or int(planned["dense_steps"] > 0 and not row.records)
            request = replace(request, dense_steps=0, dense_layers=dense_layers)
        with self._ledger.turn() as kept:
            return *self._runner(row).denoise(request, probe, self._progress), kept

    def _steps(self) -> int:
        """Of all stages."""
        assert self._checked
        later = self._checked.record.get("sampling", [])[1:]
        return self._checked.plan.clip.steps + sum(len(stage["sigmas"]) - 1 for stage in later)

    def _decode(
        self, row: ProfileRow, latents: Latents, clip: Destination | None = None, keep_frames: bool = False
    ) -> Result:
        request = row.configuration.applied(self._request)
        assert self._checked
        even = all(side % 2 == 0 for side in self._checked.plan.clip.size)
        with tempfile.TemporaryDirectory() as folder, self._ledger.turn():
            return self._runner(row).decode_saved(
                latents,
                decoder=request.decoder,
                min_psnr_full=request.min_psnr_full,
                output=clip.as_flag if clip else Path(folder, "clip.mp4" if even else "clip.mkv"),
                keep_frames=keep_frames,
                progress=self._progress,
            )

    def _runner(self, row: ProfileRow) -> Runner:
        precision = row.configuration.precision
        if precision not in self._runners:
            self._runners[precision] = self._opened.sharing(self._ledger, precision)
        return self._runners[precision]

    def results(self) -> dict[str, Any]:
        baseline = self._baseline[0] if self._baseline else None
        warnings = (warning for row in self._rows for record in row.records for warning in record["warnings"])
        settings, model = (self._checked.settings, self._checked.record["model"]) if self._checked else ({}, {})
        listed = ("attention", "tau", "step_cache", "precision", "decoder")
        return {
            "format": PROFILE_FORMAT,
            "repeat": self._wishes.repeat,
            "latent_only": self._rows[0].configuration.decoder is None,
            "request": {name: value for name, value in settings.items() if name not in listed},
            "model": model,
            "environment": environment(self._opened.device),
            "warnings": list(dict.fromkeys(warnings)),
            "baseline": baseline and baseline.configuration.name,
            "rows": [row.summary(baseline) for row in self._rows],
        }


@contextmanager
def _failing(*rows: ProfileRow) -> Iterator[None]:
    """Each provider's library raises its own kinds of error, and none of them may cost the other rows their turn."""
    try:
        yield
    except Exception as error:
        for row in rows:
            row.error = row.error or explained(error)


def _decoder(row: ProfileRow) -> tuple[str | None, bool]:
    return row.configuration.decoder, row.configuration.precision == "fp32"  # which applies to the decoder too


def _distance(latents: Latents, result: Result | None, first_latents: Latents, first: Result | None) -> dict[str, Any]:
    distance: dict[str, Any] = {"latents": latent_distance(latents, first_latents), "picture": None, "sound": None}
    if result and first and result.frames is not None and first.frames is not None:
        distance["picture"] = video_distance(result.frames, first.frames)
        if result.sound is not None and first.sound is not None:
            distance["sound"] = audio_distance(result.sound, first.sound)
    return distance
