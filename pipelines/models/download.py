"""The files of a repository that one kind of request needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...engine.errors import InputError
from .folders import Hub, Needed
from .locate import Locator

TASKS = "t2va", "fl2va", "ref2va"
CORE = "transformer", "text_encoder", "tokenizer", "vae", "audio_vae"
COMPONENTS = *CORE, "connectors", "upsampler", "diffusion_vae", "preview_vae", "distilled_lora", "time_embedder"


@dataclass(frozen=True, kw_only=True)
class Needs:
    """A family's, of one repository."""

    components: Locator
    usual: Sequence[str] = CORE
    optional: dict[str, str]  # components that may be missing, each with what to tell the user then, if anything
    encodes: Needed  # of the text encoder's tensors
    settings: Sequence[str]  # small files, which may be missing too


def needed_files(hub: Hub, needs: Needs, only: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Each component's files, and notes on what is lacking. A file that holds several is listed under the first."""
    files: dict[str, list[str]] = {}
    notes, taken = [], set()
    for component in dict.fromkeys([*(only or needs.usual), *needs.components.overrides]):
        if not (places := needs.components.places_of(component)):
            if only or component not in needs.optional:
                wanted = component.replace("_", " ")
                raise InputError(f"the repository has no {wanted}; check --model, or name what it has with --only")
            notes.append(needs.optional[component])
        needed = needs.encodes if component == "text_encoder" else bool
        names = (name for place in places for name in hub.select(str(place), needed) if name not in taken)
        if group := list(dict.fromkeys(names)):
            files[component] = group
            taken.update(group)
    if not only:
        files["settings"] = [name for name in ("LICENSE", "h3gen.json", *needs.settings) if hub.has(name)]
    return files, list(filter(None, notes))
