"""`h3gen decode`."""

from ..pipelines import Request
from ..pipelines.destination import Outputs, default_output
from . import flags
from .console import progress_bars, summarise


def decode(
    latents: flags.LatentsFile,
    output: flags.Output = None,
    model: flags.Model = None,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
    decoder: flags.Decoder = Request.decoder,
    decoder_precision: flags.DecoderPrecision = "auto",
    min_psnr_full: flags.MinPsnrFull = Request.min_psnr_full,
    vae: flags.Vae = None,
    fast_vae: flags.FastVae = None,
    preview_vae: flags.PreviewVae = None,
    audio_vae: flags.AudioVae = None,
) -> None:
    """Turn saved latents into a clip."""
    output = str(default_output()) if output is None else output
    Outputs.checked(output)
    pipeline = flags.open_pipeline(
        model,
        vae=vae,
        fast_vae=fast_vae,
        preview_vae=preview_vae,
        audio_vae=audio_vae,
        precision=precision,
        decoder_precision=decoder_precision,
        device=device,
    )
    with progress_bars() as progress:
        result = pipeline.decode(
            latents, decoder=decoder, min_psnr_full=min_psnr_full, output=output, keep_frames=False, progress=progress
        )
    summarise(result.record, output)
