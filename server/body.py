"""The body of a request to create a video: received onto the disk within limits, then parsed into typed fields."""

import asyncio
import codecs
import json
import re
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple, TypeVar
from urllib.parse import unquote_to_bytes

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..engine.errors import InputError
from ..pipelines.request import MAX_PROMPT_CHARACTERS, MAX_SIDE, MAX_STEPS

MIB = 2**20
STALL_SECONDS = 30
LEAST_BYTES_A_SECOND = 4096  # on average, after the first STALL_SECONDS
_IN_MEMORY_BYTES = 2**16
MAX_FILES = 16
MAX_FIELDS = 64
# Parsing costs far more for each value than for each byte, so these are counted first.
MAX_JSON_MARKS = MAX_PROMPT_CHARACTERS + 1000  # commas and opening brackets, in strings too
MAX_VARIANTS = 10

T = TypeVar("T")
Nested = Annotated[T, BeforeValidator(lambda value: _from_json(value) if isinstance(value, str) else value)]
Task = Literal["t2va", "fl2va", "ref2va"]
MediaSource = str | UploadFile


class Upload(NamedTuple):
    """A request's body as it was received, not yet parsed."""

    content_type: str
    file: IO[bytes]
    size: int


@asynccontextmanager
async def received(
    request: Request, max_bytes: int, folder: Path, require_open: Callable[[], None]
) -> AsyncIterator[Upload]:
    """Receive a body into a nameless file in `folder`. `require_open` raises once the server is stopping."""
    too_large = HTTPException(413, f"the body is over the limit of {max_bytes / MIB:g} MiB; send smaller media")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    size, more = 0, True
    start = last = time.monotonic()
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder)) as file:
        while more:
            require_open()
            if time.monotonic() > STALL_SECONDS + min(last, start + size / LEAST_BYTES_A_SECOND):
                raise HTTPException(408, "the upload stalled; send the request again", {"Connection": "close"})
            message = None
            with suppress(TimeoutError):
                message = await asyncio.wait_for(request.receive(), 0.5)
            if message is None:
                continue
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, more = message.get("body", b""), message.get("more_body", False)
            if (size := size + len(chunk)) > max_bytes:
                raise too_large
            await run_in_threadpool(file.write, chunk)
            last = time.monotonic()
        file.seek(0)
        yield Upload(request.headers.get("content-type", ""), file, size)


class ImpatientProtocol(H11Protocol):
    """Closes a connection that keeps the server waiting for a request's headers, which uvicorn would allow for ever.

    It also closes one that is still sending the body of a request that was refused.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._stall = self.loop.call_later(STALL_SECONDS, self._close_if_idle)

    def on_response_complete(self) -> None:
        self._stall.cancel()
        self._stall = self.loop.call_later(STALL_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stall.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, content: object) -> object:
        if isinstance(content, dict) and len(content) > MAX_FIELDS:  # pydantic would describe each unknown one
            raise ValueError(f"it has {len(content):,} fields; leave out those that this server lacks")
        return content

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_values(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("it cannot be true or false")
        return value


class Target(_Object):
    short_edge: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    aspect_ratio: str | None = Field(default=None, max_length=64)
    duration_seconds: float | None = None


class Condition(_Object):
    uri: str
    type: Literal["image", "video", "audio"] | None = None
    role: Literal["keyframe", "reference"] | None = None
    frame_index: int | None = None


class ExtraParams(_Object):
    task: Task | None = None
    duration: float | None = None
    audio_flow_shift: float | None = None
    frame_indices: list[int] | None = Field(default=None, max_length=2)


class Body(_Object):
    """The fields of a request, under MiniMax's, SGLang's, vLLM-Omni's and OpenAI's names. Some mean the same."""

    prompt: str
    model: str | None = Field(default=None, max_length=4096)
    task: Task | None = None
    seed: int | None = None
    n: int = Field(default=1, ge=1, le=MAX_VARIANTS)
    size: str | None = Field(default=None, max_length=64)
    width: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    height: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    seconds: float | None = None
    num_frames: int | None = None
    fps: float | None = None
    num_inference_steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    flow_shift: float | None = None
    audio_flow_shift: float | None = None
    target: Nested[Target] = Target()
    conditions: Nested[list[Condition]] = Field(default=[], max_length=MAX_FILES)
    input_reference: list[MediaSource] = Field(default=[], max_length=MAX_FILES)
    extra_params: Nested[ExtraParams] = ExtraParams()

    @field_validator("input_reference", mode="before")
    @classmethod
    def _sources(cls, value: object) -> list[object]:
        items = value if isinstance(value, list) else [value]
        sources = [item.get("image_url") if isinstance(item, dict) else item for item in items]
        if not all(isinstance(source, MediaSource) for source in sources):
            raise ValueError("give an uploaded file, a data URI, or an object with image_url")
        return sources


@contextmanager
def parsed_body(upload: Upload) -> Iterator[Body]:
    """Parse an upload into its fields. The files in it are open until the block ends."""
    if not upload.content_type.lower().startswith("multipart/"):
        yield _validated(
            _parse_json_or_form(upload.file.read().removeprefix(codecs.BOM_UTF8), upload.content_type.lower())
        )
        return
    form = asyncio.run(_multipart(upload))  # on this thread, so that the server's event loop stays free
    try:
        yield _validated(_unflattened(form.multi_items()))
    finally:
        asyncio.run(form.close())


async def _multipart(upload: Upload) -> FormData:
    async def chunks() -> AsyncGenerator[bytes, None]:
        while chunk := upload.file.read(2**20):
            yield chunk

    headers = Headers({"content-type": upload.content_type})
    parser = MultiPartParser(headers, chunks(), max_files=MAX_FILES, max_fields=MAX_FIELDS, max_part_size=upload.size)
    try:
        return await parser.parse()
    except MultiPartException as error:
        raise InputError(error.message) from error


def _parse_json_or_form(text: bytes, kind: str) -> object:
    """Parse JSON or a form. JSON may come labelled as a form, since curl labels all data so and escapes none of it."""
    try:
        if "urlencoded" not in kind or text.lstrip().startswith((b"{", b"[")):
            return _from_json(text)
        fields = text.split(b"&", MAX_FIELDS) if text else []
        if len(fields) > MAX_FIELDS or not all(b"=" in field for field in fields):
            raise ValueError(f"a form has at most {MAX_FIELDS} fields, each NAME=VALUE")
        items = [(_unquoted(name), _unquoted(value)) for name, _, value in (field.partition(b"=") for field in fields)]
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the body is not JSON or a form in UTF-8 ({str(error)[:200]}); send one of those") from error
    return _unflattened(items)


def _unquoted(text: bytes) -> str:
    """Undo a form's escapes, a slice at a time, since `parse_qsl` takes 230 bytes of memory for each escape."""
    pieces = re.finditer(rb"(?s).{1,65536}[^%]{0,2}", text.replace(b"+", b" "))
    return b"".join(unquote_to_bytes(piece[0]) for piece in pieces).decode()


def _from_json(text: str | bytes) -> object:
    """Parse JSON of a limited size, and refuse a key that is given twice."""
    data = text.encode() if isinstance(text, str) else text
    if sum(map(data.count, b",[{")) > MAX_JSON_MARKS:
        raise InputError(f"the JSON has over {MAX_JSON_MARKS:,} commas and brackets; send only a request's fields")
    from_json(data)  # it refuses half a surrogate pair and deep nesting, but lets a key's last value win
    return json.loads(text, object_pairs_hook=_object)


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content: dict[str, object] = {}
    for key, value in pairs:
        if key in content:
            raise InputError(f"the JSON gives {key[:80]} twice; give it once")
        content[key] = value
    return content


def _unflattened(items: Iterable[tuple[str, MediaSource]]) -> dict[str, Any]:
    """Nest a form's fields. The OpenAI client spells an object's members `name[member]`, and a list's `name[]`."""
    content: dict[str, Any] = {}
    for key, value in items:
        parts = re.fullmatch(r"(\w+)((?:\[\w*\]){1,2})", key)
        path = [parts[1], *parts[2][1:-1].split("][")] if parts else [key]
        if path[0] == "input_reference" and path[1:2] != [""]:  # repeatable as it is
            path.insert(1, "")
        if value != "" and not _put(content, path, value):
            raise InputError(f"the form gives {key[:80]} twice; give it once")
    conditions = content.get("conditions")
    if isinstance(conditions, list) and len({frozenset(x) for x in conditions if isinstance(x, dict)}) > 1:
        raise InputError(
            "a form cannot say which condition lacks a field; give each the same fields, or send JSON text"
        )
    return content


def _put(holder: object, path: list[str], value: MediaSource) -> bool:
    """Store a value at a path, or return False if it is taken. In a list, it goes to the first object lacking it."""
    name, *rest = path
    if isinstance(holder, list) and not name:
        if not rest:
            holder.append(value)
        elif not any(_put(item, rest, value) for item in holder):
            holder.append({rest[0]: value})
        return True
    if not isinstance(holder, dict):
        return False
    if rest:
        return _put(holder.setdefault(name, {} if rest[0] else []), rest, value)
    if name in holder:
        return False
    holder[name] = value
    return True


def _validated(content: object) -> Body:
    if not isinstance(content, dict):
        raise InputError('the body must be an object, such as {"prompt": "a fox in the snow"}')
    try:
        return Body.model_validate({name: value for name, value in content.items() if value is not None})
    except ValidationError as errors:
        error = errors.errors(include_input=False)[0]
        name = ".".join(map(str, error["loc"]))[:80] or "the body"
        if error["type"] == "extra_forbidden":
            raise InputError(f"this server has no field {name}; leave it out") from errors
        raise InputError(f"{name}: {error['msg'].removeprefix('Value error, ')}") from errors
