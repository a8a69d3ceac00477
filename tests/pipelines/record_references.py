"""Records diffusers' latents for references that it reads only with torchvision and torchaudio.

With both installed, from the repository's root: python -m tests.pipelines.record_references
"""

import tempfile
from pathlib import Path

from safetensors.torch import save_file

from .. import media, oracle

RECORDING = Path(__file__).with_name("references.safetensors")
REQUEST = {"prompt": "<Video 1> sings <Audio 2>", "seed": 11, "frames": 56, "steps": 2}
USUAL_SIZE, REFERENCE_EDGE, SIZE = (128, 96), 256, (64, 32)
VIDEO_PIXELS = {"shortest_edge": 4096, "longest_edge": 60_000}  # the longest video here is shrunk, as a real one is


def references(folder):
    """A long video with mono audio, an image, stereo audio, and two videos of under 22 frames."""

    def frames(count, width, height):
        return [media.pattern(width, height, n) for n in range(count)]

    mono, stereo = media.tones(44100, 3, 1), media.tones(22050, 0.71, 2)
    return [
        ("video", media.footage(folder / "long.mkv", frames(90, 80, 60), fps=30, sound=mono, rate=44100)),
        ("image", media.picture(folder / "face.png", 90, 100)),
        ("audio", media.footage(folder / "voice.wav", sound=stereo, rate=22050)),
        ("video", media.footage(folder / "slow.mkv", frames(9, 50, 70), fps=12)),
        ("video", media.footage(folder / "fast.mkv", frames(30, 64, 64), fps=48)),
    ]


def record():
    import diffusers
    import transformers
    from diffusers.modular_pipelines import minimax_h3

    components = oracle.lasting_components()
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size={"shortest_edge": 2**16, "longest_edge": 2**24}, **oracle.PIXELS),
        components["tokenizer"],
        transformers.Qwen3VLVideoProcessor(size=VIDEO_PIXELS, **oracle.PIXELS),
    )
    with tempfile.TemporaryDirectory() as folder:
        loaded = [
            getattr(minimax_h3, f"MiniMaxH3{kind.title()}Reference").from_file(path)
            for kind, path in references(Path(folder))
        ]
    components |= oracle.sizes(USUAL_SIZE, REFERENCE_EDGE)
    out = oracle.run_diffusers(
        components, **REQUEST, width=SIZE[0], height=SIZE[1], references=loaded, processor=processor
    )
    latents = {"video": out["latents"][0].contiguous(), "audio": out["audio_latents"].contiguous()}
    save_file(latents, RECORDING, {module.__name__: module.__version__ for module in (diffusers, transformers)})


if __name__ == "__main__":
    record()
