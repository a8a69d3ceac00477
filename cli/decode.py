"""`h3gen decode`."""

from ..pipelines import Request
from ..pipelines.outputs.destination import Outputs, output_or_default
from . import flags
from .console import summarise
from .ranks import leads, one_clip


@flags.grouped
def decode(
    latents: flags.LatentsFile,
    loading: flags.Decoding,
    output: flags.Output = None,
    decoder: flags.Decoder = Request.decoder,
    min_psnr_full: flags.MinPsnrFull = Request.min_psnr_full,
) -> None:
    """Turn saved latents into a clip."""
    with output_or_default(output) as output, one_clip() as (distributed, progress):
        Outputs.checked(output)
        result = loading.open(distributed=distributed).decode_saved(
            latents, decoder=decoder, min_psnr_full=min_psnr_full, output=output, keep_frames=False, progress=progress
        )
    if leads():
        summarise(result.record, output)
