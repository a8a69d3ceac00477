"""`h3gen generate`."""

from ..pipelines.destination import Outputs, default_output
from . import flags
from .console import progress_bars, summarise


@flags.grouped
def generate(
    clip: flags.Clip,
    loading: flags.Loading,
    output: flags.Output = None,
    preview: flags.Preview = None,
    save_latents: flags.SaveLatents = None,
) -> None:
    """Make one clip, with its run record beside it."""
    request = clip.request()
    output = str(default_output()) if output is None else output
    Outputs.checked(output, save_latents, preview, inputs=[clip.prompt_file] if clip.prompt_file else [])
    pipeline = loading.open()
    with progress_bars() as progress:
        result = pipeline.generate(
            request, output=output, save_latents=save_latents, preview=preview, keep_frames=False, progress=progress
        )
    summarise(result.record, output)
