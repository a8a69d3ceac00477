"""Who may use the API."""

import re
import secrets
from dataclasses import dataclass

from fastapi import Request
from starlette.exceptions import HTTPException

_OWN_NAMES = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    api_key: str | None
    loopback: bool

    async def __call__(self, request: Request) -> None:
        headers = request.headers
        if self.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self.api_key.encode()):
                advice = "send the server's API key in the header `Authorization: Bearer KEY`"
                raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        # Any page that the operator has open can post to this machine, or point its own host name at it.
        elif "origin" in headers or (self.loopback and not _OWN_NAMES.fullmatch(headers.get("host", ""))):
            raise HTTPException(403, "web pages and other host names need a key; start the server with --api-key")
