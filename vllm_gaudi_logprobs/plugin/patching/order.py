"""The one list of everything that patches upstream.

Where two patches have the same target, the later one wraps the earlier one. A feature comes after
those that it needs. `vllm-gaudi-logprobs doctor --verbose` shows the result, target by target.
"""

import importlib

from ..arrays.feature import ARRAYS
from ..core.feature import CORE
from ..faults import Fault
from ..http.feature import GAUGES, HTTP
from ..http.streams import STREAMS
from ..json_answer.feature import JSON_ANSWER
from ..reuse.feature import REUSE

_FAULT_FILES = """
    scheduler.cut_stops_a_hybrid_model
    scheduler.drafts_stop_on_sampling_options
    scheduler.prefix_cached_but_never_written
    scheduler.prefix_read_before_its_decode
    scheduler.reset_with_a_token_in_flight
    worker.all_logprobs_stop_the_engine
    worker.batched_prefill_stops_a_hybrid_model
    worker.batched_prefill_stops_lora_and_eagle
    worker.corrupt_ids_in_sampled_logprobs
    worker.decode_padding_in_a_live_block
    worker.decode_reads_a_stale_token
    worker.empty_all_gather
    worker.extra_tokens_after_preemption
    worker.merged_prefill_reads_past_context
    worker.merged_prompts_see_each_other
    worker.nan_in_masked_slots
    worker.nan_outlives_its_request
    worker.options_on_the_wrong_row
    worker.prefix_read_before_its_prefill
    worker.stale_blocks_after_a_reset
    worker.token_in_mid_prompt
    worker.window_on_every_layer
    worker.window_stops_unfused_attention
    worker.window_too_wide_across_chunks
    model.attention_sinks_ignored
    model.attention_soft_cap_ignored
    model.expert_routing
    model.expert_weight_on_output
    model.experts_renormalised
    model.far_positions
    model.fast_softmax_on_long_prompts
    model.fp8_bias_taken_for_a_scale
    model.glm_experts_stop_on_batches
    model.images_masked_causally
    model.long_chunk_stops_gpt_oss
    model.longrope
    model.longrope_stops_the_engine
    model.pixels_not_normalised
    model.router_bias_not_loaded
    model.window_size_ignored
    server.echo_loses_the_best_score
    server.grammar_stops_speculation
    server.options_give_a_bare_500
"""
_FAULTS: list[Fault] = [
    importlib.import_module(f"..faults.{path}", __package__).FAULT for path in _FAULT_FILES.split()
]

ALL = (CORE, REUSE, *_FAULTS, HTTP, GAUGES, ARRAYS, JSON_ANSWER, STREAMS)

FAULTS = {fault.name: fault for fault in _FAULTS}
WORKAROUNDS = {name: fault for name, fault in FAULTS.items() if fault.patches}
