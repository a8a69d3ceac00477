import json
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine.errors import InputError, RunError
from h3gen.engine.runtime.device import find_device
from h3gen.engine.weights import checkpoint
from h3gen.engine.weights.loader import open_weights

from ...quantisers import write_gguf

TORCH_DEVICE = find_device("auto").torch_device
TENSORS = {"a.weight": torch.arange(4096.0)}


def cut(path, size):
    os.truncate(path, size if size >= 0 else path.stat().st_size + size)


def cut_gguf(size):
    return lambda path: (write_gguf(path, {"a.weight": np.ones(64, np.float32)}), cut(path, size))


@pytest.mark.parametrize(
    ("damage", "cause", "remedy"),
    [
        (lambda path: cut(path, -1), "not a whole safetensors file", "download it again"),
        (lambda path: cut(path, 20), "not a whole safetensors file", "download it again"),
        (lambda path: cut(path, 0), "not a whole safetensors file", "download it again"),
        (cut_gguf(-4), "not a whole GGUF file", "download it again"),
        (cut_gguf(30), "not a whole GGUF file", "download it again"),
        (lambda path: path.unlink(), "there is no file", "finish the download"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer", "git lfs pull"),
        (lambda path: path.write_text("\n<!DOCTYPE html>"), "a web page", "download link"),
        (lambda path: torch.save(TENSORS, path), "pickle", ".safetensors version"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "pickle", ".safetensors version"),
        (lambda path: save_file(TENSORS, path, {"h3gen_format": "2"}), "format '2'", "upgrade h3gen"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_remedy(tmp_path, damage, cause, remedy):
    path = tmp_path / "model.safetensors"
    save_file(TENSORS, path)
    damage(path)
    with pytest.raises(InputError) as refusal:
        open_weights(path)
    (line,) = str(refusal.value).splitlines()
    assert all(part in line for part in (str(path), cause, remedy))


def test_only_needed_shards_must_be_there(tmp_path):
    save_file(TENSORS, tmp_path / "1.safetensors")
    index = {"weight_map": {"a.weight": "1.safetensors", "head": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert list(open_weights(tmp_path, lambda key: key != "head").shapes) == ["a.weight"]
    with pytest.raises(InputError, match=r"2\.safetensors \(missing shards: 1 of 2\); finish the download"):
        open_weights(tmp_path)


def test_a_folder_as_other_systems_leave_it(tmp_path):
    save_file(TENSORS, tmp_path / "MODEL.SafeTensors")
    (tmp_path / "._MODEL.SafeTensors").write_bytes(b"\0\5\26\7")
    (tmp_path / "model.bin").touch()
    assert list(open_weights(tmp_path).shapes) == ["a.weight"]
    (tmp_path / "MODEL.SafeTensors").unlink()
    with pytest.raises(InputError, match=r"model\.bin .*pickles"):
        open_weights(tmp_path)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_threads_put_every_chunk_in_its_place(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(checkpoint, "CHUNK", 1000)
    monkeypatch.setattr(checkpoint, "THREADS", 3)
    monkeypatch.setattr(checkpoint, "PAGE", 16)
    tensors = {"long": torch.randn(2503), "odd": torch.ones(3, dtype=torch.uint8), "scalar": torch.tensor(2.0)}
    tensors["empty"] = torch.ones(0, 4)
    save_file(tensors, tmp_path / "w.safetensors")
    weights = open_weights(tmp_path)
    with mode():
        assert all(torch.equal(weights.read(key, TORCH_DEVICE).cpu(), tensor) for key, tensor in tensors.items())


def test_a_file_replaced_after_opening_is_not_read_at_the_old_offsets(tmp_path):
    save_file(TENSORS, tmp_path / "w.safetensors")
    os.utime(tmp_path / "w.safetensors", (1, 1))
    weights = open_weights(tmp_path)
    save_file(TENSORS | {"a": torch.ones(9)}, tmp_path / "w.safetensors")
    with pytest.raises(RunError, match="has changed"):
        weights.read("a.weight", TORCH_DEVICE)


def test_the_live_index_is_preferred_and_a_complete_stale_one_still_opens(tmp_path):
    for stem, key in ("model", "live"), ("diffusion_pytorch_model", "stale"):
        save_file({key: torch.ones(1)}, tmp_path / f"{stem}-1-of-1.safetensors")
        index = {"weight_map": {key: f"{stem}-1-of-1.safetensors"}}
        (tmp_path / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    assert list(open_weights(tmp_path).shapes) == ["live"]
    (tmp_path / "model-1-of-1.safetensors").unlink()
    assert list(open_weights(tmp_path).shapes) == ["stale"]
    (tmp_path / "diffusion_pytorch_model-1-of-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"\Wmodel-1-of-1"):
        open_weights(tmp_path)
