"""LTX-2's diffusers names as the official ones, without the product's key maps, and a tiny model in those layouts."""

import json
import re
import shutil

import torch

from .layouts import state_of, write

DIT = "model.diffusion_model."
_NAMES = {
    "transformer": {
        r"^(audio_)?proj_in": r"\1patchify_proj",
        r"^(audio_)?time_embed": r"\1adaln_single",
        r"prompt_adaln\.": "prompt_adaln_single.",
        r"av_cross_attn_(video|audio)_scale_shift": r"av_ca_\1_scale_shift_adaln_single",
        r"av_cross_attn_\w+_(a2v|v2a)_gate": r"av_ca_\1_gate_adaln_single",
        r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
        r"norm_([qk])": r"\1_norm",
        "^": DIT,
    },
    "connectors": {
        r"^(\w*)text_proj_in": r"text_embedding_projection.\1aggregate_embed",
        r"^(\w+)_connector": DIT + r"\1_embeddings_connector",
        "transformer_blocks": "transformer_1d_blocks",
        r"norm_([qk])": r"\1_norm",
    },
    "vae": {
        r"down_blocks\.(\d)\.downsamplers\.0": lambda found: f"down_blocks.{2 * int(found[1]) + 1}",
        r"down_blocks\.(\d)\.resnets": lambda found: f"down_blocks.{2 * int(found[1])}.resnets",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda found: f"up_blocks.{2 * int(found[1]) + 1}",
        r"up_blocks\.(\d)\.resnets": lambda found: f"up_blocks.{2 * int(found[1]) + 2}.resnets",
        r"encoder\.mid_block": "encoder.down_blocks.8",
        r"decoder\.mid_block": "decoder.up_blocks.0",
        "resnets": "res_blocks",
    },
    "diffusion_decoder": {
        r"timestep_embedder\.linear_1": "mlp.0",
        r"timestep_embedder\.linear_2": "mlp.2",
        r"to_out\.0": "proj",
        r"to_q\.": "qkv.",
        r"norm_([qk])": r"\1_norm",
    },
    "audio_vae": {"^": "audio_vae."},
    "vocoder": {
        "upsamplers": "ups",
        "resnets": "resblocks",
        "conv_in": "conv_pre",
        "conv_out": "conv_post",
        "act_out": "act_post",
        r"downsample\.filter": "downsample.lowpass.filter",
        "^": "vocoder.",
    },
    "latent_upsampler": {},
}


def official(component, state):
    """Convert a component's tensors, which may be on the meta device, to the official layout."""
    out = {}
    for key, x in state.items():
        if component == "diffusion_decoder" and re.search(r"\.to_[qkv]\.", key):
            if ".to_q." not in key:
                continue
            x = torch.cat([state[key.replace("to_q", name)] for name in ("to_q", "to_k", "to_v")])
        key = re.sub("^latents_(mean|std)", r"per_channel_statistics.\1-of-means", key)
        for pattern, replacement in _NAMES[component].items():
            key = re.sub(pattern, replacement, key)
        out[key] = x
    return out


def having(state, pattern):
    return {key: x for key, x in state.items() if re.search(pattern, key)}


def whole(states):
    """Make the one file of 2.0 or 2.3, from each component's official tensors."""
    vae = states["vae"] | {"per_channel_statistics.channel": torch.ones(4)}
    others = (states[name] for name in ("transformer", "connectors", "audio_vae", "vocoder"))
    return {f"vae.{key}": x for key, x in vae.items()} | {key: x for state in others for key, x in state.items()}


def split(states):
    """Make the files of 2.5, less Gemma's own tensors."""
    decoder = states["diffusion_decoder"] | {"decoder.type_emb": states["vae"]["per_channel_statistics.std-of-means"]}
    return {
        "transformer": states["transformer"] | having(states["connectors"], "^model"),
        "projection": having(states["connectors"], "^text"),
        "vae": states["vae"],
        "diffusion_vae": having(states["vae"], "^encoder") | {key: x.clone() for key, x in decoder.items()},
        "audio_vae": states["audio_vae"] | states["vocoder"],
    }


def states_of(model):
    return {name: official(name, state_of(model / name)) for name in _NAMES if (model / name).exists()}


def _start(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(model / "h3gen.json", folder)
    return states_of(model)


# 2.0's connectors have no gates to count their heads by.
METADATA_2_0 = {"config": json.dumps({"transformer": {"connector_attention_head_dim": 16, "rope_type": "split"}})}


def export_single(model, folder, version):
    """Export a model as in the repositories of 2.0 and 2.3, with Gemma's folder put beside the files."""
    states, name = _start(model, folder), {"2.0": "ltx-2-19b", "2.3": "ltx-2.3-22b"}[version]
    metadata = METADATA_2_0 if version == "2.0" else {"model_version": "2.3.0"}
    write(folder / f"{name}-distilled.safetensors", whole(states), metadata=metadata)
    write(folder / f"{name[:-4]}-spatial-upscaler-x2-1.0.safetensors", states["latent_upsampler"])
    for component in "text_encoder", "tokenizer":
        shutil.copytree(model / component, folder / "gemma-3-12b-it", dirs_exist_ok=True)
    return folder


def export_split(model, folder):
    """Export a model as in the repository of 2.5, which is also a ComfyUI `models` folder."""
    states, stated = _start(model, folder), {"model_version": "2.5.0"}
    files, config = split(states), json.loads((model / "diffusion_decoder/config.json").read_text())
    decoder = {
        name: config[f"decoder_{name}"] for name in ("head_dim", "stage_channels", "stage_depths", "stage5_kernel")
    }
    decoder["stage_kernels"] = [*config["decoder_stage_kernels"], config["decoder_stage5_kernel"]]
    decoder["upsamples"] = [
        *zip(config["decoder_upsample_strides"], config["decoder_upsample_channel_reductions"], strict=True)
    ]
    source = {"gemma_source_checkpoint": json.dumps({"gemma_version": "gemma4-12b-ltx-v1"})}
    tokenizer = torch.tensor(list((model / "tokenizer/tokenizer.json").read_bytes()), dtype=torch.uint8)
    gemma = state_of(model / "text_encoder") | files["projection"] | {"tokenizer_json": tokenizer}
    for name, state, metadata in (
        ("diffusion_models/ltx-2.5-22b-distilled-transformer-bf16", files["transformer"], stated | source),
        (
            "text_encoders/gemma4-12b-with-proj-ltx-2.5-bf16",
            gemma,
            {"gemma_config": (model / "text_encoder/config.json").read_text()},
        ),
        ("vae/ltx-2.5-video-vae-conv-bf16", files["vae"], stated),
        (
            "vae/ltx-2.5-video-vae-bf16",
            files["diffusion_vae"],
            stated | {"config": json.dumps({"vae": {"decoder": decoder}})},
        ),
        ("vae/ltx-2.5-audio-vae-bf16", files["audio_vae"], stated),
        ("latent_upscale_models/ltx-2.5-latent-spatial-upscaler-x2-bf16-1.0", states["latent_upsampler"], None),
    ):
        write(folder / f"{name}.safetensors", state, metadata=metadata)
    return folder


def export_comfy(model, folder, version):
    """Export the community's repacks, in which 2.0's connectors and 2.3's text projection have their own files."""
    states, name = _start(model, folder), {"2.0": "LTX2", "2.3": "LTX23"}[version]
    transformer, connectors = states["transformer"], states["connectors"]
    if version == "2.0":
        write(folder / "text_encoders/ltx-2-19b-embeddings_connector.safetensors", connectors, metadata=METADATA_2_0)
    else:
        transformer |= having(connectors, "^model")
        write(folder / "text_encoders/ltx-2.3_text_projection.safetensors", having(connectors, "^text"))
    write(folder / f"diffusion_models/ltx-{version}-distilled_transformer_only.safetensors", transformer)
    write(folder / f"vae/{name}_video_vae.safetensors", states["vae"])
    write(folder / f"vae/{name}_audio_vae.safetensors", states["audio_vae"] | states["vocoder"])
    write(folder / f"latent_upscale_models/ltx-{version}-spatial-upscaler-x2.safetensors", states["latent_upsampler"])
    for component in "text_encoder", "tokenizer":
        shutil.copytree(model / component, folder / "text_encoders/gemma-3", dirs_exist_ok=True)
    return folder
