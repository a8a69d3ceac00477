"""One attention call on the standard input, all preparation included. Error is against cuDNN.

The input is `bench/video_qkv.py` in the folder that H3GEN_TEST_DATA names.
"""

import os
import runpy
from functools import partial
from pathlib import Path

from common import Report, argument_parser, kernel_times, measure

from h3gen.attention import Attention, SparsePolicy
from h3gen.engine.numerics import relative_error
from h3gen.engine.runtime.device import find_device

PREFIX = 926
OUTLIERS = [19, 34, 67, 82]  # the channels of k with 16 times the norm's weight in H3's last block


def standard_input(latent_frames=37):
    source = Path(os.environ.get("H3GEN_TEST_DATA", "../shared")) / "bench/video_qkv.py"
    return runpy.run_path(str(source))["video_qkv"]((latent_frames, 24, 42), PREFIX)


def run(q, k, v, options, report, device):
    attention_for = partial(Attention, device=device, head_size=options.head_size)
    exact = attention_for("dense:cudnn")(q, k, v)
    for spec in options.attention:
        for tau in options.tau if spec.startswith("sparse") else [None]:
            attention = attention_for(spec, policy=SparsePolicy(tau=tau or 0))
            call = partial(attention, q, k, v, prefix=PREFIX)
            out, seconds = measure(call, options.repeat)
            figures = {"ms": 1000 * seconds, "error": relative_error(out, exact), "density": attention.density}
            kernel_ms = kernel_times(call, 5) if options.profile else None
            report.add(spec, rows=q.shape[1], tau=tau, **figures, kernel_ms=kernel_ms)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("attention", nargs="*", default=["dense:cudnn", "sage:h3gen", "sparse:h3gen"])
    parser.add_argument("--tau", type=float, nargs="+", default=[1.0])
    parser.add_argument("--latent-frames", type=int, nargs="+", default=[37], help="1,008 tokens each")
    parser.add_argument("--head-size", type=int, default=128, choices=[64, 128])
    parser.add_argument("--outliers", action="store_true")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--repeat", type=int, default=9)
    options = parser.parse_args()

    device = find_device("cuda")
    report = Report(options.json, device, head_size=options.head_size, outliers=options.outliers, repeat=options.repeat)
    for frames in options.latent_frames:
        q, k, v = standard_input(frames)
        if options.outliers:
            k[..., OUTLIERS] *= 16
        run(*(x[..., : options.head_size].contiguous() for x in (q, k, v)), options, report, device)


if __name__ == "__main__":
    main()
