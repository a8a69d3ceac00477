"""The arithmetic that the text encoders' layers share, and their weights, which arrive one layer at a time."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...engine.ops.formats import Held, as_packed
from ...engine.runtime.layers import LayerStore
from ...engine.weights.checkpoint import Checkpoint, RandomWeights

Weights = dict[str, Tensor]
Rope = tuple[Tensor, Tensor]  # cosines and sines in fp32, [tokens, 1 or heads, half of a head]
# Not cuDNN, which torch may prefer on Hopper and later: it builds a plan for each new length, so for each prompt.
ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LONG_TOKENS = 12_000  # from here a prompt, with its reference images, repays cuDNN's plan


class Placement(NamedTuple):
    """Where an encoder runs, in which type, and the store that its layers come through."""

    device: torch.device
    dtype: torch.dtype
    store: LayerStore

    def layers(
        self,
        stack: str,
        weights: Checkpoint,
        prefixes: Sequence[str | tuple[str, ...]],
        changed: Collection[str] = (),
        change: Callable[[str], Tensor] | None = None,
        changes: Hashable = None,
    ) -> Iterator[Weights]:
        """For each prefix, the tensors under it, until the next are asked for. A lone prefix is cut from their names.

        `change` reads the `changed` tensors in place of the checkpoint, and `changes` is the identity of what it does.
        """

        def held(key: str) -> Held:
            if change and key in changed:
                return change(key).to(self.dtype)
            if key in weights.encodings:
                return as_packed(weights.stored(key, self.device))
            return weights.read(key, self.device).to(self.dtype)

        def read(n: int) -> dict[str, Held]:
            cut = len(prefixes[n]) if isinstance(prefixes[n], str) else 0
            return {key[cut:]: held(key) for key in weights.shapes if key.startswith(prefixes[n])}

        weights.require_unchanged()
        identity = None if isinstance(weights, RandomWeights) else (weights.identity, changes, self.dtype)
        for layer in self.store.layers(stack, identity, len(prefixes), read):
            plain = {k: x if isinstance(x, Tensor) else as_packed(x).decode().to(self.dtype) for k, x in layer.items()}
            yield plain
            plain.clear()


def linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def frequencies(theta: float, size: int) -> Tensor:
    """RoPE's frequencies for `size` channels, which turn in pairs."""
    return 1 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)


def rope_of(angles: Tensor) -> Rope:
    """The table of angles [tokens, half of a head], which all heads share."""
    return angles.cos()[:, None], angles.sin()[:, None]


def rotated(x: Tensor, rope: Rope) -> Tensor:
    """Heads [tokens, heads, size], with each channel of the first half turned with its twin in the second."""
    (cos, sin), (a, b), out = rope, x.chunk(2, -1), x.new_empty(x.shape)
    first, second = out.chunk(2, -1)
    torch.addcmul(a * cos, b, sin, value=-1, out=first)
    torch.addcmul(b * cos, a, sin, out=second)
    return out


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention of all tokens to all, from [tokens, heads, size] to [tokens, width]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


def attend_causally(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, window: int | None = None) -> Tensor:
    """Causal attention with grouped queries, from [tokens, heads, size] to [tokens, width].

    Each key head is a batch, shown to its queries without a copy. `enable_gqa` may build the whole matrix of scores.
    """
    tokens, mask = len(q), None
    if window and tokens > window:
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).tril().triu(1 - window)
    q = q.unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)
    k, v = (x.transpose(0, 1)[:, None].expand_as(q) for x in (k, v))
    with sdpa_kernel(ANY_LENGTH) if tokens < LONG_TOKENS else nullcontext():
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return out.permute(2, 0, 1, 3).flatten(1)
