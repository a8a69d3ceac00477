"""What a recipe needs of one of LTX-2's repositories."""

from contextlib import suppress
from pathlib import Path

from ...engine.errors import InputError
from ..models.download import CORE, Needs
from ..models.folders import Hub
from .components import Ltx2Locator
from .places import reads_gemma

_OPTIONAL = {
    "text_encoder": "the repository has no Gemma; `h3gen download --model Lightricks/LTX-2 --only text-encoder "
    "--only tokenizer --to FOLDER` fetches that of 2.0 and 2.3",
    "tokenizer": "",  # Gemma's single files carry theirs
    "vae": "the repository has no video VAE; give generate one with --vae",
    "audio_vae": "the repository has no audio VAE; give generate one with --audio-vae",
    "connectors": "the repository has no connectors; give generate theirs with --connectors",
    "upsampler": "the repository has no upsampler; give generate one with --upsampler, or --stages 1",
    "distilled_lora": "the repository has no distilled LoRA; dev's second stage takes one with --distilled-lora",
}


def needs(hub: Hub, picks: dict[str, Path], task: str, recipe: str | None) -> Needs:
    if task == "ref2va":
        raise InputError("LTX-2 takes no references; leave out --task")
    components, usual = Ltx2Locator(hub, picks), [*CORE, "connectors", "upsampler"]
    components.recipe = recipe
    with suppress(InputError):  # --only may ask for something else
        usual += ["distilled_lora"] * (components.recipe_of(components.required("transformer")) == "dev")
    settings = "model_index.json", "scheduler/scheduler_config.json"
    return Needs(components=components, usual=usual, optional=_OPTIONAL, encodes=reads_gemma, settings=settings)
