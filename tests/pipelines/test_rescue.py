import shlex
import shutil
from pathlib import Path

import pytest

from h3gen.pipelines.runner import Runner

COMPONENTS = [
    f"--{x.replace('_', '-')}=my model/{x}" for x in ("transformer", "text_encoder", "tokenizer", "audio_vae")
]


@pytest.mark.parametrize("model", [["--model", "my model"], COMPONENTS], ids=["folder", "flags alone"])
def test_the_command_that_finishes_a_clip_runs_from_any_folder(h3gen, tiny_model, monkeypatch, model):
    def interrupt(*_):
        raise KeyboardInterrupt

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
