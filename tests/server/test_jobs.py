"""The queue and its folders, with the takes run on this thread."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from h3gen.engine.errors import RunError
from h3gen.pipelines import Latents, Request, load
from h3gen.pipelines.pipeline import runner_of
from h3gen.pipelines.runner import Runner
from h3gen.pipelines.takes import run_takes
from h3gen.server.admission import Admission
from h3gen.server.api import Access, Health, make_app
from h3gen.server.jobs import MAX_STARTS, Jobs

from ..media import picture

DEFAULTS = Request(prompt="any", size="64x32", frames=5, steps=1)


class Server:
    def __init__(self, folder, model="synthetic:tiny", defaults=DEFAULTS, log=print, **loading):
        def open_model():
            return runner_of(load(model, device="cpu", **loading))

        folder.mkdir(exist_ok=True)
        self.runner = open_model()
        self.jobs = Jobs(folder, 9, log, self.runner.options.as_flags())
        self.health = Health(self.jobs)
        admission = Admission(open_model, defaults, None)
        self.http = TestClient(make_app(self.jobs, admission, Access(None, loopback=False), 2**26, self.health))

    def submit(self, image=None, **fields):
        files = image and {"input_reference": image.read_bytes()}
        reply = self.http.post("/v1/videos", data={"prompt": "a fox"} | fields, files=files)
        assert reply.status_code == 200, reply.text
        return reply.json()["id"]

    def run(self, takes):
        with closing(self.jobs.takes()) as queue:
            run_takes(self.runner, self.health.watching(self.runner.model, islice(queue, takes)))

    def get(self, *path):
        return self.http.get("/".join(["/v1/videos", *path]))

    def delete(self, video_id):
        assert self.http.delete(f"/v1/videos/{video_id}").status_code == 200


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "videos"


def files_in(*folders):
    return {file for folder in folders for file in Path(folder).rglob("*") if file.is_file()}


def cached():
    return files_in(*(Path(os.environ["H3GEN_CACHE"], name) for name in ("text", "tables")))


def test_a_restart_runs_what_is_left_as_it_was_admitted(folder, tmp_path):
    first, image = Server(folder), picture(tmp_path / "a.png", 64, 32)
    fields = {"seed": 5, "flow_shift": 3, "extra_params": '{"frame_indices": [-1]}'}
    halfway, queued = first.submit(n=3), first.submit(image, **fields)
    first.run(2)
    made = (folder / halfway / "clip-0.mp4").stat()

    moved = folder.rename(tmp_path / "moved")
    second = Server(moved, defaults=replace(DEFAULTS, steps=3, size="32x32"))
    assert [video["status"] for video in second.get().json()["data"]] == ["queued"] * 2
    second.run(2)
    assert [video["status"] for video in second.get().json()["data"]] == ["completed"] * 2
    assert (moved / halfway / "clip-0.mp4").stat().st_mtime_ns == made.st_mtime_ns
    seeds = [second.get(halfway, f"record?variant={n}").json()["request"]["seed"] for n in range(3)]
    assert seeds == [second.get(halfway).json()["seed"] + n for n in range(3)]

    unbroken = Server(folder)
    expected = unbroken.submit(image, **fields)
    unbroken.run(1)
    asked = second.get(queued, "record").json()["request"]
    assert asked == unbroken.get(expected, "record").json()["request"] and asked["last_frame"] == "input-1"
    assert second.get(queued, "content").content == unbroken.get(expected, "content").content


def test_a_start_with_another_model_loses_no_job(folder):
    video_id = Server(folder).submit()
    other = Server(folder, "demo")
    assert "synthetic:tiny" in other.get(video_id).json()["error"]["message"] and not other.jobs.counts()["queued"]
    again = Server(folder, precision="bf16")
    again.run(1)
    video = again.get(video_id).json()
    assert video["status"] == "completed" and "another --precision" in video["warnings"][-1]


@pytest.mark.parametrize(("orderly", "status"), [(True, "queued"), (False, "failed")])
def test_a_job_that_keeps_killing_the_server_is_given_up(folder, orderly, status):
    server = Server(folder)
    fatal, next_in_line = server.submit(), server.submit()
    for _ in range(MAX_STARTS):
        jobs = Jobs(folder, 9, print, server.runner.options.as_flags())
        assert next(jobs.takes()).take.output.parent.name == fatal
        if orderly:
            jobs.close()
    jobs = Jobs(folder, 9, print, server.runner.options.as_flags())
    assert [jobs.get(x).video["status"] for x in (fatal, next_in_line)] == [status, "queued"]


def test_a_job_that_release_0_1_0_lost_still_gives_its_finished_clips(folder):
    server = Server(folder)
    video_id = server.submit(n=2)
    server.run(1)
    (folder / video_id / "request.json").unlink()
    lost = json.loads((folder / video_id / "job.json").read_text())
    lost |= {"status": "failed", "error": {"code": "server_stopped", "message": "the server stopped"}}
    (folder / video_id / "job.json").write_text(json.dumps(lost))
    server = Server(folder)
    assert server.get(video_id).json() == lost
    assert [server.get(video_id, f"content?variant={n}").status_code for n in range(2)] == [200, 409]


@pytest.mark.parametrize(("name", "text"), [("job.json", "{}"), ("job.json", "\0"), ("request.json", '{"request": 1}')])
def test_a_damaged_job_is_left_out_and_kept(folder, name, text):
    server, notes = Server(folder), []
    damaged, whole = server.submit(), server.submit()
    (folder / damaged / name).write_text(text)
    assert [video["id"] for video in Jobs(folder, 9, notes.append, server.runner.options.as_flags()).videos()] == [
        whole
    ]
    assert len(notes) == 1 and "damaged" in notes[0] and (folder / damaged).exists()


@pytest.mark.parametrize("restart", [False, True])
def test_delete_removes_a_jobs_entries_from_the_caches_and_no_others(folder, restart):
    server = Server(folder)
    kept = server.submit(prompt="an owl")
    server.run(1)
    before = cached()
    video_id = server.submit(num_inference_steps=3)
    server.run(1)
    assert {file.parent.name for file in cached() - before} == {"text", "tables"}
    server = Server(folder) if restart else server
    server.delete(video_id)
    assert cached() == before
    server.delete(kept)
    assert not cached() and not files_in(folder)


def test_a_job_that_is_deleted_while_it_runs_leaves_nothing_even_if_the_log_fails(folder, monkeypatch):
    def broken_log(_):
        raise BrokenPipeError

    def decode(*words, decode=Runner.decode):
        server.delete(running)
        return decode(*words)

    server = Server(folder, log=broken_log)
    finished, running = server.submit(prompt="an owl"), server.submit()
    server.run(1)
    assert server.get(finished).json()["status"] == "completed"
    server.delete(finished)
    monkeypatch.setattr(Runner, "decode", decode)
    server.run(1)
    assert not cached() and not list(folder.iterdir())


def test_latents_rescued_from_a_full_disk_are_private_and_go_with_their_job(folder, tmp_path, monkeypatch):
    def full(*_):
        raise RunError(f"writing {folder}/clip-0.mp4 failed (No space left on device)")

    def save(latents, path, save=Latents.save):
        return full() if Path(path).is_relative_to(folder) else save(latents, path)

    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(Runner, "decode", full)
    monkeypatch.setattr(Latents, "save", save)
    log = []
    server = Server(folder, log=log.append)
    ids = [server.submit() for _ in range(3)]
    server.run(3)
    assert server.get(ids[0]).json()["error"]["message"] == "writing clip-0.mp4 failed (No space left on device)"
    assert f"h3gen decode {temporary}" in log[0] and server.http.get("/health").json()["status"] == "degraded"
    assert sys.platform == "win32" or {file.stat().st_mode & 0o777 for file in files_in(temporary)} == {0o600}
    for left, video_id in zip((2, 1, 0), ids, strict=True):
        Server(folder).delete(video_id)
        assert len(files_in(temporary)) == left


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
def test_only_the_operator_can_read_a_job(folder, tmp_path):
    own = folder / Server(folder).submit(picture(tmp_path / "a.png", 64, 32))
    assert own.stat().st_mode & 0o777 == 0o700 and {file.stat().st_mode & 0o777 for file in files_in(own)} == {0o600}


def test_health_reports_a_changed_model_and_a_lost_folder(folder, tiny_model, tmp_path):
    def health():
        reply = server.http.get("/health")
        assert str(tmp_path) not in reply.text and (reply.status_code == 200) == (reply.json()["status"] == "ok")
        return reply.json().get("error")

    model = shutil.copytree(tiny_model, tmp_path / "model")
    server = Server(folder, model)
    video_id = server.submit()
    server.run(1)
    assert health() is None and str(tmp_path) not in server.get(video_id, "record").text + server.get().text
    os.utime(model / "text_encoder/model.safetensors", (1, 1))
    assert "restart the server" in health()
    video_id = server.submit(prompt="an owl")
    server.run(1)
    assert server.get(video_id).json()["error"]["message"].startswith("reading model.safetensors failed")
    shutil.rmtree(folder)
    reply = server.http.post("/v1/videos", json={"prompt": "a fox"})
    assert "--folder" in health() and (reply.status_code, reply.json()["error"]["message"]) == (503, health())
