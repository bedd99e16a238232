"""With prefix caching, a hybrid model's chunk must start at a multiple of its Mamba chunk.

The runner asserts that, but a crowded step may cut a prompt's last block anywhere. This moves such
a cut back, and leaves every other cut as it is.
"""

from ...patching.hooks import Call
from ...patching.seams import MODEL_CONFIG, REQUEST, SCHEDULER, Request, Scheduler
from .. import PULLS, Fault

FAULT = Fault(
    "cut_stops_a_hybrid_model",
    "on a hybrid model with prefix caching, a crowded step stops the engine",
    {
        MODEL_CONFIG: "hf_text_config",
        REQUEST: "num_tokens",
        SCHEDULER: "max_num_scheduled_tokens scheduler_config",
        "vllm.config.scheduler:SchedulerConfig": "long_prefill_token_threshold",
    },
    upstream=f"{PULLS}1890",
)


@FAULT.around(SCHEDULER, "_mamba_block_aligned_split")
def cut_between_mamba_chunks(
    call: Call,
    scheduler: Scheduler,
    request: Request,
    num_new_tokens: int,
    num_new_local_computed_tokens: int = 0,
    num_external_computed_tokens: int = 0,
) -> int:
    """Cuts a hybrid model's prompt only where the runner can go on from."""
    config = vars(scheduler.vllm_config.model_config.hf_text_config)
    size: int = config.get("mamba_chunk_size") or config.get("chunk_size") or 128  # as the runner
    hit = num_new_local_computed_tokens + num_external_computed_tokens
    start: int = request.num_computed_tokens + hit
    prefill_end = max(request.num_prompt_tokens, request.num_tokens - 1)
    tokens: int = call()
    limit = scheduler.scheduler_config.long_prefill_token_threshold or size
    if min(limit, scheduler.max_num_scheduled_tokens) < size:
        return tokens  # no step has room for a Mamba chunk, so the request would wait for ever
    for count in (tokens, num_new_tokens):
        if start + count >= prefill_end or (start + count) % size == 0:
            return count
    return max(0, num_new_tokens - (start + num_new_tokens) % size)
