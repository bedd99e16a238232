"""The plugin's parts: what each one patches, which seams it needs, and what is lost without it."""

from dataclasses import dataclass, field

from . import seams as s


@dataclass(frozen=True)
class Part:
    name: str
    patches: dict[str, str] = field(hash=False)  # a host module -> our module whose `patch` gets it
    seams: tuple[type, ...]
    without: str
    needs: tuple["Part", ...] = ()


def _workaround(name: str, host: str, seams: tuple[type, ...], without: str) -> Part:
    return Part(f"the workaround {name}", {host: f"workarounds.{name}"}, seams, without)


_WORKER = (s.WorkerModule, s.Runner, s.Prefills, s.Batch, s.RequestState)
_SCHEDULER = (s.Scheduler, s.Request, s.Step, s.KnownRequests, s.RunnerOutput, s.Output)
_SLOTS = (s.SlottedRunner, s.Slots)

CORE = Part(
    "the plugin",
    {
        s.WORKER: "worker.runner",
        s.SCHEDULER: "scheduler.delivery",
        s.INPUT_PROCESSOR: "server.admission",
    },
    (*_WORKER, *_SCHEDULER, s.InputProcessor, s.NewRequest),
    "the stock runner serves prompt logprobs",
)

# These keep the blocks in vLLM's prefix cache right.
_SOUND_BLOCKS = (
    _workaround(
        "prefix_read_before_its_prefill",
        s.WORKER,
        (*_SLOTS, s.SwappableSlots, s.ResumedRequests, s.OrderingRunner),
        "requests that share a prefix and arrive together may sample from wrong numbers",
    ),
    _workaround(
        "prefix_read_before_its_decode",
        s.SCHEDULER,
        (s.KVManager,),
        "a prompt that repeats a running generation may sample from wrong numbers",
    ),
    _workaround(
        "prefix_cached_but_never_written",
        s.SCHEDULER,
        (s.KVManager, s.PreemptingScheduler),
        "with priority scheduling, a preempted request may sample from wrong numbers",
    ),
    _workaround(
        "stale_blocks_after_a_reset",
        s.WORKER,
        (*_SLOTS, s.RemovableSlots, s.ResumedRequests),
        "a request that runs through a cache reset, a pause or a sleep may get wrong numbers",
    ),
    _workaround(
        "merged_prefill_reads_past_context",
        s.WORKER,
        (s.MaskingRunner, s.PrefillContents),
        "with VLLM_MERGED_PREFILL, a prompt of several chunks may get wrong numbers",
    ),
)

_OTHER_WORKAROUNDS = (
    _workaround(
        "window_too_wide_across_chunks",
        s.RUNNER,
        (s.WindowMasker,),
        "with a sliding window, a prompt of several chunks may get wrong numbers",
    ),
    _workaround(
        "batched_prefill_stops_lora_and_eagle",
        s.WORKER,
        (s.MergingRunner, s.PrefillContents),
        "with LoRA or Eagle, two prompts in one forward may stop the engine",
    ),
    _workaround(
        "decode_reads_a_stale_token",
        s.WORKER,
        (*_SLOTS, s.FeedingRunner, s.OrderingRunner, s.SampledSlots, s.ResumedRequests),
        "under async scheduling, a preempted request may sample wrong tokens",
    ),
    _workaround(
        "extra_tokens_after_preemption",
        s.WORKER,
        _SLOTS,
        "a preempted request may sample wrong tokens, or stop the engine",
    ),
    _workaround(
        "token_in_mid_prompt",
        s.WORKER,
        (*_SLOTS, s.SamplingRunner),
        "with drafts, LoRA or structured output, a long prompt may stop the engine",
    ),
    _workaround(
        "reset_with_a_token_in_flight",
        s.SCHEDULER,
        (s.TokenScheduler,),
        "a cache reset, a pause or a sleep may stop an engine that has running requests",
    ),
    _workaround(
        "echo_loses_the_best_score",
        s.COMPLETIONS,
        (s.EchoingCompletions,),
        "`top_logprobs` may hold a wrong score where two tokens have the same text",
    ),
)

REUSE = Part(
    "score reuse",
    {s.SCHEDULER: "scheduler.reuse", s.ENGINE_CORE: "scheduler.adapters"},
    (s.KVManager, s.BlockPool, s.Coordinator, s.Adapter, s.AdapterHost),
    "every scored prompt is computed in full",
    needs=_SOUND_BLOCKS,
)
CONNECTORS = Part(
    "declining KV connector hits",
    {s.SCHEDULER: "scheduler.connectors"},
    (s.Connector,),
    "a scored prompt that a KV connector supplies gets an error",
)

HTTP = Part(
    "the tracking of HTTP requests",
    {s.ROUTERS: "server.http"},
    (s.Routers, s.Engine),
    "the server's limit, metrics and error messages are off",
)
LIMITS = Part(
    "the limit on entries",
    {s.ASYNC_LLM: "server.limits"},
    (),
    "one large request can hold up the API server",
    needs=(HTTP,),
)
METRICS = Part(
    "the metrics",
    {s.ASYNC_LLM: "server.metrics", s.ENGINE_CORE: "scheduler.status"},
    (s.EngineClient, s.UtilityClient, s.EngineCore, s.Worker),
    "/metrics and `verify --url` report that the plugin is not active",
    needs=(HTTP,),
)
ERRORS = Part(
    "naming a failure's cause",
    {s.ASYNC_LLM: "server.errors"},
    (s.ErrorTypes,),
    "a failed request gets a bare HTTP 500, and a failed stream may end without an error event",
    needs=(HTTP,),
)
ARRAYS = Part("the array route", {}, (s.Completions, s.Engine), "/v1/prompt_logprobs is absent")
ARRAYS_ENTRY_POINT = "gaudi_logprobs_arrays"

# Each comes after those that it needs, and its hooks go around those of the parts before it.
OPTIONAL = (
    *_SOUND_BLOCKS,
    *_OTHER_WORKAROUNDS,
    *(REUSE, CONNECTORS, HTTP, LIMITS, METRICS, ERRORS, ARRAYS),
)
