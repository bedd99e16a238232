"""Tensor parallelism under vLLM's Ray executor, on one host.

Ray tries outside addresses when it starts, so this needs a network with loopback alone.
"""

import importlib.util
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.runner.checkpoints import SIBLINGS
from tests.runner.environment import ON_A_CARD, environment
from tests.runner.processes import kill_tree
from tests.runner.served import SHOW_CACHED_TOKENS, metric, score
from tests.runner.server import POISONS, poisonable, poisoned
from vllm_gaudi_logprobs import settings
from vllm_gaudi_logprobs.scoring.failure import Failure

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray"),
    # Ray tries outside addresses to learn its own, and to find a cloud's metadata.
    pytest.mark.skipif(
        psutil.net_if_addrs().keys() != {"lo"}, reason="needs a network with loopback alone"
    ),
]

PORT = 6379  # the network is this test's own
RAY = {
    "RAY_ADDRESS": f"127.0.0.1:{PORT}",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address
    "RAY_AUTH_MODE": "token",  # recent releases will not start without a token
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_DEDUP_LOGS": "0",
}


@pytest.fixture
def cluster():
    """It starts without the plugin's settings, so a worker has them only if vLLM sends them."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for Ray's sockets
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += [f"--port={PORT}", f"--temp-dir={folder}", "--include-dashboard=false"]
        command += ["--disable-usage-stats", f"--object-store-memory={2**28}"]
        command += [] if ON_A_CARD else ['--resources={"HPU": 2}']
        head = psutil.Popen(command, env=environment(**RAY), stdin=subprocess.DEVNULL)
        try:
            while not Path(folder, "ray_current_cluster").exists():
                assert head.poll() is None, "Ray did not start"
                time.sleep(0.5)
            yield Path(folder, "session_latest", "logs")
        finally:
            kill_tree(head)
            head.wait()


def test_settings_reach_the_workers_and_scores_and_failures_come_back(cluster, tmp_path):
    llama = poisonable(tmp_path)
    flags = ("--tensor-parallel-size", "2", "--distributed-executor-backend", "ray")
    with poisoned(
        llama.path, *flags, SHOW_CACHED_TOKENS, **RAY, **{settings.ROWS: "256"}
    ) as server:
        assert [score(server, llama, prompt, 2) for prompt in SIBLINGS] == [0, 384]
        for cause, token in POISONS.items():
            answer = server.post(prompt=[1, 2, token, 3], prompt_logprobs=1)
            assert answer.status_code == 500
            assert answer.json()["error"]["message"] == Failure[cause.upper()].message
        score(server, llama, SIBLINGS[0][:50], 20)
        assert metric(server, "gaudi_logprobs_active", "scorer") == {"fused": 1}
        # Ray forwards its workers' output only as best it can, so read it where they write it.
        logs = "".join(log.read_text() for log in cluster.glob("worker-*"))
        assert logs.count("fused scorer on 2 vocabulary shard(s)") == 2
        assert logs.count("up to 256 rows") == 2
