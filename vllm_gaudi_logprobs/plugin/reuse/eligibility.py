"""Decides whether an engine reuses scores, and says so at start-up."""

from ... import settings
from ...log import logger
from ..patching import plan
from ..patching.seams import Scheduler
from ..wire.reuse_state import ReuseState
from .feature import REUSE


def decide(scheduler: Scheduler) -> ReuseState:
    model, manager = scheduler.vllm_config.model_config, scheduler.kv_cache_manager
    lacking = [
        name
        for name, fault in plan.workarounds_among(plan.applied).items()
        if plan.applied[fault].state not in (plan.State.ON, plan.State.NOT_NEEDED)
        and fault.guards_reuse(model)
    ]
    if not plan.is_on(REUSE):
        state = ReuseState.DRIFT
    elif model.attention_chunk_size or {"FullAttentionManager"} != {
        # vllm-gaudi keeps every block of a sliding-window layer, so those count as full here.
        type(each).__name__
        for each in manager.coordinator.single_type_managers
    }:
        state = ReuseState.MODEL
    elif not manager.enable_caching:
        state = ReuseState.PREFIX_CACHING
    elif not settings.load().cache_mb:
        state = ReuseState.CACHE_MB
    else:
        state = ReuseState.WORKAROUND if lacking else ReuseState.ON
    detail = f" It needs {', '.join(lacking)}." if state is ReuseState.WORKAROUND else ""
    logger.info("vllm-gaudi-logprobs: reuse is %s.%s", state.value, detail)
    return state
