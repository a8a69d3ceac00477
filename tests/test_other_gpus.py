import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_KB = {"sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx1100": 64}


@pytest.mark.parametrize("arch", SHARED_KB)
def test_kernels_compile_fit_and_serve_every_length(arch):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), arch]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    result = json.loads(run.stdout.splitlines()[-1])
    assert {"_attend", "_attend_groups", "_route", "_residual_norm"} <= {name for name, _ in result["shared"]}
    assert [kernel for kernel in result["shared"] if kernel[1] > SHARED_KB[arch] * 1024] == []
    if arch.startswith("sm_"):  # on AMD, Triton itself compiles a second variant for tensors over 2 GiB
        assert result["for_other_lengths"] == 0
