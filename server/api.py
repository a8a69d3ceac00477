"""The routes, and each refusal as OpenAI's error object."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..engine.errors import InputError, explained
from .access import Access
from .admission import Admission
from .body import read_body
from .jobs import Job, Jobs

MAX_PAGE = 100


def make_app(jobs: Jobs, admission: Admission, access: Access, most_body_bytes: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    videos = APIRouter(prefix="/v1/videos", dependencies=[Depends(access)])

    async def submit(request: Request) -> Job:
        jobs.require_room()  # before the upload, and again after it
        body = await read_body(request, most_body_bytes)
        return await run_in_threadpool(jobs.add, partial(admission, body))

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", **jobs.counts()}

    @videos.post("")
    async def create(request: Request) -> dict[str, Any]:
        return (await submit(request)).video

    @videos.post("/sync")
    async def create_and_wait(request: Request) -> FileResponse:
        job = await submit(request)
        await asyncio.wrap_future(job.ended)
        if jobs.get(job.folder.name).video["error"]:
            raise HTTPException(500, job.video["error"]["message"], {"X-Video-Id": job.folder.name})
        return _served(job, job.clip(0))

    @videos.get("")
    async def page(
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = MAX_PAGE,
        order: Literal["asc", "desc"] = "desc",
    ) -> dict[str, Any]:
        rest = jobs.videos() if order == "asc" else jobs.videos()[::-1]
        if after:  # which may have been deleted since
            rest = [video for video in rest if (video["id"] > after if order == "asc" else video["id"] < after)]
        data = rest[:limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(rest) > limit}

    @videos.get("/{video_id}")
    async def retrieve(video_id: str) -> dict[str, Any]:
        return jobs.get(video_id).video

    @videos.get("/{video_id}/content")
    async def content(video_id: str, variant: str = "video") -> FileResponse:
        job = jobs.get(video_id)
        return _served(job, _finished_clip(job, variant))

    @videos.get("/{video_id}/record")
    async def record(video_id: str, variant: str = "video") -> FileResponse:
        job = jobs.get(video_id)
        return _served(job, _finished_clip(job, variant).with_suffix(".mp4.json"))

    @videos.delete("/{video_id}")
    def delete(video_id: str) -> dict[str, Any]:
        jobs.delete(video_id)
        return {"id": video_id, "object": "video.deleted", "deleted": True}

    app.include_router(videos)
    for kind in (HTTPException, RequestValidationError, InputError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def _finished_clip(job: Job, variant: str) -> Path:
    video = job.video
    variants = {"video": 0, **{str(n): n for n in range(video["n"])}}
    if variant not in variants:
        raise InputError(f"this video has no variant {variant[:40]!r}; use {', '.join(variants)}")
    if video["error"]:
        raise HTTPException(409, f"this video failed: {video['error']['message']}")
    if video["status"] != "completed":
        raise HTTPException(409, f"this video is {video['status']}; poll it until it is completed")
    return job.clip(variants[variant])


def _served(job: Job, file: Path) -> FileResponse:
    if not file.is_file():
        raise HTTPException(404, f"{file.name} has been removed from the server's folder; submit the job again")
    kind = "video/mp4" if file.suffix == ".mp4" else "application/json"
    return FileResponse(file, media_type=kind, headers={"X-Video-Id": job.folder.name})


async def _refuse(_: Request, error: Exception) -> JSONResponse:
    status, message, headers = 400 if isinstance(error, InputError | ClientDisconnect) else 500, explained(error), None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        status, message = 400, "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status, headers)
