import importlib.util

import pytest

HAS_RUNNER = importlib.util.find_spec("vllm_gaudi") is not None


@pytest.fixture(autouse=True, scope="package")
def needs_the_real_runner():
    if not HAS_RUNNER:
        pytest.skip("the runner tier needs vllm_gaudi, which is not installed")
