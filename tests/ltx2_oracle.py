"""LTX-2's clip by diffusers' own pipelines, and its official sampling written out plainly on diffusers' modules."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from .ltx2_models import TEXT_LENGTH, tiny_scheduler

DISTILLED = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875]
REFINING = [0.909375, 0.725, 0.421875]
STG_BLOCK = 1  # of three
# guidance_scale=1 alone leaves three other passes on.
UNGUIDED = {
    f"{stream}{name}": value
    for stream in ("", "audio_")
    for name, value in {"guidance_scale": 1, "modality_scale": 1, "stg_scale": 0, "guidance_rescale": 0}.items()
}


def stock_pipeline(components, *, distilled, image=False, **others):
    from diffusers import LTX2ImageToVideoPipeline, LTX2Pipeline

    modules = {name: x for name, x in components.items() if name not in ("latent_upsampler", "diffusion_decoder")}
    modules |= {"scheduler": tiny_scheduler(distilled), **others}
    pipeline = (LTX2ImageToVideoPipeline if image else LTX2Pipeline)(**modules)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_diffusers(components, *, prompt, seed, size, frames, fps=24, stages=1, steps=None, image=None, **others):
    """Guided if it is given `steps`. The latents come back normalised. `refiner` is stage 2's transformer."""
    from diffusers import LTX2LatentUpsamplePipeline

    common = {"prompt": prompt, "num_frames": frames, "frame_rate": fps, "max_sequence_length": TEXT_LENGTH}
    common |= {"generator": torch.Generator().manual_seed(seed), "return_dict": False}
    common |= {} if image is None else {"image": Image.open(image)}
    refiner = others.pop("refiner", components["transformer"])
    guided = {"num_inference_steps": steps, "spatio_temporal_guidance_blocks": [STG_BLOCK], **others}
    options = guided if steps else {"sigmas": DISTILLED, **UNGUIDED}
    pipeline = stock_pipeline(components, distilled=not steps, image=bool(image))
    if stages == 2:
        half = {"width": size[0] // 2, "height": size[1] // 2}
        video, audio = pipeline(**common, **options, **half, output_type="latent")
        upsample = LTX2LatentUpsamplePipeline(vae=components["vae"], latent_upsampler=components["latent_upsampler"])
        (video,) = upsample(latents=video, output_type="latent", return_dict=False)
        options = {"latents": video, "audio_latents": audio, "noise_scale": REFINING[0], "sigmas": REFINING, **UNGUIDED}
        pipeline = stock_pipeline(components, distilled=True, image=bool(image), transformer=refiner)

    last = {}
    pipeline._callback_tensor_inputs = names = ["latents", "audio_latents"]
    watching = {"callback_on_step_end": lambda _, i, t, state: last.update(state) or state}
    watching["callback_on_step_end_tensor_inputs"] = names
    videos, sound = pipeline(**common, **options, **watching, width=size[0], height=size[1], output_type="np")
    video, audio = unpacked(last["latents"], last["audio_latents"], size)
    return SimpleNamespace(video=video, audio=audio, frames=255 * videos[0], sound=sound[0].numpy())


def unpacked(video, audio, size):
    video = video[0].T.unflatten(1, (-1, size[1] // 32, size[0] // 32))
    return video, audio[0].unflatten(1, (8, 16)).transpose(0, 1)


def packed(latent):
    return latent.flatten(2).mT


class Official:
    """Shares no code with h3gen. Noise is drawn as diffusers draws it."""

    def __init__(self, components, version, *, seed, frames, image=None):
        self.components, self.version, self.seed, self.frames, self.image = components, version, seed, frames, image
        self.pipeline = stock_pipeline(components, distilled=True)
        self.mean, self.std = (x.view(1, -1, 1, 1, 1) for x in self.pipeline.vae.buffers())
        self.transformer = copy.deepcopy(components["transformer"])
        for block in self.transformer.transformer_blocks:
            block.perturbed_attn = True
            for attention in (block.attn1, block.audio_attn1):
                attention.set_processor(_perturbable())
        # The gate of audio-to-video follows the audio's sigma, where diffusers gives it the video's timesteps.
        self.transformer.av_cross_attn_video_a2v_gate.register_forward_pre_hook(lambda _, inputs: (self.time,))

    @torch.no_grad()
    def __call__(self, prompt, size, *, stages=1, steps=None, negative=None):
        generator = torch.Generator().manual_seed(self.seed)
        first = size[0] // stages, size[1] // stages
        video = torch.randn(1, 8, self.frames // 8 + 1, first[1] // 32, first[0] // 32, generator=generator)
        audio = torch.randn(1, 8, round(self.frames / 24 * 25), 16, generator=generator).transpose(1, 2).flatten(2)
        sigmas = DISTILLED
        if steps:
            shifted = math.exp(2.05) / (math.exp(2.05) + 1 / np.linspace(1, 1 / steps, steps) - 1)
            sigmas = (1 - (1 - shifted) * 0.9 / (1 - shifted[-1])).tolist()
        ancestral = self.version == "2.5" and not steps
        video, audio = self.stage(packed(video), audio, first, sigmas, prompt, negative, ancestral)
        if stages == 2:
            latent = unpacked(video, audio, first)[0][None] * self.std + self.mean
            latent = (self.components["latent_upsampler"](latent) - self.mean) / self.std
            shape = latent.shape if self.image else packed(latent).shape
            noise, s = torch.randn(shape, generator=generator), REFINING[0]
            video = (1 - s) * packed(latent) + s * (packed(noise) if self.image else noise)
            noised = (1 - s) * audio + s * torch.randn(audio.shape, generator=generator)
            video, refined = self.stage(video, noised, size, REFINING, prompt, None, False)
            audio = audio if steps else refined
        return unpacked(video, audio, size)

    def stage(self, video, audio, size, sigmas, prompt, negative, ancestral):
        generator = torch.Generator().manual_seed(self.seed + 10000)
        free = torch.ones(1, video.shape[1], 1)
        clean = torch.zeros_like(video)
        if self.image:
            tokens = self.first_frame(size)
            free[:, : tokens.shape[1]], clean[:, : tokens.shape[1]] = 0, tokens
        text = self.text(prompt)
        for s, n in zip(sigmas, [*sigmas[1:], 0], strict=True):
            state = free * video + clean, audio
            x0 = self.x0(*state, free, size, s, text)
            if negative is not None:
                without = self.x0(*state, free, size, s, self.text(negative))
                perturbed = self.x0(*state, free, size, s, text, spatio_temporal_guidance_blocks=[STG_BLOCK])
                isolated = self.x0(*state, free, size, s, text, isolate_modalities=True)
                x0 = [guided(*passes) for passes in zip((3, 7), x0, without, perturbed, isolated, strict=True)]
            step = ancestral_step if ancestral and n else lambda x, x0, s, n, _: x + (n - s) * (x - x0) / s
            video, audio = (step(x, predicted, s, n, generator) for x, predicted in zip(state, x0, strict=True))
        return free * video + clean, audio

    def x0(self, video, audio, free, size, sigma, text, **others):
        self.time = torch.tensor([1000.0 * sigma])
        rows, columns = size[1] // 32, size[0] // 32
        marked = (torch.arange(video.shape[1]) < rows * columns).float().view(1, -1, 1)
        velocity, audio_velocity = self.transformer(
            *(video, audio, *text),
            **{"timestep": self.time * free[..., 0], "audio_timestep": self.time, "sigma": self.time},
            **{"num_frames": self.frames // 8 + 1, "height": rows, "width": columns, "fps": 24},
            **{"audio_num_frames": audio.shape[1], "use_cross_timestep": False, "video_keyframes_mask": marked},
            **{"return_dict": False, **others},
        )
        return video - sigma * free * velocity, audio - sigma * audio_velocity

    def text(self, prompt):
        states, mask, *_ = self.pipeline.encode_prompt(prompt, None, False, max_sequence_length=TEXT_LENGTH)
        return self.pipeline.connectors(states, mask, padding_side="left")[:2]

    def first_frame(self, size):
        from diffusers.pipelines.ltx2.utils import apply_image_conditioning_crf

        image = apply_image_conditioning_crf(np.array(Image.open(self.image)), 18 if self.version == "2.5" else 33)
        height, width, _ = image.shape
        assert height / width > size[1] / size[0], "this oracle crops only the top and the bottom"
        tall = math.ceil(height * size[0] / width)
        pixels = torch.tensor(image).permute(2, 0, 1)[None].float()
        pixels = torch.nn.functional.interpolate(pixels, (tall, size[0]), mode="bilinear", align_corners=False)
        pixels = pixels.narrow(2, (tall - size[1]) // 2, size[1])[:, :, None] / 127.5 - 1
        return packed((self.pipeline.vae.encode(pixels).latent_dist.mean - self.mean) / self.std)


def guided(cfg, c, negative, perturbed, isolated):
    g = c + (cfg - 1) * (c - negative) + 1 * (c - perturbed) + (3 - 1) * (c - isolated)
    return g * (0.7 * c.std() / g.std() + 0.3)


def ancestral_step(x, x0, s, n, generator):
    d = n * n / s
    a = (1 - n) / (1 - d)
    noise = torch.randn(x.shape, generator=generator)
    return a * (d / s * x + (1 - d / s) * x0) + math.sqrt(n**2 - (a * d) ** 2) * noise


def _perturbable():
    from diffusers.models.transformers.transformer_ltx2 import LTX2PerturbedAttnProcessor

    return LTX2PerturbedAttnProcessor()
