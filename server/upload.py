"""Receiving a request's body: onto the disk, up to a limit, and no slower than a client that is still there."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

MIB = 2**20
STALL_SECONDS = 30
LEAST_BYTES_A_SECOND = 4096  # on average, after the first STALL_SECONDS
_IN_MEMORY_BYTES = 2**16


class Upload(NamedTuple):
    content_type: str
    file: IO[bytes]
    size: int


@asynccontextmanager
async def received(
    request: Request, most_bytes: int, folder: Path, require_open: Callable[[], None]
) -> AsyncIterator[Upload]:
    """The body, in a file of `folder` that has no name. `require_open` raises once the server is stopping."""
    too_large = HTTPException(413, f"the body is over the limit of {most_bytes / MIB:g} MiB; send smaller media")
    if int(request.headers.get("content-length", 0)) > most_bytes:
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
            if (size := size + len(chunk)) > most_bytes:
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
