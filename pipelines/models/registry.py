"""The flags that belong to one model family alone. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from ...engine.errors import InputError
from ...vae.options import MIN_PSNR_FULL
from ..request import flag

TITLES = {"h3": "H3", "ltx2": "LTX-2"}
# Fields of `Request` and options of `load`.
OWN = {
    "h3": {"last_frame", "references", "sampler", "shift", "audio_shift", "fast_vae", "qkv_layout", "min_psnr_full"},
    "ltx2": {
        *("recipe", "stages", "fps", "negative_prompt", "distilled_lora", "compat"),
        *("guidance", "audio_guidance", "stg", "modality_guidance"),
        *("connectors", "upsampler", "diffusion_vae"),
    },
}
OWN_DECODERS = {"h3": {"fast", "fast-ref", "auto"}, "ltx2": {"diffusion"}}
_DEFAULTS = {"qkv_layout": "auto", "min_psnr_full": MIN_PSNR_FULL}  # the others are None or empty


def require_own(family: str, model: str, given: Mapping[str, Any]) -> None:
    """Refuse whatever in `given` only another family takes."""
    for other in OWN.keys() - {family}:
        foreign = [flag(x) for x in given if x in OWN[other] and given[x] not in (_DEFAULTS.get(x), (), [])]
        if given.get("decoder") in OWN_DECODERS[other]:
            foreign.append(f"--decoder {given['decoder']}")
        if foreign:
            raise InputError(
                f"only {TITLES[other]} takes {' and '.join(foreign)}, and {model} is an {TITLES[family]} model; "
                f"leave {'them' if foreign[1:] else 'it'} out, or give another --model"
            )
