"""What users stored with a release opens whole in every later one. Each archive here holds what one release wrote."""

import hashlib
import json
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks.server_load import connect, serving, wait
from h3gen.engine.numerics import relative_error
from h3gen.pipelines import Latents, load
from h3gen.server.api import Access, make_app
from h3gen.server.jobs import Jobs

from .make import SOUND_STRIDE
from .models import save_models

RELEASES = sorted(Path(__file__).parent.glob("*.zip"))
KEYED_BY_WHAT_RAN = "calls", "linears"


def each(pattern):
    found = [(x, Path(name)) for x in RELEASES for name in zipfile.ZipFile(x).namelist() if Path(name).match(pattern)]
    assert found
    return pytest.mark.parametrize(("release", "file"), found, ids=[f"{x.stem}-{file.name}" for x, file in found])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    save_models(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.fixture(autouse=True)
def unpacked(h3gen, models, release, unrounded):
    shutil.copytree(models, ".", dirs_exist_ok=True)
    shutil.unpack_archive(release)


def read(file):
    return json.loads(Path(file).read_text())


def stored_command(h3gen, file, *more):
    run = h3gen(*shlex.split(file.read_text()), *more)
    assert run.code == 0, run.err
    return run


def paths(record, above=()):
    for key, value in record.items():
        yield (*above, key)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict) and key not in KEYED_BY_WHAT_RAN:
                yield from paths(item, (*above, key))


def repeated(h3gen, source, latents):
    """Run `--from`, check that it gives these latents, and return its record."""
    run = h3gen("--from", source, "--save-latents", "again.safetensors", "-o", "again.npy")
    assert run.code == 0, run.err
    now, then = Latents.load("again.safetensors"), Latents.load(latents)
    assert (now.family, now.version) == (then.family, then.version)
    assert relative_error(now.video, then.video) < 1e-4 and relative_error(now.audio, then.audio) < 1e-4
    return read("again.npy.json")


@each("kept/*.npz")
def test_latents_decode_to_the_same_clip(file):
    clip, then = load(file.stem, device="cpu").decode(file.with_suffix(".latents")), np.load(file)
    assert np.abs(np.asarray(clip.frames, int) - then["frames"]).max() <= 1
    assert relative_error(torch.as_tensor(clip.sound[:, ::SOUND_STRIDE]), torch.from_numpy(then["sound"])) < 1e-3
    assert clip.record["latents_request"] == read(file.with_suffix(".json"))["request"]


@each("kept/*.json")
def test_a_record_repeats_its_run_and_loses_no_key(h3gen, file):
    """Many of these runs read a converted file, or another run's latents."""
    record = read(file)
    again = repeated(h3gen, file, file.with_suffix(".latents"))
    assert set(paths(record)) <= set(paths(again)) and record["request"].items() <= again["request"].items()


@each("kept/h3.json")
def test_a_records_request_is_still_a_command_and_new_steps_derive_its_dense_steps_again(h3gen, file):
    request = read(file)["request"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in request.items()]
    for words, dense_steps in (flags, 1), (["--from", file], 2), (["--from", file, "--dense-steps", 3], 3):
        assert h3gen("plan", *words, "--steps", 10, "--json", "plan.json").code == 0
        assert read("plan.json")["request"]["dense_steps"] == dense_steps


@each("keyframes/*.latents")
def test_keyframes_of_another_shape_are_fitted_as_they_were(h3gen, file):
    """0.1.0 stretched the first of the two, and cropped the last."""
    repeated(h3gen, file, file)


@each("comfyui/*-audio.latent")
def test_latents_that_were_converted_for_comfyui_come_back(file):
    model = file.stem.removesuffix("-audio")
    back, made = Latents.load(file.with_stem(model)), Latents.load(f"kept/{model}.latents")
    assert torch.equal(back.video, made.video) and torch.equal(back.audio, made.audio) and back.request == made.request


@each("embedded/made.latents")
@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".gif", ""])
def test_a_clip_repeats_from_the_settings_inside_it(h3gen, file, suffix):
    again = repeated(h3gen, file.with_name(f"clip{suffix}"), file)
    assert again["inputs"] == Latents.load(file).origin["inputs"] != {} and len(np.load("again.npy")) == 1


@each("inputs/h3gen.json")
def test_a_models_own_defaults_hold(h3gen, file):
    shutil.copy(file, "h3")
    run = h3gen("plan", "--model", "h3", "--prompt", "a red dog", "--device", "cpu", "--json", "plan.json")
    assert run.code == 0, run.err
    plan, defaults = read("plan.json"), read(file)
    assert all(plan["request"][key] == defaults[key] for key in ("size", "frames", "steps"))
    assert defaults["notice"] in plan["warnings"] and any("dog" in warning for warning in plan["warnings"])


@each("batch/command.txt")
def test_a_batch_finds_its_clips_and_remakes_only_those_whose_source_has_changed(h3gen, file):
    before = {path: path.read_bytes() for path in file.parent.iterdir()}
    run = stored_command(h3gen, file)
    assert sorted(map(Path, run.out.split())) == sorted(file.parent.glob("*.mp4")) and "note" not in run.err, run.err
    assert "0 made, 5 skipped" in run.err and {path: path.read_bytes() for path in file.parent.iterdir()} == before
    shutil.copy("kept/inputs/tall.png", "kept/inputs/wide.png")
    assert "3 made, 2 skipped" in stored_command(h3gen, file).err


@each("rewriting/clip.json")
def test_a_rewritten_clip_repeats_and_its_adapter_still_changes_the_words(h3gen, file):
    record = read(file)
    assert repeated(h3gen, file, file.with_suffix(".latents"))["request"]["prompt"] == record["request"]["prompt"]
    words = "--from", file, "--prompt", record["rewritten_from"], "--rewriter", record["rewriter"]["model"]
    for name, more in ("plain.npy", ()), ("styled.npy", ("--rewriter-adapter", record["rewriter"]["adapter"])):
        run = h3gen(*words, *more, "-o", name, "--save-latents", "again.safetensors")
        assert run.code == 0, run.err
    plain, styled = read("plain.npy.json"), read("styled.npy.json")
    assert plain["request"]["prompt"] != styled["request"]["prompt"] and set(paths(record)) <= set(paths(styled))


@each("rewriting/finetune.txt")
def test_a_finished_adapter_is_not_trained_again(h3gen, file):
    assert "nothing is trained" in stored_command(h3gen, file, "--json=summary.json").err
    assert read("summary.json") == read(file.with_name("style") / "training.json")["summary"]


@each("rewriting/finetune.txt")
def test_a_killed_finetune_resumes_to_the_same_adapter(h3gen, file):
    killed, whole = file.with_name("killed"), file.with_name("style")
    stored_command(h3gen, file, "--output", killed, "--json=summary.json")
    summary = read("summary.json")
    assert summary["resumed_from_step"] == 2 and summary.keys() >= read(whole / "training.json")["summary"].keys()
    now, then = (load_file(folder / "adapter_model.safetensors") for folder in (killed, whole))
    assert now.keys() == then.keys() and all(relative_error(now[key], then[key]) < 1e-3 for key in then)


@each("reports/*.txt")
def test_a_report_loses_no_key(h3gen, file):
    then = read(report := file.with_suffix(".json"))
    report.unlink()
    stored_command(h3gen, file)
    assert set(paths(then)) <= set(paths(read(report)))


@each("videos/*/job.json")
def test_the_server_still_has_its_jobs(file):
    app = make_app(Jobs(file.parents[1], 1, print), None, Access(None, loopback=False), 0)
    http, job = TestClient(app), read(file)
    assert job["status"] == "completed" and http.get("/v1/videos").json()["data"] == [job]
    assert http.get(f"/v1/videos/{job['id']}/content").content == file.with_name("clip-0.mp4").read_bytes()
    shown = {key: x for key, x in read(file.with_name("clip-0.mp4.json")).items() if key not in ("folder", "weights")}
    assert http.get(f"/v1/videos/{job['id']}/record").json() == shown


@each("queue/*/job.json")
@pytest.mark.filterwarnings("ignore:The Sora API")
def test_the_server_runs_a_job_that_was_waiting(file, monkeypatch):
    monkeypatch.delenv("H3GEN_API_KEY", raising=False)
    job, asked = read(file), read(file.with_name("request.json"))["request"]
    with serving("--device=cpu", "--folder", file.parents[1]) as server, connect(server.url) as client:
        done = wait(client, job["id"])
    assert (done.status, done.warnings) == ("completed", job["warnings"]), done
    upload = hashlib.sha256(file.with_name(asked["first_frame"]).read_bytes()).hexdigest()
    for variant in range(job["n"]):
        record = read(file.with_name(f"clip-{variant}.mp4.json"))
        assert (record["request"]["prompt"], record["request"]["seed"]) == (asked["prompt"], job["seed"] + variant)
        assert list(record["inputs"]["first_frame"].values()) == [upload]


def assert_newer_is_refused(h3gen, file, key, *words):
    with safe_open(file, "pt") as stored:
        save_file(load_file(file), "newer.safetensors", stored.metadata() | {key: "2"})
    run = h3gen(*words, "newer.safetensors", "--model", file.stem.partition("-")[0])
    assert (run.code, run.err.count("\n")) == (2, 1) and "upgrade h3gen" in run.err, run.err


@each("kept/*.npz")
def test_latents_of_a_newer_format_are_refused(h3gen, file):
    assert_newer_is_refused(h3gen, file.with_suffix(".latents"), "format", "decode")


@each("kept/*.safetensors")
def test_a_converted_file_of_a_newer_format_is_refused(h3gen, file):
    flag = "--transformer" if "transformer" in file.name else "--text-encoder"
    assert_newer_is_refused(h3gen, file, "h3gen_format", "--prompt", "a red fox", flag)
