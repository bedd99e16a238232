"""A program around the server gets vLLM's own scores, and stays within the budget."""

# ruff: noqa: F811
import asyncio
import functools
import json
from contextlib import aclosing, asynccontextmanager

import pytest
from fastapi import Depends, Request
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from vllm import SamplingParams
from vllm.entrypoints.openai.completion import api_router
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from tests.engine.front_end import (
    CHAT,
    COMPLETIONS,
    echo,
    firsts,
    on_the_wire,
    pending,
    settle,
    start,  # noqa: F401
    wait_until,
)

PROMPT = [21, 22, 23]
SCORED = {"prompt": PROMPT, "prompt_logprobs": 0, "max_tokens": 1}
MESSAGES = [{"role": "user", "content": "abc"}]


def ids_in(rows):
    return [int(next(iter(row))) for row in rows[1:]]


async def score(engine, prompt=PROMPT, k=0, name="own"):
    """The ids that the rows are about."""
    params = SamplingParams(prompt_logprobs=k, max_tokens=1)
    (output,) = [it async for it in engine.generate({"prompt_token_ids": prompt}, params, name)]
    return ids_in(output.prompt_logprobs)


def assert_served(front):
    (choice,) = front.post(COMPLETIONS, **SCORED).json()["choices"]
    assert ids_in(choice["prompt_logprobs"]) == PROMPT[1:]


@pytest.mark.parametrize("calls_the_handler", [False, True])
def test_a_route_of_its_own_with_vllms_path(start, calls_the_handler):
    front = start()

    @front.app.post(f"/mine{COMPLETIONS}")
    async def mine(request: CompletionRequest, raw_request: Request):
        if calls_the_handler:
            answer = json.loads((await api_router.create_completion(request, raw_request)).body)
        else:
            serving = front.app.state.openai_serving_completion
            answer = (await serving.create_completion(request, raw_request)).model_dump()
        return ids_in(answer["choices"][0]["prompt_logprobs"])

    assert front.post(f"/mine{COMPLETIONS}", **SCORED).json() == PROMPT[1:]


@pytest.mark.parametrize("how", ["subclass", "patched class", "patched instance"])
@pytest.mark.parametrize("method", ["create_chat_completion", "chat_completion_full_generator"])
def test_a_chat_class_that_reads_the_scores(start, monkeypatch, how, method):
    front, seen = start(), []
    serving = front.app.state.openai_serving_chat
    original = getattr(type(serving), method)

    @functools.wraps(original)
    async def reading(self, *args, **kwargs):
        response = await original(self, *args, **kwargs)
        seen.extend(ids_in(response.prompt_logprobs))
        return response

    if how == "subclass":
        serving.__class__ = type("Mine", (type(serving),), {method: reading})
    elif how == "patched class":
        monkeypatch.setattr(type(serving), method, reading)
    else:
        setattr(serving, method, functools.partial(reading, serving))
    body = {"prompt_logprobs": 0, "max_tokens": 1, "return_token_ids": True}
    answer = front.post(CHAT, messages=MESSAGES, **body).json()
    assert seen == ids_in(answer["prompt_logprobs"]) == answer["prompt_token_ids"][1:]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["create_completion", "render_completion_request"])
def test_a_subclass_that_scores_a_text_first(start, method, stream):
    """Each of the two prompts takes more than the whole budget."""
    front, seen = start(), []
    serving = front.app.state.openai_serving_completion
    original = getattr(type(serving), method)

    async def scoring_first(self, *args):
        seen.extend(await score(self.engine_client, k=900))
        return await original(self, *args)

    serving.__class__ = type("Mine", (type(serving),), {method: scoring_first})
    answer = front.post(COMPLETIONS, **echo(30, length=20, stream=stream))
    assert answer.ok and answer.text.count('"top_logprobs":[null,{') == 1 and seen == PROMPT[1:]


def test_a_wrapper_of_the_engine_that_reads_the_scores(start):
    front, seen = start(), []
    generate = front.engine.generate

    async def reading(*args, **kwargs):
        async for output in generate(*args, **kwargs):
            seen.extend(ids_in(output.prompt_logprobs))
            yield output

    front.engine.generate = reading
    assert_served(front)
    assert seen == PROMPT[1:]


def test_a_dependency_of_vllms_route_that_scores_a_text(start):
    seen = []

    async def guard(raw_request: Request):
        serving = raw_request.app.state.openai_serving_completion
        answer = await serving.create_completion(CompletionRequest(**SCORED), raw_request)
        seen.extend(ids_in(answer.choices[0].prompt_logprobs))

    front = start()
    front.app.post(f"/guarded{COMPLETIONS}", dependencies=[Depends(guard)])(
        api_router.create_completion
    )
    (choice,) = front.post(f"/guarded{COMPLETIONS}", **SCORED).json()["choices"]
    assert seen == ids_in(choice["prompt_logprobs"]) == PROMPT[1:]


def test_a_middleware_inside_ours_that_reads_the_answer(start):
    seen = []

    async def reading(request, call_next):
        response = await call_next(request)
        parts = [part async for part in response.body_iterator]
        seen.extend(ids_in(json.loads(b"".join(parts))["choices"][0]["prompt_logprobs"]))

        async def again():
            yield b"".join(parts)

        response.body_iterator = again()
        return response

    innermost = Middleware(BaseHTTPMiddleware, dispatch=reading)
    assert_served(start(program=lambda app: app.user_middleware.append(innermost)))
    assert seen == PROMPT[1:]


def test_a_middleware_that_scores_a_text_in_a_pipelined_request(start):
    seen = []

    def scoring(app):
        async def serve(scope, receive, send):
            seen.append(await score(scope["app"].state.engine_client))
            await app(scope, receive, send)

        return serve

    front = start(program=lambda app: app.add_middleware(scoring))
    wire = on_the_wire(COMPLETIONS, SCORED, "keep-alive") + on_the_wire(COMPLETIONS, SCORED)
    (connection := front.connect()).sendall(wire)
    assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 2
    assert seen == [PROMPT[1:]] * 2 and not pending()


async def jobs(engine):
    """Together they have more entries than one request may."""
    return [await score(engine, k=9, name=f"job {number}") for number in range(6)]


def test_a_worker_that_the_lifespan_starts(start):
    workers = []

    @asynccontextmanager
    async def lifespan(app):
        workers.append(asyncio.create_task(jobs(app.state.engine_client)))
        yield

    start(lifespan=lifespan, MAX_ENTRIES="70")
    wait_until(lambda: workers and workers[0].done())
    assert workers[0].result() == [PROMPT[1:]] * 6


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_worker_that_a_route_starts(start, is_awaited):
    front, workers = start(MAX_ENTRIES="70"), []

    @front.app.post("/work")
    async def work():
        workers.append(asyncio.create_task(jobs(front.engine)))
        if is_awaited:
            await workers[0]

    assert front.post("/work").ok
    wait_until(workers[0].done)
    assert workers[0].result() == [PROMPT[1:]] * 6


def test_vllms_objects_are_charged_at_their_size(start):
    """A route's own jobs then run one at a time, and do not wait for each other for ever."""
    front = start()
    front.core.tokens_allowed = lambda request: 0

    @front.app.post("/many")
    async def many():
        prompts = [[first, 22, 23] for first in (31, 32, 33)]
        return await asyncio.gather(*(score(front.engine, it, 299, str(it)) for it in prompts))

    client = front.send("/many")
    wait_until(pending)
    settle()
    assert (firsts(front), pending()) == ([31], 2 * (300 * (1060 + 8) + 4))
    front.core.tokens_allowed = lambda request: 1
    assert json.load(client.getresponse()) == [[22, 23]] * 3


def test_a_text_that_is_not_yet_tokenized_is_charged_too(start):
    front = start()
    front.core.tokens_allowed = lambda request: 0

    @front.app.post("/text")
    async def text():
        params = SamplingParams(prompt_logprobs=0, max_tokens=1)
        return [len(it.prompt_logprobs) async for it in front.engine.generate("abcd", params, "a")]

    client = front.send("/text")
    wait_until(lambda: front.core.added)
    assert pending() == 3 * (1060 + 12)
    front.core.tokens_allowed = lambda request: 1
    assert json.load(client.getresponse()) == [4]


def large(engine, name, max_tokens=1):
    """This prompt's scores take more than the whole budget."""
    params = SamplingParams(prompt_logprobs=900, max_tokens=max_tokens)
    return engine.generate({"prompt_token_ids": PROMPT}, params, name)


async def twice_and_in_tasks(engine):
    """The ids of four large prompts."""
    seen = [await score(engine, k=900), await score(engine, k=900)]
    return seen + await asyncio.gather(*(score(engine, k=900, name=name) for name in "ab"))


def test_a_route_does_not_wait_for_a_prompt_that_it_has_yet_to_read(start):
    front = start()

    @front.app.post("/nested")
    async def nested():
        prompts = [large(front.engine, name) for name in ("first", "second")]
        return [await twice_and_in_tasks(front.engine) for it in prompts async for _ in it]

    assert front.post("/nested").json() == [[PROMPT[1:]] * 4] * 2


def test_a_route_does_not_wait_for_its_own_generation(start):
    front = start()
    front.core.tokens_allowed = lambda request: 1 if "outer" in request.request_id else 2

    async def inner(name):
        return [it async for it in large(front.engine, name, 2)][-1].finished

    @front.app.post("/nested")
    async def nested():
        async with aclosing(large(front.engine, "outer", 2)) as outer:
            await anext(outer)
            return [await inner("a"), await inner("b"), await asyncio.create_task(inner("c"))]

    assert front.post("/nested").json() == [True] * 3


def test_a_route_that_has_its_scores_holds_up_no_other_request(start):
    front = start()

    @front.app.post("/calling")
    async def calling():
        for prompt in [large(front.engine, name) for name in ("first", "second")]:
            async for _ in prompt:
                await asyncio.to_thread(assert_served, front)

    assert front.post("/calling").ok


@pytest.mark.parametrize("tokens", [[30], [30, 31]])
def test_a_subclass_that_scores_a_text_between_events(start, tokens):
    front, seen = start(), []
    serving = front.app.state.openai_serving_completion
    original = type(serving).completion_stream_generator

    async def guarded(self, *args, **kwargs):
        async for event in original(self, *args, **kwargs):
            seen.append(await score(self.engine_client, k=900))
            yield event

    serving.__class__ = type("Mine", (type(serving),), {"completion_stream_generator": guarded})
    answer = front.post(COMPLETIONS, **echo(*tokens, length=20, stream=True))
    assert answer.text.count('"top_logprobs":[null,{') == len(tokens) == len(seen) - 1


def test_a_subclass_that_scores_in_tasks_before_a_chat_that_may_have_images(start):
    front, seen = start(), []
    front.take_images()
    serving = front.app.state.openai_serving_chat
    original = type(serving).render_chat_request

    async def scoring_first(self, *args):
        seen.extend(await asyncio.create_task(twice_and_in_tasks(self.engine_client)))
        return await original(self, *args)

    serving.__class__ = type("Mine", (type(serving),), {"render_chat_request": scoring_first})
    assert front.post(CHAT, messages=MESSAGES, prompt_logprobs=1, max_tokens=1).ok
    assert seen == [PROMPT[1:]] * 4


def test_a_route_that_runs_in_a_thread(start):
    front = start()

    async def read(outputs):
        return [ids_in(output.prompt_logprobs) async for output in outputs]

    @front.app.post("/sync")
    def sync():
        return front.run(read(large(front.engine, "own")))

    assert front.post("/sync").json() == [PROMPT[1:]]


def test_a_prompt_that_starts_after_its_request_leaves_no_reservation(start):
    front, prompts = start(), []

    @front.app.post("/later")
    async def later():
        prompts.extend(large(front.engine, name) for name in ("read", "never read"))

    async def read():
        return [ids_in(output.prompt_logprobs) async for output in prompts[0]]

    assert front.post("/later").ok
    settle()
    assert front.run(read()) == [PROMPT[1:]] and not pending()


def test_a_route_is_refused_too_many_entries_and_may_ask_again_for_less(start):
    """From vLLM 0.30 on, such a prompt is processed in a thread, outside the request's context."""
    front = start(MAX_ENTRIES="70")

    @front.app.post("/again")
    async def again():
        with pytest.raises(ValueError, match="MAX_ENTRIES is 70"):
            await score(front.engine, k=99)
        return await score(front.engine)

    assert front.post("/again").json() == PROMPT[1:]


@pytest.mark.parametrize("is_chat", [False, True])
def test_sagemakers_route_is_written_from_arrays(start, is_chat):
    front = start()
    chat = {"messages": [{"role": "user", "content": "a" * 292}], "prompt_logprobs": 100}
    path, body = (
        (CHAT, chat | {"max_tokens": 1}) if is_chat else (COMPLETIONS, echo(21, length=299))
    )
    response = front.send("/invocations", **body).getresponse()
    assert pending() == 298 * (8 * 101 + 4) + 100 * 100
    answer, expected = json.load(response), front.post(path, **body).json()
    assert all(answer.get(key) == expected.get(key) for key in ("choices", "prompt_logprobs"))


def test_a_batch_of_chats_computes_no_scores(start):
    front, body = start(), {"messages": [MESSAGES] * 2, "max_tokens": 1}
    answer = front.post(f"{CHAT}/batch", **body, prompt_logprobs=0)
    assert answer.status_code == 400 and "Send each conversation" in answer.text
    assert not front.core.added
    body |= {"echo": True, "add_generation_prompt": False}
    choices = front.post(f"{CHAT}/batch", **body).json()["choices"]
    assert [choice["message"]["content"][:3] for choice in choices] == ["abc"] * 2
    assert [it.sampling_params.prompt_logprobs for it in front.core.added] == [None] * 2


def test_generative_scoring_names_the_true_cause_and_serves_what_it_can(start):
    front = start()
    if not hasattr(front.app.state, "serving_generative_scoring"):
        pytest.skip("this vLLM has no such route")
    body = {"query": [21], "items": [[22]]}
    answer = front.post("/generative_scoring", **body, label_token_ids=[5, 6])
    assert answer.status_code == 400 and "runner ignores" in answer.text
    assert "/v1/prompt_logprobs" in answer.text and "vocabulary" not in answer.text
    plain = front.post(COMPLETIONS, prompt=[21, 22], max_tokens=1, return_token_ids=True).json()
    assert front.post(
        "/generative_scoring", **body, label_token_ids=plain["choices"][0]["token_ids"]
    ).ok
