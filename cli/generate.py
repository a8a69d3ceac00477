"""`h3gen generate`."""

from ..pipelines import Request
from ..pipelines.destination import Outputs, default_output
from . import flags
from .console import progress_bars, summarise


def generate(
    prompt: flags.Prompt = None,
    prompt_file: flags.PromptFile = None,
    output: flags.Output = None,
    model: flags.Model = None,
    seed: flags.Seed = None,
    size: flags.Size = None,
    frames: flags.Frames = None,
    seconds: flags.Seconds = None,
    steps: flags.Steps = None,
    attention: flags.Attention = Request.attention,
    tau: flags.Tau = Request.tau,
    dense_steps: flags.DenseSteps = None,
    dense_layers: flags.DenseLayers = Request.dense_layers,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
    decoder: flags.Decoder = Request.decoder,
    decoder_precision: flags.DecoderPrecision = "auto",
    min_psnr_full: flags.MinPsnrFull = Request.min_psnr_full,
    preview: flags.Preview = None,
    save_latents: flags.SaveLatents = None,
    transformer: flags.Transformer = None,
    text_encoder: flags.TextEncoder = None,
    tokenizer: flags.Tokenizer = None,
    vae: flags.Vae = None,
    fast_vae: flags.FastVae = None,
    preview_vae: flags.PreviewVae = None,
    audio_vae: flags.AudioVae = None,
) -> None:
    """Make one clip, with its run record beside it."""
    request = Request(
        prompt=flags.read_prompt(prompt, prompt_file),
        seed=seed,
        size=size,
        frames=frames,
        seconds=seconds,
        steps=steps,
        attention=attention,
        tau=tau,
        dense_steps=dense_steps,
        dense_layers=dense_layers,
        decoder=decoder,
        min_psnr_full=min_psnr_full,
    )
    output = str(default_output()) if output is None else output
    Outputs.checked(output, save_latents, preview, inputs=[prompt_file] if prompt_file else [])
    pipeline = flags.open_pipeline(
        model,
        transformer=transformer,
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        vae=vae,
        fast_vae=fast_vae,
        preview_vae=preview_vae,
        audio_vae=audio_vae,
        precision=precision,
        decoder_precision=decoder_precision,
        device=device,
    )
    with progress_bars() as progress:
        result = pipeline.generate(
            request, output=output, save_latents=save_latents, preview=preview, keep_frames=False, progress=progress
        )
    summarise(result.record, output)
