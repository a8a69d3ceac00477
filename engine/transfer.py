"""Bytes from a file to a device. One thread copies 2 to 3 GB/s out of the page cache, so several share each read."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .errors import RunError, brief

CHUNK = 4 << 20
PAGE = 4096
THREADS = min(12, os.cpu_count() or 1)
_POOL = ThreadPoolExecutor(THREADS, "h3gen-read")


@dataclass(frozen=True)
class Extent:
    """Where a tensor lies. Nothing is mapped: Windows would charge a mapping of all 144 GB to the page file."""

    path: Path
    modified: int  # the file's time when its header was read
    start: int
    size: int

    def read(self, where: torch.device) -> Tensor:
        out = torch.empty(self.size, dtype=torch.uint8, device=where)
        if out.is_meta:
            return out
        stream = torch.cuda.current_stream(where) if out.is_cuda else None
        share = max(CHUNK // 4, -(-self.size // (THREADS * PAGE)) * PAGE)  # scales and LoRAs are a few MB each
        inference = torch.is_inference_mode_enabled()

        def fill(offset: int) -> None:
            with torch.inference_mode(inference):  # a mode that other threads do not inherit
                self._fill(out[offset : offset + share], offset, stream)

        try:
            list((map if self.size <= share else _POOL.map)(fill, range(0, self.size, share)))
        except OSError as error:
            raise RunError(f"reading {self.path} failed ({brief(error)}); check the file, and start again") from error
        return out

    def _fill(self, out: Tensor, offset: int, stream: torch.cuda.Stream | None) -> None:
        with self.path.open("rb") as file:

            def read_into(host: Tensor) -> Tensor:
                if file.readinto(host.numpy().data) != len(host):
                    raise OSError("it ends early")
                return host

            if os.fstat(file.fileno()).st_mtime_ns != self.modified:
                raise OSError("it has changed since it was opened")
            file.seek(self.start + offset)
            if stream is None:
                read_into(out)
                return
            with torch.cuda.stream(stream):
                staging = _staging()
                for chunk in out.split(CHUNK):
                    chunk.copy_(read_into(staging[: len(chunk)]))  # waits, so the staging is free again


def _staging() -> Tensor:
    try:
        return torch.empty(CHUNK, dtype=torch.uint8, pin_memory=True)  # torch keeps these for reuse
    except RuntimeError:  # streamed weights may have taken all that the system will pin
        return torch.empty(CHUNK, dtype=torch.uint8)
