"""One attention call on the standard input, all preparation included, beside cuDNN.

The input is `bench/video_qkv.py` in the folder that H3GEN_TEST_DATA names.
"""

import argparse
import os
import runpy
from functools import partial
from pathlib import Path

from common import Report, kernel_times, measure

from h3gen.attention import Attention, SparsePolicy
from h3gen.engine.device import find_device
from h3gen.engine.numerics import relative_error

PREFIX = 926


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", default="dense:cudnn,dense:sdpa,sage:h3gen,sparse:h3gen")
    parser.add_argument("--tau", type=float, default=1.0)
    parser.add_argument("--repeat", type=int, default=9)
    parser.add_argument("--json")
    options = parser.parse_args()

    device = find_device("cuda")
    source = Path(os.environ.get("H3GEN_TEST_DATA", "../shared")) / "bench/video_qkv.py"
    q, k, v = runpy.run_path(str(source))["video_qkv"](prefix=PREFIX)
    report = Report(options.json, device, shape=list(q.shape), tau=options.tau, repeat=options.repeat)
    exact = Attention("dense", device=device)(q, k, v)
    for spec in options.attention.split(","):
        attention = Attention(spec, device=device, policy=SparsePolicy(tau=options.tau))
        call = partial(attention, q, k, v, prefix=PREFIX)
        out, seconds = measure(call, options.repeat)
        error = relative_error(out, exact)
        report.add(spec, ms=1000 * seconds, error=error, density=attention.density, kernel_ms=kernel_times(call, 4))


if __name__ == "__main__":
    main()
