"""A failure raises in process, and a refusal harms no later request."""

import base64
import importlib.util
import io
import json
import pickle

import pytest
import requests

from tests.runner import checkpoints
from tests.runner.environment import environment
from tests.runner.harness import NGRAM, Engine
from tests.runner.processes import launching
from tests.runner.server import POISON, POISONS, Server, _run, poisonable
from tests.support.models import prompt_of
from vllm_gaudi_logprobs import ScoringError, settings

FAULTS = {"worker_extension_cls": "tests.runner.injected.Faults"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return poisonable(tmp_path_factory.mktemp("llama"))


def _call(llm, method, prompts, options):
    from vllm import SamplingParams

    params = SamplingParams(**{"prompt_logprobs": 1, "max_tokens": 1} | options)
    if method == "enqueue":
        llm.enqueue(prompts, params)
        return llm.wait_for_completion()
    return getattr(llm, method)(prompts, params)


def test_a_batch_finishes_and_then_raises(model):
    prompts = [prompt_of(30), [1, 2, POISON, 3], prompt_of(600), [POISON, 3]]
    with Engine(model, {"POISONED": "1"}, **FAULTS) as engine:
        for method, options in (("generate", {}), ("enqueue", {}), ("generate", {"n": 2})):
            with pytest.raises(ScoringError) as raised:  # it has come from another process
                engine.run(_call, method, prompts, options)
            error = pickle.loads(pickle.dumps(raised.value))
            assert isinstance(error, RuntimeError)
            assert str(error).startswith("The request gets no prompt logprobs: its scores are NaN")
            for part in ("first bad position is 3", "at index 1", "2 of 4 prompts failed"):
                assert part in str(error)
            assert f"request {error.outputs[1].request_id!r}" in str(error)
            assert [list(output.prompt_token_ids) for output in error.outputs] == prompts
            for output in error.outputs[::2]:
                engine.assert_right(output, 1)
        with pytest.raises(ScoringError, match="1 of 1 prompts"):
            engine.run(_call, "chat", [{"role": "user", "content": f"<{POISON}> it"}], {})
        assert len(engine.run(_call, "generate", prompts, {"prompt_logprobs": None})) == 4
        engine.score((prompt_of(40), 1))


@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm-eval")
def test_lm_eval_reports_and_caches_no_figure_from_a_failure(model, tmp_path):
    rows = [{"text": f"{n} <{POISONS['device']}> is", "word": "no greedy word"} for n in range(3)]
    (tmp_path / "words.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "words", "dataset_path": "json", "test_split": "test"}
    task |= {"output_type": "loglikelihood", "doc_to_text": "text", "doc_to_target": "word"}
    data = {"data_files": {"test": str(tmp_path / "words.jsonl")}, "cache_dir": str(tmp_path)}
    task |= {"metric_list": [{"metric": "acc"}], "dataset_kwargs": data}
    (tmp_path / "words.yaml").write_text(json.dumps(task))
    options = {"pretrained": model.path, "enforce_eager": True, "max_model_len": 256, **FAULTS}
    options |= {"num_gpu_blocks_override": 20, "max_num_seqs": 8}
    command = ["lm_eval", "--model", "vllm", "--model_args", json.dumps(options)]
    command += ["--tasks", "words", "--include_path", str(tmp_path), "--batch_size", "auto"]
    command += ["--use_cache", str(tmp_path / "cache"), "--output_path", str(tmp_path / "out")]

    def evaluate(**env):
        variables, log = environment(VLLM_ENABLE_V1_MULTIPROCESSING="0", **env), tmp_path / "log"
        with launching(variables) as context:
            child = context.Process(target=_run, args=(command, variables, log, False))
            child.start()
        child.join()
        print(log.read_text()[-3000:])
        results = [json.loads(path.read_text()) for path in tmp_path.rglob("results_*.json")]
        return child.exitcode, [each["results"]["words"]["acc,none"] for each in results]

    assert evaluate(POISONED="1") == (1, [])
    assert "ScoringError: The request gets no prompt logprobs: the device" in (
        (tmp_path / "log").read_text()
    )
    assert evaluate() == (0, [0.0])


@pytest.fixture(scope="module")
def llava(llama, tmp_path_factory):
    model = checkpoints.Llava(llama, path := tmp_path_factory.mktemp("llava"))
    template = "{% for part in messages[0].content %}{{ part.text or '<999>' }}{% endfor %}"
    (path / "chat_template.jinja").write_text(template)
    return model


def _with_an_image(llm, seed, options):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    if choice := options.pop("choice", None):
        options["structured_outputs"] = StructuredOutputsParams(choice=choice)
    prompt = {"prompt": "See <999> here", "multi_modal_data": {"image": checkpoints.picture(seed)}}
    try:
        return llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0, **options))[0]
    except ValueError as refusal:
        return str(refusal)


def test_a_refusal_in_process_leaves_its_image_usable(llava):
    refused = {
        settings.MAX_HOST_MB: {"prompt_logprobs": -1},
        "allowed_token_ids": {"prompt_logprobs": 1, "allowed_token_ids": [1003]},
        "speculative decoding": {"prompt_logprobs": 1, "choice": ["a", "b"]},
    }
    options = {"max_logprobs": -1, "speculative_config": NGRAM}
    with Engine(llava, {settings.MAX_HOST_MB: "1"}, **options) as engine:
        for seed, (cause, params) in enumerate(refused.items()):
            assert cause in engine.run(_with_an_image, seed, params)
            output = engine.run(_with_an_image, seed, {"prompt_logprobs": 1})
            reference = llava.reference(list(output.prompt_token_ids), checkpoints.picture(seed))
            engine.assert_right(output, 1, reference)


def test_a_refusal_over_http_leaves_its_image_usable(llava):
    def chat(seed, **fields):
        checkpoints.picture(seed).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}
        return requests.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)

    env = {settings.MAX_HOST_MB: "1", settings.MAX_ENTRIES: "200000"}
    refused = {
        settings.MAX_HOST_MB: {"prompt_logprobs": 1000},
        settings.MAX_ENTRIES: {"prompt_logprobs": 300, "n": 5},
        "allowed_token_ids": {"prompt_logprobs": 1, "allowed_token_ids": [1003]},
    }
    flags = ("--enforce-eager", "--max-logprobs", "-1", "--chat-template-content-format", "openai")
    with Server(llava.path, *flags, env=env) as server:
        for seed, (cause, fields) in enumerate(refused.items()):
            refusal = chat(seed, **fields)
            assert refusal.status_code == 400 and cause in refusal.text
            assert [chat(seed).status_code, chat(seed, prompt_logprobs=1).status_code] == [200] * 2
