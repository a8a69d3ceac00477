"""The page of each command. The template escapes every text, and the page holds no script and loads nothing."""

import base64
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ...engine.files import atomic
from ...pipelines.measuring import exhibits
from ...pipelines.measuring.readers import Recording
from ...vae.decoder import Frames
from . import charts, tables
from .tables import Results, Table

CLIP_BYTES = 1_000_000
ALL_CLIPS_BYTES = 5_000_000

Pair = tuple[str, str, Results]  # the names of the expected and the actual clip, and the distance of their pictures


def comparison_page(path: Path, results: Results, clips: Sequence[Recording]) -> None:
    picture = results["picture"]
    _write(
        path,
        "Comparison",
        {"A": results["a"], "B": results["b"], "Size": results["size"], "Frames": results["frames"]},
        verdict=tables.verdict(results),
        warnings=results["warnings"],
        tables=tables.comparison(results) + tables.record_differences(results),
        charts=_by_frame({"B against A": picture}),
        clips=dict(zip("AB", clips, strict=False)),
        pairs=[("A", "B", picture)] if clips else [],
    )


def validation_page(path: Path, results: Results, frames: Mapping[str, Frames]) -> None:
    seconds = {name: row["seconds"] for name, row in results["decoders"].items() if "seconds" in row}
    reference = "full" if "full" in results["decoders"] else "fast-ref"
    measured = {"{decoder} against {against}".format(**x): x for x in results["comparisons"] if "overall" in x}
    drawn = {}
    if seconds:
        order = sorted(seconds, key=lambda name: name != reference)
        drawn["Warm decode"] = charts.stage_bars([{name: {"decode": seconds[name]} for name in order}])
    if measured:
        points = {name: (seconds[x["decoder"]], x["overall"]["psnr"]) for name, x in measured.items()}
        drawn["Speed against quality"] = charts.speed_against_quality(points, "seconds", "PSNR, dB")
    _write(
        path,
        "Decoder check",
        {"Model": results["model"].get("name"), "Latent": results["latent"], **_machine(results)},
        verdict=tables.decoder_faults(results) or ["passed"],
        warnings=results["warnings"],
        tables=tables.decoders(results),
        charts=drawn | _by_frame(measured),
        clips={name: Recording(pixels) for name, pixels in frames.items()},
        pairs=[(x["against"], x["decoder"], x) for x in measured.values()],
    )


def profile_page(path: Path, results: Results, clips: Mapping[str, Recording], figures: Sequence[Table]) -> None:
    """`clips` are by row name."""
    request, baseline = results["request"], results["baseline"]
    rows = [row for row in results["rows"] if "stages" in row]
    others = [row for row in rows if row["distance"]]
    pictures = {row["name"]: row["distance"]["picture"] for row in others if row["distance"]["picture"]}
    drawn = {"Where the time goes": charts.stage_bars([charts.stage_seconds(results)])} if rows else {}
    if others:
        if pictures:
            quality, values = "PSNR, dB", [pictures[row["name"]]["overall"]["psnr"] for row in others]
        else:
            quality = "latents' error"
            values = [row["distance"]["latents"]["video"]["relative_error"] for row in others]
        points = {row["name"]: (row["speedup"], value) for row, value in zip(others, values, strict=True)}
        drawn["Speed against quality"] = charts.speed_against_quality(points, f"speed-up over {baseline}", quality)
    names = {row["name"] for row in results["rows"]}
    summary = [table for table in figures if all(cells[0] in names for cells in table.rows)]
    facts = {"Prompt": request.get("prompt")}
    facts |= {name.title(): request.get(name) for name in ("model", "size", "frames", "steps", "seed")}
    _write(
        path,
        "Profile",
        facts | _machine(results),
        verdict=[f"FAILED {row['name']}: {row['error']}" for row in results["rows"] if row["error"]],
        warnings=results["warnings"],
        tables=summary,
        details=[table for table in figures if table not in summary],
        charts=drawn | _by_frame(pictures) | _by_block(rows),
        clips=clips,
        pairs=[(baseline, name, picture) for name, picture in pictures.items()],
    )


def _by_block(rows: Sequence[Results]) -> dict[str, bytes]:
    drawn = {}
    for key, title in (("error", "Attention error by block"), ("density", "Density by block")):
        curves = {}
        for row in rows:
            calls = sorted((x["block"], x[key]) for x in row.get("layers", ()) if x[key] is not None)
            if blocks := {n: statistics.mean(x[1] for x in steps) for n, steps in groupby(calls, lambda x: x[0])}:
                curves[row["name"]] = blocks
        if curves:
            drawn[title] = charts.by_block(curves, f"{key}, mean of the steps")
    return drawn


def _machine(results: Results) -> dict[str, Any]:
    environment = results["environment"]
    return {"Device": environment["device"], "Torch": environment["torch"], "Median of": results["repeat"]}


def _by_frame(pictures: Mapping[str, Results]) -> dict[str, bytes]:
    drawn = {}
    for key, title, axis in (("psnr", "PSNR by frame", "PSNR, dB"), ("ssim", "SSIM by frame", "SSIM")):
        curves = {name: x["by_frame"][key] for name, x in pictures.items() if x["overall"][key] is not None}
        if curves:
            drawn[title] = charts.by_frame(curves, axis)
    return drawn


def _write(
    path: Path,
    title: str,
    facts: dict[str, Any],
    *,
    clips: Mapping[str, Recording],
    pairs: Sequence[Pair],
    **parts: Any,
) -> None:
    def worst(expected: str, actual: str, picture: Results) -> Results:
        score = picture["worst_frame"]
        stills = None if picture["identical"] else exhibits.stills(clips[expected], clips[actual], score["frame"])
        return {"expected": expected, "actual": actual, "score": score, "stills": stills}

    most_bytes = min(CLIP_BYTES, ALL_CLIPS_BYTES // max(len(clips), 1))
    with ThreadPoolExecutor() as pool:
        videos = pool.map(lambda clip: exhibits.small_clip(clip, most_bytes), clips.values())
        frames = pool.map(lambda pair: worst(*pair), pairs)
        parts |= {"clips": dict(zip(clips, videos, strict=True)), "pairs": list(frames)}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else tables.plain(str(value)),
    )
    environment.filters["data"] = lambda data, kind: Markup("data:{};base64,{}").format(
        kind, base64.b64encode(data).decode()
    )
    page = environment.get_template("page.html").render(title=title, facts=facts, seconds=exhibits.MAX_SECONDS, **parts)
    with atomic(path) as partial:
        partial.write_text(page, "utf-8")
