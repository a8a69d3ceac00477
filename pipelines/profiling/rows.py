"""One configuration's measurements, and the figures made of them."""

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from ...engine.trace import ATTENTION, Event, seconds_by_kind
from ..probe import StepCost
from .configurations import Configuration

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
