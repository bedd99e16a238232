"""An offline engine on the real runner, in a process of its own."""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from tests.runner.environment import environment
from tests.runner.processes import FORK, kill_tree, launching, settle
from tests.support.arrays import rows_of_output
from tests.support.checks import BF16, assert_positions, assert_rows
from vllm_gaudi_logprobs.scoring.params import ScoringParams

DEFAULTS = {
    "enforce_eager": True,
    "max_model_len": 1100,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 80,
}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}
CONNECTOR = {
    "kv_connector": "ClaimsOneBlock",
    "kv_connector_module_path": "tests.runner.injected",
    "kv_role": "kv_both",
}
_llm = None  # in the engine's process


class Engine:
    def __init__(self, checkpoint, env=None, before=None, **options):
        self.checkpoint = checkpoint
        self._log = Path(tempfile.mkdtemp()) / "engine.log"
        variables = environment(
            VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_DISABLE_REQUEST_ID_RANDOMIZATION="1"
        )
        if options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1) == 1:
            variables["VLLM_PORT"] = "0"  # vLLM would pick a free port, and bind it only later
        own = variables | FORK | (env or {})
        with launching(own) as context:
            self._pool = ProcessPoolExecutor(1, context)
            self._process = psutil.Process(self._pool.submit(os.getpid).result())
        options = {"model": checkpoint.path, **DEFAULTS, **options}
        try:
            self._pool.submit(_start, own, self._log, before, options).result(timeout=1200)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *error):
        print(self.log[-6000:])
        kill_tree(self._process)
        self._pool.shutdown()
        self._log.unlink()
        self._log.parent.rmdir()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def run(self, function, *args):
        """Calls `function(llm, *args)` in the engine's process."""
        return self._pool.submit(_call, function, args).result(timeout=600)

    def play(self, *events):
        """Each event is a function of tests.runner.events and its arguments."""
        from tests.runner.events import play

        return self.run(play, events)

    def assert_right(self, output, k, reference=None):
        end = output.outputs[0]
        assert output.finished and end.finish_reason in ("length", "stop"), end.stop_reason
        if k is None:
            assert output.prompt_logprobs is None
            return
        prompt = list(output.prompt_token_ids)
        reference = self.checkpoint.reference(prompt) if reference is None else reference
        if isinstance(k, ScoringParams):
            assert_rows(rows_of_output(output), prompt, reference, k, BF16)
        else:
            assert_positions(output.prompt_logprobs, prompt, reference, k)

    def assert_greedy(self, output, count, model=None):
        """Each sampled token is the reference's best, near-ties aside."""
        sampled = list(output.outputs[0].token_ids)
        scores = (model or self.checkpoint).reference([*output.prompt_token_ids, *sampled])[-count:]
        assert len(sampled) == count, "another number of tokens"
        assert all(row[t] > row.max() - 2 * BF16 for row, t in zip(scores, sampled, strict=True)), (
            "a wrong token"
        )
        for row, token, entries in zip(
            scores, sampled, output.outputs[0].logprobs or (), strict=False
        ):
            assert abs(entries[token].logprob - row[token]) < BF16, "a sampled logprob is off"

    def score(self, *requests, **params):
        """Sends (prompt, k) pairs together, and checks each against the reference."""
        from tests.runner.events import add

        done = self.play(*(add(f"r{i}", p, k, **params) for i, (p, k) in enumerate(requests)))
        for i, (_, k) in enumerate(requests):
            self.assert_right(done[f"r{i}"], k)
        return done


def _start(variables, log, before, options):
    global _llm
    settle(variables, log, options["enforce_eager"])
    from vllm import LLM

    if before:
        before()
    _llm = LLM(**options)


def _call(function, args):
    return function(_llm, *args)
