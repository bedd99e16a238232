"""The hooks on vLLM's API server, with `Loop` as the engine. The runner tier tries real routes."""

import asyncio
import pkgutil
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY
from vllm import SamplingParams
from vllm.logprobs import Logprob
from vllm.v1.engine.async_llm import AsyncLLM

from tests.engine.loop import Loop
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import ScoringError, settings
from vllm_gaudi_logprobs.plugin.http import request as http
from vllm_gaudi_logprobs.plugin.patching import seams
from vllm_gaudi_logprobs.scoring.failure import Failure

PROMPT = prompt_of(101)


@pytest.fixture
def engine(double, register, llama, monkeypatch):
    async def generate(self, prompt, params, request_id):
        self.loop.add(request_id, prompt["prompt_token_ids"], params.prompt_logprobs)
        yield self.loop.run()[request_id]

    monkeypatch.setattr(AsyncLLM, "generate", generate)
    monkeypatch.setattr(AsyncLLM, "__del__", lambda self: None)
    register(MAX_ENTRIES="600")
    engine = object.__new__(AsyncLLM)
    engine.loop = Loop(llama)
    engine.input_processor = engine.loop._inputs
    engine.model_config = engine.loop.runner.model_config
    return engine


def serve(engine, prompts, k, n=1, over_http=True):
    """As vLLM's routes do it: first all generators are made, and then they run."""
    outputs, params = [], SamplingParams(prompt_logprobs=k, n=n)

    async def route(*args):
        streams = [engine.generate({"prompt_token_ids": p}, params, "a") for p in prompts]
        outputs.extend([output for stream in streams async for output in stream])

    asyncio.run(
        (http.Middleware(route) if over_http else route)({"type": "http", "path": "/"}, None, None)
    )
    return outputs


def count(name, **labels):
    return REGISTRY.get_sample_value(f"gaudi_logprobs_{name}_total", labels) or 0


def test_the_limit_is_on_all_prompts_of_one_http_request(engine):
    refusals = count("refusals", cause="max_entries")
    for prompts, k, n in (([PROMPT], 6, 1), ([PROMPT] * 4, 1, 1), ([PROMPT], 1, 4)):
        with pytest.raises(ValueError, match=f"{settings.MAX_ENTRIES} is 600"):
            serve(engine, prompts, k, n)
    assert (engine.loop.computed, count("refusals", cause="max_entries")) == (0, refusals + 3)
    assert [len(serve(engine, [PROMPT] * 3, 1)) for _ in range(2)] == [3, 3]
    assert (
        len(serve(engine, [PROMPT] * 9, None) + serve(engine, [PROMPT], 6, over_http=False)) == 10
    )


def test_scored_and_reused_rows_are_counted(engine):
    before = [count(name) for name in ("requests", "rows", "rows_reused")]
    serve(engine, [PROMPT] * 2, 1)
    serve(engine, [PROMPT], None)
    after = [count(name) for name in ("requests", "rows", "rows_reused")]
    assert [b - a for a, b in zip(before, after, strict=True)] == [2, 200, 96]


def test_a_failure_is_known_by_its_code_whatever_its_words(engine, llama, monkeypatch):
    failures = count("failures", cause="nan")
    monkeypatch.setattr(Failure, "message", "Other words.")
    hook = llama.model.model.norm.register_forward_hook(lambda *args: args[2] * float("nan"))
    with hook, pytest.raises(Exception, match="Other words"):
        serve(engine, [PROMPT], 0)
    assert count("failures", cause="nan") == failures + 1


def test_a_failure_is_raised_in_process_too_and_counted_only_over_http(engine, llama):
    failures = count("failures", cause="nan")
    with llama.model.model.norm.register_forward_hook(lambda *args: args[2] * float("nan")):
        with pytest.raises(Exception, match="NaN") as raised:
            serve(engine, [PROMPT], 0)
        with pytest.raises(ScoringError, match="request 'a'") as in_process:
            serve(engine, [PROMPT], 0, over_http=False)
    assert (raised.value.status_code, count("failures", cause="nan")) == (500, failures + 1)
    (output,) = in_process.value.outputs
    assert output.outputs[0].stop_reason == f"{Failure.NAN.message} The first bad position is 1."


@pytest.mark.parametrize(("off", "score"), [("", -1.0), ("echo_loses_the_best_score", -3.0)])
def test_each_text_in_top_logprobs_keeps_its_best_score(register, off, score):
    if off and version("vllm") >= "0.35":
        score = -1.0  # upstream has mended it
    register(WORKAROUNDS_OFF=off)
    serving = object.__new__(pkgutil.resolve_name(seams.COMPLETIONS))
    serving.return_tokens_as_token_ids = False
    scores = {7: (-9.0, "?"), 1: (-1.0, "?"), 2: (-2.0, "a"), 3: (-3.0, "?"), 4: (-4.0, "b")}
    entries = {i: Logprob(score, None, text) for i, (score, text) in scores.items()}
    made = serving._create_completion_logprobs(
        token_ids=[7],
        top_logprobs=[entries],
        num_output_top_logprobs=3,
        tokenizer=SimpleNamespace(),
    )
    assert (made.token_logprobs, made.top_logprobs) == ([-9.0], [{"?": score, "a": -2.0}])


def test_all_top_logprobs_are_those_of_stock_but_for_the_best_score(register):
    """From vLLM 0.33 on -1 lists every token. Before that it lists none."""
    serving = object.__new__(pkgutil.resolve_name(seams.COMPLETIONS))
    serving.return_tokens_as_token_ids = False
    scores = {7: (-9.0, "b"), 1: (-1.0, "?"), 2: (-2.0, "?")}
    entries = {i: Logprob(score, None, text) for i, (score, text) in scores.items()}
    arguments = {"token_ids": [7], "top_logprobs": [entries], "tokenizer": SimpleNamespace()}
    make = lambda: serving._create_completion_logprobs(**arguments, num_output_top_logprobs=-1)  # noqa: E731
    (texts,) = make().top_logprobs
    register()
    assert make().top_logprobs == [{text: {"b": -9.0, "?": -1.0}[text] for text in texts}]
