import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "scoring.py"


def test_the_benchmark_runs_and_its_counts_hold(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    small = ["--hidden", "16", "--vocab", "4000", "--tokens", "1024", "--rows", "128", "256"]
    output = subprocess.run(
        [sys.executable, SCRIPT, "--json", *small], capture_output=True, check=True
    )
    report = json.loads(output.stdout)
    assert {name: row["shapes"] for name, row in report["counts"].items() if "," in name} == {
        "stock, eager": 40,
        "stock, compiled": 40,
        "plugin, plain": 4,
        "plugin, fused": 4,
    }
    assert report["counts"]["plugin, fused"]["bytes_sent"] == 1024 * 4 * (1 + 4 + 2 * 20)
    assert report["long"]["1"]["matmul, tiled"]["peak_bytes"] == 512 * 4000 * 4
    assert report["headline"]["memory_at_10x_length"] == 1
