import json
import subprocess
import sys
from pathlib import Path


def test_the_forward_benchmark_gives_diffusers_the_same_weights(tmp_path):
    script, results = Path(__file__).parents[1] / "benchmarks/forward.py", tmp_path / "forward.json"
    small = ["--model", "synthetic:tiny", "--size", "32x32", "--frames", "22", "--repeat", "0"]
    subprocess.run([sys.executable, script, "bf16/dense:sdpa", *small, "--json", results], check=True)
    ours = json.loads(results.read_text())["rows"][1]
    assert 0 < ours["video_error"] < 0.02 and 0 < ours["audio_error"] < 0.02


def test_the_forward_benchmark_measures_each_routing_of_references(tmp_path):
    script, results = Path(__file__).parents[1] / "benchmarks/forward.py", tmp_path / "forward.json"
    small = ["--model", "synthetic:tiny", "--size", "256x192", "--frames", "22", "--repeat", "0", "--json", results]
    subprocess.run([sys.executable, script, "bf16/sparse", *small, "--references", "video"], check=True)
    off, queries, everything = json.loads(results.read_text())["rows"]
    assert off["density"] > queries["density"] > everything["density"]
    assert 0 < off["video_error"] < everything["video_error"] < 0.2


def test_the_encoder_benchmark_holds_ours_against_diffusers(tmp_path):
    script, results = Path(__file__).parents[1] / "benchmarks/encoder.py", tmp_path / "encoder.json"
    small = ["288x32x5", "--model", "synthetic:tiny", "--repeat", "1"]
    subprocess.run([sys.executable, script, *small, "--json", results], check=True)
    assert 0 < json.loads(results.read_text())["rows"][1]["error"] < 3e-3


def test_the_request_benchmark_encodes_a_new_prompt_from_a_file_each_time(tmp_path):
    script, results = Path(__file__).parents[1] / "benchmarks/request.py", tmp_path / "request.json"
    small = ["--model", "synthetic:tiny", "--size", "64x64", "--frames", "22", "--repeat", "1"]
    subprocess.run([sys.executable, script, "turbo/bf16", "images/bf16", *small, "--json", results], check=True)
    rows = json.loads(results.read_text())["rows"]
    assert len(rows) == 7 and not any(row["text"]["cached"] for row in rows)
    assert [bool(row["text_encoder_gib"]["read"]) for row in rows] == [True, True, False, True, True, False, False]
