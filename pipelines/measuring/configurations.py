"""The configurations that a profile compares, from its flags' comma lists. Imports no torch."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from ...attention.methods import SparsePolicy, parse_attention
from ...engine.errors import InputError, choice
from ...vae.options import DECODERS
from ..request import PRECISIONS, Request

MAX_ROWS = 64

Value = TypeVar("Value")


@dataclass(frozen=True)
class Configuration:
    """The settings of one row of a profile."""

    name: str
    attention: str
    tau: float | None  # of sparse attention alone, where None is the family's own
    step_cache: float
    precision: str
    decoder: str | None  # None stops at the latents

    def applied(self, request: Request) -> Request:
        """The request with these settings in place of its own."""
        tau = request.tau if self.tau is None else self.tau
        decoder = self.decoder or request.decoder
        return replace(request, attention=self.attention, tau=tau, step_cache=self.step_cache, decoder=decoder)


def configurations(
    attention: str, tau: str | None, step_cache: str, precision: str, decoder: str, *, latent_only: bool
) -> list[Configuration]:
    """Combine the lists in every way. Rows that share weights are adjacent, and among them those that share latents."""
    methods = _parse_list("--attention", attention, _attention)
    taus: list[float | None] = [None] if tau is None else _parse_list("--tau", tau, _tau)
    caches = _parse_list("--step-cache", step_cache, _step_cache)
    precisions = _parse_list("--precision", precision, lambda word: choice("--precision", word, PRECISIONS))
    decoders = _parse_list("--decoder", decoder, lambda word: choice("--decoder", word, DECODERS))
    if latent_only and len(decoders) > 1:
        raise InputError("--latent-only runs no decoder; leave it out to compare decoders")
    if len(taus) > 1 and not any(map(_is_sparse, methods)):
        raise InputError("--tau changes sparse attention alone; add sparse to --attention")

    def combined() -> Iterator[Configuration]:
        for precision_name, method in itertools.product(precisions, methods):
            thresholds = taus if _is_sparse(method) else [None]
            for threshold, cache, decoder_name in itertools.product(thresholds, caches, decoders):
                labels = (
                    (f"tau {threshold}", thresholds),
                    (f"cache {cache}", caches),
                    (precision_name, precisions),
                    (decoder_name, decoders),
                )
                name = " ".join([method, *(label for label, choices in labels if len(choices) > 1)])
                yield Configuration(
                    name, method, threshold, cache, precision_name, None if latent_only else decoder_name
                )

    rows = list(itertools.islice(combined(), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"those lists make more than {MAX_ROWS} configurations; shorten them")
    return rows


def _parse_list(flag: str, text: str, parse: Callable[[str], Value]) -> list[Value]:
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not words:
        raise InputError(f"{flag} is empty; give one value, or several with commas between")
    values = [parse(word) for word in words]
    if len(set(values)) < len(values):
        raise InputError(f"{flag} {text} names a value twice; use --repeat to run it again")
    return values


def _attention(word: str) -> str:
    return ":".join(filter(None, parse_attention(word)))


def _is_sparse(attention: str) -> bool:
    return parse_attention(attention)[0] == "sparse"


def _tau(word: str) -> float:
    return SparsePolicy(tau=_number("--tau", word, "1.0,1.3")).tau


def _step_cache(word: str) -> float:
    return Request(prompt="any", step_cache=_number("--step-cache", word, "0,0.1")).step_cache


def _number(flag: str, word: str, example: str) -> float:
    try:
        return float(word)
    except ValueError as error:
        raise InputError(f"{flag} {word!r} is not a number; write a list such as {example}") from error
