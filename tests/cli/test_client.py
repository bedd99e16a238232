"""What both commands send to a server, and read from its /metrics."""

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from vllm_gaudi_logprobs.cli.client import Server
from vllm_gaudi_logprobs.client.connection import Connection


def test_one_prompt_is_sent_as_a_flat_list(server):
    Server(Connection(server.url, "NO_KEY"), None).complete([[5, 6, 7]], 0, echo=False)
    assert server.requests[-1][1]["prompt"] == [5, 6, 7]


def test_known_faults_are_read_as_prometheus_writes_them(server):
    registry, effect = CollectorRegistry(), 'off by "3" nats, {or more} 1\\n\nsee #1'
    gauge = Gauge(
        "gaudi_logprobs_known_fault", "", ["engine", "fault", "effect"], registry=registry
    )
    for engine in "01":
        gauge.labels(engine, "soft_cap", effect).set(1)
    gauge.labels("0", "of_an_earlier_model", "none").set(0)
    client = Server(Connection(server.url, "NO_KEY"), None)
    assert client.status().known_faults == []
    server.metrics += generate_latest(registry).decode()
    assert client.status().known_faults == [{"fault": "soft_cap", "effect": effect}]
    server.statuses = {"/metrics": 404}
    assert client.status().known_faults is None
