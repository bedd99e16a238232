import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from vllm_gaudi_logprobs.scoring.rows import Rows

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_check_of_agreement_notices_wrong_top_ids(dtype):
    check = runpy.run_path(str(SCRIPT.with_name("measure.py")))["check_agreement"]
    right = Rows(np.arange(20).reshape(10, 2), np.zeros((10, 2)), np.ones((10, 1)), None, None)
    check("right", [right], [right], dtype)
    wrong = right._replace(token_ids=right.token_ids + np.array([0, 7]))
    with pytest.raises(SystemExit, match="wrong does not agree"):
        check("wrong", [wrong], [right], dtype)
