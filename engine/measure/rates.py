"""How fast a device works, and so about how long some work takes on it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ops.formats import Format
from ..ops.precision import LinearScheme
from ..runtime.device import Device
from ..tensor_cache import SavedTimings
from .record import version

# Units a second: FLOPs for a GEMM's format and for an attention's METHOD:PROVIDER, and those of `Work` for the rest.
Rates = Mapping[str, float]

H100_NAME = "NVIDIA H100 80GB HBM3"
# Within a whole forward, where the power limit makes a kernel 5-12% slower than it is alone. See benchmarks/results/.
H100: Rates = {
    "fp32": 48e12,
    "bf16": 705e12,
    "int8": 1480e12,
    "fp8": 1440e12,
    "dense:sdpa": 355e12,
    "dense:cudnn": 547e12,
    "dense:fa4": 660e12,
    "sage:h3gen": 916e12,
    "sage:triton": 505e12,
    "sage:kitchen": 445e12,
    "sage:sageattention": 710e12,
    "sparse:h3gen": 820e12,
    "sparse:triton": 534e12,
    "sparse:kitchen": 394e12,
    "row_bytes": 2.4e12,
    "host_bytes": 48e9,
    "launches": 1.2e4,
}
GEMM_RATES = tuple(format.value for format in Format)
DECODING_BYTES = 25  # of row-wise work for each value of a weight that is decoded at every call


@dataclass
class Work:
    """FLOPs and bytes to be timed, by the name of their rate.

    The `serial` ones take turns on the device. The host's launches and its copies to the device run beside those.
    """

    serial: Counter[str] = field(default_factory=Counter)
    launches: int = 0
    host_bytes: int = 0

    def add(self, rate: str, amount: float) -> None:
        self.serial[rate] += round(amount)

    def multiply(self, scheme: LinearScheme, rows: int, weights: int) -> None:
        """Add the GEMM of a linear with so many `weights`, on an operand of so many `rows`."""
        self.add(arithmetic(scheme), 2 * rows * weights)
        self.add("row_bytes", scheme.decodes * DECODING_BYTES * weights)

    def seconds(self, rates: Rates) -> float:
        beside = {"launches": self.launches, "host_bytes": self.host_bytes}
        serial = sum(amount / rates[name] for name, amount in self.serial.items() if amount)
        return max([serial, *(amount / rates[name] for name, amount in beside.items() if amount)])


def arithmetic(scheme: LinearScheme) -> str:
    """The name of the rate at which a scheme multiplies."""
    format = scheme.outputs if scheme.gemm == "plain" else scheme.inputs
    return (Format.BF16 if format is Format.FP16 else format).value


class RateSource(NamedTuple):
    """A device's rates, from our benchmarks or from `doctor`."""

    name: str
    rates: Rates

    def lacks(self, works: Iterable[Work]) -> set[str]:
        """The rates that these works need and this source has not measured."""
        needed = {name for work in works for name in +work.serial}
        return {*needed, "launches", "host_bytes"} - self.rates.keys()


def sources(device: Device) -> list[RateSource]:
    """The rates that are known for this device, the most exact first."""
    known = [RateSource("benchmarks", H100)] if device.name == H100_NAME and device.kernels else []
    if (saved := _saved(device).read()) is None:
        return known
    return [*known, RateSource("doctor", {name: rate for name, rate in saved.items() if rate > 0})]


def save(device: Device, rates: Rates) -> None:
    _saved(device).write(rates)


def _saved(device: Device) -> SavedTimings:
    key = device.name, device.arch, device.kernels, version("h3gen")  # a release may have other kernels
    return SavedTimings("rates", key)
