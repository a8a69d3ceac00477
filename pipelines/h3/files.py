"""Where H3's layouts keep each component, which file a request takes, and what a download needs. Imports no torch."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...engine.errors import InputError, RunError, brief, shell_line
from ...engine.files import atomic, read_json
from ..models.download import CORE, Needs
from ..models.file_layout import FileLayout, SharedFolders
from ..models.folders import Hub, explaining_hub_errors
from ..models.locate import Locator, embedding_width

CONDITION_LAYER = 50  # H3 reads the text states after this many layers, before any final norm
PARTITIONS = {"fl2va": "FL2VA", "ref2va": "Ref2VA"}  # the two transformers; the second is trained on references
OFFICIAL = "MiniMaxAI/MiniMax-H3"

LAYOUT = FileLayout(
    family="h3",
    licence="MiniMax H3's licence is reported to grant no rights in the EU, the UK, South Korea or the USA, "
    f"to its outputs too: read https://huggingface.co/{OFFICIAL}/blob/main/LICENSE first",
    folders={"transformer": ("transformer", "transformer_ref"), "vae": ("vae", "video_vae"), "fast_vae": ("vae_fast",)},
    shared={
        "transformer": SharedFolders(("diffusion_models", "unet"), r"h3"),
        "text_encoder": SharedFolders(("text_encoders", "clip"), r"h3"),
        "vae": SharedFolders(("vae",), r"h3.*video"),
        "audio_vae": SharedFolders(("vae",), r"h3.*audio"),
        "fast_vae": SharedFolders(("vae",), r"h3.*sol|fast.?h3"),
        "preview_vae": SharedFolders(("vae_approx", "vae"), r"taeh3"),
    },
    nested=tuple(PARTITIONS.values()),
)

_SETTINGS = "model_index.json", "scheduler/scheduler_config.json", "audio_scheduler/scheduler_config.json"
_VISION_SETTINGS = "processor/preprocessor_config.json", "processor/video_preprocessor_config.json"
_NO_TOKENIZER = "the repository has no tokenizer; `h3gen download --only tokenizer --to FOLDER` fetches MiniMax's"
_NO_EMBEDDER = (
    "on a pruned transformer, a LoRA that changes AdaLN, such as Turbo's 8-step v1.2, also needs "
    "`h3gen download --only time-embedder{}`"
)
_MAX_HEADER_BYTES = 100_000_000  # as the safetensors format has it


def reads_text(key: str) -> bool:
    """Tell whether a prompt passes through this tensor of the text encoder."""
    layer = re.search(r"(?:layers|^blk)\.(\d+)\.", key)
    return int(layer[1]) < CONDITION_LAYER if layer else "embed_tokens" in key


def in_vision_tower(key: str) -> bool:
    """Tell whether this tensor of the text encoder belongs to the tower that reads images."""
    return "visual." in key


def partition_of(path: Path) -> str | None:
    """Name a transformer's partition from its index or the nearest name that tells. Both have the same tensors."""
    index = path.parent / "model_index.json"
    if path.is_dir() and index.is_file():
        about = read_json(index).get("_minimax_h3")
        if isinstance(about, dict) and about.get("partition") in [*PARTITIONS]:
            return about["partition"]
    if path.name == "transformer" and path.with_name("transformer_ref").exists():
        return "fl2va"
    for name in path.name.lower(), path.parent.name.lower():
        is_fl2va, is_ref2va = "fl2v" in name, "ref2v" in name or name == "transformer_ref"
        if is_fl2va and is_ref2va:
            return None
        if is_fl2va or is_ref2va:
            return "fl2va" if is_fl2va else "ref2va"
    return "fl2va" if path.name == "transformer" else None


class H3Locator(Locator):
    """Finds H3's components, preferring the transformer of one partition."""

    layout = LAYOUT
    reads_text = staticmethod(reads_text)
    partition = "fl2va"
    text_width: int | None = None  # tells H3's text encoder from other models' in the same folder

    def find(self, name: str) -> Path | None:
        """Look at the model's top, then in the preferred partition's folder, then in the other's."""
        for parent in "", f"{PARTITIONS[self.partition]}/", *(f"{other}/" for other in PARTITIONS.values()):
            if path := super().find(parent + name):
                return path
        return None

    def config(self, component: str) -> Path | None:
        return super().config("vae" if component == "fast_vae" else component)

    def _is_component(self, name: str, component: str) -> bool:
        header = self._header(name, component) if component == "text_encoder" else None
        return super()._is_component(name, component) and (not header or self.text_width == embedding_width(header))

    def _suits_request(self, name: str, component: str) -> bool:
        return component != "transformer" or partition_of(self._local_path(name)) in (self.partition, None)

    def _missing_message(self, component: str) -> str:
        if component == "vae" and "fast_vae" in self.overrides:
            return "there is no full VAE; use --decoder fast, or pass --vae or a --model that has one"
        if component == "tokenizer":
            to = self._folder.root if self._folder and self._is_local else "FOLDER"
            command = shell_line(["h3gen", "download", "--only", "tokenizer", "--to", str(to)])
            return f"there is no tokenizer; run `{command}`, or pass --tokenizer"
        return super()._missing_message(component)


def needs(hub: Hub, picks: dict[str, Path], task: str, recipe: str | None) -> Needs:
    """Say what `download` fetches of an H3 repository for a task. `picks` has the files that its flags name."""
    if recipe:
        raise InputError("--recipe is LTX-2's, and this repository has no LTX-2; leave it out, or check --model")
    locator, has_images = H3Locator(hub, picks), task != "t2va"
    locator.partition = _partition_for(task)
    found = locator.locations("transformer") if "transformer" in picks else locator.suitable_folders("transformer")
    transformer = str(found[0]) if found else ""
    top = transformer.partition("/")[0]
    parent = f"{top}/" if top in PARTITIONS.values() else ""  # the original layout has settings for each partition
    return Needs(
        components=(*CORE, "time_embedder") if "pruned" in transformer.lower() else CORE,
        optional={"tokenizer": _NO_TOKENIZER, "time_embedder": _NO_EMBEDDER.format(task_flag(locator.partition))},
        locations=locator.locations,
        text_tensors=lambda key: reads_text(key) or (has_images and in_vision_tower(key)),
        settings=[parent + name for name in (_SETTINGS + _VISION_SETTINGS if has_images else _SETTINGS)],
    )


def task_flag(partition: str) -> str:
    """Return the flag, after a space, that makes `download` take this partition."""
    return " --task ref2va" if partition == "ref2va" else ""


def in_time_embedder(key: str) -> bool:
    return key.startswith("time_embedder.")


def time_embedder_name(partition: str) -> str:
    """Name, within a model, the file that `download` makes of a partition's time embedder."""
    return f"time_embedder/minimax_h3_{partition}_time_embedder.safetensors"


def downloaded_time_embedders(partition: str) -> list[Path]:
    """List the official time embedders that the hub's cache holds, the latest first."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{OFFICIAL.replace('/', '--')}")
    return sorted(repository.glob(f"snapshots/*/{time_embedder_name(partition)}"), key=lambda x: -x.stat().st_mtime)


class HubWithTimeEmbedder(Hub):
    """A repository that also offers its transformer's time embedder as a file: 63 MB, cut out of a shard of 5 GB."""

    def __init__(self, repository: str, announce: Callable[[str], None], to: Path | None, task: str) -> None:
        with explaining_hub_errors(repository):
            super().__init__(repository, announce, to)
        locator = H3Locator(self, {})
        locator.partition = _partition_for(task)
        self._name = time_embedder_name(locator.partition)
        self._ranges: list[tuple[str, int, int]] = []  # of each tensor: its file, its first byte and its size
        header: dict[str, Any] = {}
        end = 0
        folders = locator.suitable_folders("transformer")
        for name in self.select(folders[0], in_time_embedder) if folders else ():
            for key, entry, start, size in self._tensors(name) if name.endswith(".safetensors") else ():
                header[key] = entry | {"data_offsets": [end, end + size]}
                self._ranges.append((name, start, size))
                end += size
        if len(header) != 4:
            raise InputError(
                f"{repository} has no folder of an unpruned {PARTITIONS[locator.partition]} transformer, "
                f"to take the time embedder from; use --model {OFFICIAL}"
            )
        text = json.dumps(header).encode()
        self._header = len(text).to_bytes(8, "little") + text
        self._files[self._name] = SimpleNamespace(size=len(self._header) + end, lfs=None)

    def _download(self, name: str, to: Path | None, *, again: bool = False) -> Path:
        if name != self._name:
            return super()._download(name, to, again=again)
        content, path = self._header + b"".join(self._read(*span) for span in self._ranges), self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as partial:
            partial.write_bytes(content)
        return path

    def _tensors(self, name: str) -> Iterator[tuple[str, dict[str, Any], int, int]]:
        """Yield the key, header entry, first byte and size of each of the time embedder's tensors in a shard."""
        length = int.from_bytes(self._read(name, 0, 8), "little")
        try:
            if length > min(_MAX_HEADER_BYTES, self.size([name])):
                raise ValueError("its header is too long")
            for key, entry in json.loads(self._read(name, 8, length)).items():
                if in_time_embedder(key):
                    start, end = entry["data_offsets"]
                    yield key, entry, 8 + length + start, end - start
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{name} is no safetensors file ({brief(error)}); check --model") from error

    def _read(self, name: str, start: int, size: int) -> bytes:
        """Download a range of a file's bytes."""
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        self.show_licence()
        url = hf_hub_url(self._repository, name, revision=self._revision.resolved)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        try:
            with http_stream_backoff(
                "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as response:
                hf_raise_for_status(response)
                if start and response.status_code != 206:
                    raise ValueError("the server does not send parts of files")
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= size:
                        return bytes(data[:size])
            raise ValueError("the answer was cut off")
        except Exception as error:  # its HTTP client's errors share no base class with ours
            raise RunError(
                f"downloading a part of {name} failed ({brief(error)}); check `hf auth login`, and try again"
            ) from error


def _partition_for(task: str) -> str:
    return "ref2va" if task == "ref2va" else "fl2va"
