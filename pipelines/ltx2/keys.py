"""The official names of the transformer's and the connectors' tensors, and diffusers'. No tensor is reshaped."""

import re
from collections.abc import Callable

from ...engine.keymap import Stored

_TO_DIFFUSERS = {
    "q_norm": "norm_q",
    "k_norm": "norm_k",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
    "text_embedding_projection.aggregate_embed": "text_proj_in",
}
for _prefix, _stream in ("", "video"), ("audio_", "audio"):
    _TO_DIFFUSERS |= {
        f"{_prefix}patchify_proj": f"{_prefix}proj_in",
        f"{_prefix}adaln_single": f"{_prefix}time_embed",
        f"{_prefix}prompt_adaln_single": f"{_prefix}prompt_adaln",
        f"scale_shift_table_a2v_ca_{_stream}": f"{_stream}_a2v_cross_attn_scale_shift_table",
        f"av_ca_{_stream}_scale_shift_adaln_single": f"av_cross_attn_{_stream}_scale_shift",
        f"{_stream}_embeddings_connector.transformer_1d_blocks": f"{_stream}_connector.transformer_blocks",
        f"{_stream}_embeddings_connector.learnable_registers": f"{_stream}_connector.learnable_registers",
        f"text_embedding_projection.{_stream}_aggregate_embed": f"{_stream}_text_proj_in",
    }


def _renamer(names: dict[str, str]) -> Callable[[str], str]:
    """Of whole segments, since several are parts of others."""
    pattern = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, names))})(?![^.])")
    return lambda key: pattern.sub(lambda found: names[found[0]], key)


to_diffusers = _renamer(_TO_DIFFUSERS)
in_official = _renamer({name: official for official, name in _TO_DIFFUSERS.items()})


def in_diffusers(name: str) -> Stored:
    """A canonical tensor's parts."""
    if stacked := re.search(r"\.to_(qkv|kv)\.", name):
        return Stored(tuple(name.replace(stacked[0], f".to_{part}.") for part in stacked[1]))
    return Stored((name,))
