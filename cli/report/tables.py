"""Results as rows of text, which the terminal and the page both show."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

import rich.table
from rich import box
from rich.console import Console

Results = dict[str, Any]
SCORES = {"overall": "overall", "worst_frame": "worst frame", "worst_region": "worst region"}


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: list[list[str]]
    numeric: bool = True  # all columns but the first


def show(*tables: Table) -> None:
    console = Console(markup=False, emoji=False, highlight=False, width=120)
    for table in tables:
        drawn = rich.table.Table(box=box.SIMPLE_HEAD)
        for n, title in enumerate(table.head):
            drawn.add_column(title, justify="right" if n and table.numeric else "left", overflow="fold")
        for row in table.rows:
            drawn.add_row(*(plain(cell, console.encoding) for cell in row))
        console.print(drawn)


def plain(text: str, encoding: str = "utf-8") -> str:
    """With control characters, and whatever the encoding lacks, spelt out."""
    shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def comparison(results: Results) -> list[Table]:
    picture, sound, latents = results["picture"], results["sound"], results["latents"]
    rows = [
        [title, f"{score['psnr']:.2f}", figure(score["ssim"], ".4f"), _place(score)]
        for title, score in ((title, picture[key]) for key, title in SCORES.items())
    ]
    tables = [Table(["video latent" if latents else "picture", "PSNR dB", "SSIM", "where"], rows)]
    if sound:
        forms = {"reference_level": "z.1f", "level": "z.1f", "level_change": "+z.2f", "correlation": ".4f"}
        forms |= {"spectral_distance": ".2f", "psnr": ".2f"}
        head = ["sound", "A dBFS", "B dBFS", "level change dB", "correlation", "spectral distance dB", "PSNR dB"]
        tables.append(Table(head, [["overall", *(format(sound[key], form) for key, form in forms.items())]]))
    if latents:
        forms = {"relative_error": ".3g", "correlation": ".4f", "largest_error": ".3g", "psnr": ".2f"}
        rows = [[name, *(format(x[key], form) for key, form in forms.items())] for name, x in latents.items() if x]
        tables.append(Table(["latents", "relative error", "correlation", "largest error", "PSNR dB"], rows))
    return tables


def record_differences(results: Results, most_characters: int | None = None) -> list[Table]:
    def cells(values: list[Any]) -> list[str]:
        """Long ones are cut around their first difference."""
        texts = ["-" if x is None else x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values]
        if not most_characters or max(map(len, texts)) <= most_characters:
            return texts
        start = max(len(os.path.commonprefix(texts)) - most_characters // 2, 0)  # noqa: RUF071 (not paths)
        end = start + most_characters
        return ["..." * (start > 0) + text[start:end] + "..." * (end < len(text)) for text in texts]

    rows = [[key, *cells(values)] for key, values in (results["record_differences"] or {}).items()]
    return [Table(["run record", "A", "B"], rows, numeric=False)] if rows else []


def verdict(results: Results) -> list[str]:
    parts = {name: results[name] for name in ("picture", "sound") if results[name] and not results["latents"]}
    states = [f"the {name} {'is identical' if part['identical'] else 'differs'}" for name, part in parts.items()]
    lines = ["identical" if results["identical"] else ": ".join(["different", ", ".join(states)]).rstrip(": ")]
    if results["min_psnr"] is not None:
        lines += [f"FAILED: {fault}" for fault in results["faults"]] or ["passed"]
    return lines


def decoders(results: Results) -> list[Table]:
    times = []
    for label, row in results["decoders"].items():
        figures = (row["seconds"], row["first_seconds"], row["peak_bytes"] / 2**30) if "seconds" in row else [None] * 3
        times.append([label, row["precision"], *(figure(x, ".2f") for x in figures)])
    scores = [
        [
            "{decoder} / {against}".format(**row),
            *(f"{row[key]['psnr']:.1f} ({figure(row[key]['ssim'], '.3f')})" for key in SCORES),
            f"{row['colour_offset']:.2f}",
            "none" if row["min_psnr"] is None else f"{row['min_psnr']:g}",
        ]
        for row in results["comparisons"]
        if "overall" in row
    ]
    return [
        Table(["decoder", "precision", "warm s", "first call s", "peak GiB"], times),
        Table(["dB (SSIM)", *SCORES.values(), "tint", "limit"], scores),
    ]


def decoder_faults(results: Results) -> list[str]:
    return [f"FAILED {x['decoder']} against {x['against']}: {y}" for x in results["comparisons"] for y in x["faults"]]


def _place(score: Results) -> str:
    if score["frame"] is None:
        return ""
    return f"frame {score['frame']}" + (" at {}, {}".format(*score["corner"]) if score["corner"] else "")
