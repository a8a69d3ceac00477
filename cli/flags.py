"""Each flag's one definition. A command takes a whole group of them by naming its class as a parameter's type."""

import functools
import inspect
import io
import json
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from typer import Argument, Context, Option

from ..attention.methods import PROVIDERS
from ..engine.errors import InputError, brief
from ..engine.files import user_path
from ..pipelines.outputs.destination import tagged
from ..pipelines.repeating import NAMES, read_settings, repeated_settings
from ..pipelines.request import H3_RECIPES, MAX_PROMPT_CHARACTERS, PRECISIONS, RECIPES, SAMPLERS, Request, require_count
from ..pipelines.rewriting.files import DEFAULT_REWRITER
from ..pipelines.takes import Take
from ..vae.options import DECODER_PRECISIONS, DECODERS

if TYPE_CHECKING:
    from ..pipelines.runner import Runner

MAX_SEEDS = 1000
_STANDS_FOR = {"prompt_file": "prompt", "count": "seed", "draft": "upscale"}  # the setting that each of these replaces
_ATTENTION = ", ".join(f"{method}[:{'|'.join(providers)}]" for method, providers in PROVIDERS.items())


def _component(what: str, family: str = "") -> Any:
    """The option that takes one of a model's components from another file."""
    take = f"{family}: take" if family else "Take"
    return Option(metavar="PATH", help=f"{take} the {what} from this file or folder.")


Model = Annotated[
    str | None,
    Option(
        help="A diffusers, original or ComfyUI folder, a hub id, demo or synthetic[:h3|ltx2]. "
        "Default: H3GEN_MODEL, else demo."
    ),
]
Transformer = Annotated[str | None, _component("transformer")]
QkvLayout = Annotated[str, Option(help="H3: the transformer's fused rows: auto, stacked or interleaved.")]
TextEncoder = Annotated[str | None, _component("text encoder")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Decoder = Annotated[str, Option(help=f"Of the video: {', '.join(DECODERS)}.")]
MinPsnrFull = Annotated[float, Option(help="H3: the least dB of the fast decoder against the full one.")]
Crf = Annotated[int | None, Option(help="An MP4's quality: from 1 (best, largest) to 51. Default: 17.")]
Preview = Annotated[str | None, Option(metavar="FILE.gif", help="Refresh this preview while denoising.")]
Json = Annotated[Path | None, Option(metavar="FILE", help="Also write the results as JSON.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with charts, frames and clips.")]
TakesReport = Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page of the takes.")]
LatentsFile = Annotated[str, Argument(metavar="LATENTS", help="A file written by --save-latents.")]
SaveLatents = Annotated[str | None, Option(metavar="FILE", help="Keep the latents, for `h3gen decode`.")]
Output = Annotated[
    str | None,
    Option(
        "-o", "--output", metavar="FILE", help=".mp4, .mov, .mkv, .gif, .npy or a folder for PNGs. Default: a new name."
    ),
]
RewriterModel = Annotated[
    str | None, Option(metavar="MODEL", help=f"The chat model's folder or hub id. Default: {DEFAULT_REWRITER}.")
]
Seeds = Annotated[
    str | None,
    Option(metavar="N[,N...]", help="Equal seeds give equal clips. Default, or -1: random. Several: a take of each."),
]


@dataclass(frozen=True)
class ClipFlags:
    """The flags of a `Request`."""

    prompt: Annotated[str | None, Option(help="What to show, and what is heard.")] = None
    prompt_file: Annotated[Path | None, Option(metavar="FILE", help="Read the prompt from a text file.")] = None
    source: Annotated[
        str | None,
        Option("--from", metavar="FILE", help="Repeat a clip, its record or its latents. Other flags override."),
    ] = None
    without: Annotated[
        list[str] | None, Option(metavar="SETTING", help="With --from: leave this out, such as lora. Repeatable.")
    ] = None
    first_frame: Annotated[str | None, Option(metavar="IMAGE", help="Start on this image.")] = None
    last_frame: Annotated[str | None, Option(metavar="IMAGE", help="End on this image.")] = None
    loras: Annotated[
        list[str] | None,
        Option(
            "--lora",
            metavar="FILE[:STRENGTH]",
            help="A path, or a name in the model's loras/. Repeatable. "
            "H3: end it with :stacked or :interleaved to state the order of q, k and v.",
        ),
    ] = None
    seed: Annotated[int | None, Option(help="Equal seeds give equal clips. Default, or -1: random, recorded.")] = None
    size: Annotated[str | None, Option(metavar="WxH", help="Default: the first frame's shape, or the model's.")] = None
    frames: Annotated[int | None, Option(help="Rounded up to the model's grid. Default: the model's own.")] = None
    seconds: Annotated[float | None, Option(help="The length, in place of --frames.")] = None
    steps: Annotated[
        int | None,
        Option(help="Sampler steps, of the first stage if there are two. Default: a known LoRA's, or the model's."),
    ] = None
    attention: Annotated[
        str | None,
        Option(
            metavar="METHOD[:PROVIDER]",
            help=f"Exact, 8-bit or sparse: {_ATTENTION}. Default: dense, or what the weights were trained with.",
        ),
    ] = None
    tau: Annotated[float | None, Option(help="Sparse attention's threshold: higher skips more. Default: 1.")] = None
    sparsity: Annotated[
        float | None, Option(help="H3: the share that vsa or sla attention skips. Default: as it was trained.")
    ] = None
    dense_steps: Annotated[int | None, Option(help="First steps that sparse attention leaves dense.")] = None
    dense_layers: Annotated[int | None, Option(help="First blocks that sparse attention leaves dense.")] = None
    step_cache: Annotated[
        float, Option(metavar="THRESHOLD", help="Skip a step's later blocks if its first moved less than this share.")
    ] = Request.step_cache
    decoder: Decoder = Request.decoder
    min_psnr_full: MinPsnrFull = Request.min_psnr_full

    rewrite: Annotated[
        bool, Option("--rewrite", help="Expand the prompt into the model's format. The next two imply it.")
    ] = False
    rewriter: RewriterModel = None
    rewriter_adapter: Annotated[str | None, Option(metavar="FOLDER", help="A style from `h3gen finetune`.")] = None

    init: Annotated[str | None, Option(metavar="FILE", help="Start from this clip, or its latents.")] = None
    strength: Annotated[
        float | None, Option(help="The noise level, 0 to 1, at which sampling starts from --init or an upscaled draft.")
    ] = None
    retake: Annotated[str | None, Option(metavar="A-B", help="With --init: make only these seconds again.")] = None
    mask: Annotated[
        str | None, Option(metavar="FILE", help="With --init: an image or a video, white where to make it again.")
    ] = None
    keep: Annotated[str | None, Option(metavar="video|audio", help="With --init: keep this stream whole.")] = None
    audio: Annotated[str | None, Option(metavar="FILE", help="Make the clip to this audio, and deliver it.")] = None
    extend: Annotated[str | None, Option(metavar="FILE", help="Continue this clip by --frames or --seconds.")] = None
    guides: Annotated[
        list[str] | None,
        Option("--guide", metavar="FILE@FRAME", help="A still, a clip or audio at that frame. Repeatable."),
    ] = None
    upscale: Annotated[str | None, Option(metavar="FILE", help="Enlarge this draft, as `h3gen upscale` does.")] = None
    regenerate: Annotated[
        str | None, Option(metavar="FOLDER", help="H3, for an upscale: NVIDIA's Open-H3-Regenerate-2K folder.")
    ] = None

    aspect: Annotated[str | None, Option(metavar="W:H", help="This shape at the model's usual size.")] = None
    fit: Annotated[
        str | None, Option(metavar="crop|stretch", help="How a keyframe of another shape fits. Default: crop.")
    ] = None
    trim: Annotated[bool, Option("--trim", help="Cut the output to exactly --frames or --seconds.")] = False
    crf: Crf = None
    embed_settings: Annotated[
        bool, Option("--embed-settings", help="Write the prompt and settings into the clip's metadata.")
    ] = False

    references: Annotated[
        list[str] | None,
        Option("--reference", metavar="FILE", help="H3: an image, video or audio file to draw on. Repeatable."),
    ] = None
    reference_size: Annotated[
        str | None,
        Option(
            metavar="match|PIXELS",
            help="H3: a reference image takes the clip's area, or this short side. "
            "Default: a known LoRA's, or else model, the model's own.",
        ),
    ] = None
    route_references: Annotated[
        str | None,
        Option(
            metavar="queries|all",
            help="H3: sparse attention routes reference images and videos as queries, or as keys too. Default: off.",
        ),
    ] = None
    sampler: Annotated[str | None, Option(help=f"H3: {', '.join(SAMPLERS)}. Default: the first.")] = None
    shift: Annotated[
        float | None, Option(help="H3: of the video's schedule. Default: a known LoRA's, or the model's.")
    ] = None
    audio_shift: Annotated[float | None, Option(help="H3: the same for the audio.")] = None

    recipe: Annotated[
        str | None, Option(help=f"LTX-2: {', '.join(RECIPES)}. H3: {', '.join(H3_RECIPES)}. Default: the file's.")
    ] = None
    stages: Annotated[
        int | None, Option(help="LTX-2: 2 samples at half the size, then refines. Default: 2 above 1280x768.")
    ] = None
    fps: Annotated[float | None, Option(help="LTX-2: frames a second. Default: 24.")] = None
    negative_prompt: Annotated[str | None, Option(help="LTX-2 dev: what to steer away from.")] = None
    guidance: Annotated[float | None, Option(help="LTX-2 dev: the video's CFG scale. Default: 3.")] = None
    audio_guidance: Annotated[float | None, Option(help="LTX-2 dev: the audio's CFG scale. Default: 7.")] = None
    stg: Annotated[float | None, Option(help="LTX-2 dev: spatio-temporal guidance, or 0. Default: 1.")] = None
    modality_guidance: Annotated[
        float | None, Option(help="LTX-2 dev: how strongly video and audio follow each other. Default: 3.")
    ] = None
    distilled_lora: Annotated[
        str | None, Option(metavar="FILE[:STRENGTH]", help="LTX-2 dev: the LoRA of the second stage.")
    ] = None
    compat: Annotated[str | None, Option(help="LTX-2: diffusers, to follow it and not the official code.")] = None

    @property
    def unprompted(self) -> bool:
        """Whether neither flag gives a prompt."""
        return self.prompt is None and self.prompt_file is None

    @property
    def settings_files(self) -> list[str | Path]:
        """The files that the prompt and the settings come from, which no output may replace."""
        return [file for file in (self.prompt_file, self.source) if file is not None]

    def request(self) -> Request:
        given = {name: value for name, value in asdict(self).items() if value is not None and hasattr(Request, name)}
        given["_earlier"] = None if self.source is None else read_settings(self.source)
        given["prompt"] = _read_prompt(self.prompt, self.prompt_file)
        return Request(**given)


@dataclass(frozen=True)
class SeedListFlags(ClipFlags):
    """A clip's flags, where `--seed` may be a list."""

    seed: Seeds = None  # type: ignore[assignment]
    count: Annotated[
        int | None, Option("--takes", metavar="N", help="Make N takes with random seeds, which go into their names.")
    ] = None

    def takes(self, output: str, save_latents: str | None, preview: str | None, draw: int = 0) -> list[Take]:
        """One take for each seed. If there are several, each one's files have its seed in their names.

        The seeds of `--takes` follow from the prompt, `output` and `draw`, so a batch that runs again finds its clips.
        """
        request = replace(self, seed=None).request()
        seeds = [None] if self.seed is None else parse_seeds(self.seed)
        if self.count is not None:
            require_count("--takes", self.count, MAX_SEEDS)
            if seeds not in ([None], [-1]):
                raise InputError("--takes draws random seeds, and --seed names them; give only one")
            seeds = list(random.Random(ascii((request.prompt, output, draw))).sample(range(2**32), self.count))
        elif len(seeds) == 1:
            return [Take(replace(request, seed=seeds[0]), output, save_latents, preview)]
        return [
            Take(
                replace(request, seed=seed),
                tagged(output, seed),
                save_latents and tagged(save_latents, seed),
                preview and tagged(preview, seed),
            )
            for seed in seeds
        ]


@dataclass(frozen=True)
class Decoding:
    """The options of `load` that decoding reads."""

    model: Model = None
    device: Device = "auto"
    max_vram: Annotated[
        float | None, Option(metavar="GIB", help="Stay under this much GPU memory. Default: what is free.")
    ] = None
    precision: Annotated[str, Option(help=f"Of the large linears: {', '.join(PRECISIONS)}.")] = "auto"
    decoder_precision: Annotated[str, Option(help=f"Of the video decoder: {', '.join(DECODER_PRECISIONS)}.")] = "auto"
    vae: Annotated[str | None, _component("video VAE")] = None
    fast_vae: Annotated[str | None, _component("Fast VAE", "H3")] = None
    diffusion_vae: Annotated[str | None, _component("diffusion decoder", "LTX-2.5")] = None
    preview_vae: Annotated[str | None, _component("tiny preview decoder")] = None
    audio_vae: Annotated[str | None, _component("audio VAE")] = None

    def open(self, *, distributed: bool = False, keep_text_encoder: bool = False) -> "Runner":
        """Load the model. This is the first thing to import torch, so check what can be checked before calling it."""
        from ..pipelines.pipeline import load, runner_of

        return runner_of(load(**asdict(self), distributed=distributed, keep_text_encoder=keep_text_encoder))


@dataclass(frozen=True)
class Loading(Decoding):
    """All the options of `load`."""

    transformer: Transformer = None
    qkv_layout: QkvLayout = "auto"
    text_encoder: TextEncoder = None
    tokenizer: Annotated[str | None, _component("tokenizer")] = None
    connectors: Annotated[str | None, _component("text connectors", "LTX-2")] = None
    upsampler: Annotated[str | None, _component("latent upsampler")] = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that typer sees each dataclass parameter as its fields' flags."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)}

    @functools.wraps(command)
    def run(context: Context, **values: Any) -> None:
        if "source" in values:
            values |= repeated(context, {})
        if "context" in parameters:
            values["context"] = context
        made = {name: group(*(values.pop(field.name) for field in fields(group))) for name, group in groups.items()}
        command(**made, **values)

    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)
    flat = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for name, parameter in {"context": context, **parameters}.items()
        for flag in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flat}
    return run


def typed_flags(context: Context) -> set[str]:
    """The names of the parameters that the command line gives, even if it gives them their defaults."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def repeated(context: Context, line: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that `--from` supplies: those that neither the command line nor a batch's `line` gives."""
    values = context.params | dict(line)
    if values["source"] is None:
        if values["without"]:
            raise InputError("--without leaves a setting of --from out; give --from too")
        return {}
    replaced = {_STANDS_FOR.get(name, name) for name in (*typed_flags(context), *line)}
    for word in values["without"] or ():
        if (key := word.lstrip("-").replace("-", "_")) not in NAMES:
            raise InputError(f"--without {word[:80]!r} is no setting; name a flag, such as lora or first-frame")
        replaced.add(NAMES[key])
    supplied = repeated_settings(values["source"], replaced)
    # Where a command takes several numbers with commas between, it takes them as text.
    lists = {name for name, kind in get_type_hints(context.command.callback).items() if kind in (str, str | None)}
    return {name: str(x) if name in lists and isinstance(x, int | float) else x for name, x in supplied.items()}


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if file is None:
        return prompt or ""
    if prompt is not None:
        raise InputError("--prompt and --prompt-file both give the prompt; use only one")
    try:
        with user_path(file).open("rb") as stored:
            encoding = json.detect_encoding(stored.peek(4))  # UTF-8, UTF-16 or UTF-32, as a batch's lines are read
            content = io.TextIOWrapper(stored, encoding).read(2 * MAX_PROMPT_CHARACTERS)
    except UnicodeDecodeError as error:
        raise InputError(f"--prompt-file {file} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read --prompt-file {file} ({brief(error)}); check the path") from error
    return content if len(content) == 2 * MAX_PROMPT_CHARACTERS else content.strip()


def parse_seeds(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if len(words) > MAX_SEEDS:
        raise InputError(f"--seed lists {len(words):,} seeds, over the limit of {MAX_SEEDS:,}")
    if not all(re.fullmatch(r"[+-]?\d{1,40}", word) for word in words):
        raise InputError(f"--seed {text[:80]!r} must be a whole number, or several such as 1,2,3; or use --takes")
    seeds = [int(word) for word in words]
    if len(seeds) > 1 and (min(seeds) < 0 or len(set(seeds)) < len(seeds)):
        raise InputError("several seeds name their files, so each must be different and not negative; or use --takes")
    return seeds
