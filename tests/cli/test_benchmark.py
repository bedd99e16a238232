import json
import os
import subprocess
import sys

from tests.runner.environment import ROOT


def test_the_corpus_benchmark_runs(server):
    flags = ["--url", server.url, "--server-pid", str(os.getpid()), "--documents", "1"]
    command = [sys.executable, "-m", "benchmarks.corpus", *flags, "--times", "2"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    saving, comparing = map(json.loads, output.splitlines())
    assert (saving["run"], comparing["run"]) == ("--output", "--against")
    assert saving["tokens"] == comparing["tokens"] > 300


def test_the_long_document_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.long_document", "--tokens", "12000"]
    figures = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert 0 < figures["arrays_mib"] < min(figures["output_peak_mib"], figures["against_peak_mib"])


def test_the_table_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.table", "--documents", "3"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    assert [json.loads(line)["peak_mib"] > 0 for line in output.splitlines()] == [True] * 3
