"""The demo model's world: one shape that crosses a black ground, and a tone that its colour decides."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
# Multiples of the audio latents' 40 a second: every latent starts at the same phase, so a waveform can be regressed.
PITCHES = {"red": 320, "green": 400, "blue": 480, "yellow": 640}

WIDTH, HEIGHT, FRAMES, FPS, SAMPLE_RATE = 448, 256, 73, 24, 32000
RADIUS = 42
SPEED = 2  # pixels a frame
LANES = (-32, -16, 0, 16, 32)  # pixels from a path to the frame's centre; chance picks one
EDGE = 2.0  # pixels from the ground to the full colour
LOUDNESS = 0.25


class Scene(NamedTuple):
    colour: str
    shape: str
    direction: str

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} moving {self.direction}"

    @property
    def numbers(self) -> tuple[int, int, int]:
        return [*COLOURS].index(self.colour), SHAPES.index(self.shape), [*DIRECTIONS].index(self.direction)

    @property
    def held_out(self) -> bool:
        """Whether the scene is in the quarter that training never shows, though it shows each pair of its words."""
        colour, shape, direction = self.numbers
        return (colour + direction) % len(COLOURS) == shape


SCENES = [Scene(*words) for words in itertools.product(COLOURS, SHAPES, DIRECTIONS)]


def spread(count: int) -> list[Scene]:
    """The first `count` scenes, in an order in which even the first few use every word."""
    return [SCENES[17 * n % len(SCENES)] for n in range(min(count, len(SCENES)))]


def paths(heading: Tensor, lane: Tensor) -> tuple[Tensor, Tensor]:
    """Starts and velocities [n, 2] as (x, y), for headings [n, 2] and lanes [n]."""
    middle = heading.new_tensor([WIDTH / 2, HEIGHT / 2]) + lane[:, None] * heading.flip(1)
    return middle - heading * SPEED * (FRAMES - 1) / 2, heading * SPEED


def depth(shape: Tensor, start: Tensor, velocity: Tensor, times: Tensor, width: int = WIDTH) -> Tensor:
    """How far each pixel lies inside its clip's shape, and negative outside: [n, frames, HEIGHT, width]."""
    centre = (start[:, None] + velocity[:, None] * times[:, None])[..., None, None]
    x = (torch.arange(width, device=start.device) + 0.5 - centre[:, :, 0]).abs()
    y = torch.arange(HEIGHT, device=start.device)[:, None] + 0.5 - centre[:, :, 1]
    circle = RADIUS - torch.hypot(x, y)
    square = torch.minimum(RADIUS - x, RADIUS - y.abs())
    triangle = torch.minimum(RADIUS - y, (RADIUS + y) / 2 - math.sqrt(3) / 2 * x)
    shape = shape.view(-1, 1, 1, 1)
    return torch.where(shape == 0, circle, torch.where(shape == 1, square, triangle))


def cover(inside: Tensor, edge: Tensor | float = EDGE) -> Tensor:
    return (inside / edge).add_(0.5).clamp_(0, 1)


def tones(samples: int) -> Tensor:
    """Each colour's tone: [colours, samples]."""
    turns = torch.tensor([*PITCHES.values()])[:, None] * torch.arange(samples) % SAMPLE_RATE / SAMPLE_RATE
    return LOUDNESS * torch.sin(2 * math.pi * turns)


def clip(scene: Scene, frames: int = FRAMES) -> tuple[Tensor, Tensor]:
    """One clip from torch's generator: uint8 [frames, HEIGHT, WIDTH, 3], and a waveform [2, samples]."""
    colour, shape, _ = scene.numbers
    lane = torch.tensor(LANES)[torch.randint(len(LANES), (1,))]
    start, velocity = paths(torch.tensor([DIRECTIONS[scene.direction]]).float(), lane)
    levels = (255 * cover(depth(torch.tensor([shape]), start, velocity, torch.arange(frames))[0])).round().byte()
    video = levels[..., None] * torch.tensor(COLOURS[scene.colour], dtype=torch.uint8)
    return video, tones(round(frames / FPS * SAMPLE_RATE))[colour].repeat(2, 1)
