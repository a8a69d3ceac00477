"""Nothing is replaced or deleted that the user did not name as that kind of output."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine.errors import InputError
from h3gen.engine.files import ABANDONED_SECONDS, atomic, write_json
from h3gen.pipelines import Latents
from h3gen.pipelines.h3.transformer import H3Transformer
from h3gen.pipelines.outputs.destination import Destination, output_or_default, publishing

SMALL = "--prompt", "a fox", "--size", "32x32", "--frames", 5, "--steps", 1
posix = pytest.mark.skipif(os.name == "nt", reason="needs file modes and links")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def seed_of(clip):
    return json.loads(Path(f"{clip}.json").read_text())["request"]["seed"]


def while_denoising(monkeypatch, act):
    forward = H3Transformer.__call__
    monkeypatch.setattr(H3Transformer, "__call__", lambda *given: (act(), forward(*given))[1])


@pytest.fixture
def refused(h3gen):
    def check(cause, *words):
        before = contents()
        run = h3gen(*words)
        assert (run.code, run.err.count("\n")) == (2, 1) and cause in run.err, run.err
        assert contents() == before

    return check


def test_runs_of_one_second_get_different_default_names(h3gen, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)
    with output_or_default(None) as running:
        names = [running, *h3gen(*SMALL, "--seed", "1,2").out.split(), *h3gen(*SMALL, "--seed", "1,2").out.split()]
        names += h3gen(*SMALL).out.split()
    assert len(set(names)) == 6
    assert {path.name for path in Path().iterdir()} == {name + end for name in names[1:] for end in ("", ".json")}


def test_a_folder_that_holds_an_input_is_not_replaced(h3gen, refused):
    h3gen(*SMALL, "-o", "frames/")
    refused("is an input", *SMALL, "--first-frame", "frames/h3gen-00004.png", "-o", "frames/")
    refused("is an input", "plan", *SMALL, "--reference", Path("frames/h3gen-00000.png").absolute(), "-o", "frames")


@pytest.mark.parametrize("earlier", [True, False])
def test_files_put_into_a_folder_during_the_run_are_kept_and_so_is_the_clip(h3gen, monkeypatch, earlier):
    if earlier:
        h3gen(*SMALL, "--seed", 1, "-o", "frames/")
    before = contents()
    while_denoising(monkeypatch, lambda: (Path("frames/keep").mkdir(parents=True), Path("frames/keep/notes").touch()))
    run = h3gen(*SMALL, "--seed", 2, "-o", "frames/")
    assert run.code == 1 and f"kept as {Path('frames-new').resolve()}" in run.err
    assert before.items() <= contents().items() and Path("frames/keep/notes").exists()
    assert len(list(Path("frames-new").glob("*.png"))) == 5 and seed_of("frames-new") == 2


def test_latents_replace_only_latents(h3gen, refused):
    save_file({"blocks.0.lora_A.weight": torch.ones(2, 2)}, "style.safetensors")
    Path("h3gen.json").write_text('{"steps": 2}')
    for name in "style.safetensors", "h3gen.json":
        refused("not a latents file", *SMALL, "--save-latents", name)
        with pytest.raises(InputError, match="not a latents file"):
            Latents(video=torch.ones(1)).save(name)
    Path("mktemp").touch()
    for seed in 1, 2:
        assert h3gen(*SMALL, "--seed", seed, "--save-latents", "mktemp", "-o", "a.npy").code == 0
        assert Latents.load("mktemp").request["seed"] == seed


def test_records_previews_and_results_replace_only_their_own_kind(h3gen, refused):
    h3gen(*SMALL, "--save-latents", "a.safetensors", "-o", "a.gif")
    for name in "holiday.mp4.json", "h3gen.json", "scheduler_config.json":
        Path(name).write_text('{"title": "mine"}')
    refused("not a run record", *SMALL, "-o", "holiday.mp4")
    refused("a finished clip", *SMALL, "--preview", "a.gif")
    for name in "a.gif", "a.gif.json", "a.safetensors", "h3gen.json", "scheduler_config.json":
        refused(f"would overwrite {name}", "plan", "--json", name)
    for name in ["plan.json", "plan.out"] * 2:
        assert h3gen("plan", *SMALL, "--json", name).code == 0


@posix
@pytest.mark.parametrize("clip", ["a.npy", "frames"])
def test_replaced_files_keep_their_permissions_and_protected_ones_stay(h3gen, refused, clip):
    words = *SMALL, "--save-latents", "a.safetensors", "-o", clip
    h3gen(*words, "--seed", 1)
    modes = {path: 0o750 if path.is_dir() else 0o600 for path in Path().rglob("*")}
    for path, mode in modes.items():
        path.chmod(mode)
        os.utime(path, (1, 1))
    assert h3gen(*words, "--seed", 2).code == 0 and seed_of(clip) == 2
    assert {path: path.stat().st_mode & 0o777 for path in Path().rglob("*")} == modes
    assert all(path.stat().st_mtime > 1 for path in modes)
    for path in map(Path, (clip, f"{clip}.json", "a.safetensors")):
        path.chmod(0o555)
        refused("write-protected", *words)
        path.chmod(modes[path])


@posix
def test_an_unfinished_file_is_private_and_so_is_a_private_clips_first_record(h3gen, tmp_path):
    Path("a.npy").touch(0o600)
    assert h3gen(*SMALL, "-o", "a.npy").code == 0 and Path("a.npy.json").stat().st_mode & 0o777 == 0o600
    with atomic(tmp_path / "a") as partial:
        partial.touch()
        assert partial.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("clip", ["a.npy", "frames"])
def test_without_room_for_the_record_the_earlier_pair_stays(h3gen, monkeypatch, clip):
    def full(*_):
        raise OSError(28, "No space left on device")

    h3gen(*SMALL, "--seed", 1, "-o", clip)
    before = contents()
    monkeypatch.setattr(Path, "write_text", full)
    run = h3gen(*SMALL, "--seed", 2, "-o", clip)
    assert run.code == 1 and "No space left" in run.err and before.items() <= contents().items()


@pytest.mark.parametrize("clip", ["a.npy", "frames"])
def test_an_interruption_after_any_rename_leaves_a_clip_with_its_own_record(h3gen, monkeypatch, clip):
    def pair():
        return seed_of(clip), [data for path, data in sorted(contents().items()) if path.parts[0] == clip]

    pairs = [(h3gen(*SMALL, "--seed", seed, "-o", clip), pair())[1] for seed in (2, 1)]
    replace, renames, seen = os.replace, [], set()

    def interrupting(old, new):
        replace(old, new)
        if {clip, f"{clip}.json"} & {Path(old).name, Path(new).name}:
            renames.append(new)
            assert not Path(f"{clip}.json").exists() or pair() in pairs  # as a kill would leave them
            if len(renames) == last:
                raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupting)
    for last in 1, 2, 3:  # noqa: B007
        renames.clear()
        assert h3gen(*SMALL, "--seed", 2, "-o", clip).code == 130 and pair() in pairs
        seen.add(seed_of(clip))
    assert seen == {1, 2}


def test_two_runs_that_end_together_under_one_name_leave_one_pair(h3gen, monkeypatch):
    def publish(seed):
        with publishing(Destination.named("a.npy"), lambda: {"request": {"seed": seed}, "stages": {}}) as clip:
            clip.write_text(str(seed))

    def overtaken(old, new):
        replace(old, new)
        if Path(new).name == "a.npy" and not second.ident:
            second.start()
            second.join(0.2)

    second, replace = threading.Thread(target=publish, args=[2]), os.replace
    monkeypatch.setattr(os, "replace", overtaken)
    publish(1)
    second.join()
    assert int(Path("a.npy").read_text()) == seed_of("a.npy") == 2


@posix
def test_a_clip_written_through_a_link_gets_both_records(h3gen):
    h3gen(*SMALL, "--seed", 1, "-o", "take.npy")
    Path("latest.npy").symlink_to("take.npy")
    h3gen(*SMALL, "--seed", 2, "-o", "latest.npy")
    assert Path("latest.npy").is_symlink() and seed_of("latest.npy") == seed_of("take.npy") == 2


def test_a_clip_that_a_player_holds_open_costs_neither_clip(h3gen, monkeypatch):
    def held(old, new):
        if "a.mp4" in (Path(old).name, Path(new).name):
            raise PermissionError(13, "Access is denied")
        replace(old, new)

    h3gen(*SMALL, "--seed", 1, "-o", "a.mp4")
    h3gen(*SMALL, "--seed", 2, "-o", "fresh.mp4")
    before, replace = contents(), os.replace
    monkeypatch.setattr(os, "replace", held)
    run = h3gen(*SMALL, "--seed", 2, "-o", "a.mp4")
    assert run.code == 1 and "have it open" in run.err and "a-new.mp4" in run.err and "space" not in run.err
    assert before.items() <= contents().items()
    assert Path("a-new.mp4").read_bytes() == Path("fresh.mp4").read_bytes() and seed_of("a-new.mp4") == 2


def test_a_later_write_clears_what_a_killed_process_left_and_nothing_else(tmp_path):
    def after_a_write():
        write_json(tmp_path / "a.json", {})
        return set(tmp_path.glob(".h3gen-*"))

    script = "import sys, pathlib, h3gen.engine.files as files\nwith files.atomic(pathlib.Path(sys.argv[1])) as x:"
    command = [sys.executable, "-c", script + " x.touch(); print(flush=True); input()", tmp_path / "big"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (running,) = after_a_write()
        writer.kill()
    elsewhere = shutil.copytree(running, tmp_path / ".h3gen-1.partial", ignore=lambda _, names: names)
    (unowned := tmp_path / ".h3gen-2.partial").touch()
    assert after_a_write() == {elsewhere, unowned}
    for path in elsewhere, unowned:
        os.utime(path, (1, time.time() - ABANDONED_SECONDS - 1))
    assert not after_a_write()
