"""Checkpoints: weights by name, read one at a time from safetensors files or drawn from a seed."""

import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError, RunError, brief
from ..files import fingerprint
from ..ops.formats import Format, Held
from .files import container, weight_files

Shapes = Mapping[str, tuple[int, ...]]
KeyTest = Callable[[str], object]  # true for the tensors that are meant
FLOAT_TYPES = ("F64", "F32", "BF16", "F16")
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

# Threads take turns at the GIL for each chunk, so more of them, or smaller chunks, read more slowly.
CHUNK = 16 << 20  # bytes of the pinned buffer through which each thread copies to a GPU
PAGE = 4096
THREADS = min(8, os.cpu_count() or 1)
_POOL = ThreadPoolExecutor(THREADS, "h3gen-read")


def anything(key: str) -> bool:
    return True


def nothing(key: str) -> bool:
    return False


@dataclass(frozen=True)
class Encoding:
    """How a weight is quantised."""

    name: str
    size: int  # bytes, with the scales
    format: Format | None = None  # set if a GEMM takes it as it is: `stored` then gives an Operand
    full_precision: bool = False  # the file asks that this layer's inputs are not rounded


class Checkpoint:
    """A model's tensors by name. Their shapes are known at once, and each is read when it is asked for."""

    name: str  # for messages
    identity: str  # changes when the weights do, for cache keys
    shapes: Shapes
    encodings: Mapping[str, Encoding] = MappingProxyType({})  # of the quantised weights alone

    def read(self, key: str, device: torch.device) -> Tensor:
        """Read a tensor as plain values, dequantising it if need be."""
        raise NotImplementedError

    def stored(self, key: str, device: torch.device) -> Held:
        """Read a tensor as the file has it, so that a quantised weight stays small on the device."""
        return self.read(key, device)

    def rows(self, key: str, numbers: Sequence[int], device: torch.device) -> Tensor:
        """Read some rows of a table as plain values."""
        return self.read(key, device)[list(numbers)]

    def require_unchanged(self) -> None:
        """Fail as reading would if a file has changed, for a caller that has kept what it read."""


class Quantised(NamedTuple):
    """One quantised weight, as its format's reader finds it among a file's tensors."""

    shape: tuple[int, ...]
    encoding: Encoding
    load: Callable[[torch.device], Held]
    companions: tuple[str, ...] = ()  # the keys of its scales and markers


@dataclass(frozen=True)
class Extent:
    """A tensor's bytes in a file. They are read, not mapped: Windows would charge all 144 GB to the page file."""

    path: Path
    modified: int  # the file's time when its header was read
    start: int
    size: int

    def read(self, device: torch.device) -> Tensor:
        """Read the bytes onto a device, in several threads if they are many."""
        out = torch.empty(self.size, dtype=torch.uint8, device=device)
        if out.is_meta:
            return out
        stream = torch.cuda.current_stream(device) if out.is_cuda else None
        share = max(CHUNK // 4, -(-self.size // (THREADS * PAGE)) * PAGE)  # scales and LoRAs are a few MB each
        inference = torch.is_inference_mode_enabled()

        def fill(offset: int) -> None:
            with torch.inference_mode(inference):  # a mode that other threads do not inherit
                self._fill(out[offset : offset + share], offset, stream)

        list((map if self.size <= share else _POOL.map)(fill, range(0, self.size, share)))
        return out

    def rows(self, numbers: Sequence[int], count: int) -> Tensor:
        """Read some of the `count` equal rows that the bytes make up, onto the CPU."""
        out = torch.empty(len(numbers), self.size // count, dtype=torch.uint8)
        with self.opened() as file:
            for number, row in zip(numbers, out, strict=True):
                file.seek(self.start + number * len(row))
                _read_into(row, file)
        return out

    @contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_mtime_ns != self.modified:
                    raise OSError("it has changed since it was opened")
                yield file
        except OSError as error:
            raise RunError(f"reading {self.path} failed ({brief(error)}); check the file, and start again") from error

    def _fill(self, out: Tensor, offset: int, stream: torch.cuda.Stream | None) -> None:
        with self.opened() as file:
            file.seek(self.start + offset)
            if stream is None:
                _read_into(out, file)
                return
            with torch.cuda.stream(stream):
                staging = _staging()
                for chunk in out.split(CHUNK):
                    chunk.copy_(_read_into(staging[: len(chunk)], file))  # waits, so the staging is free again


def _read_into(host: Tensor, file: BufferedReader) -> Tensor:
    if file.readinto(host.numpy().data) != len(host):
        raise OSError("it ends early")
    return host


def _staging() -> Tensor:
    """Allocate a host buffer for copies to a GPU, pinned if the system allows."""
    try:
        return torch.empty(CHUNK, dtype=torch.uint8, pin_memory=True)  # torch keeps these for reuse
    except RuntimeError:  # offloaded weights may have taken all that the system will pin
        return torch.empty(CHUNK, dtype=torch.uint8)


class RawTensors(Checkpoint):
    """The tensors in some files, with no meaning given to scales or markers."""

    dtypes: dict[str, str]  # under the container's own names
    metadata: dict[str, str]
    extents: dict[str, Extent]

    def read(self, key: str, device: torch.device) -> Tensor:
        return self.extents[key].read(device).view(DTYPES[self.dtypes[key]]).view(self.shapes[key])

    def rows(self, key: str, numbers: Sequence[int], device: torch.device) -> Tensor:
        return self.extents[key].rows(numbers, self.shapes[key][0]).view(DTYPES[self.dtypes[key]]).to(device)

    def require_unchanged(self) -> None:
        for extent in {extent.path: extent for extent in self.extents.values()}.values():
            with extent.opened():
                pass

    def json(self, key: str) -> Any:
        """Parse a tensor of bytes as JSON, which is how quantisers keep their settings."""
        return json.loads(self.extents[key].read(torch.device("cpu")).numpy().tobytes())


class Safetensors(RawTensors):
    """One safetensors file, or a folder with one file or an index of shards."""

    def __init__(self, path: Path, needed: KeyTest = anything) -> None:
        files = weight_files(path, needed)
        self.name, self.dtypes, self.metadata, self.extents = str(path), {}, {}, {}
        shapes = {}
        for file in files:
            self.metadata |= open_safetensors(file).metadata() or {}  # the library checks the header
            with file.open("rb") as stream:
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                data_start, resolved, modified = stream.tell(), file.resolve(), file.stat().st_mtime_ns
            header.pop("__metadata__", None)
            for key, entry in header.items():
                start, end = entry["data_offsets"]
                shapes[key], self.dtypes[key] = tuple(entry["shape"]), entry["dtype"]
                self.extents[key] = Extent(resolved, modified, data_start + start, end - start)
        self.shapes, self.identity = shapes, fingerprint(files)


def open_safetensors(path: Path) -> safe_open:
    """Open a file with the safetensors library, which checks its header and its length."""
    if container(path) == "gguf":
        raise InputError(f"{path} is a GGUF file; give a safetensors file here")
    try:
        return safe_open(path, "pt", backend="pread")
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({brief(error)}); if it was cut off, download it again"
        ) from error


@contextmanager
def config_errors(path: Path, role: str) -> Iterator[None]:
    """Report a missing or mistyped field, met while a config is read, as the config of some other model."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise InputError(
            f"the config of {path} is not that of {role} ({type(error).__name__}: {brief(error)}); "
            "give the one from the model's diffusers folder"
        ) from error


def require_shapes(checkpoint: Checkpoint, expected: Shapes, role: str, *, spare: KeyTest = nothing) -> None:
    """Refuse a checkpoint that lacks a tensor, has one of another shape, or has an unused one that is not `spare`."""
    advice = f"check that it is {role}, and that its config belongs to it"
    for key, shape in expected.items():
        if key not in checkpoint.shapes:
            raise InputError(f"{checkpoint.name} has no tensor {key}; {advice}")
        if checkpoint.shapes[key] != shape:
            raise InputError(
                f"{key} in {checkpoint.name} is {list(checkpoint.shapes[key])}, not {list(shape)}; {advice}"
            )
    if unused := sorted(key for key in checkpoint.shapes if key not in expected and not spare(key)):
        raise InputError(f"{checkpoint.name} has a tensor that h3gen would ignore, {unused[0]}; {advice}")


class RandomWeights(Checkpoint):
    """A synthetic checkpoint in which every layer affects the result.

    Matrices keep unit variance, norms' weights lie near 1, and no vector is zero.
    """

    def __init__(
        self,
        name: str,
        shapes: Shapes,
        dtype: torch.dtype,
        *,
        portable: bool = False,
        spreads: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        """`portable` weights are drawn on the CPU, and so are equal on every device. Others are drawn on the device.

        `spreads` gives another mean and deviation to the tensors whose names match a pattern.
        """
        self.name, self.shapes = name, shapes
        self.identity = f"{name} {torch.__version__} {sorted(shapes.items())}"
        self._dtype, self._portable, self._spreads = dtype, portable, spreads or {}

    def read(self, key: str, device: torch.device) -> Tensor:
        shape, drawn_on = self.shapes[key], torch.device("cpu") if self._portable else device
        if stated := [spread for pattern, spread in self._spreads.items() if re.search(pattern, key)]:
            mean, deviation = stated[0]
        elif len(shape) == 1 or math.prod(shape[1:]) == 1:
            mean, deviation = 1.0 if "weight" in key else 0.3 if "scale" in key else 0.0, 0.1
        else:
            mean, deviation = 0.0, math.prod(shape[1:]) ** -0.5
        generator = torch.Generator(drawn_on).manual_seed(zlib.crc32(key.encode()))
        return (
            torch.empty(shape, dtype=self._dtype, device=drawn_on)
            .normal_(mean, deviation, generator=generator)
            .to(device)
        )
