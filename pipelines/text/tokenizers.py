"""Prompt to token ids, with no chat template and no padding. Each library is imported only when a prompt needs it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ...engine.errors import InputError, brief
from ...engine.files import fingerprint
from ...engine.weights.checkpoint import Checkpoint

JSON_TENSOR, PIECES_TENSOR = "tokenizer_json", "spiece_model"  # where a single file of Gemma keeps its tokenizer


class Tokenizer:
    """What every tokenizer offers. A failure in its library becomes an `InputError` that names its file."""

    identity: str  # changes when the tokenizer does, for cache keys
    _location: str  # its file or folder, for messages

    def __call__(self, prompt: str, *, special_tokens: bool = False) -> list[int]:
        """The prompt's token ids. With `special_tokens`, the tokenizer adds its own at the ends, such as BOS."""
        with self._library_errors():
            return self._encode(prompt, special_tokens)

    @property
    def bos(self) -> int | None:
        """The id that begins a text, if the tokenizer names one."""
        with self._library_errors():
            return self._bos()

    def token(self, name: str) -> int:
        """The id of one special token."""
        if len(ids := self(name)) != 1:
            raise InputError(f"the tokenizer in {self._location} has no token {name}; give H3's own with --tokenizer")
        return ids[0]

    def _encode(self, prompt: str, special_tokens: bool) -> list[int]:
        raise NotImplementedError

    def _bos(self) -> int | None:
        return None

    @contextmanager
    def _library_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise InputError(f"the tokenizer in {self._location} failed ({brief(error)}); download it again") from error


class _TransformersTokenizer(Tokenizer):
    def _encode(self, prompt: str, special_tokens: bool) -> list[int]:
        return self._loaded(prompt, add_special_tokens=special_tokens)["input_ids"]

    def _bos(self) -> int | None:
        return self._loaded.bos_token_id

    @cached_property
    def _loaded(self) -> Any:
        raise NotImplementedError


class FolderTokenizer(_TransformersTokenizer):
    """The tokenizer in one of transformers' folders, of the class that the folder declares."""

    def __init__(self, path: Path) -> None:
        self._folder = path.parent if path.is_file() else path
        # Given a config alone, transformers builds a tokenizer that knows no words, and says nothing.
        if not any(any(self._folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model")):
            raise InputError(f"{path} holds no vocabulary; give the model's whole tokenizer folder with --tokenizer")
        self._location = str(self._folder)
        self.identity = fingerprint(sorted(file for file in self._folder.iterdir() if file.is_file()))

    def declares(self, name: str) -> bool:
        """Whether the folder lists this special token. Nothing is loaded."""
        lists = (self._folder / file for file in ("tokenizer_config.json", "added_tokens.json", "tokenizer.json"))
        return any(f'"{name}"'.encode() in file.read_bytes() for file in lists if file.is_file())

    @cached_property
    def _loaded(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder, local_files_only=True, trust_remote_code=False)


class GgufTokenizer(_TransformersTokenizer):
    """Gemma's tokenizer, built from the vocabulary in a GGUF file's header."""

    def __init__(self, file: Path) -> None:
        self._location, self.identity = str(file), fingerprint([file])

    @cached_property
    def _loaded(self) -> Any:
        from gguf import GGUFReader, TokenType
        from transformers import AddedToken, GemmaTokenizer
        from transformers.tokenization_utils_base import generate_merges

        fields = GGUFReader(self._location).fields
        tokens, token_types = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type"))
        vocabulary = {token: n for n, token in enumerate(tokens)}
        if listed := fields.get("tokenizer.ggml.merges"):
            merges = [tuple(merge.split(" ")) for merge in listed.contents()]
        else:
            merges = generate_merges(vocabulary)
        tokenizer = GemmaTokenizer(vocabulary, merges, add_bos_token=True)
        whole = (
            token
            for token, token_type in zip(tokens, token_types, strict=True)
            if token_type in (TokenType.CONTROL, TokenType.USER_DEFINED)
        )
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in whole])
        return tokenizer


class _TensorTokenizer(Tokenizer):
    """A tokenizer whose own file is stored as a tensor of bytes, among Gemma's weights."""

    def __init__(self, file: Checkpoint, key: str) -> None:
        self._location, self.identity, self.file, self.key = file.name, file.identity, file, key

    def _bytes(self) -> bytes:
        return self.file.read(self.key, torch.device("cpu")).numpy().tobytes()


class _JsonTokenizer(_TensorTokenizer):
    def _encode(self, prompt: str, special_tokens: bool) -> list[int]:
        return self._loaded.encode(prompt, add_special_tokens=special_tokens).ids

    @cached_property
    def _loaded(self) -> Any:
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_buffer(self._bytes())
        tokenizer.no_padding()  # both are saved with a tokenizer that has been used
        tokenizer.no_truncation()
        return tokenizer


class _SentencePieceTokenizer(_TensorTokenizer):
    def _encode(self, prompt: str, special_tokens: bool) -> list[int]:
        return self._loaded.encode(prompt, add_bos=special_tokens)

    @cached_property
    def _loaded(self) -> Any:
        from sentencepiece import SentencePieceProcessor

        return SentencePieceProcessor(model_proto=self._bytes())


def tensor_tokenizer(file: Checkpoint) -> Tokenizer | None:
    """The tokenizer that a file of weights carries as a tensor of bytes, if it has one."""
    classes = {JSON_TENSOR: _JsonTokenizer, PIECES_TENSOR: _SentencePieceTokenizer}
    return next((tokenizer(file, key) for key, tokenizer in classes.items() if key in file.shapes), None)


class ByteTokenizer(Tokenizer):
    """The tokenizer of synthetic models, which have no vocabulary: a token for each byte."""

    identity = _location = "bytes"

    def token(self, name: str) -> int:
        return zlib.crc32(name.encode()) % 256

    def _encode(self, prompt: str, special_tokens: bool) -> list[int]:
        return list(prompt.encode())
