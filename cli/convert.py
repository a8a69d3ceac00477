"""`h3gen convert`: its flags, checked before torch is imported."""

from typing import Annotated

from typer import Option

from ..engine.errors import InputError, choice
from ..engine.files import user_path
from ..pipelines.outputs.destination import require_writable
from ..pipelines.request import RECIPES
from . import flags
from .console import print_name, progress_bars

COMPONENTS = "transformer", "text-encoder"
FORMATS = "auto", "int8", "fp8", "mxfp8", "nf4"


def convert(
    output: Annotated[str, Option("-o", "--output", metavar="FILE.safetensors", help="The file to write.")],
    model: flags.Model = None,
    transformer: flags.Transformer = None,
    qkv_layout: flags.QkvLayout = "auto",
    text_encoder: flags.TextEncoder = None,
    connectors: Annotated[str | None, Option(metavar="PATH", help="LTX-2: the connectors to put in the file.")] = None,
    recipe: Annotated[str | None, Option(help=f"LTX-2: whether the transformer is {' or '.join(RECIPES)}.")] = None,
    component: Annotated[
        str | None, Option(help=f"{' or '.join(COMPONENTS)}. Default: the transformer, unless only the other is given.")
    ] = None,
    precision: Annotated[str, Option(help=f"{', '.join(FORMATS)}. auto is this GPU's fastest.")] = "auto",
    device: flags.Device = "auto",
) -> None:
    """Write the transformer or the text encoder as one quantised file."""
    if component is None:
        component = "text-encoder" if text_encoder and not transformer else "transformer"
    component, precision = choice("--component", component, COMPONENTS), choice("--precision", precision, FORMATS)
    options = {
        "qkv_layout": qkv_layout.lower(),
        "recipe": None if recipe is None else choice("--recipe", recipe, RECIPES),
    }
    path = user_path(output)
    if path.suffix.lower() != ".safetensors":
        raise InputError(f"convert writes safetensors; give -o a name that ends in .safetensors, not {output!r}")
    require_writable(path)

    from ..engine.runtime.device import find_device
    from ..pipelines.models.convert import convert as write

    paths = {"transformer": transformer, "text_encoder": text_encoder, "connectors": connectors}
    overrides = {name: user_path(text) for name, text in paths.items() if text is not None}
    with progress_bars() as progress:
        write(
            model,
            overrides,
            options,
            component=component,
            precision=precision,
            output=path,
            device=find_device(device),
            progress=progress,
        )
    print_name(output)
