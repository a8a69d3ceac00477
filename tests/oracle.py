"""A tiny random H3 made of diffusers' and transformers' own classes, saved as a diffusers folder."""

import copy
import warnings
import zlib
from types import SimpleNamespace

import numpy as np
import torch

from h3gen.engine.weights.checkpoint import Checkpoint

VISION_TOKENS = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
VISION_TOKENS |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
PIXELS = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class State(Checkpoint):
    """A module's weights as a checkpoint."""

    name = identity = "state"

    def __init__(self, module):
        self._state = module.state_dict()
        self.shapes = {key: tuple(x.shape) for key, x in self._state.items()}

    def read(self, key, device):
        return self._state[key].to(device)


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


def tiny_components(vision_layers=1):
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
    vision = {"depth": vision_layers, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"deepstack_visual_indexes": list(range(vision_layers)), "num_position_embeddings": 16}
    ids = {f"{name}_token_id": 256 + n for n, name in enumerate(VISION_TOKENS)}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {character: n for n, character in enumerate([*sorted(ByteLevel.alphabet()), *VISION_TOKENS.values()])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(list(VISION_TOKENS.values()), special_tokens=True)
    return {
        "transformer": randomise(transformer),
        "vae": tiny_vae(),
        "audio_vae": audio_vae.eval(),
        "text_encoder": randomise(transformers.Qwen3VLForConditionalGeneration(config)),
        "tokenizer": tokenizer,
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=9.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=2.0),
    }


def lasting_components():
    """With both transformers, and weights that their names alone decide, so that a recording outlives a version."""
    components = tiny_components(vision_layers=2)
    components["transformer_ref"] = copy.deepcopy(components["transformer"])
    for name in ("transformer", "transformer_ref", "vae", "audio_vae", "text_encoder"):
        for key, x in components[name].named_parameters():
            noise = np.random.RandomState(zlib.crc32(f"{name}.{key}".encode())).standard_normal(x.shape)
            is_scale = "weight" in key or "alpha" in key
            values = noise * x[0].numel() ** -0.5 if x[0].numel() > 1 else 0.2 * noise + is_scale
            x.data = torch.from_numpy(values).float()
    for vae in (components["vae"], components["audio_vae"]):
        spread = np.linspace(0.5, 1.5, vae.config.latent_channels)
        vae.register_to_config(latents_mean=(1 - spread).tolist(), latents_std=spread.tolist())
    return components


def processor_without_torchvision():
    """What diffusers uses of Qwen3-VL's processor for text and images, with the released settings."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    return SimpleNamespace(
        create_mm_token_type_ids=lambda ids: [[int(token == 258) for token in row] for row in ids],
        image_processor=Qwen2VLImageProcessorPil(size={"shortest_edge": 2**16, "longest_edge": 2**24}, **PIXELS),
    )


def save(components, folder):
    for name, component in components.items():
        component.save_pretrained(folder / name, **({"max_shard_size": "1MB"} if name == "transformer" else {}))


def run_diffusers(components, *, prompt, seed, frames, steps, processor=None, **others):
    from diffusers import MiniMaxH3Blocks, MiniMaxH3ModularPipeline

    class ShortClips(MiniMaxH3ModularPipeline):
        min_duration = 0.0

    pipeline = MiniMaxH3Blocks().init_pipeline()
    pipeline.__class__ = ShortClips
    pipeline.update_components(**components)
    pipeline.processor = processor or processor_without_torchvision()
    return pipeline(
        prompt=prompt,
        num_frames=frames,
        num_inference_steps=steps + 1,
        generator=torch.Generator().manual_seed(seed),
        output_type="np",
        output=["latents", "audio_latents", "videos", "audio"],
        **others,
    )


def sizes(usual, reference_edge):
    """To go with the components: diffusers' names for what `h3gen.json` calls size and reference_edge."""
    canvas = {"canvas_short_edge": min(usual), "canvas_max_pixels": usual[0] * usual[1]}
    return canvas | {"reference_image_short_edge": reference_edge}
