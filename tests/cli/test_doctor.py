import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from h3gen.attention import selftest, twin
from h3gen.attention.call import Answer
from h3gen.pipelines.measuring import doctor


def test_every_row_has_a_proof_or_a_reason(h3gen):
    run = h3gen("doctor", "--device", "cpu", "--json", "doctor.json")
    report = json.loads(Path("doctor.json").read_text())
    rows = {row["name"]: row for row in report["attention"] + report["precisions"]}
    assert run.code == 0 and all(name in run.out for name in rows)
    working = {name for name, row in rows.items() if row["status"] == "works"}
    assert working == {"dense:sdpa", "sage:torch", "sparse:torch", "mxfp8-emulated", "fp8", "int8", "bf16", "fp32"}
    assert all(rows[name]["seconds"] > 0 and rows[name]["kernel"] for name in working)
    assert rows["dense:sdpa"]["error"] < 1e-5 < rows["sage:torch"]["error"] < 0.05 > rows["sparse:torch"]["error"]
    assert "GPU" in rows["dense:fa4"]["reason"] and "mxfp8-emulated" in rows["mxfp8"]["reason"]


@pytest.mark.parametrize("factor", [0.9, torch.nan])
def test_a_wrong_result_fails_the_check_and_withdraws_an_earlier_pass(h3gen, monkeypatch, cpu, factor):
    test, attend = partial(selftest.fault.__wrapped__, "sparse", "torch", cpu, 128, torch.float32), twin.attend
    assert test() is None
    monkeypatch.setattr(twin, "attend", lambda call, device: Answer(factor * attend(call, device).out))
    assert test() is None
    run = h3gen("doctor", "--device", "cpu", "--json", "doctor.json")
    assert run.code == 1 and "wrong result" in run.out and Path("doctor.json").exists()
    assert test().status == "wrong result"


def test_advice_for_an_amd_card_without_a_compiler(cpu, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("FLASH_ATTENTION_TRITON_AMD_ENABLE", "TRUE")
    advice = " ".join(doctor._advice(replace(cpu, arch="gfx1100", kernel_fault="no compiler")))
    assert "install gcc" in advice and "--max-vram" in advice and "FLASH_ATTENTION" not in advice
