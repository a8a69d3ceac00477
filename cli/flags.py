"""Each flag's one definition, for every command that takes it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..attention.methods import PROVIDERS
from ..engine.errors import InputError, brief
from ..engine.files import user_path
from ..pipelines.request import MAX_PROMPT_CHARACTERS, PRECISIONS
from ..vae.names import DECODER_PRECISIONS, DECODERS

if TYPE_CHECKING:
    from ..pipelines import Pipeline

_ATTENTION = ", ".join(f"{method}[:{'|'.join(providers)}]" for method, providers in PROVIDERS.items())


def _component(what: str) -> Any:
    return Option(metavar="PATH", help=f"Take the {what} from this file or folder.")


Model = Annotated[
    str | None, Option(help="A diffusers folder, a hub id, demo or synthetic. Default: H3GEN_MODEL, else demo.")
]
Transformer = Annotated[str | None, _component("transformer")]
TextEncoder = Annotated[str | None, _component("text encoder")]
Tokenizer = Annotated[str | None, _component("tokenizer")]
Vae = Annotated[str | None, _component("video VAE")]
FastVae = Annotated[str | None, _component("Fast VAE")]
PreviewVae = Annotated[str | None, _component("tiny preview decoder, taeh3,")]
AudioVae = Annotated[str | None, _component("audio VAE")]

Prompt = Annotated[str | None, Option(help="What to show, and what is heard.")]
PromptFile = Annotated[Path | None, Option(metavar="FILE", help="Read the prompt from a UTF-8 file.")]
Seed = Annotated[int | None, Option(help="Equal seeds give equal clips. Default, or -1: random, and recorded.")]
Size = Annotated[str | None, Option(metavar="WxH", help="Default: the model's own.")]
Frames = Annotated[int | None, Option(help="Rounded up to the model's grid. Default: the model's own.")]
Seconds = Annotated[float | None, Option(help="The length, in place of --frames.")]
Steps = Annotated[int | None, Option(help="Sampler steps, one forward each. Default: the model's own.")]

Attention = Annotated[str, Option(metavar="METHOD[:PROVIDER]", help=f"{_ATTENTION}.")]
Tau = Annotated[float, Option(help="Sparse attention's threshold: higher skips more.")]
DenseSteps = Annotated[int | None, Option(help="First steps that sparse attention leaves dense. Default: 20%.")]
DenseLayers = Annotated[int, Option(help="First blocks that sparse attention leaves dense.")]
Precision = Annotated[str, Option(help=f"Of the large linears: {', '.join(PRECISIONS)}.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]

Decoder = Annotated[str, Option(help=f"{', '.join(DECODERS)}.")]
DecoderPrecision = Annotated[str, Option(help=f"{', '.join(DECODER_PRECISIONS)}.")]
MinPsnrFull = Annotated[float, Option(help="The least dB of the fast decoder against the full one.")]
Preview = Annotated[str | None, Option(metavar="FILE.gif", help="Refresh this preview while denoising.")]
Json = Annotated[Path | None, Option(metavar="FILE", help="Also write the results as JSON.")]
LatentsFile = Annotated[str, Argument(metavar="LATENTS", help="A file written by --save-latents.")]
SaveLatents = Annotated[str | None, Option(metavar="FILE", help="Keep the latents, for `h3gen decode`.")]
Output = Annotated[
    str | None,
    Option("-o", "--output", metavar="FILE", help=".mp4, .mkv, .gif, .npy or a folder for PNGs. Default: a new name."),
]


def read_prompt(prompt: str | None, file: Path | None) -> str:
    if file is None:
        return prompt or ""
    if prompt is not None:
        raise InputError("--prompt and --prompt-file both give the prompt; use only one")
    try:
        with user_path(file).open(encoding="utf-8-sig") as text:
            content = text.read(2 * MAX_PROMPT_CHARACTERS)
    except UnicodeDecodeError as error:
        raise InputError(f"--prompt-file {file} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read --prompt-file {file} ({brief(error)}); check the path") from error
    return content if len(content) == 2 * MAX_PROMPT_CHARACTERS else content.strip()


def open_pipeline(model: str | None, **options: Any) -> "Pipeline":
    """The first thing to import torch, so check what can be checked before calling it."""
    from ..pipelines import load

    return load(model, **options)
