"""The gauges that only an engine knows."""

import asyncio
from unittest import mock

from prometheus_client import REGISTRY

from vllm_gaudi_logprobs.plugin.http.metrics import Gauges


def shown(name):
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return {
        tuple(value for label, value in sample.labels.items() if label != "engine"): sample.value
        for sample in samples
        if sample.name == f"gaudi_logprobs_{name}" and sample.labels["engine"] == "7"
    }


def test_they_follow_a_swap_of_the_model():
    first = {"scorer": "fused", "cache_bytes": 5, "reuse": "model", "known_faults": {"a": "b"}}
    first |= {"attention_checks": {"window": "failed"}, "quantization": ["inc", "fp8_kv_cache"]}
    second = first | {"reuse": "on", "known_faults": {}, "quantization": ["inc"]}
    second |= {"attention_checks": {"full": "passed"}}
    engine = mock.Mock()
    engine.engine_core.core_engines = [b"\7\0"]
    engine.engine_core._call_utility_async = mock.AsyncMock(side_effect=[first, second])
    gauges = Gauges(engine)
    asyncio.run(gauges.refresh())
    assert shown("attention_check") == {("window", "failed"): 1}
    assert shown("quantized") == {("inc",): 1, ("fp8_kv_cache",): 1}
    assert (shown("reuse_enabled"), shown("known_fault")) == ({("model",): 0}, {("a", "b"): 1})
    asyncio.run(gauges.refresh())
    assert shown("attention_check") == {("window", "failed"): 0, ("full", "passed"): 1}
    assert shown("quantized") == {("inc",): 1, ("fp8_kv_cache",): 0}
    assert (shown("reuse_enabled"), shown("known_fault")) == ({("on",): 1}, {("a", "b"): 0})
