"""diffusers' own H3 modules on a synthetic model's weights, and a clip from its own pipeline blocks."""

import gc
from functools import partial

import torch

from h3gen.engine.measure.timing import StageTimer
from h3gen.pipelines.h3 import checkpoint
from h3gen.pipelines.h3.config import FPS
from h3gen.vae.h3.audio import audio_shapes
from h3gen.vae.h3.checkpoint import in_diffusers


def _stored(weight, names, reorder):
    return zip(names, (reorder(weight) if reorder else weight).chunk(len(names)), strict=True)


def transformer(synthetic, device):
    """Diffusers' transformer, in the types that `from_pretrained` gives it for bf16."""
    from diffusers import MiniMaxH3Transformer3DModel

    config = synthetic.transformer
    with torch.device("meta"):
        model = MiniMaxH3Transformer3DModel(
            num_layers=config.layers,
            num_refiner_layers=config.refiner_layers,
            num_attention_heads=config.heads,
            hidden_size=config.width,
            ffn_dim=config.hidden,
            text_dim=config.text_width,
            time_embed_hidden_dim=config.time_hidden,
            time_embed_dim=config.time_width,
        )
    source, state = synthetic.open_transformer().weights, {}
    for name in source.shapes:
        state |= _stored(source.read(name, device), *checkpoint.in_diffusers(name))
    state |= {key: x.float() for key, x in state.items() if key.split(".")[0] in model._keep_in_fp32_modules}
    model.load_state_dict(state, assign=True)
    model.rope = type(model.rope)().to(device)
    return model.eval().requires_grad_(False)


def vae(synthetic, device):
    """The decoding half of diffusers' VAE, in the types that `from_pretrained` gives it for fp16."""
    from diffusers import AutoencoderKLMiniMaxH3

    source, state = synthetic.open_decoder("vae"), {}
    config = source.config
    with torch.device("meta"):
        model = AutoencoderKLMiniMaxH3(
            decoder_num_layers=config.layers,
            decoder_num_attention_heads=config.heads,
            latents_mean=config.mean,
            latents_std=config.std,
        )
    del model.encoder, model.quant_conv
    for name in source.weights.shapes:
        weight = source.weights.read(name, device)
        weight = weight.float() if set(name.split(".")) & set(model._keep_in_fp32_modules) else weight.half()
        state |= _stored(weight, *in_diffusers(name))
    model.load_state_dict(state, assign=True)
    model.decoder.rope.inv_freq = (config.rope_theta ** (-torch.arange(8) / 8)).to(device)
    return model.eval().requires_grad_(False)


def audio_vae(synthetic, device):
    from diffusers import AutoencoderKLMiniMaxH3Audio

    model, source = (
        AutoencoderKLMiniMaxH3Audio(**synthetic.audio_vae),
        synthetic.weights(audio_shapes(synthetic.audio_vae)),
    )
    model.load_state_dict({key: source.read(key, device) for key in source.shapes}, strict=False)
    return model.to(device).eval().requires_grad_(False)


@torch.no_grad()
def encode(synthetic, device, ids):
    """A prompt's states from transformers' language layers, and the phases. `load` is their way from host memory."""
    from transformers import Qwen3VLTextConfig, Qwen3VLTextModel

    config, source = Qwen3VLTextConfig(**synthetic.text_encoder), synthetic.open_text_encoder().weights
    timer, torch_device = StageTimer(device), device.torch_device
    with torch.device("meta"):
        model = Qwen3VLTextModel(config).eval()
    model.norm, model.rotary_emb = torch.nn.Identity(), type(model.rotary_emb)(config)
    drawn = ((key, source.read(key, torch_device)) for key in source.shapes)
    model.load_state_dict({key: torch.zeros_like(x, device="cpu").copy_(x) for key, x in drawn}, assign=True)
    with timer.stage("load"):
        model.to(torch_device)
    ids = torch.tensor([ids], device=torch_device)
    model(ids, use_cache=False)
    with timer.stage("encode"):
        states = model(ids, use_cache=False).last_hidden_state[0].cpu()
    return states, timer.report()


def clip(synthetic, device, plan, text_tokens, shifts, path):
    """One clip to an MP4, and its phases as a run record has them. Each module is warmed up, and then freed.

    A LoRA would be fused into the weights, so there is none. Frames become bytes on the device, which is the quickest
    way into `encode_video`.
    """
    from diffusers import MiniMaxH3Scheduler
    from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3 as blocks
    from diffusers.utils import encode_video

    timer, torch_device, (width, height) = StageTimer(device), device.torch_device, plan.size

    def loaded(step, **components):
        pipeline = step().init_pipeline()
        pipeline.update_components(**components)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def denoised():
        schedulers = dict(zip(("scheduler", "audio_scheduler"), map(MiniMaxH3Scheduler, shifts), strict=True))
        pipeline = loaded(
            blocks.MiniMaxH3CoreDenoiseStep, transformer=transformer(synthetic, torch_device), **schedulers
        )
        generator = torch.Generator().manual_seed(plan.seed)
        text = torch.randn(1, text_tokens, synthetic.transformer.text_width, generator=generator).to(
            torch_device, torch.bfloat16
        )
        prompt = {"prompt_embeds": text, "text_token_tags": torch.full((text_tokens,), pipeline.text_tag)}
        denoise = partial(pipeline, **prompt, width=width, height=height, num_frames=plan.frames, generator=generator)
        denoise(num_inference_steps=2)  # it counts noise levels, so this is one forward
        with timer.stage("denoise"):
            state = denoise(num_inference_steps=plan.steps + 1)
        return state.get("latents"), state.get("audio_latents")

    def decoded(video, audio):
        pipeline = loaded(
            blocks.MiniMaxH3DecodeStep, vae=vae(synthetic, torch_device), audio_vae=audio_vae(synthetic, torch_device)
        )
        decode = partial(pipeline, audio_latents=audio, output_type="pt")
        decode(latents=video[:, :, :7])
        with timer.stage("decode"):
            state = decode(latents=video)
            frames = (state.get("videos")[0] * 255).round().byte().movedim(1, 3).contiguous().cpu()
        return frames, state.get("audio")[0], state.get("sampling_rate")

    frames, waveform, rate = decoded(*_freeing(denoised))
    with timer.stage("write"):
        encode_video(frames, FPS, str(path), waveform, rate)
    return timer.report()


def _freeing(function):
    result = function()
    gc.collect()
    torch.cuda.empty_cache()
    return result
