"""`h3gen plan`."""

from dataclasses import replace
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..engine.errors import InputError
from ..engine.files import user_path, write_json
from ..pipelines.destination import Outputs, require_writable
from . import flags

GIB = 2**30
USUAL_PROMPT = "a" * 512  # stands in for one of a few sentences
_RATES = {"benchmarks": "h3gen's benchmarks of this GPU", "doctor": "the timings of `h3gen doctor`"}


@flags.grouped
def plan(
    clip: flags.Clip,
    loading: flags.Loading,
    output: flags.Output = None,
    preview: flags.Preview = None,
    save_latents: flags.SaveLatents = None,
    json: flags.Json = None,
) -> None:
    """Show what `generate` would run with these flags, its memory and time, and whether it fits. Reads no weights."""
    unprompted = clip.prompt is None and clip.prompt_file is None
    request = (replace(clip, prompt=USUAL_PROMPT) if unprompted else clip).request()
    outputs = Outputs.checked(output, save_latents, preview)
    if outputs.clip and request.width_and_height:
        outputs.clip.require_fit(*request.width_and_height)
    if json:
        json = user_path(json)
        require_writable(json)
        inputs = [clip.prompt_file, *request.media, *(file for file, _ in request.lora_files)]
        if any(file and user_path(file).resolve() == json.resolve() for file in inputs):
            raise InputError(f"--json would overwrite {json}, an input of this request; give it another name")
    report = loading.open().plan(request, preview=bool(preview))
    if unprompted:
        del report["request"]["prompt"]
    _show(report)
    if json:
        write_json(json, report)


def _show(report: dict[str, Any]) -> None:
    facts = Table(box=None, show_header=False, pad_edge=False)
    for row in _facts(report).items():
        facts.add_row(*row)
    stages = Table("estimate", "peak GiB", "seconds", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, stage in [*report["stages"].items(), ("overall", report)]:
        reading = f"reads {stage['read_bytes'] / 1e9:.1f} GB" if stage.get("read_bytes") else ""
        seconds = reading if stage["seconds"] is None else f"{stage['seconds']:,.1f}"
        stages.add_row(name, f"{stage['peak_bytes'] / GIB:.2f}", seconds)
    Console(markup=False, highlight=False, width=120).print(facts, stages)
    if report["rates"]:
        print(f"Times are estimates from {_RATES[report['rates']]}, without reading weights, compiling or writing.")
    print("It fits." if report["fits"] else f"It does not fit: {report['reason']}.")


def _facts(report: dict[str, Any]) -> dict[str, str]:
    request, attention, decoder, memory = (report[key] for key in ("request", "attention", "decoder", "memory"))
    cropped = f", cropped from {report['canvas']}" * (report["canvas"] != request["size"])
    shares = ", ".join(f"{count:,} {kind}" for kind, count in report["rows"].items() if count)
    density = f", at an assumed density of {attention['density']:.1%}" if "density" in attention else ""
    placement = f"{memory['blocks'] - memory['streamed_blocks']} of {memory['blocks']} blocks stay on the device"
    if memory["streamed_blocks"]:
        placement += (
            f", and {memory['streamed_blocks']} stream from {memory['host_bytes'] / GIB:.1f} GiB of host memory"
        )
    streamed = f", {decoder['streamed_layers']} layers streamed" * bool(decoder["streamed_layers"])
    usable = f", {memory['budget_bytes'] / GIB:.1f} GiB usable" if memory["budget_bytes"] else ""
    return {
        "device": report["environment"]["device"] + usable,
        "clip": f"{request['size']}{cropped}, {request['frames']} frames",
        "rows": f"{attention['rows']:,} ({shares})",
        "forwards": str(report["forwards"]),
        "attention": ", ".join(f"{name} x{count}" for name, count in attention["calls"].items()) + density,
        "linears": ", ".join(f"{count} {route}" for route, count in report["routes"].items()),
        "weights": placement,
        "decoder": f"{decoder['name']}, {decoder['precision']}{streamed}",
    }
