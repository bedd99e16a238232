"""`vllm serve` on the real runner, on loopback."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time

import psutil
import requests

from tests.runner.environment import ON_A_CARD, environment

SMALL = ("--max-model-len", "1024", "--max-num-batched-tokens", "256", "--max-num-seqs", "8")


class Server:
    def __init__(self, model, *flags, env=None, program=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.model, self.url = model, f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        self._log = open(f"{self._folder.name}/server.log", "w+", errors="replace")  # noqa: SIM115
        variables = environment(**(env or {}))
        if "--enforce-eager" in flags and not ON_A_CARD:
            variables["TORCHDYNAMO_DISABLE"] = "1"
        command = [
            sys.executable,
            "-m",
            *(program or ("vllm.entrypoints.cli.main", "serve", model)),
            *SMALL,
            *flags,
        ]
        self.process = psutil.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(self.port)],
            env=variables,
            cwd=self._folder.name,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self._is_grpc = "--grpc" in flags

    def __enter__(self):
        deadline = time.monotonic() + 1500
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError("the server did not start")
            time.sleep(0.5)
        return self

    def __exit__(self, *error):
        print(self.log[-8000:], file=sys.stderr)
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self._log.close()
        self._folder.cleanup()

    @property
    def log(self):
        with open(self._log.name, errors="replace") as file:
            return file.read()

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


# A prompt with one of these tokens fails for that cause on a `poisoned` server.
POISONS = {"nan": 1003, "device": 1004, "layout": 1005, "no_result": 1006}
POISON = POISONS["nan"]


def poisoned(model, *flags, **env):
    flags += ("--enforce-eager", "--max-logprobs", "-1")
    flags += ("--worker-extension-cls", "tests.runner.injected.Faults")
    return Server(model, *flags, env={"POISONED": "1", **env})
