"""Compiling ahead: what the dry run finds, and when its process starts and ends."""

import json
import logging
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

from h3gen.engine import precompile
from h3gen.engine.precompile import Precompiler, note_miss

from .conftest import HAS_GPU

# Stands in for the dry run: it tells whether it could see a GPU, names a temporary file, and then never ends.
STUCK = """
import os, pickle, sys, tempfile, time
job = pickle.load(sys.stdin.buffer)
with open(job["fifo"], "w") as file:
    file.write(os.environ["CUDA_VISIBLE_DEVICES"] + " " + tempfile.mkstemp()[1])
time.sleep(600)
"""


def script(folder, *words):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(folder / "triton"), "TMPDIR": str(folder)}
    command = [sys.executable, Path(__file__).with_name("precompiled_clip.py"), *words]
    run = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout.splitlines()[-1])


def test_after_the_dry_run_a_clip_compiles_nothing(tmp_path):
    seen = script(tmp_path, "clip", *(("sparse", "fast") if HAS_GPU else ("sage:triton", "preview")))
    assert seen["exit_codes"] == [0] and seen["compiled"] == []
    assert {"_residual_norm", "_round_heads", "_persistent_matmul"} <= set(seen["found"])


def test_the_dry_run_finds_every_launch_of_each_kind_of_request_and_stores_nothing(tmp_path, ltx2_folder):
    Image.new("RGB", (64, 64)).save(tmp_path / "still.png")
    h3 = {"model": "synthetic:tiny", "arch": "sm_90", "size": "64x64", "frames": 5, "steps": 2}
    requests = [
        h3 | {"attention": "sparse", "decoder": "auto", "first_frame": "still.png"},
        h3 | {"attention": "vsa", "model": "synthetic:tiny-fasth3", "arch": "sm_86"},
        h3 | {"references": ["still.png"], "step_cache": 0.1},
        {"model": str(ltx2_folder()), "arch": "sm_90", "size": "128x64", "frames": 9, "first_frame": "still.png"},
    ]
    seen = script(tmp_path, "dry", json.dumps(requests))
    assert [run["missed"] for run in seen] == [[]] * len(requests)
    sparse, vsa, dense, ltx2 = found = [run["launched"] for run in seen]
    assert all("_residual_norm" in kernels for kernels in found)
    assert "_route" in sparse and "_search" in vsa and "_attend_groups" in dense and "_between" in ltx2
    assert "_causal_conv" in sparse and "_causal_conv" in dense
    assert "hopper.cu" in sparse and "mma_sync.cu" in vsa
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["still.png"]
    assert list(Path(os.environ["H3GEN_CACHE"]).iterdir()) == []


def test_a_kernel_has_one_key_whatever_ran_before_it(tmp_path):
    names = ["_activate_quantize", "_residual_norm", "_round_values", "_round_heads"]
    forwards, backwards = script(tmp_path, "keys", *names)
    assert forwards == backwards


def test_a_constant_is_compiled_as_it_was_given(tmp_path):
    assert "constant 1234 " in script(tmp_path, "constant")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_host_program_keeps_its_hooks_and_its_kernels_are_no_misses(monkeypatch):
    knobs, seen = pytest.importorskip("triton").knobs, []
    monkeypatch.setattr(Precompiler, "missed", False)
    monkeypatch.setattr(knobs.compilation, "listener", lambda **told: seen.append(told))
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **told: told["key"])
    runpy.run_module("h3gen.engine.kernels.launch")
    assert knobs.runtime.jit_cache_hook(fn=SimpleNamespace(module="host"), key="theirs") == "theirs"
    for module, missed in ("host", False), ("h3gen.kernels", True):
        source = SimpleNamespace(name="kernel", fn=SimpleNamespace(module=module))
        told = {"src": source, "metadata": {"hash": "0"}, "cache_hit": False, "times": None}
        knobs.compilation.listener(**told)
        assert seen.pop() == told and Precompiler.missed == missed


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The processes that have been started. The module `stuck` can be run."""
    (tmp_path / "stuck.py").write_text(STUCK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(precompile, "compile_threads", lambda: 1)
    monkeypatch.setattr(precompile, "LEAST_MEMORY", 0)
    monkeypatch.setattr(Precompiler, "missed", False)
    processes, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(popen(*a, **k)) or processes[-1])
    yield processes
    for process in processes:
        process.kill()


def make_clip(precompiler, kind, misses=0, job=dict):
    with precompiler.clip(kind), precompiler.serving(job):
        for _ in range(misses):
            note_miss()


def test_it_starts_for_a_miss_or_a_new_kind_of_first_clip_and_never_when_warm(started):
    def starts(*clips):
        precompiler, before = Precompiler("stuck"), len(started)
        for clip in clips:
            make_clip(precompiler, *clip)
        return len(started) - before

    assert starts(["wide"]) == 1
    assert starts(["wide"], ["tall"]) == 0
    assert starts(["wide", 3], ["wide"]) == 1
    assert starts(["tall"]) == 1


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_an_interrupt_ends_a_stuck_process_which_saw_no_gpu_and_leaves_no_files(started, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    precompiler, job = Precompiler("stuck"), {"fifo": fifo, "more than a pipe holds": bytes(2**20)}
    with pytest.raises(KeyboardInterrupt), precompiler.clip("new"), precompiler.serving(lambda: job):
        gpus, file = fifo.read_text().split(" ", 1)
        assert gpus == "-1" and Path(file).exists()
        raise KeyboardInterrupt
    assert started[0].wait(60) != 0 and not Path(file).exists()
    make_clip(Precompiler("stuck"), "new")
    assert len(started) == 2  # that kind was never finished


def test_no_failure_of_its_own_reaches_the_clip(started, monkeypatch, capfd):
    make_clip(Precompiler("there.is.none"), "one", 1)
    make_clip(Precompiler("stuck"), "two", 1, job=threading.Lock)  # which cannot be pickled
    monkeypatch.setattr(sys, "executable", "/there/is/none")
    make_clip(Precompiler("stuck"), "three", 1)
    assert len(started) == 2 and all(process.wait(60) for process in started)
    assert capfd.readouterr() == ("", "")


def test_the_debug_log_shows_why_it_failed(started, caplog, capfd):
    caplog.set_level(logging.DEBUG, "h3gen.precompile")
    Precompiler("there_is_none").start()
    started[0].communicate(timeout=60)
    assert "No module named there_is_none" in capfd.readouterr().err


def test_one_without_a_job_is_reaped_when_no_thread_can_start(started, monkeypatch):
    (precompiler := Precompiler("stuck")).start()
    monkeypatch.setattr(threading.Thread, "start", None)  # as at the exit of Python 3.12
    precompiler.stop()
    assert started[0].returncode


def test_the_benchmark_tells_late_kernels_from_unforeseen_ones(capsys):
    kernels = runpy.run_path(Path(__file__).parents[1] / "benchmarks" / "start.py")["kernels"]
    log = "ahead: compiled a 1\nhere: found a 1\nhere: compiled b 2\nahead: found b 2\nahead: compiled c 3\nwhy\n"
    assert kernels(log) == {"ahead": 1, "late": ["b"], "unforeseen": []} and not capsys.readouterr().err
    assert kernels(log + "here: compiled c 4\n")["unforeseen"] == ["c"]
    assert capsys.readouterr().err.strip() == "why"


@pytest.mark.parametrize("reason", ["memory", "container", "cores", "rank"])
def test_it_stays_away_without_room(started, monkeypatch, tmp_path, reason):
    if reason == "memory":
        monkeypatch.setattr(precompile, "LEAST_MEMORY", psutil.virtual_memory().total + 1)
    elif reason == "container":
        (tmp_path / "limit").write_text("999\n")
        monkeypatch.setattr("h3gen.engine.runtime.host._GROUP_LIMITS", [tmp_path / "limit"])
        monkeypatch.setattr(precompile, "LEAST_MEMORY", 1000)
    elif reason == "cores":
        monkeypatch.setattr(precompile, "compile_threads", lambda: 0)
    else:
        for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
            monkeypatch.setenv(name, value)
    make_clip(Precompiler("stuck"), "new", 1)
    assert started == []
