"""No request that is within the limits holds up another, or takes gigabytes."""

import io
import json
import select
import socket
import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest
import uvicorn
from PIL import Image

from h3gen.pipelines.h3 import conditioning
from h3gen.server import admission, body
from h3gen.server.service import _serving

from ..media import footage, pattern, picture
from .test_jobs import Server

HEAD = b"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n"


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path / "videos")


def png_header(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


def jpeg_header(width, height, **options):
    Image.new("RGB", (24, 40)).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue().replace(struct.pack(">HH", 40, 24), struct.pack(">HH", height, width), 1)[:-2]


def with_a_scan_for_each_channel(jpeg):
    start = jpeg.index(b"\xff\xda")
    return jpeg[:start] + bytes.fromhex("ffda 0008 01 0100 003f00") + jpeg[start + 14 :]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (png_header(15780, 15780), "over the limit of 67,108,864"),
        (jpeg_header(16320, 12240, progressive=True), "over the limit of 67,108,864"),
        (with_a_scan_for_each_channel(jpeg_header(16320, 12240)), "67,108,864 pixels for multi-scan JPEG"),
        (b"P6 6001 6000 255 ", "over the limit of 36,000,000"),
        (png_header(1, 60_000_000), "too narrow"),
    ],
    ids=["png", "progressive", "scans", "other", "sliver"],
)
def test_an_image_that_is_costly_to_decode_is_refused_from_its_header(server, content, message):
    reply = server.http.post("/v1/videos", data={"prompt": "a fox"}, files={"input_reference": content})
    assert reply.status_code == 400 and message in reply.text


@pytest.mark.parametrize(("mode", "kind"), [("L", "JPEG"), ("CMYK", "JPEG"), ("RGB", "MPO")])
def test_other_jpegs_of_one_scan_are_known_as_such(tmp_path, mode, kind):
    image = Image.new(mode, (24, 40))
    image.save(tmp_path / "a", kind, **({"save_all": True, "append_images": [image]} if kind == "MPO" else {}))
    assert admission.read_header(tmp_path / "a") == (kind, (24, 40), False, False)


def test_a_phones_largest_photo_is_within_the_limit_and_a_video_is_held_to_its_own(server, tmp_path, monkeypatch):
    (photo := tmp_path / "a.jpg").write_bytes(jpeg_header(16320, 12240))
    assert admission.still_pixels(photo) == 16320 * 12240
    monkeypatch.setattr(admission, "MAX_OTHER_PIXELS", 1000)
    files = {"input_reference": footage(tmp_path / "a.mkv", [pattern(32, 32)] * 22).read_bytes()}
    reply = server.http.post("/v1/videos", data={"prompt": "a fox", "task": "ref2va"}, files=files)
    assert reply.status_code == 400 and "over the limit of 1,000" in reply.text


@pytest.mark.parametrize("count", [50_000, 200_000])
@pytest.mark.parametrize("nested", [False, True])
def test_a_crowd_of_unknown_fields_is_refused_in_little_memory(server, count, nested):
    crowd = dict.fromkeys(map(str, range(count)), 0)
    content = json.dumps({"prompt": "a fox", **({"target": json.dumps(crowd)} if nested else crowd)})
    tracemalloc.start()
    try:
        reply, peak = server.http.post("/v1/videos", content=content), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply.status_code == 400 and ("commas" if count > 100_000 else "fields") in reply.text and peak < 2**25


@pytest.mark.parametrize("start", ["", "a", "a "])
def test_a_long_form_keeps_every_escape(server, start):
    prompt = start + "狐" * 20_000
    assert server.get(server.submit(prompt=prompt)).json()["prompt"] == prompt


def test_the_longest_prompt_may_be_all_commas(server):
    assert server.http.post("/v1/videos", json={"prompt": "," * 100_000, "seed": 1}).status_code == 200


def test_a_slow_check_of_large_media_holds_up_no_cheaper_request(server, tmp_path, monkeypatch):
    def slow(*_):
        began.set()
        assert finish.wait(60)
        return 22

    began, finish = Event(), Event()
    monkeypatch.setattr(conditioning, "count_frames", slow)
    video = footage(tmp_path / "a.mkv", [pattern(32, 32)] * 22)
    with ThreadPoolExecutor(1) as other:
        large = other.submit(server.submit, video, task="ref2va", num_frames=22)
        assert began.wait(60)
        server.submit()
        server.submit(picture(tmp_path / "a.png", 64, 32))
        assert server.http.get("/health").json()["queued"] == 2 and not large.done()
        finish.set()
        assert server.get(large.result()).json()["status"] == "queued"


@contextmanager
def connection(server):
    config = uvicorn.Config(server.http.app, http=body.ImpatientProtocol, log_config=None)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        _serving(uvicorn.Server(config), listener),
        socket.create_connection(listener.getsockname(), timeout=60) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("sent", "reply"), [(HEAD + bytes(90_000), b"HTTP/1.1 408"), (HEAD[:30], b""), (b"", b"")], ids=len
)
def test_a_stalled_request_is_closed(server, monkeypatch, sent, reply):
    monkeypatch.setattr(body, "STALL_SECONDS", 1)
    with connection(server) as client:
        client.sendall(sent)
        assert client.makefile("rb").read()[:12] == reply
    assert not list(server.jobs.folder.iterdir())


def test_an_upload_that_trickles_is_closed(server, monkeypatch):
    monkeypatch.setattr(body, "STALL_SECONDS", 1)
    with connection(server) as client:
        client.sendall(HEAD)
        for _ in range(300):
            if select.select([client], [], [], 0.1)[0]:
                break
            client.sendall(b" ")
        else:
            pytest.fail("the server is still waiting")
        assert client.recv(12) == b"HTTP/1.1 408"


def test_stopping_ends_an_upload_without_a_traceback(server, caplog):
    with connection(server) as client:
        client.sendall(HEAD.replace(b"Host", b"Expect: 100-continue\r\nHost"))
        assert client.recv(999).startswith(b"HTTP/1.1 100")
        server.jobs.close()
        assert client.recv(12) == b"HTTP/1.1 503"
    assert not [record for record in caplog.records if record.exc_info]
