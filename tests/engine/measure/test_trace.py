import json
from contextlib import nullcontext
from pathlib import Path

import pytest

from h3gen.engine.measure.timing import label, seconds_by_kind

RECORDED = Path(__file__).parents[3] / "benchmarks/results/forward.json"


def span(cat, name, ts, dur, correlation=None):
    return {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "args": {"correlation": correlation}}


def test_an_h100s_kernels_are_known_by_name_alone():
    names = {name for row in json.loads(RECORDED.read_text())["rows"] for name in row.get("kernel_ms", ())}
    names |= {"cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "nvjet_sm90_tst_128x248_64x4"}
    kinds = seconds_by_kind([span("kernel", name, 0, 1) for name in names], on_gpu=True)
    assert sorted(name for kernels in kinds.values() for name in kernels) == sorted(names)
    starts = {kind: {name[:11] for name in kernels} for kind, kernels in kinds.items()}
    assert starts["gemm"] == {"_persistent", "sm80_xmma_g", "nvjet_sm90_"}
    assert starts["rows"] == {"_residual_n", "_activate_q", "void at::na"}
    assert starts["copies"] == {"Memcpy HtoD"}


def test_a_kernel_belongs_to_the_label_that_launched_it_however_late_it_runs():
    events = [
        span("cuda_driver", "cuLaunchKernel", 5, 1, 1),
        span("user_annotation", "attention", 10, 10),
        span("cpu_op", "aten::bmm", 11, 3),
        span("cuda_runtime", "cudaLaunchKernel", 12, 1, 2),
        span("kernel", "_residual_norm", 15, 100, 1),
        span("gpu_user_annotation", "attention", 115, 200),
        span("kernel", "nvjet", 115, 200, 2),
        span("kernel", "nvjet", 315, 400, 3),
    ]
    totals = {kind: kernels.total() for kind, kernels in seconds_by_kind(events, on_gpu=True).items()}
    assert totals == pytest.approx({"rows": 1e-4, "attention": 2e-4, "gemm": 4e-4, "copies": 0})


def test_on_a_cpu_nested_operations_count_once():
    events = [
        span("cpu_op", "aten::mm", 0, 8),
        span("cpu_op", "aten::linear", 0, 10),
        span("cpu_op", "aten::add", 10, 1),
    ]
    kinds = seconds_by_kind(events, on_gpu=False)
    assert (kinds["gemm"], kinds["rows"]) == ({"aten::linear": 1e-5}, {"aten::add": 1e-6})


def test_a_label_is_nothing_without_a_profiler():
    assert isinstance(label("block 0"), nullcontext)
