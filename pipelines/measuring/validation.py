"""`h3gen validate-vae`: every decoder that a model has, timed and compared on one latent."""

import gc
import statistics
from dataclasses import asdict, replace
from typing import Any

import torch

from ...engine.errors import RunError
from ...engine.files import PathLike
from ...engine.measure.metrics import compare_frames
from ...engine.measure.record import Progress, Run, environment
from ...engine.measure.timing import StageTimer
from ...vae.decoder import Frames
from ...vae.options import faults, require_limit
from ..decoding import Choice, Decoders
from ..outputs.latents import Latents, decoding_seed
from ..request import MAX_REPEAT, require_count
from ..runner import Runner

VALIDATION_FORMAT = 1


def validate(
    runner: Runner,
    latents: Latents | PathLike,
    repeat: int,
    min_psnr: float | None,
    min_psnr_full: float,
    progress: Progress | None,
) -> tuple[dict[str, Any], dict[str, Frames]]:
    """Time and compare the decoders. Return the results, and the frames of each decoder that gave any."""
    require_count("--repeat", repeat, MAX_REPEAT)
    min_psnr = runner.decoders.min_psnr if min_psnr is None else min_psnr
    require_limit("--min-psnr", min_psnr)
    require_limit("--min-psnr-full", min_psnr_full)
    runner.require_own({"min_psnr_full": min_psnr_full})
    latents = latents if isinstance(latents, Latents) else Latents.load(latents)
    decoders = runner.decoders.for_model(runner.model.for_latents(latents.request))
    with runner.running(progress) as run:
        return _compare(decoders, latents, repeat, min_psnr, min_psnr_full, run)


def _compare(
    decoders: Decoders, latents: Latents, repeat: int, min_psnr: float, min_psnr_full: float, run: Run
) -> tuple[dict[str, Any], dict[str, Frames]]:
    decoders.require_family(latents)
    choices, pairs = decoders.trial(min_psnr, min_psnr_full, run)
    with run.planning():
        latents = decoders.adopt(replace(latents, audio=None), next(iter(choices.values()))[0], run)
        decoders.require_decodable(latents, decoders.plan(list(choices.values()), run))
        decoders.require_room(choices.values(), latents)

    reports, clips = {}, {}
    for done, (label, choice) in enumerate(choices.items()):
        run.progress("decode", done, len(choices))
        reports[label], frames = _measure(decoders, choice, latents, repeat)
        reports[label]["weights"] = decoders.model.decoder(choice[0]).weights.name
        if frames is not None:
            clips[label] = frames
    run.progress("decode", len(choices), len(choices))

    comparisons = []
    for label, against, limit in pairs:
        comparison: dict[str, Any] = {"decoder": label, "against": against, "min_psnr": limit}
        actual, expected = clips.get(label), clips.get(against)
        if actual is None or expected is None:
            found = [f"{label if actual is None else against} gave non-finite values"]
        else:
            difference = compare_frames(actual, expected)
            comparison |= asdict(difference)
            found = [] if limit is None else faults(difference, limit)
        comparisons.append(comparison | {"faults": found})
        run.progress("compare", len(comparisons), len(pairs))
    return {
        "format": VALIDATION_FORMAT,
        "passed": not any(comparison["faults"] for comparison in comparisons),
        "model": run.record.model,
        "latent": list(latents.video.shape),
        "repeat": repeat,
        "decoders": reports,
        "comparisons": comparisons,
        "environment": environment(decoders.device),
        "warnings": run.warnings,
    }, clips


def _measure(decoders: Decoders, choice: Choice, latents: Latents, repeat: int) -> tuple[dict[str, Any], Frames | None]:
    """Time one decoder, and return its report and frames. It is loaded afresh, so that its peak memory is its own."""
    latent = latents.video
    decoders.memory.make_room(decoders.footprint(choice, latent.shape[1:]))
    gc.collect()
    torch.cuda.empty_cache()
    decoder, timer = (
        decoders.build(choice, latent.shape[1:]).seeded(decoding_seed(latents)),
        StageTimer(decoders.device),
    )
    try:
        with timer.stage("first"):
            frames = decoder(latent)
    except RunError:
        return decoder.report(), None
    for n in range(repeat):
        with timer.stage(f"warm {n}"):
            for _ in decoder.stream(latent):
                pass
    stages = timer.report()
    return decoder.report() | {
        "seconds": statistics.median(stages[f"warm {n}"]["seconds"] for n in range(repeat)),
        "first_seconds": stages["first"]["seconds"] + stages["compile"]["seconds"],
        "peak_bytes": max(stage["peak_bytes"] for stage in stages.values()),
    }, frames
