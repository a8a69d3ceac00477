"""`h3gen decode`."""

from ..pipelines import Request
from ..pipelines.outputs.destination import Outputs, default_output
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
    output = str(default_output()) if output is None else output
    Outputs.checked(output)
    with one_clip() as (distributed, progress):
        result = loading.open(distributed=distributed).decode_saved(
            latents, decoder=decoder, min_psnr_full=min_psnr_full, output=output, keep_frames=False, progress=progress
        )
    if leads():
        summarise(result.record, output)
