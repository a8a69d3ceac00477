"""The files of a repository that one task needs."""

from ...engine.errors import InputError
from ..folders import Hub
from . import places

TASKS = {"t2va": "fl2va", "fl2va": "fl2va", "ref2va": "ref2va"}  # and the transformer of each
COMPONENTS = "transformer", "text_encoder", "tokenizer", "vae", "audio_vae"
_SETTINGS = "model_index.json", "scheduler/scheduler_config.json", "audio_scheduler/scheduler_config.json"
_PICTURE_SETTINGS = "processor/preprocessor_config.json", "processor/video_preprocessor_config.json"


def needed_files(hub: Hub, task: str, only: list[str], picks: dict[str, str]) -> dict[str, list[str]]:
    """Each component's files. `picks` names the ones that the user chose among several."""
    pictures = task != "t2va"

    def encodes(key: str) -> bool:
        return places.reads_text(key) or (pictures and places.in_vision_tower(key))

    files = {}
    for component in dict.fromkeys([*(only or COMPONENTS), *picks]):
        if component in picks:
            place = places.named(hub, component, picks[component])
        else:
            place = places.choose(hub, component, TASKS[task])
        if place:
            files[component] = hub.select(place, encodes if component == "text_encoder" else bool)
        elif component != "tokenizer" or only:  # ComfyUI's repositories have none, which the command says
            wanted = picks.get(component, component.replace("_", " "))
            raise InputError(f"the repository has no {wanted}; check --model, or name what it has with --only")
    if not only:
        top = files["transformer"][0].partition("/")[0]
        inside = f"{top}/" if top in places.PARTITIONS.values() else ""  # the original layout has settings of its own
        names = ["LICENSE", "h3gen.json", *(inside + name for name in _SETTINGS + _PICTURE_SETTINGS * pictures)]
        files["settings"] = [name for name in names if hub.has(name)]
    return files
