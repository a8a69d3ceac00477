"""A tiny random H3 made of diffusers' and transformers' own classes, saved as a diffusers folder."""

import warnings
from types import SimpleNamespace

import torch


def randomise(module):
    """Whatever starts at zero or one would let a wrong port pass."""
    for name, parameter in module.named_parameters():
        if parameter.std() == 0 or parameter.numel() == 1 or "norm" in name or name.endswith("bias"):
            parameter.data += 0.3 * torch.randn_like(parameter)
    return module.eval().requires_grad_(False)


def statistics(channels):
    return {"latents_mean": torch.randn(channels).tolist(), "latents_std": (0.5 + torch.rand(channels)).tolist()}


def tiny_vae():
    from diffusers import AutoencoderKLMiniMaxH3

    sizes = {"decoder_num_layers": 2, "decoder_num_attention_heads": 2, "decoder_attention_head_dim": 64}
    encoder = {"block_out_channels": (8,) * 6, "layers_per_block": 1, "norm_num_groups": 4}
    return randomise(AutoencoderKLMiniMaxH3(**sizes, **encoder, **statistics(24)))


def tiny_components():
    import diffusers
    import transformers

    transformer = diffusers.MiniMaxH3Transformer3DModel(
        **{"num_attention_heads": 2, "attention_head_dim": 128, "hidden_size": 64, "ffn_dim": 128},
        **{"num_layers": 3, "num_refiner_layers": 2, "text_dim": 32},
        **{"freq_dim": 32, "time_embed_hidden_dim": 64, "time_embed_dim": 32},
    )
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        audio_vae = diffusers.AutoencoderKLMiniMaxH3Audio(
            **{"encoder_dim": 4, "latent_dim": 64, "num_attention_heads": 2, "decoder_dim": 128},
            **{"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1,),), **statistics(32)},
        )
    text = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 52, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {character: n for n, character in enumerate(sorted(ByteLevel.alphabet()))}
    return {
        "transformer": randomise(transformer),
        "vae": tiny_vae(),
        "audio_vae": audio_vae.eval(),
        "text_encoder": randomise(transformers.Qwen3VLForConditionalGeneration(config)),
        "tokenizer": transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]),
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=9.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=2.0),
    }


def save(components, folder):
    for name, component in components.items():
        component.save_pretrained(folder / name, **({"max_shard_size": "1MB"} if name == "transformer" else {}))


def run_diffusers(components, *, prompt, seed, width, height, frames, steps):
    from diffusers import MiniMaxH3Blocks, MiniMaxH3ModularPipeline

    class ShortClips(MiniMaxH3ModularPipeline):
        min_duration = 0.0

    pipeline = MiniMaxH3Blocks().init_pipeline()
    pipeline.__class__ = ShortClips
    pipeline.update_components(**components)
    # The real processor needs torchvision, and for text alone gives only these zeros.
    pipeline.processor = SimpleNamespace(create_mm_token_type_ids=lambda ids: [[0] * len(row) for row in ids])
    return pipeline(
        prompt=prompt,
        width=width,
        height=height,
        num_frames=frames,
        num_inference_steps=steps + 1,
        generator=torch.Generator().manual_seed(seed),
        output_type="np",
        output=["latents", "audio_latents", "videos", "audio"],
    )
