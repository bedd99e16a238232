"""Faults of hybrid models, which have recurrent layers beside their attention layers."""

from typing import Any

from ..patching.fault import PULLS, Fault
from ..patching.hooks import Call, shadowed
from ..patching.seams import (
    MODEL_CONFIG,
    REQUEST,
    RUNNER,
    SCHEDULER,
    Request,
    Runner,
    Scheduler,
)


class _Cuts:
    """The places where one scheduler may cut a prompt."""

    def __init__(self, scheduler: Scheduler) -> None:
        config = vars(scheduler.vllm_config.model_config.hf_text_config)  # read as the runner does
        self.size: int = config.get("mamba_chunk_size") or config.get("chunk_size") or 128
        if 0 < scheduler.scheduler_config.long_prefill_token_threshold < self.size:
            scheduler.scheduler_config.long_prefill_token_threshold = self.size
        if scheduler.max_num_scheduled_tokens < self.size:
            self.size = 1  # no step has room for a Mamba chunk, so a request would wait for ever

    def moved_back(self, request: Request, start: int, tokens: int) -> int:
        """The most of these tokens after which the runner can go on."""
        if start + tokens >= max(request.num_prompt_tokens, request.num_tokens - 1):
            return tokens
        return max(0, tokens - (start + tokens) % self.size)


# With prefix caching, a hybrid model's chunk must start at a multiple of its Mamba chunk. The
# runner asserts that. Yet before vLLM 0.28, a crowded step may cut a prompt's last block anywhere.
# From 0.28 on, a short chunk limit may cut anywhere, and so may an image that the encoder has no
# room for. This moves such a cut, and leaves every other cut as it is.
CUTS = Fault(
    "cut_stops_a_hybrid_model",
    "on a hybrid model with prefix caching, a prompt that is cut may stop the engine",
    {
        MODEL_CONFIG: "hf_text_config",
        REQUEST: "num_tokens",
        SCHEDULER: "max_num_scheduled_tokens need_mamba_block_aligned_split scheduler_config",
        "vllm.config.scheduler:SchedulerConfig": "long_prefill_token_threshold",
    },
    for_scheduler=lambda it: _Cuts(it) if it.need_mamba_block_aligned_split else None,
    upstream=f"{PULLS}1890",
)


@CUTS.around(SCHEDULER, "_mamba_block_aligned_split")
def cut_between_mamba_chunks(
    call: Call,
    cuts: _Cuts,
    request: Request,
    num_new_tokens: int,
    num_new_local_computed_tokens: int = 0,
    num_external_computed_tokens: int = 0,
) -> int:
    """Cuts a hybrid model's prompt only where the runner can go on from."""
    hit = num_new_local_computed_tokens + num_external_computed_tokens
    start: int = request.num_computed_tokens + hit
    tokens: int = call()
    is_sound = cuts.moved_back(request, start, tokens) == tokens
    return tokens if is_sound else cuts.moved_back(request, start, num_new_tokens)


@CUTS.around(SCHEDULER, "_try_schedule_encoder_inputs")
def cut_before_an_image(
    call: Call, cuts: _Cuts, request: Request, num_computed_tokens: int, num_new_tokens: int
) -> Any:
    """Does the same where the encoder has no room for a prompt's next image."""
    inputs, tokens, *rest = call()
    if tokens < num_new_tokens:
        tokens = cuts.moved_back(request, num_computed_tokens, tokens)
    return inputs, tokens, *rest


# The runner splits a hybrid model's large KV blocks into kernel blocks, and picks Granite 4-H's
# sizes, 528 or 768 tokens, wherever they fit. It then converts the context's length from its own
# blocks of 128 tokens by a whole ratio, which is 0.
LARGE_KERNEL_BLOCKS = Fault(
    "large_blocks_lose_the_context",
    "on a hybrid model with large KV blocks, a prompt's later chunks may see no context",
    {
        MODEL_CONFIG: "is_hybrid",
        RUNNER: "attn_block_size block_size",
        "vllm.v1.worker.utils": "select_common_block_size(kv_manager_block_size)",
    },
    upstream=f"{PULLS}1986",
    at_risk=lambda model: model.config.is_hybrid and model.model_type != "granitemoehybrid",
)


@LARGE_KERNEL_BLOCKS.around(RUNNER, "initialize_kv_cache")
def split_into_the_runners_blocks(call: Call, runner: Runner) -> None:
    """Keeps a hybrid model's kernel blocks at the size in which the runner counts its context."""
    import vllm.v1.worker.utils as utils

    select, own = utils.select_common_block_size, runner.block_size

    def select_small(kv_manager_block_size: int, *args: Any, **kwargs: Any) -> Any:
        size = select(kv_manager_block_size, *args, **kwargs)
        return own if own % size and not kv_manager_block_size % own else size

    with shadowed(utils, "select_common_block_size", select_small):
        call()
    if runner.block_size % runner.attn_block_size:
        LARGE_KERNEL_BLOCKS.give_up(runner)


# On a hybrid model, the padding of a batch of decodes is written into another request's KV block.
# Such a model's KV blocks are split into smaller kernel blocks, which the block tables count. The
# id of the spare block after the pool is still counted in KV blocks, and so lies inside the pool.
DECODE_PADDING = Fault(
    "decode_padding_in_a_live_block",
    "on a hybrid model, a prompt of several chunks may get wrong numbers beside decodes",
    {
        MODEL_CONFIG: "is_hybrid",
        RUNNER: "_PAD_BLOCK_ID _PAD_SLOT_ID attn_block_size kv_caches num_mamba_like_layers",
    },
    upstream=f"{PULLS}1962",
    guards_reuse=lambda config: config.is_hybrid,
    at_risk=lambda model: model.config.is_hybrid,
    in_model=lambda model: model.runner.num_mamba_like_layers > 0,
)


@DECODE_PADDING.around(RUNNER, "initialize_kv_cache")
def pad_in_the_last_block(call: Call, runner: Runner) -> None:
    """Points a hybrid model's padding at the spare block after the pool."""
    call()
    # An attention layer has keys [slots, heads, size], values, and the scales of both.
    slots = [len(cache[0]) for cache in runner.kv_caches if len(cache) == 4]
    if slots and runner.num_mamba_like_layers:
        runner._PAD_BLOCK_ID = min(slots) // runner.attn_block_size - 1
        runner._PAD_SLOT_ID = runner._PAD_BLOCK_ID * runner.attn_block_size
    elif runner.model_config.is_hybrid:  # its caches have another form
        DECODE_PADDING.give_up(runner)


# A chunk near --max-model-len may fit no prepared bucket. The runner then makes a bucket of about
# the chunk's own length, but the Mamba layers take only a whole number of Mamba chunks.
FALLBACK_BUCKET = Fault(
    "fallback_bucket_stops_a_hybrid_model",
    "on a hybrid model, a prompt that nearly reaches --max-model-len may stop the engine",
    {RUNNER: "mamba_chunk_size"},
)


@FALLBACK_BUCKET.around(RUNNER, "_bucketize_merged_prompt")
@FALLBACK_BUCKET.around(RUNNER, "_bucketize_2d_prompt")
def pad_to_a_mamba_chunk(call: Call, runner: Runner) -> Any:
    """Pads a hybrid model's prefill to a whole number of Mamba chunks."""
    prompts, tokens, blocks = call()
    return prompts, tokens + -tokens % (runner.mamba_chunk_size or 1), blocks
