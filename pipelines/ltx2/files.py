"""Where LTX-2's layouts keep each component, which one a request takes, and what to download. Imports no torch."""

import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ...engine.errors import InputError
from ...engine.files import read_json
from ..models import locate
from ..models.download import CORE, Needs
from ..models.folders import TOP, WEIGHT_SUFFIXES, Hub
from ..models.locate import FileLayout, Memo, Place, narrowed
from ..models.roles import holds, is_converted_copy
from ..request import RECIPES, flag

if TYPE_CHECKING:
    from ...engine.weights.checkpoint import Shapes
    from ...engine.weights.loader import Weights

_LTX = r"(?<!tae)ltx[-_v]*2"
_DIFFUSION_VAE = r"\.5-video-vae-bf16"
_WHOLE = rf"^(checkpoints/.*)?{_LTX}(?!.*(lora|upscal|vae|connector|projection|transformer))[^/]*\.safetensors$"

PLACES = FileLayout(
    family="ltx2",
    licence="LTX-2's community licence asks payment of larger companies and bars competing products, and Gemma has "
    "terms of its own: read https://huggingface.co/Lightricks/LTX-2/blob/main/LICENSE first",
    folders={
        "transformer": ("transformer", "transformer_full"),
        "upsampler": ("latent_upsampler",),
        "diffusion_vae": ("diffusion_decoder",),
    },
    shared={
        "transformer": (("diffusion_models", "unet", "checkpoints", TOP), rf"{_LTX}(?!.*(lora|upscal|vae|conne|proj))"),
        "text_encoder": (("text_encoders", "clip", TOP), r"gemma"),
        "connectors": (("text_encoders", "clip", TOP), r"connector|projection"),
        "vae": (("vae", "checkpoints", TOP), rf"{_LTX}(?!{_DIFFUSION_VAE}).*video.vae|{_WHOLE}"),
        "diffusion_vae": (("vae", TOP), _LTX + _DIFFUSION_VAE),
        "audio_vae": (("vae", "checkpoints", TOP), rf"{_LTX}.*audio.vae|{_WHOLE}"),
        "vocoder": (("vae", "checkpoints", TOP), rf"{_LTX}.*vocoder"),
        "upsampler": (("latent_upscale_models", TOP), r"spatial.upscaler.x2"),
        "preview_vae": (("vae_approx", "vae", TOP), r"taeltx"),
        "distilled_lora": (("loras", TOP), rf"{_LTX}.*distilled.lora"),
    },
)


def reads_gemma(key: str) -> bool:
    return not re.search("vision|audio|multi_modal|lm_head", key)


def is_whole(name: str) -> bool:
    """Whether it is named like the official files of 2.0 and 2.3, which hold everything but Gemma."""
    return bool(re.search(_WHOLE, name, re.IGNORECASE))


VERSIONS = "2.0", "2.3", "2.5"

# The tensors that tell 2.3 and 2.5 from 2.0.
_LATER = {
    "transformer": r"to_gate_logits",
    "connectors": r"to_gate_logits|video_aggregate_embed|video_text_proj_in",
    "vae": r"decoder\.up_blocks\.(8|3\.resnets)\.",
    "diffusion_vae": r"conv_in_x_t",
    "vocoder": r"bwe_generator",
}
_REVISION = re.compile(r"(.*?)(-\d\.\d)?\.safetensors")


def has(header: "Weights", pattern: str) -> bool:
    return any(re.search(pattern, key) for key in header.shapes)


def versions_of(name: str, header: "Weights | None", component: str) -> tuple[str, ...]:
    """Those that it may be of: by its tensors, and among them by its metadata or its name."""
    if component == "text_encoder":
        is_fourth = has(header, "layer_scalar|layer_output_scale") if header else re.search("gemma.?4", name.lower())
        return VERSIONS[2:] if is_fourth else VERSIONS[:2]
    if holds(header, "ltx2", "transformer"):
        component = "transformer"
    elif component == "audio_vae" and holds(header, "ltx2", "vocoder"):
        component = "vocoder"
    versions: tuple[str, ...] = VERSIONS
    if header and component in _LATER:
        versions = VERSIONS[1:] if has(header, _LATER[component]) else VERSIONS[:1]
    if header and component == "transformer" and len(versions) > 1:
        return ("2.3" if has(header, r"transformer_blocks\.0\.ff\.net\.2\.bias") else "2.5",)
    stated = (header.metadata.get("model_version", "")[:3] if header else "") or version_named(name)
    return (stated,) if stated and stated in versions else versions


def shares_latents(version: str, others: Iterable[str]) -> bool:
    """2.0's VAE is not that of later versions."""
    return any((other == "2.0") == (version == "2.0") for other in others)


def version_named(name: str) -> str | None:
    found = re.search(r"ltx[-_v]*2(?:[._-]?([035])(?![\db]))?", name.lower())
    return f"2.{found[1] or 0}" if found else None


def recipe_named(name: str) -> str | None:
    """Dev and distilled transformers have the same tensors and metadata. A blend names both, and so neither."""
    found = {"distilled": "distill" in name.lower(), "dev": re.search(r"(?<![a-z])dev(?![a-z])", name.lower())}
    recipes = [recipe for recipe in RECIPES if found[recipe]]
    return recipes[0] if len(recipes) == 1 else None


def is_superseded(name: str, others: Iterable[str]) -> bool:
    """Official files are released again with a revision such as -1.1 at the end of their names."""

    def parts(file: str) -> tuple[str, str]:
        found = _REVISION.fullmatch(file)
        return (found[1], found[2] or "") if found else (file, "")

    stem, revision = parts(name)
    return any(other == stem and later > revision for other, later in map(parts, others))


def doubles_space(shapes: "Shapes") -> bool:
    """The upsampler also comes as x1.5, and for time."""
    found = (x for key, x in shapes.items() if key.endswith(("upsampler.0.weight", "upsampler.conv.weight")))
    return any(len(shape) == 4 and shape[0] == 4 * shape[1] for shape in found)


T = TypeVar("T")

# A component that no flag names is first looked for in the files of these, with which it was released.
_HOSTS = {
    "vae": ("transformer",),
    "audio_vae": ("transformer", "vae"),
    "vocoder": ("audio_vae",),
    "diffusion_vae": ("vae",),
}
_GEMMA_WIDTH = 3840


class Ltx2Locator(locate.Locator):
    places = PLACES
    reads_text = staticmethod(reads_gemma)

    recipe: str | None = None  # the transformer to prefer

    @cached_property
    def _answers(self) -> Memo:
        """A model asks at every use, and each answer walks its folders."""
        return Memo()

    def place(self, component: str) -> Place | None:
        """A flag may name a saved pipeline, as upsamplers are often published, in place of the folder inside it."""
        place = self._remembered(super().place, component)
        if isinstance(place, Path) and (place / "model_index.json").is_file():
            inside = [place / name for name in self.places.folders.get(component, (component,))]
            suited = narrowed([str(x) for x in inside if x.is_dir()], lambda name: self._suits(Path(name), component))
            return Path(suited[0]) if suited else place
        return place

    def _remembered(self, ask: Callable[..., T], *about: Hashable) -> T:
        return self._answers.once((ask.__name__, self.recipe, *about), partial(ask, *about))

    def places_of(self, component: str) -> list[Place]:
        if component == "connectors" and "connectors" not in self.overrides:
            with suppress(InputError):
                return [*self.connectors()]
        return super().places_of(component) + (super().places_of("vocoder") if component == "audio_vae" else [])

    def beside_gemma(self) -> Place | None:
        """The folder of its weights, if its tokenizer is there too."""
        path = self.path("text_encoder", reads_gemma)
        folder = path if path.is_dir() else path.parent
        return folder if any(folder.glob("tokenizer.*")) else None

    def recipe_of(self, place: Place) -> str | None:
        """By the transformer's name, or by the diffusers folder around it."""
        path = self._local(place)
        if path.name == "transformer_full":
            return "dev"
        if path.name != "transformer":
            header = self._header(place, "transformer")
            return (header.metadata.get("h3gen_recipe") if header else None) or recipe_named(path.name)
        if self._beside(place, "transformer_full"):
            return "distilled"
        if scheduler := self._beside(place, "scheduler/scheduler_config.json"):
            config = scheduler if isinstance(scheduler, Path) else self.find(scheduler)
            return "dev" if config and read_json(config).get("use_dynamic_shifting") else "distilled"
        return None

    def versions(self, place: Place, component: str) -> tuple[str, ...]:
        return self._remembered(self._versions, place, component)

    def _versions(self, place: Place, component: str) -> tuple[str, ...]:
        header = self._header(place, component)
        if not header and component == "transformer" and (path := self.find(f"{place}/config.json")):  # on the hub
            config = read_json(path)
            return ("2.0" if not config.get("gated_attn") else "2.3" if config.get("ff_bias", True) else "2.5",)
        return versions_of(self._local(place).name, header, component)

    def connectors(self) -> tuple[Place, Place]:
        """The places of their blocks and of the text projection, which are often kept apart."""
        return self._remembered(self._connectors)

    def _connectors(self) -> tuple[Place, Place]:
        given = self.place("connectors") if "connectors" in self.overrides else None
        transformer = self.place("transformer")
        beside = self._beside(transformer, "connectors") if isinstance(transformer, Path) else None

        def first(pattern: str, *others: Callable[[], Place | None]) -> Place:
            for find in lambda: given, lambda: transformer, lambda: beside, *others, lambda: self._own("connectors"):
                if (place := find()) and self._is_source(place, pattern, trusted=place == given):
                    return place
            raise InputError(self._lack("connectors" if "learnable" in pattern else "text_projection"))

        def gemma() -> Place | None:
            return self.place("text_encoder") if self.version() == "2.5" else None

        return first(r"learnable_registers"), first(r"aggregate_embed|text_proj_in", gemma)

    def _is_source(self, place: Place, pattern: str, *, trusted: bool) -> bool:
        """Of one part of the connectors. A file that should be, and cannot be read, is: opening it says why."""
        name = self._local(place).name
        is_named = trusted or name == "connectors" or self.places.is_named_for(name, "connectors")
        if header := self._header(place, "text_encoder" if "gemma" in name.lower() else "connectors"):
            return has(header, pattern) or (trusted and not holds(header, "ltx2", "connectors"))
        if is_whole(str(place)):
            return True
        if "learnable" in pattern:
            return "projection" not in name if is_named else is_file(place) and self.version() != "2.0"
        return is_named or "with-proj" in name

    def _own(self, component: str) -> Place | None:
        for host in _HOSTS.get(component, ()):
            with suppress(InputError):  # where there are several, a decoder has no need to choose one
                if (place := self.place(host)) and (found := self._with(place, component)):
                    return found
        return super()._own(component)

    def _with(self, host: Place, component: str) -> Place | None:
        if not is_file(host):
            return self._beside(host, "vocoder") if component == "vocoder" else None
        if header := self._header(host, component):
            return host if holds(header, "ltx2", component) else None
        return host if component == "vocoder" or (component != "diffusion_vae" and is_whole(str(host))) else None

    def _beside(self, place: Place, name: str) -> Place | None:
        """In the same diffusers folder."""
        if isinstance(place, str):
            return name if self._folder and self._folder.has(name) else None
        return path if place.is_dir() and (path := place.absolute().parent / name).exists() else None

    def version(self) -> str | None:
        """The transformer's, if one is settled."""
        with suppress(InputError):
            if (place := self.place("transformer")) and len(found := self.versions(place, "transformer")) == 1:
                return found[0]
        return None

    def _suits(self, name: Place, component: str) -> bool:
        return component != "transformer" or self.recipe is None or self.recipe_of(name) in (self.recipe, None)

    def _fits(self, name: str, component: str) -> bool:
        if component == "distilled_lora":
            return self.places.is_named_for(name, component) and version_named(name) == self.version()
        if component == "connectors":  # Gemma's file is asked apart
            return super()._fits(name, component) and not holds(self._header(name, component), "ltx2", "text_encoder")
        header = self._header(name, component) if component == "upsampler" else None
        return super()._fits(name, component) and (not header or doubles_space(header.shapes))

    def _wishes(self, component: str, names: list[str]) -> list[Callable[[str], object]]:
        def is_newest(name: str) -> bool:
            return not is_superseded(name, names)

        def is_original(name: str) -> bool:
            return not is_converted_copy(self._header(name, component), names)

        if component == "transformer":
            return [
                lambda name: self.recipe_of(name) == self.recipe if self.recipe else self.recipe_of(name) != "dev",
                is_original,
                is_newest,
            ]
        header, version = partial(self._header, component=component), self.version()
        wishes: list[Callable[[str], object]] = []
        if version:
            wishes.append(lambda name: shares_latents(version, self.versions(name, component)))
            wishes.append(lambda name: version in self.versions(name, component))
        wishes.append(lambda name: not holds(header(name), "ltx2", "transformer"))
        if component == "connectors" and (transformer := self.place("transformer")):
            wishes.append(lambda name: recipe_named(name) == self.recipe_of(transformer))
        if component == "text_encoder":
            wishes.append(lambda name: holds(header(name), "ltx2", "connectors"))
            wishes.append(lambda name: (found := header(name)) and locate.text_width(found) == _GEMMA_WIDTH)
        return [*wishes, is_original, is_newest]

    def _lack(self, component: str) -> str:
        later = self.version() == "2.5"
        gemma = "gemma4-12b-with-proj-ltx-2.5" if later else "google/gemma-3-12b-it-qat-q4_0-unquantized"
        if component == "vae" and self._folder and self.place("diffusion_vae"):
            return "the only video VAE has the diffusion decoder; use --decoder diffusion, or give --vae the conv one"
        if component == "text_projection" and not later:
            return self._lack("connectors")
        if component == "text_projection":
            place = self.required("text_encoder")
            return (
                f"LTX-2.5's text projection comes in its own Gemma, {gemma}, and {place} lacks it; "
                "pass that Gemma as --text-encoder, or the projection as --connectors"
            )
        what = {
            "text_encoder": f"Gemma ({gemma})",
            "tokenizer": "Gemma's tokenizer folder",
            "connectors": "the file with its connectors or its text projection",
            "vocoder": "a file that has both the audio VAE and the vocoder",
            "upsampler": "the spatial x2 upscaler of its version, or use --stages 1",
            "preview_vae": "taeltx_2 (for 2.0) or taeltx2_3",
        }.get(component, "its file or folder")
        return f"this LTX-2 model has no {component.replace('_', ' ')}; pass {flag(component)} {what}"


def is_file(place: Place) -> bool:
    return place.is_file() if isinstance(place, Path) else place.lower().endswith(WEIGHT_SUFFIXES)


_OPTIONAL = {
    "text_encoder": "the repository has no Gemma; `h3gen download --model Lightricks/LTX-2 --only text-encoder "
    "--only tokenizer --to FOLDER` fetches that of 2.0 and 2.3",
    "tokenizer": "",  # Gemma's single files carry theirs
    "vae": "the repository has no video VAE; give generate one with --vae",
    "audio_vae": "the repository has no audio VAE; give generate one with --audio-vae",
    "connectors": "the repository has no connectors; give generate theirs with --connectors",
    "upsampler": "the repository has no upsampler; give generate one with --upsampler, or --stages 1",
    "distilled_lora": "the repository has no distilled LoRA; dev's second stage takes one with --distilled-lora",
}


def needs(hub: Hub, picks: dict[str, Path], task: str, recipe: str | None) -> Needs:
    if task == "ref2va":
        raise InputError("LTX-2 takes no references; leave out --task")
    components, usual = Ltx2Locator(hub, picks), [*CORE, "connectors", "upsampler"]
    components.recipe = recipe
    with suppress(InputError):  # --only may ask for something else
        usual += ["distilled_lora"] * (components.recipe_of(components.required("transformer")) == "dev")
    settings = "model_index.json", "scheduler/scheduler_config.json"
    return Needs(components=components, usual=usual, optional=_OPTIONAL, encodes=reads_gemma, settings=settings)
