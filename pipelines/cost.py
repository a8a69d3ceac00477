"""A transformer's forward by arithmetic: what `plan` estimates times from, and `profile` divides times by."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from ..attention import autotune, sol
from ..attention.interface import Attention
from ..engine.measure.rates import GEMM_RATES, Work
from ..engine.ops.precision import LinearScheme
from ..engine.weights.checkpoint import RandomWeights
from .denoise import StepCost
from .weights import TransformerWeights

PREPARING_PASSES = {"dense": 4, "sage": 6, "sparse": 8}  # over the heads; each reads or writes every value once


class Steps(NamedTuple):
    """What a sampler would run."""

    works: list[Work]
    calls: Counter[str]  # by METHOD:PROVIDER
    densities: list[float]  # assumed, of each sparse call


@dataclass(frozen=True, kw_only=True)
class Forward:
    """With all the passes of one step."""

    weights: TransformerWeights
    work: Work  # all but what follows
    row_bytes: int  # that fused row kernels must read and write
    cross_flops: int = 0  # of the attentions that are always dense

    # The attention that `--attention` sets.
    tokens: int
    prefix: int = 0
    width: int
    layers: Sequence[int]  # of each of its calls

    def amounts(self) -> StepCost:
        gemm = sum(self.work.serial[name] for name in GEMM_RATES)
        attention = int(sol.flops(self.tokens, self.width)) * len(self.layers)
        return StepCost(gemm, attention, self.cross_flops, self.row_bytes)

    def steps(self, attention: Attention, count: int, streamed_bytes: int) -> Steps:
        policy, steps, itemsize = attention.policy, Steps([], Counter(), []), self.weights.compute_format.dtype.itemsize
        trained = not isinstance(self.weights.checkpoint, RandomWeights)
        slow = self.weights.device.has_bf16 and itemsize == 4  # attention's rates are for the 16-bit inputs of a GPU
        for step in range(count):
            work = replace(self.work, serial=self.work.serial.copy(), host_bytes=streamed_bytes)
            work.add("row_bytes", self.row_bytes)
            work.add("fp32" if slow else "dense:sdpa", self.cross_flops)
            for method, calls in Counter(policy.method_at(attention.method, step, n) for n in self.layers).items():
                name, density = f"{method}:{attention.provider}", None
                if method == "sage":
                    name = (
                        f"sage:{autotune.pick(attention.provider, attention.timed, sol.flops(self.tokens, self.width))}"
                    )
                if method == "sparse":
                    density = sol.expected_density(self.tokens, self.prefix, policy.tau_at(step), trained=trained)
                    steps.densities.extend([density] * calls)
                steps.calls[name] += calls
                each = sol.flops(self.tokens, self.width, density)
                work.add("fp32" if slow and method == "dense" else name, calls * each)
                work.add("row_bytes", calls * self.tokens * itemsize * PREPARING_PASSES[method] * self.width)
            steps.works.append(work)
        return steps


def multiply(work: Work, weights: TransformerWeights, key: str, rows: int) -> None:
    """Add one of the large linears, with its LoRAs' side branch."""
    scheme = weights.schemes[key]
    branch = weights.loras.branch_bytes(key, scheme) // scheme.inputs.dtype.itemsize
    work.multiply(scheme, rows, math.prod(weights.checkpoint.shapes[key]) + branch)


def norm_bytes(weights: TransformerWeights, scheme: LinearScheme) -> int:
    """For each value. A norm reads the stream and writes an operand, and adds the last update unless a GEMM has."""
    passes = 1 if scheme.adds_in_epilogue else 3
    return passes * weights.compute_format.dtype.itemsize + scheme.inputs.dtype.itemsize


def planned_attention(stages: Sequence[Steps], rows: int, head_groups: int = 1) -> dict[str, Any]:
    """As the run record will have it."""
    calls = sum((stage.calls for stage in stages), Counter[str]())
    densities = [density for stage in stages for density in stage.densities]
    density = {"density": fmean(densities)} if densities else {}
    return {"calls": {name: count * head_groups for name, count in calls.items()}, "rows": rows, **density}
