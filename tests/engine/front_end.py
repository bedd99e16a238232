"""vLLM's whole API server on loopback, around an engine core that makes its scores up."""

import asyncio
import copy
import http.client
import json
import pkgutil
import socket
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import requests
import torch
import uvicorn
from packaging.version import Version
from prometheus_client import REGISTRY
from vllm.config import DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from vllm_gaudi_logprobs.plugin.wire import extra_args

VLLM = Version(version("vllm")).release
KEY = "a-key"
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
COMPLETIONS, CHAT, TOKENS = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"
# A prompt that begins with one of these tokens fails, or is refused, with that label.
FAILING = {9: "nan", 8: extra_args.KNOWN_FAULT}


class Core:
    """The same prompt always gets the same scores. Its top k are drawn from `candidates`."""

    resources = SimpleNamespace(engine_dead=False)

    def __init__(self, vocab_size):
        self.vocab_size, self.candidates = vocab_size, np.arange(vocab_size)
        self.added, self.running = [], {}
        self.tokens_allowed = lambda request: np.inf  # a test can hold a request at a token
        self._outputs = asyncio.Queue()

    def shutdown(self, *args, **kwargs):
        pass

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def get_output_async(self):
        return await self._outputs.get()

    async def abort_requests_async(self, request_ids):
        for request_id in self.running.keys() & request_ids:
            self.running.pop(request_id).cancel()

    async def pause_scheduler_async(self, **options):
        """As in the mode "abort"."""
        await self.end_all(FinishReason.ABORT)

    async def end_all(self, reason):
        ends = [EngineCoreOutput(name, [], finish_reason=reason) for name in self.running]
        await self.abort_requests_async(list(self.running))
        self._outputs.put_nowait(EngineCoreOutputs(outputs=ends))

    async def add_request_async(self, request):
        self.added.append(request)
        self.running[request.request_id] = asyncio.create_task(self._run(request))

    async def _run(self, request):
        params, prompt = request.sampling_params, request.prompt_token_ids
        draw = np.random.default_rng(zlib.crc32(np.array(prompt).tobytes()))
        for count in range(1, params.max_tokens + 1):
            while count > self.tokens_allowed(request) or (count > 1 and self._is_unread(request)):
                await asyncio.sleep(0.002)
            output = EngineCoreOutput(request.request_id, [int(draw.integers(20, 200))])
            batch = EngineCoreOutputs(outputs=[output])
            if count == 1 and params.prompt_logprobs is not None:
                targets = prompt[1 + (getattr(params, "prompt_logprob_start", 0) or 0) :]
                rows = self._rows(targets, params.prompt_logprobs, draw)
                output.new_prompt_logprobs_tensors = LogprobsTensors(*map(torch.from_numpy, rows))
            if params.logprobs is not None:
                rows = self._rows(output.new_token_ids, params.logprobs, draw, sampled=True)
                if hasattr(output, "new_logprobs"):
                    output.new_logprobs = LogprobsLists(*rows)
                else:
                    batch.packed_logprobs = LogprobsLists(*rows, [0, 1])
            if count == params.max_tokens:
                output.finish_reason = FinishReason.LENGTH
            if label := FAILING.get(prompt[0]):
                output.finish_reason, output.stop_reason = FinishReason.ERROR, f"It is {label}."
                output.kv_transfer_params = {extra_args.FAILURE_KEY: label}
            self._outputs.put_nowait(batch)
            if output.finish_reason is not None:
                break
        del self.running[request.request_id]

    def _is_unread(self, request):
        """vLLM would merge the next output into an unread one, and a stream's chunks would vary."""
        state = self.request_states.get(request.request_id)
        return not self._outputs.empty() or (state and state.queue.output)

    def _rows(self, targets, k, draw, sampled=False):
        pool = self.candidates
        if k == -1:
            pool, k = np.arange(self.vocab_size), self.vocab_size
        elif sampled:
            pool = np.arange(20, 200)
        ids = np.empty((len(targets), 1 + k), np.int32)
        ids[:, 0] = targets
        for row in ids:
            row[1:] = draw.choice(pool, k, replace=False)
            if k and row[0] not in row[1:] and draw.random() < 0.5:
                row[draw.integers(1, k + 1)] = row[0]
        scores = -(draw.exponential(3, ids.shape) ** draw.choice([1, 1, 9], ids.shape))
        scores[draw.random(ids.shape) < 0.05] = -np.inf
        scores[:, 1:] = -np.sort(-scores[:, 1:])
        ranks = draw.integers(k + 1, k + 999, len(ids), np.int32)
        rows, columns = np.nonzero(ids[:, 1:] == ids[:, :1])
        scores[rows, 0] = scores[rows, columns + 1]
        ranks[rows] = np.maximum(columns, 1)  # as after a tie
        return ids, scores.astype(np.float32), ranks


class _TakesImages(ModelConfig):
    is_multimodal_model = True


class FrontEnd:
    def __init__(self, port, app, loop, connections):
        self.port, self.app, self._loop, self._connections = port, app, loop, connections
        self.engine = app.state.engine_client
        self.core = self.engine.engine_core

    def run(self, coroutine):
        """In the server's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def take_images(self):
        """Only the plugin takes the model for a multimodal one."""
        self.engine.model_config = copy.copy(self.engine.model_config)
        self.engine.model_config.__class__ = _TakesImages

    def connect(self):
        """Little fits in this socket's buffer."""
        connection = self._connections.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        return connection

    def post(self, path, **body):
        url = f"http://127.0.0.1:{self.port}{path}"
        return requests.post(url, json=body, headers=HEADERS, timeout=60)

    def send(self, path, **body):
        """The answer stays unread, and little of it fits in the client's buffer."""
        client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self._connections.callback(client.close)
        client.connect()
        client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        client.request("POST", path, json.dumps(body), HEADERS)
        return client


def on_the_wire(path, body, then="close", version="1.1"):
    text = json.dumps(body)
    headers = HEADERS | {"Host": "x", "Content-Length": len(text), "Connection": then}
    lines = [f"POST {path} HTTP/{version}", *(f"{name}: {it}" for name, it in headers.items())]
    return "\r\n".join([*lines, "", text]).encode()


def echo(*firsts, length=700, **options):
    """A prompt for each first token. One of 700 tokens takes more than half of 1 MiB."""
    prompts = [[first] * length for first in firsts]
    return {"prompt": prompts, "echo": True, "logprobs": 100, "max_tokens": 1, **options}


def firsts(front):
    return [request.prompt_token_ids[0] for request in front.core.added]


def settle():
    time.sleep(0.3)


def _find(name, *modules):
    """These move between releases."""
    for module in modules:
        try:
            return pkgutil.resolve_name(f"vllm.entrypoints.{module}:{name}")
        except (ImportError, AttributeError):
            pass
    raise LookupError(name)


async def _build(path, flags, options):
    flags = ["--model", path, "--api-key", KEY, *flags]
    flags += ["--enable-scale-out"] * (VLLM >= (0, 30))
    make_parser = _find("make_arg_parser", *(f"{p}.cli_args" for p in _PARSER_PACKAGES))
    with mock.patch.object(type(current_platform), "device_type", "cpu"):
        args = make_parser(FlexibleArgumentParser()).parse_args(flags)
    model = ModelConfig(path, dtype="float32", max_model_len=2048, max_logprobs=-1, **options)
    scheduler = SchedulerConfig(max_model_len=2048, is_encoder_decoder=False)
    config = VllmConfig(model, device_config=DeviceConfig("cpu"), scheduler_config=scheduler)
    core = Core(model.get_vocab_size())
    with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core):
        engine = AsyncLLM(config, None, log_stats=False, log_requests=False)
    core.request_states = engine.output_processor.request_states
    app = _find("build_app", "launchers.app", "openai.api_server")(args, ("generate",), model)
    init = _find("init_app_state", "launchers.api_server.app_state", "openai.api_server")
    await init(engine, app.state, args, ("generate",))
    return app


_PARSER_PACKAGES = ("common", "launchers", "openai")


@contextmanager
def front_end(path, *flags, program=lambda app: None, lifespan=None, **options):
    """`program` gets the app before it starts. The options are those of `ModelConfig`."""
    loop = asyncio.new_event_loop()
    app = loop.run_until_complete(_build(str(path), flags, options))
    app.middleware_stack = None  # SageMaker's part of `build_app` has built it already
    program(app)
    app.router.lifespan_context = lifespan
    mode = "on" if lifespan else "off"
    config = uvicorn.Config(app, log_config=None, lifespan=mode, timeout_graceful_shutdown=1)
    server = app.state.server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        thread = threading.Thread(target=loop.run_until_complete, args=(server.serve([listener]),))
        thread.start()
        try:
            with ExitStack() as connections:
                yield (front := FrontEnd(listener.getsockname()[1], app, loop, connections))
            wait_until(lambda: not (pending() or front.core.running))
        finally:
            server.should_exit = True
            thread.join()
            for task in (tasks := asyncio.all_tasks(loop)):
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks))
            loop.close()


@pytest.fixture
def start(register, llama):
    """Starts a front end with a budget of 1 MiB. Names in capitals are the plugin's settings."""
    with ExitStack() as servers:

        def start(*flags, **options):
            environment = {name: options.pop(name) for name in list(options) if name.isupper()}
            register(**{"MAX_PENDING_MB": "1"} | environment)
            return servers.enter_context(front_end(llama.path, *flags, **options))

        yield start


def pending():
    return REGISTRY.get_sample_value("gaudi_logprobs_pending_bytes")


def count(name, **labels):
    return REGISTRY.get_sample_value(f"gaudi_logprobs_{name}_total", labels) or 0


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
