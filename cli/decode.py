"""`h3gen decode`."""

from ..pipelines import Request
from ..pipelines.destination import Outputs, default_output
from . import flags
from .console import progress_bars, summarise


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
    pipeline = loading.open()
    with progress_bars() as progress:
        result = pipeline.decode(
            latents, decoder=decoder, min_psnr_full=min_psnr_full, output=output, keep_frames=False, progress=progress
        )
    summarise(result.record, output)
