"""python -m training STAGE FOLDER. `fast` needs `video`, and `check` needs all but `fast`; the rest can run at once."""

import argparse
import json
import math
import random
import time
import warnings
from pathlib import Path

START = time.time()
STAGES = {  # steps, batch, learning rate
    "video": (8000, 6, 4e-3),
    "fast": (2500, 4, 2e-3),
    "audio": (2500, 16, 2e-3),
    "transformer": (30000, 8, 2e-3),
    "check": (8, 48, 0.0),
}
SHIFT = 8.0
NOTICE = (
    "the demo model is a toy that shares H3's architecture and none of its weights; "
    'it draws prompts like "a red circle moving right"'
)


def describe(folder: Path) -> None:
    """The small files: schedules, and h3gen's defaults."""
    from diffusers import MiniMaxH3Scheduler

    from . import transformer, world

    MiniMaxH3Scheduler(shift=SHIFT).save_pretrained(folder / "scheduler")
    MiniMaxH3Scheduler(shift=transformer.AUDIO_SHIFT).save_pretrained(folder / "audio_scheduler")
    defaults = {
        "size": f"{world.WIDTH}x{world.HEIGHT}",
        "frames": world.FRAMES,
        "steps": STAGES["check"][0],
        "trained_frames": [22, world.FRAMES],
        "trained_pixels": [world.WIDTH * world.HEIGHT] * 2,
        "reference_edge": world.HEIGHT,
        "notice": NOTICE,
    }
    (folder / "h3gen.json").write_text(json.dumps(defaults, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, help="of training; for check, of sampling")
    parser.add_argument("--batch", type=int, help="clips a step; for check, the scenes to score")
    parser.add_argument("--rate", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=math.inf, help="finish by then, with fewer steps if need be")
    parser.add_argument("--resume", action="store_true", help="start from the folder's weights (not for fast)")
    parser.add_argument("--eager", action="store_true", help="without CUDA graphs")
    parser.add_argument("--shift", type=float, nargs="+", default=[SHIFT], help="video shifts for check")
    args = parser.parse_args()

    import torch

    from . import audio, check, fast, transformer, video
    from .fitting import Run

    warnings.simplefilter("ignore", FutureWarning)  # diffusers' audio VAE uses torch's older weight norm
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(args.seed)
    random.seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes = (
        given or usual for given, usual in zip((args.steps, args.batch, args.rate), STAGES[args.stage], strict=True)
    )
    graphs = device.type == "cuda" and not args.eager
    run = Run(args.stage, args.folder, device, *sizes, args.resume, graphs, START + args.seconds)
    run.log(f"started after {time.time() - START:.0f} s")
    if args.stage == "check":
        for shift in args.shift:
            check.check(run, shift)
    else:
        {"video": video, "fast": fast, "audio": audio, "transformer": transformer}[args.stage].train(run)
    if args.stage == "transformer":
        describe(args.folder)


if __name__ == "__main__":
    main()
