import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from .conftest import started
from .test_api import made, pixels


def test_a_served_clip_is_generates_with_the_servers_lora_and_its_notices(ltx2_folder, h3gen, tmp_path):
    name, lora = "transformer.transformer_blocks.0.attn1.to_v", tmp_path / "lora.safetensors"
    save_file({f"{name}.lora_A.weight": torch.randn(4, 256), f"{name}.lora_B.weight": torch.randn(256, 4) / 8}, lora)
    words = "--model", ltx2_folder(), "--size", "64x64", "--steps", 2, "--attention", "sparse", "--dense-steps", 2
    prompt = "a fox *:<>?/ " + "狐" * 300
    with started(tmp_path / "videos", *words, "--lora", lora) as server:
        (other, _), (served, asked) = (made(server, json={"prompt": prompt, "seed": -1}) for _ in range(2))
        (newest, _) = server.http.get("/v1/videos").json()["data"]
        record = server.http.get(f"/v1/videos/{newest['id']}/record").json()
    assert newest["seed"] == asked["seed"] and "no call is sparse" in str(newest["warnings"])

    for output, loras in ("with.mp4", ["--lora", lora]), ("without.mp4", []):
        assert h3gen(*words, "--prompt", prompt, "--seed", asked["seed"], *loras, "-o", output).code == 0
    assert other != served == pixels(Path("with.mp4").read_bytes()) != pixels(Path("without.mp4").read_bytes())
    fresh = json.loads(Path("with.mp4.json").read_text().replace(json.dumps(str(lora)), json.dumps(lora.name)))
    assert all(record[key] == fresh[key] for key in ("attention", "linears", "loras"))
