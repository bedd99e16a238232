"""The manual's table of clients: each gets the right scores, and the reuse that its row states."""

import importlib.util
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import openai
import pytest
import requests
import torch
from starlette.requests import Request
from starlette.responses import JSONResponse

from tests.runner.environment import environment
from tests.runner.processes import FORK, launching, settle
from tests.runner.server import POISON, WITH_TOKEN_ROUTE, poisonable, poisoned
from tests.support.checks import BF16, assert_positions
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import ScoringError
from vllm_gaudi_logprobs.scoring.failure import Failure

SHARED = 256  # tokens; two KV blocks
DIRECT = "/direct"
needs_lm_eval = pytest.mark.skipif(
    not importlib.util.find_spec("lm_eval"), reason="needs lm-eval[api]"
)


class DirectCalls:
    """A middleware. Like verl, it calls a server's engine without going through any route."""

    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        if scope.get("path") != DIRECT:
            return await self._app(scope, receive, send)
        from vllm import SamplingParams

        body, engine = await Request(scope, receive).json(), scope["app"].state.engine_client
        prompt = {"prompt_token_ids": body.pop("prompt")}
        try:
            *_, last = [out async for out in engine.generate(prompt, SamplingParams(**body), "own")]
            answer = [row and {i: asdict(row[i]) for i in row} for row in last.prompt_logprobs]
        except ScoringError as error:
            answer = {"ScoringError": str(error)}
        await JSONResponse(answer)(scope, receive, send)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return poisonable(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def server(llama):
    """All three trainers run their servers in this logprobs mode."""
    flags = ("--logprobs-mode", "processed_logprobs", "--middleware", f"{__name__}.DirectCalls")
    with poisoned(llama.path, *flags, *WITH_TOKEN_ROUTE) as server:
        yield server


@pytest.fixture
def prompts(request):
    """Two with a prefix in common, which no other test has sent."""
    return [prompt_of(SHARED + 10, request.node.name) + prompt_of(20, end) for end in range(2)]


@contextmanager
def reusing(server, tokens):
    def hits():
        page = requests.get(f"{server.url}/metrics", timeout=60).text
        return float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)$", page, re.MULTILINE)[1])

    before = hits()
    yield
    assert hits() - before == tokens


def post(server, path, **body):
    answer = requests.post(server.url + path, json=body, timeout=600)
    assert answer.ok, answer.text
    return answer.json()


def target_scores(llama, prompt):
    return llama.reference(prompt)[range(len(prompt) - 1), prompt[1:]].tolist()


# One token a character. The second context is longer than the model's 1,024 tokens.
CHOICES = [("Is it so? " * 27, " yes"), ("Is it so? " * 27, " no"), ("Too long. " * 110, " yes")]


def ask_lm_eval(backend, arguments):
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    model = get_model(backend).create_from_arg_string(arguments)
    answers = model.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in CHOICES])
    return model, [score for score, _ in answers]


def assert_choices(scores, llama):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(llama.path)
    for score, (context, choice) in zip(scores, CHOICES, strict=True):
        choice = " " + choice  # lm-eval moves the context's last space to the choice
        prompt = tokenizer.encode(context.rstrip() + choice)[-1023:]
        assert score == pytest.approx(sum(target_scores(llama, prompt)[-len(choice) :]), abs=BF16)


@needs_lm_eval
def test_lm_eval_over_http(server, llama):
    arguments = f"model={llama.path},base_url={server.url}/v1/completions"
    with reusing(server, SHARED):
        _, scores = ask_lm_eval(
            "local-completions", f"{arguments},num_concurrent=4,max_length=1024"
        )
    assert_choices(scores, llama)


def _lm_eval_in_process(variables, log, arguments):
    settle(variables, log, is_eager=True)
    model, scores = ask_lm_eval("vllm", arguments)
    (hits,) = (m.value for m in model.model.get_metrics() if m.name == "vllm:prompt_tokens_cached")
    model.model.llm_engine.engine_core.shutdown()
    return scores, hits


@needs_lm_eval
def test_lm_eval_in_process(llama, tmp_path):
    arguments = f"pretrained={llama.path},batch_size=auto,max_model_len=1024,enforce_eager=True"
    arguments += ",max_num_seqs=8,num_gpu_blocks_override=80,disable_log_stats=False"
    variables, log = environment(**FORK), tmp_path / "log"
    with launching(variables) as context, ProcessPoolExecutor(1, context) as pool:
        scores, hits = pool.submit(_lm_eval_in_process, variables, log, arguments).result()
    assert "vllm-gaudi-logprobs: active" in log.read_text() and hits == SHARED
    assert_choices(scores, llama)


@pytest.mark.parametrize(("options", "reused"), [({"max_tokens": 0}, SHARED), ({}, 0)])
def test_the_openai_client(server, llama, prompts, options, reused):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    with reusing(server, reused):
        for prompt in prompts:
            (choice,) = client.completions.create(
                model=llama.path, prompt=prompt, echo=True, logprobs=5, **options
            ).choices
            scores = choice.logprobs.token_logprobs[1 : len(prompt)]
            assert scores == pytest.approx(target_scores(llama, prompt), abs=BF16)


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_trl_gets_the_same_scores_at_any_temperature(server, llama, prompts, temperature):
    client = pytest.importorskip("trl.generation.vllm_client").VLLMClient(server.url)
    with reusing(server, SHARED):
        answer = client.get_sequence_logprobs(prompts, [200, 200], temperature=temperature)
    for number, prompt in enumerate(prompts):
        reference = llama.reference(prompt)[199:]
        ids, scores = (torch.tensor(answer[f][number]) for f in ("logprob_token_ids", "logprobs"))
        assert scores.numpy() == pytest.approx(reference.topk(100).values.numpy(), abs=BF16)
        assert scores.numpy() == pytest.approx(reference.gather(1, ids).numpy(), abs=BF16)
        actual = [score for (score,) in answer["actual_logprobs"][number]]
        assert actual == pytest.approx(target_scores(llama, prompt)[199:], abs=BF16)


def test_trls_usual_batch_needs_no_setting(server):
    answer = server.post(prompt=[prompt_of(1000)] * 42, prompt_logprobs=100)
    assert answer.ok and answer.content.count(b'"rank":100,') >= 42 * 999


def test_inspect_finds_its_target(server, llama, tmp_path, monkeypatch):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import target_perplexity
    from inspect_ai.solver import generate
    from transformers import AutoTokenizer

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    context, targets = "Which city is it? " * 15 + "It is:", ["Köln", "東京"]
    samples = [Sample(context + target, metadata={"target_text": target}) for target in targets]
    solver = generate(max_tokens=1, prompt_logprobs=1)
    with reusing(server, SHARED):
        (log,) = inspect_ai.eval(
            inspect_ai.Task(samples, solver=solver, scorer=target_perplexity()),
            model=f"vllm-completions/{llama.path}",
            model_base_url=f"{server.url}/v1",
            log_dir=str(tmp_path),
            display="none",
        )
    assert log.status == "success", log.error
    encode = AutoTokenizer.from_pretrained(llama.path).encode
    for sample, target in zip(log.samples, targets, strict=True):
        found, count = sample.scores["target_perplexity"].metadata, len(target.encode())
        expected = sum(target_scores(llama, encode(context + target))[-count:])
        assert found["num_tokens"] == count
        assert found["sum_log_probs"] == pytest.approx(expected, abs=BF16)


@pytest.mark.parametrize(
    ("k", "seed", "reused"), [(32, None, SHARED), (0, None, SHARED), (32, 1, 0)]
)
def test_verl(server, llama, prompts, k, seed, reused):
    """It indexes a row by rank, so ranks 1 to k must each occur once."""
    params = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": k, "seed": seed}
    with reusing(server, reused):
        for prompt in prompts:
            rows = post(server, DIRECT, prompt=prompt, **params)
            assert_positions(rows, prompt, llama.reference(prompt), k)
            for row in rows[1:]:
                assert sum(entry["rank"] <= k for entry in row.values()) == k


def test_in_process_a_failure_raises(server):
    answer = post(server, DIRECT, prompt=[1, POISON, 2], max_tokens=1, prompt_logprobs=0)
    assert answer["ScoringError"].startswith(Failure.NAN.message)


def test_prime_rl(server, llama, prompts):
    """It takes a row's first entry for the prompt's own token."""
    params = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    with reusing(server, SHARED):
        for prompt in prompts:
            body = {"model": llama.path, "token_ids": prompt, "sampling_params": params}
            rows = post(server, "/inference/v1/generate", **body)["prompt_logprobs"]
            assert [int(next(iter(row))) for row in rows[1:]] == prompt[1:]
            assert_positions(rows, prompt, llama.reference(prompt), 1)
