"""Whether a request can run on this machine, judged before its model is downloaded and so without its headers."""

import math
from dataclasses import replace
from typing import Any

import torch
from rich.filesize import decimal

from ..engine.device import Device
from ..engine.errors import InputError
from ..engine.memory import DoesNotFit, Footprint, Memory
from .estimate import demands
from .family import Family
from .models.model import Download
from .request import Request

# A transformer's file as a share of the released one in 16 bits. Pruned and in 2.6 bits, H3's is about an eighth.
QUANTISED_BELOW = 0.95
OTHER_MODEL_BELOW = 1 / 16
# The least share of a smaller file that its blocks take. An unpruned one may keep all of AdaLN in 16 bits.
BLOCKS_OF_PRUNED, BLOCKS_OF_OTHERS = 0.8, 0.2


def require_runnable(
    download: Download,
    request: Request,
    family: Family,
    flags: dict[str, Any],
    device: Device,
    memory: Memory,
    *,
    preview: bool,
) -> None:
    """Plan the request on the family's synthetic model, which has the released sizes. A toy model is let through."""
    model = family.open(f"synthetic:{family.name}", {}, flags)
    released_bytes = 2 * sum(map(math.prod, model.transformer[1].shapes.values()))
    if download.transformer_bytes < OTHER_MODEL_BELOW * released_bytes:
        return
    not_fetched = f"{decimal(download.hub.size(download.names))} were not downloaded"
    if not device.is_gpu and flags["device"].lower() == "auto":
        raise InputError(
            f"torch {torch.__version__} sees no GPU, and the model is far too slow on a CPU, so its {not_fetched}; "
            "install a torch build for your GPU, or pass --device cpu to go on"
        )
    decoders = family.decoders(model, flags["decoder_precision"], device, memory)
    cell = model.decoder(decoders.choices(request.decoder)[0][0]).config.patch
    job = family.denoiser(model, flags, device, memory).plan(request, cell)
    encode, denoise, *later = demands(job, decoders, preview=preview)
    if download.transformer_bytes < QUANTISED_BELOW * released_bytes:
        denoise = denoise._replace(footprint=_at_its_smallest(denoise.footprint, download))
    try:
        memory.fit(encode, denoise, *later)
    except DoesNotFit as error:
        raise DoesNotFit(f"the model's {not_fetched}, because {error}") from error


def _at_its_smallest(footprint: Footprint, download: Download) -> Footprint:
    """Shrink the blocks to the least that a file of this size can hold, so that a model that fits is never refused."""
    share = BLOCKS_OF_PRUNED if "pruned" in download.transformer.lower() else BLOCKS_OF_OTHERS
    scale = min(1, share * download.transformer_bytes / sum(footprint.layers))
    return replace(footprint, layers=tuple(int(scale * size) for size in footprint.layers))
