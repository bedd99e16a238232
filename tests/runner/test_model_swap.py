"""vllm-gaudi's multi-model server, which swaps models inside one engine."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import requests

from tests.runner.checkpoints import SIBLINGS
from tests.runner.harness import DEFAULTS
from tests.runner.served import SHOW_CACHED_TOKENS, counts, metric, score
from tests.runner.server import Server
from tests.support.checks import BF16
from tests.support.models import Checkpoint

PROGRAM = "vllm_gaudi.entrypoints.openai.multi_model_api_server"


def source_of(module):
    """Finds the file without importing the package, which would load the HPU platform."""
    package, *rest = module.split(".")
    return Path(find_spec(package).origin).parent.joinpath(*rest).with_suffix(".py")


def test_each_model_gets_its_own_scores(llama, tmp_path):
    launcher = "vllm.entrypoints.launchers.launcher"
    if launcher in source_of(PROGRAM).read_text() and not source_of(launcher).exists():
        pytest.skip(f"vllm-gaudi's multi-model server imports {launcher}, which this vLLM lacks")
    models = {"llama": llama, "qwen": Checkpoint.random(tmp_path / "qwen", "qwen2")}
    first, second = (model.reference(SIBLINGS[0]) for model in models.values())
    assert (first - second).abs().amax(-1).min() > 2 * BF16, "a stale score would pass"
    config = {name: {"model": model.path, **DEFAULTS} for name, model in models.items()}
    (tmp_path / "models.json").write_text(json.dumps({"default_model": "llama", "models": config}))
    env = {
        "VLLM_HPU_MULTI_MODEL_CONFIG": str(tmp_path / "models.json"),
        "VLLM_SERVER_DEV_MODE": "1",  # adds the route
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # the new config reaches the engine as a pickle
    }
    with Server(
        "llama", "--enforce-eager", SHOW_CACHED_TOKENS, env=env, program=[PROGRAM]
    ) as server:
        # A model that returns gets its old runner back, where a new model gets a new one.
        for name in ("llama", "qwen", "llama"):
            url = f"{server.url}/v1/models/switch"
            answer = requests.post(url, json={"model": name}, timeout=600).json()
            assert answer["switched"] == (name != server.model)
            server.model = name
            assert [score(server, models[name], prompt, 2) for prompt in SIBLINGS] == [0, 384]
            assert metric(server, "gaudi_logprobs_active", "engine") == {"0": 1}
        assert counts(server) == {"requests": 6, "rows": 6 * 489, "rows_reused": 3 * 384}
