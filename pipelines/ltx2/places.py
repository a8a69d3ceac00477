"""Where LTX-2's layouts keep each component. Needs no torch."""

import re

from ..models.folders import TOP
from ..models.places import FileLayout

_LTX = r"(?<!tae)ltx[-_v]*2"
_DIFFUSION_VAE = r"\.5-video-vae-bf16"
_WHOLE = rf"^(checkpoints/.*)?{_LTX}(?!.*(lora|upscal|vae|connector|projection|transformer))[^/]*\.safetensors$"

PLACES = FileLayout(
    family="ltx2",
    licence="LTX-2's community licence asks payment of larger companies and bars competing products, and Gemma has "
    "terms of its own: read https://huggingface.co/Lightricks/LTX-2/blob/main/LICENSE first",
    folders={
        "transformer": ("transformer", "transformer_full"),
        "upsampler": ("latent_upsampler",),
        "diffusion_vae": ("diffusion_decoder",),
    },
    shared={
        "transformer": (("diffusion_models", "unet", "checkpoints", TOP), rf"{_LTX}(?!.*(lora|upscal|vae|conne|proj))"),
        "text_encoder": (("text_encoders", "clip", TOP), r"gemma"),
        "connectors": (("text_encoders", "clip", TOP), r"connector|projection"),
        "vae": (("vae", "checkpoints", TOP), rf"{_LTX}(?!{_DIFFUSION_VAE}).*video.vae|{_WHOLE}"),
        "diffusion_vae": (("vae", TOP), _LTX + _DIFFUSION_VAE),
        "audio_vae": (("vae", "checkpoints", TOP), rf"{_LTX}.*audio.vae|{_WHOLE}"),
        "vocoder": (("vae", "checkpoints", TOP), rf"{_LTX}.*vocoder"),
        "upsampler": (("latent_upscale_models", TOP), r"spatial.upscaler.x2"),
        "preview_vae": (("vae_approx", "vae", TOP), r"taeltx"),
        "distilled_lora": (("loras", TOP), rf"{_LTX}.*distilled.lora"),
    },
)


def reads_gemma(key: str) -> bool:
    return not re.search("vision|audio|multi_modal|lm_head", key)


def is_whole(name: str) -> bool:
    """Whether it is named like the official files of 2.0 and 2.3, which hold everything but Gemma."""
    return bool(re.search(_WHOLE, name, re.IGNORECASE))
