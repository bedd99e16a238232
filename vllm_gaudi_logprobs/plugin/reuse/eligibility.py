"""Decides whether an engine reuses scores. The scheduler reads configs, and each worker its layers.

Where either cannot tell that a hit gives the scores of a fresh prompt, reuse is off.
"""

import inspect
import os
from contextlib import suppress

from ... import settings
from ...log import logger
from ..patching import compat, plan
from ..patching.fault import LoadedModel
from ..patching.seams import ModelConfig, Scheduler
from ..wire.reuse_state import FP8_CACHE, ReuseState
from . import weights
from .feature import REUSE

# The hybrid models whose recurrent state the runner restores on a hit, and the class of the layers
# that do it. Qwen's hybrid models get a hit too, but go on from whatever state their seat holds.
_RESTORING_LAYERS = {"granitemoehybrid": "HPUMambaMixer2"}


def decide(scheduler: Scheduler) -> ReuseState:
    state, lacking = ReuseState.DRIFT, []
    try:  # a drifted workaround may read what a config no longer has
        if plan.is_on(REUSE):
            lacking = _lacking_workarounds(scheduler.vllm_config.model_config)
            state = _by_configs(scheduler) or (ReuseState.WORKAROUND if lacking else ReuseState.ON)
    except Exception:
        logger.exception("vllm-gaudi-logprobs: deciding on reuse raised an exception.")
    announce(state, f" It needs {', '.join(lacking)}." if state is ReuseState.WORKAROUND else "")
    return state


def announce(state: ReuseState, detail: str = "") -> None:
    logger.info("vllm-gaudi-logprobs: reuse is %s.%s", state.value, detail)


def obstacle_in(model: LoadedModel) -> str | None:
    """The label of a reason for reuse to be off. This also starts to watch the model's weights."""
    with suppress(Exception):
        state = _by_layers(model) if plan.is_on(REUSE) else ReuseState.DRIFT
        return state.label if state else None
    return ReuseState.DRIFT.label


def _lacking_workarounds(config: ModelConfig) -> list[str]:
    return [
        name
        for name, fault in plan.workarounds_among(plan.applied).items()
        if plan.applied[fault].state not in (plan.State.ON, plan.State.NOT_NEEDED)
        and fault.guards_reuse(config)
    ]


def _by_configs(scheduler: Scheduler) -> ReuseState | None:
    if not _hit_restores_every_layer(scheduler):
        return ReuseState.MODEL
    if not scheduler.kv_cache_manager.enable_caching:
        return ReuseState.PREFIX_CACHING
    if not settings.load().cache_mb:
        return ReuseState.CACHE_MB
    return _for_a_cache(scheduler.vllm_config.cache_config.cache_dtype.startswith("fp8"))


def _hit_restores_every_layer(scheduler: Scheduler) -> bool:
    config, manager = scheduler.vllm_config.model_config, scheduler.kv_cache_manager
    groups = manager.coordinator.single_type_managers
    # vllm-gaudi keeps every block of a sliding-window layer, so such a layer counts as full here.
    kinds = {type(group).__name__ for group in groups} - {"FullAttentionManager"}
    if config.attention_chunk_size or not (kinds or config.is_hybrid):
        return not config.attention_chunk_size
    if kinds != {"MambaManager"} or config.hf_config.model_type not in _RESTORING_LAYERS:
        return False
    for group in groups:  # `Reuse.on_chunk` makes this call, which must not raise
        inspect.signature(group.cache_blocks).bind("request", "tokens")
    # Behind a connector, each group gets a hit of its own. With drafts, or with hashes finer than
    # a block, vLLM counts on the runner to copy states from block to block, which it does not do.
    sizes = {group.block_size for group in groups}
    is_whole = sizes == {manager.block_pool.hash_block_size} or not manager.enable_caching
    is_plain = scheduler.connector is None and not scheduler.vllm_config.speculative_config
    return is_whole and is_plain and not compat.is_before(0, 26)


def _by_layers(model: LoadedModel) -> ReuseState | None:
    if not weights.watch(model.runner.get_model()):
        return ReuseState.WEIGHTS
    if restoring := _RESTORING_LAYERS.get(model.model_type):
        # A, the state's decay, is a parameter of each Mamba layer.
        kinds = {type(layer).__name__ for layer in model.having("A")}
        if model.config.is_hybrid and kinds != {restoring}:
            return ReuseState.MODEL
    # Intel Neural Compressor can round keys and values whatever the type of the cache's tensors.
    caches = set(model.having("fetch_from_cache"))
    is_exact = caches and not caches & set(model.having("dequant_output"))
    return _for_a_cache("QUANT_CONFIG" in os.environ and not is_exact)


def _for_a_cache(is_rounded: bool) -> ReuseState | None:
    is_accepted = settings.lists(settings.load().accept_faults, FP8_CACHE)
    return ReuseState.KV_CACHE if is_rounded and not is_accepted else None
