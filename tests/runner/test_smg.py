"""The smg gateway's gRPC servicer. It registers a vLLM plugin, so give it its own environment."""

import importlib.util
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.runner.server import POISON, poisoned
from tests.support.checks import BF16
from tests.support.models import prompt_of

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("smg_grpc_servicer"), reason="needs smg and smg-grpc-servicer"
)

PROMPT = prompt_of(600)  # three steps


@pytest.fixture(scope="module", params=["python", "rust"])
def generate(request, llama):
    import grpc
    from smg_grpc_proto import vllm_engine_pb2 as messages
    from smg_grpc_proto import vllm_engine_pb2_grpc as services

    flags = ("--grpc", "--servicer-impl", request.param)
    with (
        poisoned(llama.path, *flags, VLLM_HPU_PROMPT_LOGPROBS_MAX_HOST_MB="4") as server,
        grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel,
    ):
        engine = services.VllmEngineStub(channel)

        def call(prompt, k, stream=False, max_tokens=4):
            params = messages.SamplingParams(
                max_tokens=max_tokens, ignore_eos=True, prompt_logprobs=k
            )
            message = messages.GenerateRequest(
                request_id=uuid.uuid4().hex,
                tokenized=messages.TokenizedInput(input_ids=prompt),
                sampling_params=params,
                stream=stream,
            )
            try:
                answers = list(engine.Generate(message, timeout=300))
            except grpc.RpcError as error:
                return None, error
            return [a.chunk for a in answers if a.HasField("chunk")], answers[-1].complete

        # The Rust servicer listens before its engine is up.
        deadline = time.monotonic() + 1500
        while call([1, 2], None)[0] is None:
            assert time.monotonic() < deadline and server.is_alive()
            time.sleep(1)
        call.mode = request.param
        yield call


def assert_whole(logprobs, model, prompt, k):
    reference = model.reference(prompt)
    assert list(logprobs.token_ids) == prompt
    assert not logprobs.token_logprobs[0].HasField("value")
    scores = [entry.value for entry in logprobs.token_logprobs[1:]]
    assert scores == pytest.approx(reference[range(len(prompt) - 1), prompt[1:]].tolist(), abs=BF16)
    if k:
        assert not logprobs.top_logprobs[0].values
        for row, top in zip(reference, logprobs.top_logprobs[1:], strict=True):
            values = torch.tensor(top.values)
            assert len(set(top.token_ids)) == k
            torch.testing.assert_close(values, row[list(top.token_ids)], atol=BF16, rtol=0)
            # The servicer lists the prompt's own token first, and cuts the list at k.
            assert (values[1:] > row.topk(k).values[-1] - BF16).all()


@pytest.mark.parametrize("k", [0, 3])
def test_a_chunked_prompt_comes_whole_with_the_first_token_and_at_the_end(generate, llama, k):
    chunks, complete = generate(PROMPT, k, stream=True)
    chunks = [chunk for chunk in chunks if chunk.token_ids or chunk.HasField("input_logprobs")]
    assert chunks[0].token_ids
    assert [c.HasField("input_logprobs") for c in chunks] == [True] + [False] * (len(chunks) - 1)
    assert_whole(chunks[0].input_logprobs, llama, PROMPT, k)
    # In Python mode, a stream's `Complete` has them only if it comes with the first token.
    if generate.mode == "python":
        _, complete = generate(PROMPT, k, stream=True, max_tokens=1)
    assert_whole(complete.input_logprobs, llama, PROMPT, k)
    assert_whole(generate(PROMPT, k)[1].input_logprobs, llama, PROMPT, k)


def test_the_whole_vocabulary(generate, llama):
    _, complete = generate(PROMPT[:40], -1)
    listed = 1000 if generate.mode == "rust" else 0  # Python mode lists no top tokens at -1
    assert_whole(complete.input_logprobs, llama, PROMPT[:40], listed)


@pytest.mark.parametrize(
    ("prompt", "k"), [([1, 2, POISON, 3], 2), (PROMPT, -1)], ids=["NaN", "too large"]
)
def test_a_failed_request_does_not_harm_the_others(generate, llama, prompt, k):
    others = [prompt_of(50, seed) for seed in range(4)]
    with ThreadPoolExecutor(5) as pool:
        failed = pool.submit(generate, prompt, k)
        for other, (_, complete) in zip(others, pool.map(generate, others, [2] * 4), strict=True):
            assert_whole(complete.input_logprobs, llama, other, 2)
    chunks, end = failed.result()
    print(end)
    if generate.mode == "python":  # it calls `AsyncLLM.generate`, and passes on what that raises
        assert chunks is None and ("are NaN" if k == 2 else "MAX_HOST_MB") in end.details()
    assert chunks is None or end.finish_reason == "error"
