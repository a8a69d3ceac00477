import json
import re
import shutil
import warnings

import pytest
import torch

from h3gen.engine.errors import InputError
from h3gen.engine.numerics import relative_error
from h3gen.vae.h3.audio import AudioDecoder, open_audio
from h3gen.vae.ltx2.audio import AudioChain, open_audio_vae, open_vocoder

from ..ltx2_models import with_statistics
from ..oracle import statistics


@pytest.fixture
def saved(tmp_path):
    """Every length, weight and filter is random, and no filter is symmetric, so none can be swapped or reversed."""
    from diffusers import AutoencoderKLMiniMaxH3Audio

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        vae = AutoencoderKLMiniMaxH3Audio(
            **{"encoder_dim": 4, "latent_dim": 64, "num_attention_heads": 2, "decoder_dim": 32, **statistics(32)},
            **{"decoder_rates": (5, 20, 8), "decoder_kernel_sizes": (9, 40, 16), "sampling_rate": 32000},
        )
    for key, x in vae.decoder.state_dict().items():
        x += torch.randn_like(x) * (0.3 if ".act." in key else 0.05) + 2 * bool(re.match(r"ups.*_g", key))
    vae.save_pretrained(tmp_path)
    return vae.requires_grad_(False)


def test_h3s_audio_is_diffusers(saved, tmp_path, cpu):
    decoder = AudioDecoder(*open_audio(tmp_path, lambda: None), cpu)
    mean, std = (torch.tensor(saved.config[name])[:, None] for name in ("latents_mean", "latents_std"))
    for length in 1, 7:
        latent = torch.randn(2, 32, length)
        want = saved.decode(latent * std + mean).sample[:, 0]
        waveform = torch.from_numpy(decoder(latent, length / 40))
        assert (want[0] - want[1]).std() > 0.01 and want.abs().median() < 0.9
        assert waveform.shape == (2, 800 * length) and relative_error(waveform, want) < 1e-5


@pytest.mark.parametrize("rates", [[5, 20], [5, 20, 0], [5, 20, "8"]])
def test_rates_that_do_not_suit_the_weights_are_refused_from_the_header(saved, tmp_path, rates):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"decoder_rates": rates}))
    with pytest.raises(InputError, match="is not that of H3's audio VAE"):
        open_audio(tmp_path, lambda: None)


@pytest.mark.parametrize("extended", [False, True])
def test_ltx2s_audio_is_diffusers_with_every_branch_and_width(tmp_path, cpu, extended):
    from diffusers import AutoencoderKLLTX2Audio
    from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder, LTX2VocoderWithBWE

    vae = with_statistics(AutoencoderKLLTX2Audio(base_channels=16, latent_channels=1, num_res_blocks=1))
    vocoder = LTX2VocoderWithBWE(hidden_channels=128, bwe_hidden_channels=64) if extended else LTX2Vocoder(128, 64)
    for key, x in vocoder.state_dict().items():
        x += torch.randn_like(x) * (0.3 if ".act." in key else 0.5 * len(x) ** -0.5 if "upsamplers" in key else 0.03)
        x *= 0.03 if extended and "conv_out" in key else 1  # so that few samples clip
    vae.save_pretrained(tmp_path / "vae")
    vocoder.requires_grad_(False).save_pretrained(tmp_path / "vocoder")
    chain = AudioChain(open_audio_vae(tmp_path / "vae"), open_vocoder(tmp_path / "vocoder"), cpu)

    latents = torch.randn(2, 1, 4, 16)
    want = vocoder(vae.decode(latents * vae.latents_std + vae.latents_mean).sample)
    waveform = torch.from_numpy(chain(latents[0], 0.13))
    assert (want[0] - want[1]).std() > 0.001 and want.abs().median() < 0.9
    assert waveform.shape == want[0].shape and relative_error(waveform, want[0]) < 1e-5


@pytest.mark.parametrize(
    ("opener", "folder", "name", "value"),
    [
        (open_audio_vae, "audio_vae", "causality_axis", "width"),
        (open_vocoder, "vocoder", "bwe_final_act_fn", "tanh"),
        (open_vocoder, "vocoder", "hop_length", 160),
    ],
)
def test_a_setting_that_no_shape_shows_is_never_ignored(ltx2_folder, tmp_path, opener, folder, name, value):
    config = shutil.copytree(ltx2_folder() / folder, tmp_path / folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {name: value}))
    with pytest.raises(InputError, match=f"{name.removeprefix('bwe_')} is '?{value}"):
        opener(config.parent)


def test_an_empty_list_of_attention_resolutions_means_none(ltx2_folder, tmp_path):
    config = shutil.copytree(ltx2_folder() / "audio_vae", tmp_path / "audio_vae") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_resolutions": []}))
    assert open_audio_vae(config.parent)[1].shapes == open_audio_vae(ltx2_folder() / "audio_vae")[1].shapes


def test_an_audio_vae_with_attention_is_refused(tmp_path):
    from diffusers import AutoencoderKLLTX2Audio

    vae = AutoencoderKLLTX2Audio(base_channels=16, latent_channels=1, num_res_blocks=1, attn_resolutions=(64,))
    vae.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="attn"):
        open_audio_vae(tmp_path)
