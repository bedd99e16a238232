"""lm-eval's `local-completions` backend against its `hf` backend, on two tasks made up here."""

import importlib.util
import json
import math
import subprocess
import sys

import pytest

from tests.runner.environment import LAZY
from tests.runner.server import Server
from tests.support.models import Checkpoint
from vllm_gaudi_logprobs.cli import text

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("lm_eval"), reason="needs lm-eval[api] and accelerate"
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR_TIE = 0.3
QUESTIONS = [  # the first choice is right
    ("The capital of France is", ["Paris", "Lisbon", "a small goat"]),
    ("Monday, Tuesday, Wednesday,", ["Thursday", "Sunday", "October"]),
    ("One, two, three, four,", ["five, six", "nine", "five, ten"]),
    ("Bees make", ["honey", "bricks", "very little noise in winter"]),
    ("The opposite of hot is", ["cold", "tall", "soup"]),
    ("She opened the door with a", ["key", "cloud", "sigh of arithmetic"]),
    ("Water is made of hydrogen and", ["oxygen", "copper", "patience"]),
    ("A triangle has three", ["sides", "wheels", "cousins"]),
]


def write_tasks(folder):
    tasks = {
        "choices": (
            [{"question": question, "choices": choices} for question, choices in QUESTIONS],
            {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_target": 0}
            | {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]},
        ),
        "passages": (
            [
                {"text": passage}
                for passage in [text.built_in(), *text.built_in().split("\n\n")[:3]]
            ],
            {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
            | {"metric_list": [{"metric": "byte_perplexity"}]},
        ),
    }
    for name, (documents, task) in tasks.items():
        data = folder / f"{name}.jsonl"
        data.write_text("\n".join(map(json.dumps, documents)))
        task |= {"task": name, "dataset_path": "json", "test_split": "test"}
        task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder)}
        (folder / f"{name}.yaml").write_text(json.dumps(task))


def evaluate(folder, backend, arguments):
    """The metrics, and each request's answer."""
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--tasks", "choices,passages", "--include_path", folder, "--device", "cpu"]
    subprocess.run([*command, "--log_samples", "--output_path", folder / backend], check=True)
    (results,) = (folder / backend).rglob("results_*.json")
    (samples,) = (folder / backend).rglob("samples_choices_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    answers = [(float(a), str(b) == "True") for row in rows for a, b in row["filtered_resps"]]
    return json.loads(results.read_text())["results"], answers


def test_the_served_model_scores_as_the_local_one(tmp_path):
    from transformers import AutoTokenizer

    write_tasks(tmp_path)
    local, expected = evaluate(tmp_path, "hf", f"pretrained={MODEL},dtype=float32,max_length=1023")
    with Server(MODEL, env=LAZY) as server:
        arguments = f"model={MODEL},base_url={server.url}/v1/completions,num_concurrent=4"
        served, answers = evaluate(tmp_path, "local-completions", f"{arguments},max_length=1023")
    print(local, served)

    assert served["choices"]["acc,none"] == local["choices"]["acc,none"]
    perplexities = [results["passages"]["byte_perplexity,none"] for results in (served, local)]
    assert math.isclose(*perplexities, rel_tol=0.005)

    model, tokenizer = Checkpoint(MODEL), AutoTokenizer.from_pretrained(MODEL)
    pairs = [(question, choice) for question, choices in QUESTIONS for choice in choices]
    assert {greedy for _, greedy in answers} == {False, True}
    for (question, choice), got, wanted in zip(pairs, answers, expected, strict=True):
        assert got[0] == pytest.approx(wanted[0], abs=0.5)
        if got[1] != wanted[1]:
            scores = model.reference(tokenizer.encode(f"{question} {choice}"))
            best = scores[len(tokenizer.encode(question)) - 1 :].topk(2).values
            assert (best[:, 0] - best[:, 1]).min() < NEAR_TIE
