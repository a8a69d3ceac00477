"""ComfyUI's extra_model_paths.yaml, which lists model folders on other drives."""

import os
from pathlib import Path

from ...engine.errors import InputError, brief
from ...engine.files import user_path

LISTING = "extra_model_paths.yaml"
# Older names, and ComfyUI-GGUF's, for the same two kinds of model.
_ALIASES = {
    "unet": "diffusion_models",
    "unet_gguf": "diffusion_models",
    "clip": "text_encoders",
    "clip_gguf": "text_encoders",
}


def search_paths(models: Path, listing: Path) -> dict[str, list[Path]]:
    """For each subfolder of `models` that the listing adds to, the folders to search, in ComfyUI's order."""
    import yaml

    places: dict[str, list[Path]] = {}
    try:
        for section in filter(None, (yaml.safe_load(listing.read_bytes()) or {}).values()):
            base = listing.parent / user_path(os.path.expandvars(section.pop("base_path", None) or "."))
            is_default = section.pop("is_default", False)
            for name, lines in section.items():
                kind = _ALIASES.get(name, name)
                known = places.setdefault(kind, [models / kind])
                own = [(models / other).resolve() for other in (kind, *_ALIASES) if _ALIASES.get(other, other) == kind]
                for line in filter(None, map(str.strip, (lines or "").splitlines())):
                    place = Path(os.path.normpath(base / line))
                    if os.path.isdir(place) and place.resolve() not in own:  # noqa: PTH112 (pathlib's raises if denied)
                        known.insert(0 if is_default else len(known), place)
    except (OSError, yaml.YAMLError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"cannot read {listing}{line} ({brief(error)}); correct it, or move it away") from error
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"each section of {listing} must give folders as text, one on a line; correct it, or move it away"
        ) from error
    return places
