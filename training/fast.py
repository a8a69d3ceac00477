"""The Fast VAE: the video decoder less its middle layer, with shifted windows for tiles, distilled from the whole."""

import copy

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3
from safetensors.torch import save_file
from torch import Tensor, nn

from . import video, world
from .fitting import Run, fit

WINDOW, SHIFTS, TOKENS = (5, 16, 16), ((0, 0, 0), (2, 8, 8)), 5


class FastDecoder(nn.Module):
    """Diffusers' layers, with the windows as masks over all voxels and then each block's global tokens."""

    def __init__(self, vae: AutoencoderKLMiniMaxH3, grid: tuple[int, int, int]) -> None:
        super().__init__()
        self.post_quant_conv, self.decoder = copy.deepcopy(vae.post_quant_conv), copy.deepcopy(vae.decoder)
        del self.decoder.transformer_blocks[1]
        self._grid, self._blocks = grid, -(-grid[0] // WINDOW[0])
        self._layers = [self._windows(shift, vae.device) for shift in SHIFTS]

    def _windows(self, shift: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The attention mask, and RoPE's cosines and sines."""
        cells, size = torch.cartesian_prod(*map(torch.arange, self._grid)), torch.tensor(WINDOW)
        shifted, owners = cells + torch.tensor(shift), torch.arange(self._blocks).repeat_interleave(TOKENS)
        window = (shifted // size).unique(dim=0, return_inverse=True)[1]
        together, owned = window[:, None] == window, cells[:, :1] // WINDOW[0] == owners
        touched = together.float() @ owned.float() > 0
        mask = torch.cat([torch.cat([together, touched], 1), torch.cat([owned.T, owners[:, None] == owners], 1)])
        centres = F.pad((2 * (shifted % size) + 1) / size - 1, (0, 0, 0, len(owners)))
        return mask.to(device), *self.decoder.rope(centres[None].to(device))

    def forward(self, latents: Tensor) -> Tensor:
        decoder = self.decoder
        voxels = decoder.proj_in(self.post_quant_conv(latents).flatten(2).mT)
        tokens = F.pad(decoder.register_tokens, (0, 0, 0, 1)).repeat(len(voxels), self._blocks, 1)
        x = torch.cat([voxels.float(), tokens], 1)
        for block, (mask, cos, sin) in zip(decoder.transformer_blocks, self._layers, strict=True):
            attn, normed = block.attn, block.norm1(x)
            q, k, v = (to(normed).unflatten(2, (attn.heads, -1)) for to in (attn.to_q, attn.to_k, attn.to_v))
            q, k = (_rotated(attn.norm_q(part.float()), cos, sin).to(v.dtype) for part in (q, k))
            with nn.attention.sdpa_kernel([nn.attention.SDPBackend.EFFICIENT_ATTENTION, nn.attention.SDPBackend.MATH]):
                mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)), mask)
            x = x + attn.to_out[0](mixed.transpose(1, 2).flatten(2)) * block.scale1
            x = x + block.ff(block.norm2(x)) * block.scale2
        patches = decoder.proj_out(decoder.norm_out(x[:, : voxels.shape[1]])).view(-1, *self._grid, 3, 4, 16, 16)
        return patches.permute(0, 4, 1, 5, 2, 6, 3, 7).flatten(6, 7).flatten(4, 5).flatten(2, 3)

    def released_state(self) -> dict[str, Tensor]:
        """The weights under the released file's names: q, k and v interleaved by head, and SwiGLU's gate first."""
        state = self.decoder.state_dict() | self.post_quant_conv.state_dict(prefix="post_quant_conv.")
        for n, block in enumerate(self.decoder.transformer_blocks):
            for part in ("weight", "bias"):
                qkv = [state.pop(f"transformer_blocks.{n}.attn.to_{x}.{part}") for x in "qkv"]
                heads = torch.stack([x.unflatten(0, (block.attn.heads, -1)) for x in qkv], 1)
                value, gate = state.pop(f"transformer_blocks.{n}.ff.net.0.proj.{part}").chunk(2)
                state[f"blocks.{n}.attn.to_qkv.{part}"] = heads.flatten(0, 2)
                state[f"blocks.{n}.ff.w1.{part}"] = torch.cat([gate, value])
        for old, new in {"transformer_": "", "proj_in": "x_embedder", "to_out.0": "to_out", "net.2": "w2"}.items():
            state = {key.replace(old, new): x for key, x in state.items()}
        return state


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = x.tensor_split((cos.shape[-1] // 2, cos.shape[-1]), -1)
    return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def train(run: Run) -> None:
    teacher, clips = video.load(run), video.Clips(run, world.WIDTH)
    student = FastDecoder(teacher, (video.TILE_LATENTS, world.HEIGHT // 16, world.WIDTH // 16))

    def loss() -> dict[str, Tensor]:
        latents = clips.draw()[0]
        with run.autocast():
            with torch.no_grad():
                target = clips.levels(teacher.decode(latents).sample).clamp_(-video.MARGIN, 1 + video.MARGIN)
            kept = torch.cat([block[:, :, 3:] for block in student(latents).split(20, 2)], 2)
        return video.pixel_loss(clips.levels(kept), target)

    fit(run, student, [loss])
    (run.folder / "vae_fast").mkdir(exist_ok=True)
    state = {key: x.half().cpu().contiguous() for key, x in student.released_state().items()}
    save_file(state, run.folder / "vae_fast/fast_h3_vae.safetensors")
