"""The manual's links, source paths and flags exist, it leaves out no page and no flag, and its examples run."""

import hashlib
import json
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
import typer
from huggingface_hub.cli.hf import app as hf
from safetensors.torch import save

from h3gen.cli.app import app
from h3gen.pipelines.h3 import excerpts
from h3gen.pipelines.h3.files import CURVE_LORA, CURVE_SHAPE, REFINER_LORA, REGENERATE, UPSCALER
from h3gen.pipelines.h3.model import DEMO
from h3gen.pipelines.h3.synthetic import TINY
from h3gen.pipelines.ltx2.model import DEFAULTS as LTX2_DEFAULTS
from h3gen.pipelines.rewriting import files as rewriters

from . import fasth3_files, layouts, ltx2_layouts, media
from .cli.test_download import COMFY, LTX_2_5_DIFFUSERS, OFFICIAL, contents, hub  # noqa: F401
from .pipelines.rewriting.conftest import save_gemma, save_pairs, short_answers  # noqa: F401
from .quantisers import quantised

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAGS = {
    name: {flag for parameter in command.params for flag in parameter.opts} | {"--help"}
    for name, command in typer.main.get_command(app).commands.items()
}
ALL_FLAGS = {"--version"}.union(*FLAGS.values())
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
FLAG = re.compile(r"(?<![\w#-])--[a-z][a-z-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https://)([^)]*)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def commands(page):
    """The name and the words of each h3gen command in the page's shell blocks."""
    script = "".join(code for language, code in BLOCK.findall(page.read_text("utf-8")) if language == "sh")
    for line in re.findall(r'(?:^| )(?<!\.py )h3gen ((?:"[^"]*"|.)*)', script.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line, comments=True)
        yield "generate" if words[0].startswith("-") else words[0], words


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "training/README.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    broken = [(path, name) for path, name in links(page) if not path.exists() or (name and name not in anchors(path))]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}


@each_page
def test_source_paths_exist(page):
    folders = "attention|benchmarks|cli|engine|pipelines|server|tests|training|vae"
    paths = re.findall(rf"[` ]((?:{folders})/[a-z0-9_/]*(?:\.py|/))[` \n]", page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_each_example_gives_its_command_only_flags_that_it_takes(page):
    unknown = [(name, x) for name, words in commands(page) for x in words if FLAG.match(x) and x not in FLAGS[name]]
    assert unknown == []


def test_the_manual_names_every_command_and_flag_and_no_other():
    """Two pages also give the flags of our scripts."""
    scripted = {"benchmarks.md", "demo.md"}
    named = {flag for page in PAGES if page.name not in scripted for flag in FLAG.findall(prose(page))}
    assert named == {flag for flag in ALL_FLAGS if flag.startswith("--")}
    assert {name for page in PAGES for name, _ in commands(page)} == FLAGS.keys()


FIRST = "README", "models", "clips", "prompts", "lora", "decoders"  # later pages use the files that these make
NOT_RUN = "benchmarks", "server"
TURBO = "minimax_h3_fl2v_turbo_4step_v1.0_768p_bf16.safetensors"
SMALL = {"size": "64x64", "frames": 22, "steps": 2, "reference_edge": 64}


@pytest.fixture
def repositories(tiny_model, ltx2_folder, monkeypatch, tmp_path_factory):
    """A tiny stand-in for each repository that the manual names."""

    def low_rank(key, inputs, outputs):
        return save({key.format("A"): torch.randn(2, inputs), key.format("B"): torch.randn(outputs, 2) / 100})

    folder = tmp_path_factory.mktemp("repositories")
    h3 = contents(tiny_model) | {"h3gen.json": json.dumps(SMALL).encode()}
    rest = {name: data for name, data in h3.items() if not name.startswith("transformer/")}
    h3 |= {name.replace("transformer/", "transformer_ref/"): data for name, data in h3.items()}
    state, table, upscaler = layouts.fused_transformer(tiny_model), torch.randn(CURVE_SHAPE), TINY.open_upscaler()
    monkeypatch.setattr(excerpts, "CURVE_SHA256", hashlib.sha256(table.numpy().tobytes()).hexdigest())
    lora = low_rank("transformer_blocks.0.attn.to_q.lora_{}.weight", 64, 256)
    adaln = len(state["blocks.0.adaln_proj.linear.weight"])
    monkeypatch.setattr(rewriters, "_fetched", rewriters._fetched.__wrapped__)  # or it would remember this hub
    fasth3 = contents(fasth3_files.write_folder(tiny_model, folder / "fasth3", fasth3_files.V2))
    return {
        OFFICIAL: h3,
        COMFY: {excerpts.CURVE_SOURCE.name: save({"adaln_t_table": table})},
        REGENERATE: {
            UPSCALER: save({key: upscaler.weights.read(key, table.device) for key in upscaler.weights.shapes}),
            REFINER_LORA: lora,
            CURVE_LORA: low_rank("transformer.transformer_blocks.0.adaln_proj.linear.curve_{}.weight", 8, adaln),
        },
        f"{REGENERATE}-IC": {name: data for name, data in contents(DEMO).items() if name.startswith("vae")},
        "lightx2v/Minimax-h3-Turbo": {TURBO: lora},
        "FastVideo/FastVideo-FastH3-8-Step-V2": rest | fasth3,
        LTX_2_5_DIFFUSERS: contents(ltx2_folder("2.5")),
        rewriters.DEFAULT_REWRITER: contents(save_gemma(folder / "rewriter")),
    }


@pytest.fixture
def own_files(h3gen, tiny_model, ltx2_folder):
    """Stand-ins for the files that the manual expects its reader to have, in the working folder."""
    Path("shot.txt").write_text("A fox")
    save_pairs(Path("pairs.jsonl"), ["fox"])
    for name in "photo.jpg", "face.png":
        media.picture(name, 64, 64)
    media.footage("walk.mp4", [media.pattern(64, 64, n) for n in range(22)], codec="libx264", pixels="yuv420p")
    media.footage("voice.wav", sound=media.tones(32000, 1, 2))

    comfy = layouts.export_comfy(tiny_model, Path("ComfyUI/models"))
    shutil.rmtree(comfy / "tokenizer")
    layouts.write(comfy / "h3gen.json", SMALL)
    state = layouts.pruned(layouts.fused_transformer(tiny_model))
    for layer in [key.removesuffix(".weight") for key in state if re.fullmatch(r"blocks\.\d\.mlp.fc\d\.weight", key)]:
        state |= quantised(layer, state.pop(f"{layer}.weight"), "int8")[0]
    layouts.write(comfy / "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors", state)
    ltx2_layouts.export_single(ltx2_folder("2.3"), Path(), "2.3")
    Path("ltx-2.3-22b-distilled.safetensors").rename("ltx-2.3-22b-distilled-fp8.safetensors")


@pytest.fixture
def small_defaults(monkeypatch, tmp_path_factory):
    demo = shutil.copytree(DEMO, tmp_path_factory.mktemp("small") / "demo")
    layouts.write(demo / "h3gen.json", json.loads((DEMO / "h3gen.json").read_text()) | {"size": "128x64", "frames": 22})
    monkeypatch.setattr("h3gen.pipelines.h3.model.DEMO", demo)
    monkeypatch.setattr("h3gen.pipelines.h3.regenerate.SHORT_SIDE", 128)
    monkeypatch.setattr("h3gen.pipelines.ltx2.model.DEFAULTS", replace(LTX2_DEFAULTS, size=(64, 64), frames=9))


@pytest.fixture
def flux(tmp_path):
    """A random pipeline of one block, which is just wide enough for `swap_linears`, and takes one step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_gemma(tmp_path / "gemma"), pad_token="<eos>")
    tokenizer.model_max_length = 77
    clip = transformers.CLIPTextConfig(vocab_size=257, hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    t5 = transformers.T5Config(vocab_size=257, d_model=16, d_kv=8, d_ff=16, num_layers=1)
    sizes = {"num_layers": 0, "num_single_layers": 1, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(shift_factor=0.0),
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=tokenizer,
        transformer=diffusers.FluxTransformer2DModel(in_channels=16, num_attention_heads=8, **sizes),
    )
    call = partial(pipe, width=16, height=16, num_inference_steps=1)
    call.transformer = pipe.transformer
    return call


def run_script(script, h3gen):
    """Run a shell block in this process, at an eighth of any size. What installs or starts processes is left out."""
    written = re.compile(r"cat > (\S+) <<'END'\n(.*?)END\n", re.DOTALL)
    for name, text in written.findall(script):
        Path(name).write_text(text)
    script = re.sub(r"--size (\d+)x(\d+)", lambda x: f"--size {int(x[1]) // 16 * 2}x{int(x[2]) // 16 * 2}", script)
    for line in re.findall(r'(?:"[^"]*"|.)+', written.sub("", script).replace("\\\n", "")):
        command, _, redirect = line.partition(" > ")
        program, *words = shlex.split(command, comments=True)
        if program == "h3gen":
            run = h3gen(*words)
            assert run.code == 0, f"{line}\n{run.err}"
            if redirect:
                Path(redirect.split()[0]).write_text(run.out)
        elif program == "hf":
            assert not hf(words, standalone_mode=False), line
        else:
            assert program in ("make", "pip", "python", "git", "torchrun"), line


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would compile kernels for each, and time them in doctor")
def test_the_examples_run(h3gen, hub, own_files, small_defaults, flux, no_model):  # noqa: F811
    pages, names = {page.stem: page for page in PAGES if page.stem not in NOT_RUN}, {"pipe": flux}
    for name in dict.fromkeys([*FIRST, *pages]):
        for language, code in BLOCK.findall(pages[name].read_text("utf-8")):
            if language == "sh":
                run_script(code, h3gen)
            elif language == "python":
                exec(code, names)
    assert [key.partition(":")[0] for key in names["calls"]] == ["sage"] and sum(names["swap"].calls.values())
    records = [json.loads(path.read_text()) for path in Path().glob("*.mp4.json")]
    assert {"fl2v_turbo_4step_v1.0_768p", "regenerate"} <= {x["recipe"] for y in records for x in y.get("loras", [])}
