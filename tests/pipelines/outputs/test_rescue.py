import os
import shlex
import shutil
from pathlib import Path

import pytest

from h3gen.pipelines.runner import Runner

COMPONENTS = [
    f"--{x.replace('_', '-')}=my model/{x}" for x in ("transformer", "text_encoder", "tokenizer", "audio_vae")
]


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("model", [["--model", "my model"], COMPONENTS], ids=["folder", "flags alone"])
def test_the_command_that_finishes_a_clip_runs_from_any_folder(h3gen, tiny_model, monkeypatch, model):
    monkeypatch.delenv("H3GEN_MODEL")
    shutil.copytree(tiny_model, "my model")
    words = *model, "--vae", "my model/vae", "--size", "64x32", "--frames", 5, "--steps", 1
    output = Path("a\u3000fox 9.41\u202fAM.npy").absolute()
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "decode", interrupt)
        run = h3gen(*words, "--prompt", "a fox", "-o", output.name)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert h3gen(*shlex.split(run.err.partition("finish with: h3gen ")[2])).code == 0 and output.exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")
def test_latents_beside_a_private_clip_are_private(h3gen, monkeypatch):
    words = "--prompt", "a fox", "--size", "32x32", "--frames", 5, "--steps", 1, "-o", "a.npy"
    h3gen(*words)
    Path("a.npy.json").chmod(0o600)
    monkeypatch.setattr(Runner, "decode", interrupt)
    assert h3gen(*words).code == 130
    saved = Path("a-latents.safetensors").stat()
    assert saved.st_size and saved.st_mode & 0o777 == 0o600
