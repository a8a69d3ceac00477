"""Our Triton kernels, compiled for GPUs that CI does not have."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TRITON_3_6 = pytest.importorskip("triton").__version__.startswith("3.6.")

SHARED_KB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "sm_121": 99,
    "gfx1100": 64,
}
OWN_MMA = "sm_90", "sm_100"  # these have no use for the rules of `mma.sync`


def compile_for(*words):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), *words]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.parametrize("arch", SHARED_KB)
def test_kernels_compile_fit_and_serve_every_length(arch):
    if TRITON_3_6 and arch == "sm_121":
        pytest.skip("Triton 3.6 brings CUDA 12.8's nvdisasm, which cannot read sm_121")
    result = compile_for(arch)
    kernels = result["kernels"]
    assert {"_attend", "_attend_groups", "_route", "_search", "_residual_norm"} <= {
        kernel["name"] for kernel in kernels
    }
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KB[arch] * 1024] == []
    if arch.startswith("sm_"):  # on AMD, Triton itself compiles a second variant for tensors over 2 GiB
        assert result["for_other_lengths"] == 0
    if arch == "sm_90":  # ptxas only warns where it has to wait after every MMA
        gemms = [kernel for kernel in kernels if kernel["name"].startswith("_persistent")]
        assert [kernel for kernel in gemms if not kernel["wgmma"]["overlap"]] == []
        for name in ("_persistent_matmul", "_persistent_sum"):
            assert ["IGMMA"] in [kernel["wgmma"]["names"] for kernel in gemms if kernel["name"] == name]
    if arch not in OWN_MMA:
        # Warps that share a query pass its maximum and its weights through shared memory.
        assert {kernel["warps_across_columns"] for kernel in kernels if kernel["name"] == "_attend"} == {1}
        spilling = [kernel["name"] for kernel in kernels if kernel["spills"]]
        if TRITON_3_6 and arch == "gfx1100" and sorted(spilling) == ["_attend", "_route"]:
            pytest.skip("on gfx1100, Triton 3.6 spills in _route and in the gated _attend; all else passed")
        assert spilling == []


@pytest.mark.parametrize("arch", ["sm_86", "gfx1100"])
def test_a_wrong_layout_and_a_spill_are_seen(arch):
    wrong_layout, few_registers = (x for x in compile_for(arch, "--faulty")["kernels"] if x["name"] == "_attend")
    assert wrong_layout["warps_across_columns"] > 1 and few_registers["spills"] > 0
