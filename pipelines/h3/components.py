"""H3's choice among a model's files: the transformer for the request, and its own Qwen among others."""

from collections.abc import Callable
from pathlib import Path

from ...engine.errors import shell_line
from ..models import components
from ..models.roles import is_converted_copy
from .places import PARTITIONS, PLACES, partition_of, reads_text


class H3Locator(components.Locator):
    places = PLACES
    reads_text = staticmethod(reads_text)
    partition = "fl2va"  # the transformer to prefer
    text_width: int | None = None  # tells H3's text encoder from other models' in the same folder

    def find(self, name: str) -> Path | None:
        """At the model's top or in a partition's folder, the preferred one first."""
        for place in "", f"{PARTITIONS[self.partition]}/", *(f"{other}/" for other in PARTITIONS.values()):
            if path := super().find(place + name):
                return path
        return None

    def config(self, component: str) -> Path | None:
        return super().config("vae" if component == "fast_vae" else component)

    def _suits(self, name: str, component: str) -> bool:
        return component != "transformer" or partition_of(self._local(name)) in (self.partition, None)

    def _wishes(self, component: str, names: list[str]) -> list[Callable[[str], object]]:
        return [lambda name: not is_converted_copy(self._header(name, component), names)]

    def _fits(self, name: str, component: str) -> bool:
        header = self._header(name, component) if component == "text_encoder" else None
        return super()._fits(name, component) and (not header or self.text_width == components.text_width(header))

    def _lack(self, component: str) -> str:
        if component == "vae" and "fast_vae" in self.overrides:
            return "there is no full VAE; use --decoder fast, or pass --vae or a --model that has one"
        if component == "tokenizer":
            to = self._folder.root if self._folder and self._is_local else "FOLDER"
            command = shell_line(["h3gen", "download", "--only", "tokenizer", "--to", str(to)])
            return f"there is no tokenizer; run `{command}`, or pass --tokenizer"
        return super()._lack(component)
