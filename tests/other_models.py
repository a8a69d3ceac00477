"""Tiny random Flux and Florence-2 models, and inputs for them."""

import torch
from diffusers import FluxTransformer2DModel
from transformers import Florence2Config, Florence2ForConditionalGeneration

FLUX_TEXT_TOKENS, FLUX_IMAGE_TOKENS = 64, 448
IMAGE_TOKEN, IMAGE_TOKENS = 9, 17


def flux():
    torch.manual_seed(0)
    return FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(8, 12, 12),
    ).eval()


@torch.no_grad()
def run_flux(model, mask=None):
    torch.manual_seed(1)
    return model(
        hidden_states=torch.randn(1, FLUX_IMAGE_TOKENS, 8).to(model.dtype),
        encoder_hidden_states=torch.randn(1, FLUX_TEXT_TOKENS, 16).to(model.dtype),
        pooled_projections=torch.randn(1, 16).to(model.dtype),
        timestep=torch.tensor([0.5]),
        img_ids=torch.randint(20, (FLUX_IMAGE_TOKENS, 3)).float(),
        txt_ids=torch.zeros(FLUX_TEXT_TOKENS, 3),
        joint_attention_kwargs={"attention_mask": mask},
    ).sample


def florence_config():
    text = {"model_type": "bart", "vocab_size": 64, "d_model": 64, "max_position_embeddings": 128, "init_std": 0.1}
    for half in ("encoder", "decoder"):
        text |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 64}
    stage = {"depths": 1, "patch_size": 7, "patch_stride": 4, "patch_padding": 3, "patch_prenorm": False}
    stage |= {"embed_dim": 32, "num_heads": 1, "num_groups": 4}
    vision = {key: [value] for key, value in stage.items()} | {"window_size": 4, "projection_dim": 64}
    return Florence2Config(text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN)


def florence(config=None):
    torch.manual_seed(0)
    return Florence2ForConditionalGeneration(config or florence_config()).eval()


def florence_inputs(padding=0):
    torch.manual_seed(1)
    ids = torch.randint(IMAGE_TOKEN + 1, 64, (2, 80))
    ids[:, :IMAGE_TOKENS] = IMAGE_TOKEN
    mask = torch.ones_like(ids)
    mask[1, 80 - padding :] = 0
    return {"input_ids": ids, "attention_mask": mask, "pixel_values": torch.randn(2, 3, 16, 16)}


@torch.no_grad()
def run_florence(model, padding=0):
    return model(**florence_inputs(padding), decoder_input_ids=torch.randint(10, 64, (2, 70))).logits
