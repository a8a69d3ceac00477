"""The decoders' names and precisions, and the limits within which two decoders agree. Imports no torch."""

import math
from typing import TYPE_CHECKING

from ..engine.errors import InputError

if TYPE_CHECKING:
    from ..engine.measure.metrics import Difference

DECODERS = ("full", "fast", "fast-ref", "preview", "auto", "diffusion")
FUSED_PRECISIONS = ("int8", "fp8", "quack")  # of H3's `full` and `fast`; the last is 16-bit on quack-kernels
DECODER_PRECISIONS = ("auto", "fp32", "bf16", "fp16", *FUSED_PRECISIONS)

# Two bf16 evaluations of the Fast VAE are published at 53 dB. A wrong shift or key list scores 33 to 53.
MIN_PSNR = 48.0
# The Fast VAE against the full decoder is published at 30 to 45 dB, depending on the clip.
MIN_PSNR_FULL = 28.0
# LTX-2's conv decoder in bf16 against fp32, on random weights at the released depth, scores 49 dB.
MIN_PSNR_CONV = 42.0
FRAME_MARGIN = 5.0  # dB that the worst frame may lie under the limit
REGION_MARGIN = 12.0  # and the worst region


def require_limit(flag: str, decibels: float) -> None:
    """Refuse a flag's value that cannot be a PSNR."""
    if not 0 <= decibels < math.inf:
        raise InputError(f"{flag} is a PSNR in dB, so it must be 0 or more, not {decibels}")


def faults(difference: "Difference", min_psnr: float, *, located: bool = True) -> list[str]:
    """Each way in which two clips differ by more than the limit, in words; `located` also says where.

    A mean hides one bad frame or tile, and the eye sees a tint that PSNR barely counts.
    """
    overall, frame, region = difference.overall, difference.worst_frame, difference.worst_region
    place = f"the region at {region.corner} of frame {region.frame}"
    scores = {
        "the clip": (overall.psnr, min_psnr),
        f"frame {frame.frame}" if located else "the worst frame": (frame.psnr, min_psnr - FRAME_MARGIN),
        place if located else "the worst region": (region.psnr, min_psnr - REGION_MARGIN),
    }
    found = [f"{what} is at {psnr:.1f} dB, under {least:g}" for what, (psnr, least) in scores.items() if psnr < least]
    most = 255 * 10 ** (-min_psnr / 20) / 3  # a third of the RMS error that the limit allows
    if difference.colour_offset > most:
        found.append(f"a frame's colour is off by {difference.colour_offset:.2f} levels, over {most:.2f}")
    return found
