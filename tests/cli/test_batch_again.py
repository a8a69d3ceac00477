"""What a batch does about clips that exist: it skips, keeps, or makes again with the recorded seed."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from h3gen.pipelines import Request, load, receipts
from h3gen.pipelines.h3.transformer import H3Transformer

from .. import layouts, ltx2_layouts
from ..media import picture
from ..pipelines.h3.test_lora import random_lora, written

SMALL = "--size", "32x32", "--frames", 5, "--steps", 1
FOX = {"prompt": "a fox", "output": "a.npy"}


@pytest.fixture
def batch(h3gen):
    def run(jobs, *words):
        Path("jobs.jsonl").write_text("\n".join(map(json.dumps, jobs)))
        done = h3gen("batch", "jobs.jsonl", *SMALL, *words)
        assert done.code == 0, done.err
        done.made = int(done.err.splitlines()[-1].split()[0])
        return done

    return run


def seed_of(clip):
    return json.loads(Path(f"{clip}.json").read_text())["request"]["seed"]


def retrain(file):
    """Change the weights, but not the file's size or date."""
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(8 + int.from_bytes(stream.read(8), "little"))
        start, data = stream.tell(), bytearray(stream.read())
        data[::4] = bytes(byte ^ 1 for byte in data[::4])
        stream.seek(start)
        stream.write(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_what_a_job_did_not_read_does_not_concern_it(batch, tiny_model):
    models = layouts.export_comfy(tiny_model, Path("models"))
    assert batch([FOX], "--model", models).made == 1
    for folder in "vae", "diffusion_models", "text_encoders", "loras", "tokenizer":
        layouts.write(models / folder / "sdxl.safetensors", {"other.weight": torch.ones(2)})
    for name in ".DS_Store", "notes.txt":
        (models / "tokenizer" / name).touch()
    assert batch([FOX], "--model", models, "--device", "cpu", "--max-vram", 9).made == 0
    shutil.copytree(models, "copy", copy_function=shutil.copy)
    assert "finished and unchanged" in batch([FOX | {"seed": seed_of("a.npy")}], "--model", "copy").err


def test_the_models_own_loras_move_with_it(batch, tiny_model, components):
    models = layouts.export_comfy(tiny_model, Path("models"))
    (models / "loras").mkdir(exist_ok=True)
    written(models / "loras/ink.safetensors", random_lora(components["transformer"], 1))
    assert batch([FOX | {"lora": "ink"}], "--model", models).made == 1
    models.rename("moved")
    assert batch([FOX | {"lora": "ink:1"}], "--model", "moved").made == 0
    assert batch([FOX | {"lora": "ink:0.5"}], "--model", "moved").made == 1
    written(Path("moved/loras/ink.safetensors"), random_lora(components["transformer"], 2))
    assert "since moved/loras/ink.safetensors changed" in batch([FOX | {"lora": "ink:0.5"}], "--model", "moved").err


def test_ltx2_jobs_follow_their_own_files_whatever_ran_before(batch, ltx2_folder):
    models = ltx2_layouts.export_comfy(ltx2_folder("2.3"), Path("models"), "2.3")
    jobs = [FOX | {"stages": 2, "size": "64x64", "output": "two.npy"}, FOX | {"stages": 1}]
    assert batch(jobs, "--model", models).made == 2
    layouts.write(models / "loras/style.safetensors", {"a.lora_A.weight": torch.ones(2, 2)})
    assert batch(jobs[::-1], "--model", models).made == 0
    retrain(upsampler := next(models.glob("latent_upscale_models/*")))
    run = batch(jobs, "--model", models)
    assert run.made == 1 and f"two.npy is made again with seed {seed_of('two.npy')}, since {upsampler} ch" in run.err


def test_a_change_to_what_a_job_read_makes_it_again_with_its_seed(batch, tiny_model, monkeypatch):
    def remade(cause, job):
        run = batch([job], "--model", model)
        assert run.made == 1 and seed_of("a.npy") == seed and f"with seed {seed}, since {cause} changed" in run.err

    model = layouts.export_comfy(tiny_model, Path("model"))
    sizes = sorted(file.stat().st_size for file in model.rglob("*.safetensors"))
    monkeypatch.setattr(receipts, "MAX_HASHED_BYTES", sizes[1])  # two are hashed whole, and two sampled
    batch([FOX], "--model", model)
    seed = seed_of("a.npy")
    for file in sorted(model.rglob("*.safetensors")):
        retrain(file)
        remade(file, FOX)
    (model / "h3gen.json").write_text('{"reference_edge": 64}')
    remade(model / "h3gen.json", FOX)
    remade("--steps", FOX | {"steps": 2})
    assert batch([FOX | {"steps": 2, "seed": 7}], "--model", model).made == 1 and seed_of("a.npy") == 7


def test_keyframes_that_trade_contents_are_a_change(batch):
    job = FOX | {"first_frame": "0.png", "last_frame": "1.png"}
    for phases in (0, 1), (1, 0):
        for number, phase in enumerate(phases):
            picture(Path(f"{number}.png"), 32, 32, phase=phase)
        assert batch([job]).made == 1


def test_a_hub_models_new_commit_is_a_change(batch, tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    (cached := Path("hub/models--some--model/refs")).mkdir(parents=True)
    runs = []
    for commit in "a" * 40, "a" * 40, "b" * 40:
        shutil.copytree(tiny_model, cached.parent / "snapshots" / commit, dirs_exist_ok=True)
        (cached / "main").write_text(commit)
        runs.append(batch([FOX], "--model", "some/model"))
    assert [run.made for run in runs] == [1, 0, 1] and "since the model's commit changed" in runs[2].err


def test_a_clip_that_is_not_the_batchs_own_and_untouched_is_kept(batch, h3gen):
    jobs = [FOX | {"output": name} for name in ("edited.npy", "bare.npy", "decoded.npy", "damaged.npy", "frames/")]
    batch([job | {"save_latents": f"{n}.st"} for n, job in enumerate(jobs)])
    Path("edited.npy").write_text("graded")
    Path("bare.npy.json").unlink()
    h3gen("decode", "2.st", "-o", "decoded.npy")
    Path("damaged.npy.json").write_text('{"batch": 1, "request": ')
    Path("frames/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*.*") if path.name != "jobs.jsonl"}
    for words in (), ("--steps", 2):
        run = batch(jobs, *words)
        assert run.made == 0 and run.err.count(" is kept: ") == 5 and len(run.out.split()) == 5
    assert all(path.read_bytes() == data for path, data in before.items())


def test_a_clip_that_appears_while_the_batch_runs_is_kept(batch, monkeypatch):
    forward = H3Transformer.__call__
    monkeypatch.setattr(
        H3Transformer, "__call__", lambda *given: (Path("b.npy").write_text("mine"), forward(*given))[1]
    )
    assert batch([FOX, FOX | {"output": "b.npy"}]).made == 1 and Path("b.npy").read_text() == "mine"


def test_no_receipt_goes_beside_another_runs_clip(batch, monkeypatch):
    def late(*given):
        load("synthetic:tiny").generate(
            Request(prompt="other", seed=9, size="32x32", frames=5, steps=1), output="a.npy"
        )
        write(*given)

    write = receipts.Receipts.write
    monkeypatch.setattr(receipts.Receipts, "write", late)
    batch([FOX | {"seed": 1}])
    assert seed_of("a.npy") == 9


def test_a_finished_clip_may_be_write_protected(batch):
    batch([FOX])
    Path("a.npy").chmod(0o444)
    assert batch([FOX]).made == 0


def test_missing_files_are_made_again_as_they_were(batch, h3gen):
    job = FOX | {"save_latents": "a.st"}
    batch([job])
    clip, latents = Path("a.npy").read_bytes(), load_file("a.st")["video"].clone()
    for name, reason in ("a.npy", "its clip is missing"), ("a.st", "its latents file is missing"):
        Path(name).unlink()
        assert reason in batch([job]).err
        assert Path("a.npy").read_bytes() == clip and torch.equal(load_file("a.st")["video"], latents)
    save_file({"video": torch.ones(1)}, "a.st")  # as a remake leaves it that is killed while it decodes
    assert "a.st is not the latents file" in batch([job]).err
    assert batch([job | {"steps": 2}]).made == 1


def test_automatic_names_follow_the_loading_flags_and_never_the_device(batch, tiny_model, monkeypatch):
    def name(*words, **own):
        return batch([{"prompt": "a fox"} | own], *words).out

    names = [name(), name("--precision", "bf16"), name("--vae", tiny_model / "vae")]
    assert name("--device", "cpu", "--max-vram", 9) == name(device="cpu") == name(precision="auto") == names[0]
    assert name(precision="bf16") == names[1] and name("--model", "synthetic:tiny") == names[0]
    monkeypatch.setenv("H3GEN_MODEL", str(tiny_model))
    assert len({*names, name()}) == 4 == len(list(Path().glob("*.mp4")))
