"""What a task needs of one of H3's repositories."""

from pathlib import Path

from ...engine.errors import InputError
from ..models.download import Needs
from ..models.folders import Hub
from . import places
from .components import Components

_SETTINGS = "model_index.json", "scheduler/scheduler_config.json", "audio_scheduler/scheduler_config.json"
_PICTURE_SETTINGS = "processor/preprocessor_config.json", "processor/video_preprocessor_config.json"
_NO_TOKENIZER = "the repository has no tokenizer; `h3gen download --only tokenizer --to FOLDER` fetches MiniMax's"


def needs(hub: Hub, picks: dict[str, Path], task: str, recipe: str | None) -> Needs:
    if recipe:
        raise InputError("--recipe is LTX-2's, and this repository has no LTX-2; leave it out, or check --model")
    components, pictures = Components(hub, picks), task != "t2va"
    components.partition = "ref2va" if task == "ref2va" else "fl2va"
    folders = (
        components.places_of("transformer") if "transformer" in picks else components.suited_folders("transformer")
    )
    top = str(folders[0]).partition("/")[0] if folders else ""
    inside = f"{top}/" if top in places.PARTITIONS.values() else ""  # the original layout has settings of its own
    return Needs(
        components=components,
        optional={"tokenizer": _NO_TOKENIZER},
        encodes=lambda key: places.reads_text(key) or (pictures and places.in_vision_tower(key)),
        settings=[inside + name for name in _SETTINGS + _PICTURE_SETTINGS * pictures],
    )
