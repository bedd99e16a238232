"""What a server's /metrics page says of the server and of the plugin."""

from dataclasses import dataclass

from .metrics import Sample


@dataclass(frozen=True)
class Plugin:
    active: bool
    scorer: str | None
    rows_reused: int


@dataclass(frozen=True)
class Status:
    """None means unknown. The defaults stand for a page that is unreadable, or is not vLLM's."""

    plugin: Plugin | None = None
    plugin_version: str | None = None
    known_faults: list[dict[str, str]] | None = None
    attention_checks: list[dict[str, str]] | None = None
    quantized: list[str] | None = None  # the methods
    reuse: dict[str, object] | None = None  # whether every engine reuses scores, and if not, why
    started: float | None = None  # it tells one server process from the next at the same URL
    speculates: bool | None = None

    @classmethod
    def of(cls, page: list[Sample]) -> "Status":
        def named(name: str) -> list[Sample]:
            return [sample for sample in page if sample.name == f"gaudi_logprobs_{name}"]

        def raised(name: str, *labels: str) -> list[dict[str, str]]:
            """The labels of the gauges that are 1, once however many engines have them."""
            rows = {tuple(it.labels.get(n, "") for n in labels) for it in named(name) if it.value}
            return [dict(zip(labels, row, strict=True)) for row in sorted(rows)]

        # vLLM's own metrics are absent under --disable-log-stats.
        of_vllm = {sample.name: sample.value for sample in page if sample.name.startswith("vllm:")}
        scorers = [it["scorer"] for it in raised("active", "scorer")]  # engines may differ
        if not scorers and not of_vllm:
            return cls()
        reused = int(sum(sample.value for sample in named("rows_reused_total")))
        reuse = min(named("reuse_enabled"), key=lambda sample: sample.value, default=None)
        return cls(
            plugin=Plugin(bool(scorers), ",".join(scorers) or None, reused),
            plugin_version=next((it.labels.get("version") for it in named("active")), None),
            known_faults=raised("known_fault", "fault", "effect"),
            attention_checks=raised("attention_check", "kind", "result"),
            quantized=[it["method"] for it in raised("quantized", "method")] if scorers else None,
            reuse=reuse and {"enabled": bool(reuse.value), "reason": reuse.labels.get("reason")},
            started=of_vllm.get("vllm:prompt_tokens_created"),
            speculates=any("spec_decode" in name for name in of_vllm) if of_vllm else None,
        )
