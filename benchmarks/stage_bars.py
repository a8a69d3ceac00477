"""One chart of the times by phase in files from `request.py` or `h3gen profile --json`, with a group for each."""

import argparse
from pathlib import Path

from h3gen.cli.report.pages import stage_bars, stage_seconds
from h3gen.engine.files import read_json

LABELS = {"diffusers": "diffusers", "turbo": "h3gen"}


def phases(row):
    """A request's seconds by phase. What diffusers loads is its text encoder."""
    seconds = {name: row["by_stage"][name] for name in ("encode", "denoise", "decode", "write")}
    seconds["encode"] += row["by_stage"]["load"]
    return seconds | {"other": max(row["seconds"] - sum(seconds.values()), 0)}


def bars(results):
    if "workload" not in results:
        return stage_seconds(results)
    rows = {row["name"]: row for row in results["rows"]}
    return {label: phases(rows[name]) for name, label in LABELS.items() if name in rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .png or .svg file")
    parser.add_argument("--title", help="default: the first file's device and clip")
    options = parser.parse_args()
    kind = options.output.suffix.lower()[1:]
    if kind not in ("png", "svg"):
        parser.error("--output must name a .png or .svg file")
    files = [read_json(path) for path in options.files]
    groups = [bars(results) for results in files]
    if not all(groups):
        parser.error("a file holds no row that ran")
    facts = (files[0].get("workload") or files[0]["request"]) | files[0]["environment"]
    title = "{device}: {size}, {frames} frames, {steps} steps".format_map(facts)
    options.output.write_bytes(stage_bars(groups, kind, title if options.title is None else options.title))


if __name__ == "__main__":
    main()
