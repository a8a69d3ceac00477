"""Prompt to token ids, with nothing added: no chat template, no markers at the ends, no padding."""

import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from ..engine.errors import InputError, brief
from ..engine.files import fingerprint


class Tokenizer(Protocol):
    identity: str

    def __call__(self, prompt: str) -> list[int]: ...

    def token(self, name: str) -> int:
        """The id of one special token."""


class FolderTokenizer:
    """The class that the folder declares. transformers is imported only when a prompt is not in the cache."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent if path.is_file() else path
        # Given a config alone, transformers builds a tokenizer that knows no words, and says nothing.
        if not any(any(self._folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model")):
            raise InputError(f"{path} holds no vocabulary; give the model's whole tokenizer folder with --tokenizer")
        self.identity = fingerprint(sorted(file for file in self._folder.iterdir() if file.is_file()))

    def __call__(self, prompt: str) -> list[int]:
        try:
            return self._loaded(prompt, add_special_tokens=False)["input_ids"]
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise InputError(f"the tokenizer in {self._folder} failed ({brief(error)}); download it again") from error

    def token(self, name: str) -> int:
        if len(ids := self(name)) != 1:
            raise InputError(f"the tokenizer in {self._folder} has no token {name}; give H3's own with --tokenizer")
        return ids[0]

    def declares(self, name: str) -> bool:
        """Whether the folder lists this special token. Nothing is loaded."""
        lists = (self._folder / file for file in ("tokenizer_config.json", "added_tokens.json", "tokenizer.json"))
        return any(f'"{name}"'.encode() in file.read_bytes() for file in lists if file.is_file())

    @cached_property
    def _loaded(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder, local_files_only=True, trust_remote_code=False)


class ByteTokenizer:
    """For random weights, which have no vocabulary: a token for each byte."""

    identity = "bytes"

    def __call__(self, prompt: str) -> list[int]:
        return list(prompt.encode())

    def token(self, name: str) -> int:
        return zlib.crc32(name.encode()) % 256
