"""The peak memory of `score` for one long document, beside the size of its arrays.

    python benchmarks/long_document.py --tokens 5000000

Random numbers take the model's place, so it needs no server. Each run has a process of its own.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import resource
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from vllm_gaudi_logprobs import cli
from vllm_gaudi_logprobs.cli.score import models
from vllm_gaudi_logprobs.cli.score.outcomes import Array, Scores
from vllm_gaudi_logprobs.cli.status import Status

TOP, VOCABULARY = 20, 100_000
TOKEN_BYTES = 4 * (2 * TOP + 5)


def random_scores(prompt: list[int], start: int, chosen: Array | None) -> tuple[Scores, Array]:
    random, shape = np.random.default_rng(prompt[-1]), (len(prompt) - 1 - start, TOP)
    ids = random.integers(VOCABULARY, size=shape, dtype=np.int32)
    top = -4 - random.random(shape, np.float32)
    ids += VOCABULARY  # no target is among them, so no score can contradict another
    return Scores(top[:, 1], ids[:, 1], ids, top, -top[:, 2]), top


def run(arguments: list[str]) -> float:
    """The process's peak memory, in MiB."""
    model = SimpleNamespace(name="random", checkpoint="random", url=None, route="none")
    model.longest_prompt = model.default_window = 4096
    model.concurrency, model.head_size, model.server = 32, None, None
    model.status, model.versions = Status(), {}
    model.score = random_scores
    model.tokenizer = SimpleNamespace(tokenize=lambda *_: [], detokenize=lambda _: "")
    models.connect = lambda *_: model
    with contextlib.redirect_stdout(io.StringIO()):
        if cli.main(["score", "--url", "unused", "--no-bos", *arguments]):
            raise RuntimeError("score failed")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 500_000])
    for tokens in parser.parse_args().tokens:
        with tempfile.TemporaryDirectory() as folder:
            ids = np.random.default_rng(0).integers(10_000, size=tokens)
            (corpus := Path(folder, "a.jsonl")).write_text(json.dumps({"input_ids": ids.tolist()}))
            figures = {"tokens": tokens, "arrays_mib": round(tokens * TOKEN_BYTES / 2**20)}
            for flag in ("--output", "--against"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    peak = pool.apply(run, [[str(corpus), flag, f"{folder}/saved"]])
                figures[f"{flag[2:]}_peak_mib"] = round(peak)
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
