"""A tiny random LTX-2 of each version, made of diffusers' and transformers' own classes, as a diffusers folder."""

import importlib
import inspect
import json

import torch

from h3gen.engine.hub_kernels import import_bitsandbytes_alone

from .oracle import randomise

VERSIONS = "2.0", "2.3", "2.5"
TEXT_LENGTH = 32
SETTINGS = {"size": "128x64", "frames": 9, "text_length": TEXT_LENGTH}  # its h3gen.json
WORDS = "a the red blue fox dog bird runs sings sleeps in on snow rain night day blurry quiet loud".split()  # noqa: SIM905
TEXT_WIDTH, TEXT_LAYERS, CHANNELS = 32, 2, 8
HEADS, HEAD_SIZE, AUDIO_HEAD_SIZE = 2, 128, 64  # the released head sizes, so that every attention provider applies


def diffusers_class(name):
    """Version 0.42 exports some of LTX-2's classes only beside its pipelines."""
    import_bitsandbytes_alone()
    import diffusers

    return getattr(diffusers, name, None) or getattr(importlib.import_module("diffusers.pipelines.ltx2"), name)


def with_defaults(name, config):
    """The config as that class of diffusers reads it."""
    parameters = inspect.signature(diffusers_class(name)).parameters
    return {key: config.get(key, parameter.default) for key, parameter in parameters.items()}


def tiny_transformer(version, **others):
    from diffusers import LTX2VideoTransformer3DModel

    later = version != "2.0"
    config = {"in_channels": CHANNELS, "out_channels": CHANNELS, "num_layers": 3, "caption_channels": TEXT_WIDTH}
    for stream, size in ("", HEAD_SIZE), ("audio_", AUDIO_HEAD_SIZE):
        config |= {f"{stream}num_attention_heads": HEADS, f"{stream}attention_head_dim": size}
        config |= {f"{stream}cross_attention_dim": HEADS * size}
        config |= {f"{stream}gated_attn": later, f"{stream}cross_attn_mod": later}
    config |= {"rope_type": "split", "use_prompt_embeddings": not later, "perturbed_attn": later}
    config |= {"ff_bias": version != "2.5", "use_keyframes_abs_pos_embedding": version == "2.5"}
    return randomise(LTX2VideoTransformer3DModel(**config | others))


def tiny_connectors(version):
    later = version != "2.0"
    config = {"caption_channels": TEXT_WIDTH, "text_proj_in_factor": TEXT_LAYERS + 1, "rope_type": "split"}
    config |= {"per_modality_projections": later, "proj_bias": later}
    for stream, size in ("video", HEAD_SIZE), ("audio", AUDIO_HEAD_SIZE):
        config |= {f"{stream}_connector_num_attention_heads": HEADS, f"{stream}_gated_attn": later}
        config |= {f"{stream}_connector_attention_head_dim": size if later else TEXT_WIDTH // HEADS}
        config |= {f"{stream}_connector_num_layers": 1, f"{stream}_connector_num_learnable_registers": 4}
        config |= {f"{stream}_hidden_dim": HEADS * size} if later else {}
    return randomise(diffusers_class("LTX2TextConnectors")(**config))


def tiny_gemma(version):
    import transformers

    text = {"vocab_size": 32, "hidden_size": TEXT_WIDTH, "intermediate_size": 64, "num_hidden_layers": TEXT_LAYERS}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.1}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    if version == "2.5":
        text |= {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        config = transformers.Gemma4UnifiedConfig(text_config=text, gemma_version="gemma4-12b-ltx-v1")
        return randomise(transformers.Gemma4UnifiedForConditionalGeneration(config))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return randomise(transformers.Gemma3ForConditionalGeneration(config))


def tiny_tokenizer():
    """It knows WORDS, and begins with BOS, as Gemma 3's does."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*special.values(), *WORDS])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def with_statistics(vae):
    vae.latents_mean.normal_(0, 0.5)
    vae.latents_std.uniform_(0.5, 1.5)
    return randomise(vae)


def tiny_vae(version):
    from diffusers import AutoencoderKLLTX2Video

    config = {"latent_channels": CHANNELS, "layers_per_block": (1,) * 5, "decoder_causal": False}
    config |= {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
    if version == "2.0":
        config |= {"block_out_channels": (16, 32, 64, 128), "decoder_block_out_channels": (16, 32, 64)}
        config |= {"decoder_layers_per_block": (1,) * 4}
    else:
        config |= {"block_out_channels": (16, 32, 64, 64), "decoder_block_out_channels": (16, 32, 32, 64)}
        config |= {"decoder_layers_per_block": (1, 2, 1, 1, 1), "decoder_spatio_temporal_scaling": (True,) * 4}
        config |= {"decoder_inject_noise": (False,) * 5, "decoder_spatial_padding_mode": "zeros"}
        config |= {"upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial")}
        config |= {"upsample_residual": (False,) * 4, "upsample_factor": (2, 2, 1, 2)}
    return with_statistics(AutoencoderKLLTX2Video(**config))


def tiny_diffusion_decoder(vae):
    from diffusers import LTX2VideoDiffusionDecoderModel

    config = {"latent_channels": CHANNELS, "decoder_head_dim": 16, "decoder_t_emb_dim": 16}
    config |= {"decoder_stage_channels": (64, 32, 16, 16, 16), "decoder_stage_depths": (1,) * 5}
    config |= {"decoder_stage_kernels": ((1, 1, 1), (1, 3, 3), (3, 3, 3), (3, 3, 3))}
    config |= {"decoder_upsample_channel_reductions": (2, 2, 1, 1), "decoder_stage5_kernel": (3, 3, 3)}
    decoder = randomise(LTX2VideoDiffusionDecoderModel(**config))
    decoder.latents_mean.copy_(vae.latents_mean)
    decoder.latents_std.copy_(vae.latents_std)
    return decoder


def tiny_audio_vae():
    from diffusers import AutoencoderKLLTX2Audio

    return with_statistics(AutoencoderKLLTX2Audio(base_channels=128, ch_mult=(1, 1, 1), num_res_blocks=1))


def tiny_vocoder(version):
    from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder, LTX2VocoderWithBWE

    resnets = {"resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
    if version == "2.0":
        vocoder = LTX2Vocoder(hidden_channels=32, **resnets)
    else:
        extension = {f"bwe_{name}": x for name, x in resnets.items()}
        vocoder = LTX2VocoderWithBWE(hidden_channels=64, bwe_hidden_channels=32, **resnets, **extension)
        for basis in vocoder.mel_stft.buffers():
            basis.normal_(0, 0.05)
        vocoder.mel_stft.mel_basis.abs_()
    return vocoder.eval().requires_grad_(False)


def tiny_upsampler(version):
    sizes = {"in_channels": CHANNELS, "mid_channels": 32, "num_blocks_per_stage": 1}
    return randomise(diffusers_class("LTX2LatentUpsamplerModel")(**sizes, use_rational_resampler=version == "2.0"))


def tiny_scheduler(distilled):
    from diffusers import FlowMatchEulerDiscreteScheduler

    shifts = {"use_dynamic_shifting": True, "shift_terminal": 0.1, "base_shift": 0.95, "max_shift": 2.05}
    shifts |= {"base_image_seq_len": 1024, "max_image_seq_len": 4096}
    return FlowMatchEulerDiscreteScheduler(**{} if distilled else shifts)


def tiny_components(version, distilled=True):
    """By their folders' names, and the same at every call. The scheduler is what says distilled or dev."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(VERSIONS.index(version))
        components = {
            "transformer": tiny_transformer(version),
            "connectors": tiny_connectors(version),
            "text_encoder": tiny_gemma(version),
            "tokenizer": tiny_tokenizer(),
            "vae": tiny_vae(version),
            "audio_vae": tiny_audio_vae(),
            "vocoder": tiny_vocoder(version),
            "latent_upsampler": tiny_upsampler(version),
            "scheduler": tiny_scheduler(distilled),
        }
        if version == "2.5":
            components["diffusion_decoder"] = tiny_diffusion_decoder(components["vae"])
    return components


def save(components, folder):
    for name, component in components.items():
        component.save_pretrained(folder / name)
    (folder / "h3gen.json").write_text(json.dumps(SETTINGS))
    return folder
