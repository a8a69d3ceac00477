"""`--seed` as a list: a take for each."""

import re
from dataclasses import dataclass, replace
from typing import Annotated

from typer import Option

from ..engine.errors import InputError
from ..pipelines.outputs.destination import tagged
from ..pipelines.takes import Take
from . import flags

MAX_SEEDS = 1000
Seeds = Annotated[
    str | None,
    Option(metavar="N[,N...]", help="Equal seeds give equal clips. Default, or -1: random. Several: a take of each."),
]


@dataclass(frozen=True)
class Seeded(flags.ClipFlags):
    """A clip's flags, where `--seed` may be a list."""

    seed: Seeds = None  # type: ignore[assignment]

    def takes(self, output: str, save_latents: str | None, preview: str | None) -> list[Take]:
        request = replace(self, seed=None).request()
        seeds = [None] if self.seed is None else _seeds(self.seed)
        if len(seeds) == 1:
            return [Take(replace(request, seed=seeds[0]), output, save_latents, preview)]
        return [
            Take(
                replace(request, seed=seed),
                tagged(output, seed),
                save_latents and tagged(save_latents, seed),
                preview and tagged(preview, seed),
            )
            for seed in seeds
        ]


def _seeds(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if len(words) > MAX_SEEDS:
        raise InputError(f"--seed lists {len(words):,} seeds, over the limit of {MAX_SEEDS:,}")
    if not all(re.fullmatch(r"[+-]?\d{1,40}", word) for word in words):
        raise InputError(f"--seed {text[:80]!r} must be a whole number, or several such as 1,2,3")
    seeds = [int(word) for word in words]
    if len(seeds) > 1 and (min(seeds) < 0 or len(set(seeds)) < len(seeds)):
        raise InputError("several seeds name their files, so each must be different and not negative")
    return seeds
