"""The run record: what was asked for, what really ran, and how long each stage took."""

import importlib.metadata
import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..runtime.device import Device, find_device
from .timing import StageTimer

RECORD_FORMAT = 1
_TRITONS = ("triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm")  # its distribution, by platform
Progress = Callable[[str, int, int], None]  # stage, done, total

log = logging.getLogger("h3gen")


class Run:
    """One request's timer, warnings and progress. Stages fill in `facts` as they finish."""

    def __init__(
        self,
        device: Device,
        progress: Progress | None = None,
        foreign_bytes: Callable[[], int] = int,
        *,
        aside: bool = False,
    ) -> None:
        """One that runs `aside` from another is timed on the host, so it neither waits for the device nor resets it."""
        self.facts: dict[str, Any] = {"request": {}, "model": {}, "attention": {"calls": {}}, "decoder": {}}
        self.facts |= {"linears": {}, "loras": []}
        self.progress: Progress = progress or (lambda stage, done, total: None)
        self._device, self._timer = device, StageTimer(find_device("cpu") if aside else device, foreign_bytes)
        self._warnings: list[str] = []
        self._held = True
        self.stage = self._timer.stage
        self.warn(device.notice and f"{device.notice}, so this runs on the CPU")

    @contextmanager
    def planning(self) -> Iterator[None]:
        """The plan stage. Warnings wait until it has passed, so that bad input gets its one line alone."""
        with self.stage("plan"):
            yield
        self._held = False
        for message in self._warnings:
            log.warning("%s", message)

    def warn(self, *messages: str | None) -> None:
        for message in messages:
            if message and message not in self._warnings:
                self._warnings.append(message)
                if not self._held:
                    log.warning("%s", message)

    def record(self) -> dict[str, Any]:
        return {
            "format": RECORD_FORMAT,
            **self.facts,
            "environment": environment(self._device),
            "stages": self._timer.report(),
            "warnings": list(self._warnings),
        }


def environment(device: Device) -> dict[str, Any]:
    return {
        "device": device.name,
        "architecture": device.arch,
        "row_kernels": "triton" if device.kernels else "torch",
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": next(filter(None, map(version, _TRITONS)), None),
        **{package: version(package) for package in ("h3gen", "transformers", "diffusers")},
    }


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
