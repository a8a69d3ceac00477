import base64
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import pytest

from benchmarks.server_load import connect, serving

from ..media import picture

KEY = "a-key"


def data_uri(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


@contextmanager
def started(folder, *words, key=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("H3GEN_CACHE", str(folder.with_name("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("H3GEN_API_KEY", raising=False)
        with serving("--folder", folder, *words, *(["--api-key", key] if key else [])) as server:
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            with httpx2.Client(base_url=server.url, headers=headers, trust_env=False, timeout=300) as http:
                yield SimpleNamespace(**vars(server), folder=folder, http=http, client=connect(server.url, key or "no"))


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "media"
    folder.mkdir()
    picture(folder / "a fox.png", 64, 96)
    picture(folder.with_name("outside.png"), 64, 96)
    return folder


@pytest.fixture(scope="package")
def server(tiny_model, media):
    words = "--media-folder", media, "--max-queue", 2, "--max-body", 1, "--frames", 5, "--size", "64x32", "--steps", 1
    with started(media.with_name("videos"), "--model", tiny_model, *words, key=KEY) as running:
        yield running
