"""The video decoders on `synthetic` weights, from a latent to uint8 frames in host memory.

A configuration is DECODER/PRECISION, with /eager to run it without a CUDA Graph, or `stock` for diffusers' decoder.
Each PSNR is against the first configuration with the same weights, so list the most exact one first.
"""

import gc
import statistics
import time

import torch
from common import Report, argument_parser, kernel_times, measure
from stock import vae

from h3gen.engine.measure.compiling import compile_clock
from h3gen.engine.measure.metrics import psnr
from h3gen.engine.runtime.device import find_device
from h3gen.pipelines.h3.synthetic import SYNTHETIC
from h3gen.vae.catalog import H3_DECODERS
from h3gen.vae.h3.network import PIXEL_MEAN, PIXEL_STD

DEFAULT = "fast-ref/fp32 fast-ref/auto fast/auto fast/auto/eager fast/fp8 fast/int8 stock full/auto full/fp8 full/int8"


def stock(device):
    model = vae(SYNTHETIC, device.torch_device)
    tables = (model.config.latents_mean, model.config.latents_std, PIXEL_MEAN, PIXEL_STD)
    mean, std, pixel_mean, pixel_std = (torch.tensor(x, device=device.torch_device).view(-1, 1, 1, 1) for x in tables)

    def decode(latent):
        pixels = model.decode((latent * std + mean)[None]).sample[0].float() * pixel_std + pixel_mean
        yield (pixels.clamp(0, 1) * 255).round().byte().movedim(0, 3).contiguous().cpu().numpy()

    return "vae", decode


def ours(device, name, precision, eager=None):
    spec = H3_DECODERS[name]
    file = SYNTHETIC.open_decoder(spec.component)
    scheme = spec.decoder.scheme(precision, file.config, device)
    options = {"graphs": False} if eager else {}
    decoder = spec.decoder(file.config, file.weights, scheme, device, **options)
    return spec.component, decoder.stream


def run(configuration, latent, references, report, options):
    device = find_device("cuda")
    weights, stream = stock(device) if configuration == "stock" else ours(device, *configuration.split("/"))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start, compiled = time.perf_counter(), compile_clock.seconds
    chunks = list(stream(latent))
    first = {"first_seconds": time.perf_counter() - start, "compile_seconds": compile_clock.seconds - compiled}
    peak = torch.cuda.max_memory_allocated() / 2**30
    frames = [torch.from_numpy(frame) for chunk in chunks for frame in chunk]

    waits = []

    def drain():
        start = time.perf_counter()
        waits.append(min(time.perf_counter() - start for _ in stream(latent)))

    seconds = None if "fp32" in configuration else measure(drain, options.repeat, warm=True)[1]
    reference = references.setdefault(weights, frames)
    errors = [(a.cuda().float() - b.cuda()).square().mean().item() for a, b in zip(frames, reference, strict=True)]
    report.add(
        configuration,
        seconds=seconds,
        first_frame_seconds=statistics.median(waits) if waits else None,
        **first,
        peak_gib=peak,
        psnr=None if reference is frames else psnr(sum(errors) / len(errors)),
        worst_frame_psnr=None if reference is frames else psnr(max(errors)),
        kernel_ms=kernel_times(drain, 9) if configuration in options.profile.split(",") else None,
    )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("configurations", nargs="*", default=DEFAULT.split())
    parser.add_argument("--latent", type=int, nargs=3, default=[37, 48, 84], metavar=("T", "H", "W"))
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--profile", default="", help="configurations to split by kernel, with commas between")
    options = parser.parse_args()

    latent = torch.randn(24, *options.latent, generator=torch.Generator().manual_seed(0)).cuda()
    report, references = Report(options.json, find_device("cuda"), latent=list(latent.shape), repeat=options.repeat), {}
    for configuration in options.configurations:
        gc.collect()
        run(configuration, latent, references, report, options)


if __name__ == "__main__":
    main()
