"""`vllm serve` on the real runner, on loopback."""

import contextlib
import multiprocessing
import os
import random
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import requests

from tests.runner.environment import ON_A_CARD, VLLM, environment
from tests.runner.processes import FORK, kill_tree, launching, settle

SMALL = ("--max-model-len", "1024", "--max-num-batched-tokens", "256", "--max-num-seqs", "8")
WITH_TOKEN_ROUTE = ("--enable-scale-out",) if VLLM >= (0, 30) else ()


class Server:
    """A `fresh` one starts as an operator's does: each process imports vLLM and loads the plugin
    for itself. That takes a minute on a CPU, where a forked one takes seconds."""

    def __init__(self, model, *flags, env=None, program=None, fresh=False):
        fresh = fresh or ON_A_CARD
        self.port = _free_port()
        self.model, self.url = model, f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "server.log")
        self._log.touch()
        variables = environment(**({} if fresh else FORK) | (env or {}))
        command = [*(program or ("vllm.entrypoints.cli.main", "serve", model)), *SMALL, *flags]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        with launching(variables) as context:
            self._child = context.Process(target=_run, args=(command, variables, self._log, fresh))
            self._child.start()
        self.process = psutil.Process(self._child.pid)
        self._is_grpc = "--grpc" in flags

    def __enter__(self):
        deadline = time.monotonic() + 1500
        try:
            while not self.is_healthy():
                if not self.is_alive() or time.monotonic() > deadline:
                    raise RuntimeError("the server did not start")
                time.sleep(0.2)
        except BaseException:  # else Python would wait for the child when it exits
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        print(self.log[-8000:], file=sys.stderr)
        kill_tree(self.process)
        self._child.join()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def is_alive(self):
        return self._child.is_alive()

    def is_healthy(self):
        try:
            if self._is_grpc:
                socket.create_connection(("127.0.0.1", self.port), 5).close()
                return True
            return requests.get(f"{self.url}/health", timeout=30).ok
        except OSError:
            return False

    def post(self, stream=False, timeout=600, **body):
        body = {"model": self.model, "max_tokens": 1, "temperature": 0, "stream": stream, **body}
        return requests.post(
            f"{self.url}/v1/completions", json=body, stream=stream, timeout=timeout
        )


def _free_port():
    """Below the ports that the system hands out, so that no connection takes it in the meantime."""
    while True:
        with socket.socket() as free, contextlib.suppress(OSError):
            free.bind(("127.0.0.1", random.SystemRandom().randrange(20000, 32000)))
            return free.getsockname()[1]


def _run(command, variables, log, fresh):
    settle(variables, log, "--enforce-eager" in command)
    os.chdir(log.parent)
    if fresh:
        os.execv(sys.executable, [sys.executable, "-m", *command])
    sys.argv = command
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    except Exception:
        for engine in multiprocessing.active_children():  # else this process would wait for it
            engine.kill()
        raise


# A prompt with one of these tokens fails for that cause on a `poisoned` server.
POISONS = {"nan": 1003, "device": 1004, "layout": 1005, "no_result": 1006}
POISON = POISONS["nan"]
VOCAB_SIZE = 1008


def poisonable(path):
    """A checkpoint whose vocabulary holds the poisons. A text names one as <1003>."""
    from transformers import AutoTokenizer

    from tests.support.models import Checkpoint

    checkpoint = Checkpoint.random(path, vocab_size=VOCAB_SIZE)
    tokenizer = AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens([f"<{token}>" for token in POISONS.values()])
    tokenizer.save_pretrained(path)
    return checkpoint


def poisoned(model, *flags, **env):
    flags += ("--enforce-eager", "--max-logprobs", "-1")
    flags += ("--worker-extension-cls", "tests.runner.injected.Faults")
    return Server(model, *flags, env={"POISONED": "1", **env})
