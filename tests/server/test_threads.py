"""What the check of a request shares with the job that runs beside it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

from PIL import Image

from h3gen.engine.ops import linear
from h3gen.engine.ops.formats import Format
from h3gen.engine.ops.precision import plain_scheme
from h3gen.engine.runtime.graphs import NO_CAPTURE
from h3gen.pipelines.media.images import reading


def test_a_scheme_is_tested_while_no_graph_can_be_captured(cpu, monkeypatch):
    held = []
    monkeypatch.setattr(linear, "_self_test", lambda *_: held.append(NO_CAPTURE.locked()))
    linear.tested.__wrapped__(plain_scheme(Format.FP32), cpu)
    assert held == [True] and not NO_CAPTURE.locked()


def test_two_threads_read_images_at_once_and_leave_each_other_pillows_limit():
    usual = Image.MAX_IMAGE_PIXELS

    def read():
        with reading(Path("second.png")):
            second_began.set()
            first_done.wait(60)
            return Image.MAX_IMAGE_PIXELS

    first_done, second_began = Event(), Event()
    with ThreadPoolExecutor(1) as other:
        with reading(Path("first.png")):
            second = other.submit(read)
            at_once = second_began.wait(30)
        first_done.set()
    assert at_once and (second.result(), Image.MAX_IMAGE_PIXELS) == (None, usual)
