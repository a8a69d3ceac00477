"""Whether a provider gives the right numbers on a device, and the memory of those that did."""

import functools
import hashlib
import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from ..engine.device import AOTRITON_VARIABLE, Device
from ..engine.errors import brief
from ..engine.files import cache_folder, fingerprint
from ..engine.graphs import NO_CAPTURE
from ..engine.numerics import relative_error
from ..engine.record import environment, version
from ..engine.tensor_cache import trim
from . import kitchen, sol
from .call import AttentionCall, Provider
from .heads import HeadTransform, Rope
from .methods import PACKAGES, PROVIDERS
from .obstacles import Unsupported, obstacle
from .twin import block_attention

# On AMD these switch on torch's fused SDPA and FA2's Triton backend.
_ROCM_VARIABLES = AOTRITON_VARIABLE, "FLASH_ATTENTION_TRITON_AMD_ENABLE"
# Relative L2 on the test's input: bf16 gives 0.003 and 8 bits 0.04. A softmax scale off by log2(e) gives 0.08.
_ERROR_LIMITS = {"dense": 0.02, "sage": 0.065, "sparse": 0.065}
# What the providers run on, beside their own packages and what a run record names.
UNDERNEATH = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "nvidia-cutlass-dsl", "mslk")
_SAMPLED_QUERIES = 256


def provider_function(method: str, provider: str) -> Provider:
    module, _, function = PROVIDERS[method][provider].partition(":")
    return getattr(import_module(f".{module}", __package__), function)


def trial(method: str, rows: int, heads: int, size: int, device: Device, dtype: torch.dtype) -> AttentionCall:
    """A seeded call with a norm and RoPE."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, rows, heads, size, generator=generator).to(device.where, dtype)
    rope = Rope.from_angles(torch.randn(rows, size // 4, generator=generator).to(device.where), size, dtype)
    transform = HeadTransform(1e-5, torch.full((size,), 0.5, device=device.where), rope)
    return AttentionCall(q, k, v, transform, transform, tau=0.0 if method == "sparse" else None, prefix=1)


def expected_output(provider: str, call: AttentionCall) -> Tensor:
    """The answer to a `trial` in plain fp32, on the CPU. For `sparse` it is the provider's approximation, unrounded."""
    q, k, v = (x[0].transpose(0, 1) for x in (call.q_transform(call.q), call.k_transform(call.k), call.v.float()))
    exact = (
        None if call.tau is None else sol.select_blocks(sol.block_means(q), sol.block_means(k), call.tau, 1, range(1))
    )
    if exact is not None and provider == "kitchen":
        out = kitchen.sparse_reference(q, k, v, exact)
    else:
        out = block_attention(q, k, v, exact, None)
    return out.transpose(0, 1)[None].cpu()


def sampled_error(call: AttentionCall, out: Tensor) -> float:
    """The distance of `out` from exact attention, where the call is too long to compute all of that in fp32.

    It samples evenly spaced queries, ending with the last, in the first and the last head.
    """
    tokens, scale = call.q.shape[1], call.q.shape[3] ** -0.5
    queries = torch.arange(tokens - 1, -1, -max(tokens // _SAMPLED_QUERIES, 1), device=out.device)
    got, exact = [], []
    for head in (slice(1), slice(-1, None)):
        q, k = call.q_transform(call.q[-1:, :, head])[0, queries, 0], call.k_transform(call.k[-1:, :, head])[0, :, 0]
        exact.append((scale * q @ k.T).softmax(1) @ call.v[-1, :, head][:, 0].float())
        got.append(out[-1, :, head][queries, 0])
    return relative_error(torch.cat(got), torch.cat(exact))


def judge(method: str, provider: str, call: AttentionCall, expected: Tensor, device: Device) -> Unsupported | None:
    """Run a `trial`. A failure also withdraws an earlier pass."""
    passed = _pass_file(method, provider, device, call.q.shape[3], call.q.dtype)
    try:
        with device.current():
            error = relative_error(provider_function(method, provider)(call, device).out.cpu(), expected)
        wrong = not error < _ERROR_LIMITS[method]
        found = Unsupported("wrong result", f"its self-test was wrong by {error:.2g}") if wrong else None
    except Exception as failure:
        found = Unsupported("unsupported", brief(failure))
    with suppress(OSError):  # without a cache the test just runs each time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.unlink() if found else passed.touch()
        trim(passed.parent)
    return found


@functools.cache
def fault(method: str, provider: str, device: Device, head_size: int, dtype: torch.dtype) -> Unsupported | None:
    """A pass is remembered on disk for this device and these versions. A failure may be mended, so it is not."""
    if known := obstacle(provider, device, head_size, dtype):
        return known
    if os.path.exists(_pass_file(method, provider, device, head_size, dtype)):  # noqa: PTH110 (pathlib's may raise)
        return None
    with NO_CAPTURE:  # the server checks a request, which may name a new provider, while a job runs
        call = trial(method, 330, 2, head_size, device, dtype)
        return judge(method, provider, call, expected_output(provider, call), device)


def identity(method: str, provider: str, device: Device, head_size: int, dtype: torch.dtype) -> str:
    """A digest of all that a provider's results and speed depend on, including the GPU's name and architecture."""
    package = PACKAGES.get(provider)
    versions = [version(name) for name in (*UNDERNEATH, *([package.distribution] if package else []))]
    ours = fingerprint(sorted(file for kind in ("py", "cu*") for file in Path(__file__).parent.rglob(f"*.{kind}")))
    setting = [os.environ.get(name) for name in _ROCM_VARIABLES]
    key = repr((method, provider, head_size, dtype, environment(device), versions, ours, setting))
    return hashlib.sha256(key.encode()).hexdigest()


def _pass_file(method: str, provider: str, device: Device, head_size: int, dtype: torch.dtype) -> Path:
    return cache_folder() / "self-tests" / identity(method, provider, device, head_size, dtype)
