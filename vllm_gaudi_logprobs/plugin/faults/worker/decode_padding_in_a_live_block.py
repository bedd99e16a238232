"""On a hybrid model, the padding of a batch of decodes is written into another request's KV block.

Such a model's KV blocks are split into smaller kernel blocks, which the block tables count. The id
of the spare block after the pool is still counted in KV blocks, and so lies inside the pool.
"""

from ...patching.hooks import Call
from ...patching.seams import RUNNER, Runner
from .. import PULLS, Fault

FAULT = Fault(
    "decode_padding_in_a_live_block",
    "on a hybrid model, a prompt of several chunks may get wrong numbers beside decodes",
    {RUNNER: "_PAD_BLOCK_ID _PAD_SLOT_ID attn_block_size kv_caches num_mamba_like_layers"},
    upstream=f"{PULLS}1962",
    in_model=lambda model: model.runner.num_mamba_like_layers > 0,
)


@FAULT.around(RUNNER, "initialize_kv_cache")
def pad_in_the_last_block(call: Call, runner: Runner) -> None:
    """Points a hybrid model's padding at the spare block after the pool."""
    call()
    # An attention layer has keys [slots, heads, size], values, and the scales of both.
    slots = [len(cache[0]) for cache in runner.kv_caches if len(cache) == 4]
    if slots and runner.num_mamba_like_layers:
        runner._PAD_BLOCK_ID = min(slots) // runner.attn_block_size - 1
        runner._PAD_SLOT_ID = runner._PAD_BLOCK_ID * runner.attn_block_size
