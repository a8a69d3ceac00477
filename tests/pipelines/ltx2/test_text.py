import io
import json
import shutil
from collections import Counter
from copy import deepcopy

import gguf
import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine.errors import InputError
from h3gen.engine.measure.record import Run
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.device import find_device
from h3gen.engine.runtime.layers import LayerStore
from h3gen.engine.runtime.memory import GIB
from h3gen.engine.weights.checkpoint import Safetensors
from h3gen.pipelines.ltx2.connectors import Connectors
from h3gen.pipelines.ltx2.gemma import RELEASED, _full_layers, gemma_shapes, open_gemma, rope_frequencies
from h3gen.pipelines.ltx2.model import Ltx2Model
from h3gen.pipelines.ltx2.text import TextPath
from h3gen.pipelines.models.lora import Loras
from h3gen.pipelines.text.layers import Placement

from ...headers import write_hollow
from ...ltx2_layouts import state_of
from ...ltx2_models import TEXT_LENGTH, VERSIONS, WORDS, tiny_components, tiny_connectors, tiny_gemma, tiny_tokenizer
from ...oracle import State, randomise
from ...quantisers import as_bytes, quantised

CPU = Placement(torch.device("cpu"), torch.float32, LayerStore(find_device("cpu")))
PROMPTS = [" a red fox runs in the snow\n", "blurry", "", "dog " * TEXT_LENGTH]


@pytest.fixture
def encode(ltx2_folder, cpu):
    def run(version, prompts=PROMPTS, compat=False, **overrides):
        run.last = Run(cpu)
        path = TextPath(Ltx2Model(str(ltx2_folder(version)), overrides), Loras(), compat=compat)
        return path.encode(prompts, CPU, run.last)

    return run


@torch.no_grad()
def by_diffusers(components, prompts):
    from diffusers import LTX2Pipeline

    pipeline = LTX2Pipeline(
        **{k: x for k, x in components.items() if k not in ("latent_upsampler", "diffusion_decoder")}
    )
    states, mask, *_ = pipeline.encode_prompt(prompts, None, False, max_sequence_length=TEXT_LENGTH)
    return list(zip(*pipeline.connectors(states, mask)[:2], strict=True))


def worst(texts, others):
    return max(relative_error(x, y) for pair in zip(texts, others, strict=True) for x, y in zip(*pair, strict=True))


def without_bos():
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="$A")
    return tokenizer


def flat(gemma):
    """ComfyUI's names."""
    return {key.replace(".language_model", ""): x for key, x in gemma.state_dict().items() if "language_model" in key}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_text_is_diffusers(encode, version):
    assert worst(encode(version), by_diffusers(tiny_components(version), PROMPTS)) < 1e-5
    record = encode.last.as_json()
    assert record["text"] == {"cached": False, "tokens": 8}
    assert record["warnings"] == ["the negative prompt has 33 tokens, and the model reads only its first 32"]


@pytest.mark.parametrize("version", ["2.0", "2.5"])
def test_there_is_one_bos_unless_diffusers_is_followed(encode, tmp_path, version):
    without_bos().save_pretrained(tmp_path)
    official = encode(version)
    assert worst(encode(version, tokenizer=tmp_path), official) == 0
    assert worst(encode(version, ["<bos> blurry"]), official[1:2]) == 0
    theirs = by_diffusers(tiny_components(version) | {"tokenizer": without_bos()}, PROMPTS)
    assert worst(encode(version, compat=True, tokenizer=tmp_path), theirs) < 1e-5 < 0.01 < worst(theirs, official)


def test_prompts_share_one_pass_and_are_as_if_alone(encode, monkeypatch, tmp_path):
    alone, reads, read = [encode("2.5", [prompt])[0] for prompt in PROMPTS], Counter(), Safetensors.read
    monkeypatch.setattr(Safetensors, "read", lambda self, key, device: reads.update([key]) or read(self, key, device))
    assert worst(encode("2.5"), alone) == 0 and not reads
    assert encode.last.record.text.cached and encode.last.warnings
    monkeypatch.setenv("H3GEN_CACHE", str(tmp_path))
    assert worst(encode("2.5", PROMPTS * 2), alone * 2) == 0
    assert set(reads.values()) == {1}


def test_h3s_prompts_are_as_if_alone_too(tiny_model):
    from h3gen.pipelines.h3.model import H3Model
    from h3gen.pipelines.h3.vision import VisionTokens

    encoder = H3Model(str(tiny_model), {}).text_encoder
    prompts = [[5, 6, 7], [3, VisionTokens((2, 2), torch.randn(3, 4, encoder.config["hidden_size"])), 9]]
    alone = [encoder([prompt], CPU, lambda *_: None)[0] for prompt in prompts]
    assert all(map(torch.equal, encoder(prompts, CPU, lambda *_: None), alone))


@pytest.mark.parametrize("version", ["2.3", "2.5"])
def test_a_window_shorter_than_the_prompt(tmp_path, version):
    model = tiny_gemma(version)
    model.config.text_config.sliding_window = 3
    model.save_pretrained(tmp_path)
    ids = list(range(2, 10))
    expected = type(model).from_pretrained(tmp_path)(torch.tensor([ids]), output_hidden_states=True).hidden_states
    (states,) = open_gemma(tmp_path, lambda: None)([ids], CPU, lambda *_: None)
    assert relative_error(states, torch.cat(expected)) < 1e-5


def test_the_official_file_brings_its_config_and_tokenizer(encode, tmp_path):
    gemma, tokenizer = tiny_components("2.5")["text_encoder"], without_bos()
    tokenizer("a fox", padding="max_length", max_length=4, truncation=True)  # which it then remembers
    tensors = flat(gemma) | {"tokenizer_json": as_bytes(json.loads(tokenizer.backend_tokenizer.to_str()))}
    save_file(tensors, file := tmp_path / "gemma4.safetensors", {"gemma_config": gemma.config.to_json_string()})
    assert open_gemma(file, lambda: None).tokenizer("a red fox runs in snow") == [4, 6, 8, 11, 14, 16]
    assert worst(encode("2.5", text_encoder=file), encode("2.5")) == 0


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "nf4"])
def test_a_quantised_file_gives_what_its_decoded_weights_do(encode, tmp_path, scheme):
    decoded, packed = flat(tiny_components("2.3")["text_encoder"]), {}
    for key in [key for key in decoded if ".mlp." in key]:
        tensors, decoded[key] = quantised(key.removesuffix(".weight"), decoded[key], scheme)
        packed |= tensors
    save_file(decoded, tmp_path / "decoded.safetensors")
    save_file(decoded | packed, tmp_path / "packed.safetensors")
    ours, expected = (encode("2.3", text_encoder=tmp_path / f"{name}.safetensors") for name in ("packed", "decoded"))
    assert worst(ours, expected) < 1e-5 < 1e-3 < worst(ours, encode("2.3"))


@pytest.fixture(scope="module")
def pieces():
    """A small SentencePiece model with Gemma 3's settings."""
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(WORDS)] * 9),
        model_writer=(model := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "user_defined_symbols": ["\n", "<b>"]},
        **{"add_dummy_prefix": False, "remove_extra_whitespaces": False, "normalization_rule_name": "identity"},
        **{f"{name}_id": n for n, name in enumerate(("pad", "eos", "bos", "unk"))},
        **{"bos_piece": "<bos>", "eos_piece": "<eos>", "minloglevel": 2},
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_llama_cpp(path, version, tokens=(), kinds=(), merges=()):
    """Under the names of llama.cpp's own table, with Gemma 3's norms' weights as it stores them."""
    architecture = gguf.MODEL_ARCH.GEMMA4 if version == "2.5" else gguf.MODEL_ARCH.GEMMA3
    writer, table = gguf.GGUFWriter(path, architecture.name.lower()), gguf.get_tensor_name_map(architecture, 2)
    writer.add_token_list(tokens), writer.add_token_types(kinds), writer.add_token_merges(merges)
    for key, x in flat(tiny_components(version)["text_encoder"]).items():
        name = table.get_name(key.removesuffix(".weight")) + ".weight"
        writer.add_tensor(name, (x + (version != "2.5" and key.endswith("norm.weight"))).numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@pytest.mark.parametrize("version", ["2.3", "2.5"])
def test_a_gguf_file(encode, ltx2_folder, tmp_path, version):
    file = write_llama_cpp(tmp_path / "gemma.gguf", version)
    assert (
        worst(encode(version, text_encoder=file, tokenizer=ltx2_folder(version) / "tokenizer"), encode(version)) < 1e-5
    )


def test_the_tokenizers_in_comfyuis_files_are_sentencepieces(pieces, tmp_path):
    tokens = [pieces.id_to_piece(n) for n in range(pieces.vocab_size())]
    kinds = [3 if n < 3 else 4 if x in ("\n", "<b>") else 6 if pieces.is_byte(n) else 1 for n, x in enumerate(tokens)]
    model = torch.tensor(list(pieces.serialized_model_proto()), dtype=torch.uint8)
    save_file(flat(tiny_gemma("2.3")) | {"spiece_model": model}, tmp_path / "gemma.safetensors")
    prompt = "the red fox  sleeps\nin <b>rain, 雪 blurring"
    for file in tmp_path / "gemma.safetensors", write_llama_cpp(tmp_path / "gemma.gguf", "2.3", tokens, kinds):
        tokenizer = open_gemma(file, lambda: None).tokenizer
        assert tokenizer(prompt, special_tokens=True) == [2, *tokenizer(prompt)] == pieces.encode(prompt, add_bos=True)


def test_a_gguf_of_gemma_4_lists_its_merges(tmp_path):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "▁", "a", "b", "ab", "▁a"]
    file = write_llama_cpp(tmp_path / "gemma.gguf", "2.5", tokens, [3] * 4 + [1] * 5, ["▁ a", "a b"])
    assert open_gemma(file, lambda: None).tokenizer("ab ab") == [7, 8, 6]


def test_the_wrong_gemma_is_refused_from_headers(encode, ltx2_folder, tiny_model, tmp_path, monkeypatch):
    stock = shutil.copytree(ltx2_folder("2.5") / "text_encoder", tmp_path / "stock")
    (stock / "config.json").write_text((stock / "config.json").read_text().replace("gemma_version", "other"))
    short = {key: x for key, x in flat(tiny_gemma("2.3")).items() if "layers.1." not in key}
    save_file(short, tmp_path / "short.safetensors")
    monkeypatch.delattr(Safetensors.__base__, "read")
    for version, file, cause in [
        ("2.5", ltx2_folder("2.3") / "text_encoder", "is Gemma 3, and LTX-2.5 takes its own"),
        ("2.0", ltx2_folder("2.5") / "text_encoder", "is Gemma 4, and LTX-2.0 takes Gemma 3"),
        ("2.5", stock, "is a stock Gemma"),
        ("2.3", tmp_path / "short.safetensors", "has 1 layers"),
        ("2.3", tiny_model / "text_encoder", "Qwen"),
    ]:
        with pytest.raises(InputError, match=cause):
            encode(version, text_encoder=file)


@pytest.mark.usefixtures("no_model")
def test_an_official_transformer_refuses_another_fine_tune_but_only_doubts_a_nameless_gemma(ltx2_folder, tmp_path):
    folder, gemma = ltx2_folder("2.5"), shutil.copytree(ltx2_folder("2.5") / "text_encoder", tmp_path / "gemma")
    source = {"gemma_source_checkpoint": json.dumps({"gemma_version": "gemma4-12b-ltx-v1"})}
    save_file(state_of(folder / "transformer"), tmp_path / "official.safetensors", source)
    overrides = {"transformer": tmp_path / "official.safetensors", "text_encoder": gemma}
    overrides |= {name: folder / name for name in ("connectors", "tokenizer")}
    config = (gemma / "config.json").read_text()

    def notices(old, new):
        (gemma / "config.json").write_text(config.replace(old, new))
        return TextPath(Ltx2Model(None, overrides), Loras(), compat=False).notices

    assert notices("", "") == []
    assert "a stock Gemma 4 will not do" in notices("gemma_version", "other")[0]
    with pytest.raises(InputError, match="is gemma4-12b-ltx-v2"):
        notices("ltx-v1", "ltx-v2")


def test_the_released_gemma_4_opens_and_is_synthetics(test_data, tmp_path):
    import transformers

    config = json.loads((test_data / "manifests/ltx2/ltx-2.5.gemma4_config.json").read_text())
    with torch.device("meta"):
        model = transformers.Gemma4UnifiedForConditionalGeneration(transformers.Gemma4UnifiedConfig(**config))
    write_hollow(
        tmp_path / "bare.safetensors", {k: {"dtype": "BF16", "shape": x.shape} for k, x in flat(model).items()}
    )
    bare = open_gemma(tmp_path / "bare.safetensors", lambda: None)
    assert bare.weights.shapes == gemma_shapes(RELEASED[4])
    stated = model.config.text_config
    rope = type(model.model.language_model.rotary_emb)(stated)
    for guessed in bare.config, config["text_config"]:
        assert set(_full_layers(guessed)) == {n for n, x in enumerate(stated.layer_types) if x == "full_attention"}
        assert torch.equal(rope_frequencies(guessed, full=True), rope.full_attention_inv_freq)
        assert torch.equal(rope_frequencies(guessed, full=False), rope.sliding_attention_inv_freq)
    assert (bare.config["sliding_window"], 1e-6) == (stated.sliding_window, stated.rms_norm_eps)


def test_the_released_gemma_3_scales_the_rope_of_its_full_layers():
    from transformers.models.gemma3 import modeling_gemma3 as theirs

    config = theirs.Gemma3TextConfig(**{k: x for k, x in deepcopy(RELEASED[3]).items() if k != "model_type"})
    rope = theirs.Gemma3RotaryEmbedding(config)
    for stated in RELEASED[3], config.to_dict():
        assert _full_layers(stated) == [n for n, x in enumerate(config.layer_types) if x == "full_attention"]
        assert torch.equal(rope_frequencies(stated, full=True), rope.full_attention_inv_freq)
        assert torch.equal(rope_frequencies(stated, full=False), rope.sliding_attention_inv_freq)


def test_connectors_with_interleaved_rope():
    theirs = tiny_connectors("2.3")
    theirs = randomise(type(theirs).from_config({**theirs.config, "rope_type": "interleaved"}))
    weights, states = State(theirs), torch.randn(3, 5, theirs.config.caption_channels)
    (ours,) = Connectors(dict(theirs.config), weights, Loras(), 8)([states], CPU)
    padded = torch.nn.functional.pad(states.permute(1, 2, 0), (0, 0, 0, 0, 3, 0))
    expected = theirs(padded[None], (torch.arange(8) >= 3)[None].long())
    assert worst([ours.values()], [[x[0] for x in expected[:2]]]) < 1e-5


def test_the_released_sizes_encode_on_a_small_card():
    model = Ltx2Model("synthetic:ltx2", {})
    assert 4 < TextPath(model, Loras(), compat=False).footprint(torch.bfloat16).reserved() / GIB < 7


@pytest.mark.gpu
def test_the_footprint_bounds_the_released_connectors_and_nothing_stays():
    place = Placement(torch.device("cuda"), torch.bfloat16, LayerStore(find_device("cuda")))
    path = TextPath(Ltx2Model("synthetic:ltx2", {}), Loras(), compat=False)
    for measured in (False, True):  # libraries keep their workspaces from the first run
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        states = path.gemma([[5] * (1024 if measured else 8)], place, lambda *_: None)
        (text,) = path.connectors(states, place)
    assert text["video"].isfinite().all() and torch.cuda.memory_allocated() - before < 2**20
    assert torch.cuda.max_memory_allocated() - before < path.footprint(torch.bfloat16).peak
