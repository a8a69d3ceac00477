"""What a new process does not wait for."""

import subprocess
import sys

SLOW = {"diffusers", "transformers", "torch._dynamo", "sympy", "scipy", "matplotlib", "huggingface_hub"}


def test_a_cached_prompt_and_saved_latents_need_no_slow_import(h3gen, tiny_model):
    model = ["--model", str(tiny_model), "--device", "cpu"]
    generate = [*model, "--prompt", "a fox", "--size", "64x32", "--frames", "22", "--steps", "2"]
    assert h3gen(*generate, "--save-latents", "latents.safetensors").code == 0
    commands = [[*generate, "--attention", "sparse"], ["decode", "latents.safetensors", *model, "-o", "again.mp4"]]
    script = f"import sys, h3gen.cli; assert not any(map(h3gen.cli.main, {commands!r})); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert set(done.stdout.split()) & {*SLOW, "torch"} == {"torch"}
