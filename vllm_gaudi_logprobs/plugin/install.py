"""Applies the patches of each feature that is on, in the order of the list."""

import functools
import os
from operator import attrgetter
from types import ModuleType

from .. import __version__, settings
from ..log import logger
from .core.feature import CORE
from .patching import plan, seams
from .patching.finder import after_import
from .patching.hooks import Call, wrap
from .patching.order import ALL, WORKAROUNDS
from .patching.plan import State
from .patching.seams import Scheduler

# Subclasses override the methods of a scheduler and of these parts of it. So their patches go on
# each instance, once the scheduler is built.
SCHEDULER_PARTS: dict[str, Call] = {
    seams.SCHEDULER: lambda scheduler: scheduler,
    seams.KV_MANAGER: attrgetter("kv_cache_manager"),
    seams.KV_COORDINATOR: attrgetter("kv_cache_manager.coordinator"),
    seams.KV_CONNECTOR: attrgetter("connector"),
}


@functools.cache  # vLLM may call the entry point more than once in a process
def install() -> None:
    from vllm import envs
    from vllm.platforms import current_platform

    if current_platform.device_type != "hpu":
        return
    # vLLM warns about `VLLM_*` names that are not listed here, and sends those that are to Ray.
    for name in settings.NAMES:
        envs.environment_variables[name] = functools.partial(os.getenv, name)
    if settings.load().scorer == "stock":
        logger.info("vllm-gaudi-logprobs: off, since %s=stock.", settings.SCORER)
        return
    plan.check_names(settings.load())
    verdicts = plan.decide(settings.load())
    if reasons := verdicts[CORE].reasons:
        message = "vllm-gaudi-logprobs: off, and %s: %s. This is version %s. %s"
        logger.error(message, CORE.without, "; ".join(reasons), __version__, plan.REMEDY)
        return
    plan.applied.update(verdicts)
    _announce()
    places = {patch.place for feature in filter(plan.is_on, ALL) for patch in feature.patches}
    after_import({place.partition(":")[0] for place in places}, _patch_module)


def _announce() -> None:
    logger.info("vllm-gaudi-logprobs: version %s.", __version__)
    for feature, verdict in plan.applied.items():
        if verdict.state is State.DRIFTED:
            message = "vllm-gaudi-logprobs: %s. Upgrade the plugin, or use a release that it lists."
            logger.error(message, verdict.describe_drift(feature))
    for state in (State.ON, State.NOT_NEEDED, State.SWITCHED_OFF):
        names = [name for name, it in WORKAROUNDS.items() if plan.applied[it].state is state]
        if names or state is State.ON:
            message = "vllm-gaudi-logprobs: workarounds %s: %s."
            logger.info(message, state.value, ", ".join(names) or "none")


def _patch_module(module: ModuleType) -> None:
    for patch in (patch for feature in filter(plan.is_on, ALL) for patch in feature.patches):
        name, _, class_name = patch.place.partition(":")
        if name == module.__name__ and patch.place not in SCHEDULER_PARTS:
            owner = getattr(module, class_name) if class_name else module
            if patch.kind == "around":
                wrap(owner, patch.attribute, patch.hook)
            elif patch.kind == "assign":
                setattr(owner, patch.attribute, patch.hook(owner))
    if module.__name__ == seams.SCHEDULER_MODULE:
        wrap(module.Scheduler, "__init__", _patch_scheduler)


def _patch_scheduler(call: Call, scheduler: Scheduler) -> None:
    call()
    for feature in filter(plan.is_on, ALL):
        state = feature.for_scheduler(scheduler)
        for patch in feature.patches if state is not None else ():
            find_part = SCHEDULER_PARTS.get(patch.place)
            if find_part and (part := find_part(scheduler)) is not None:
                wrap(part, patch.attribute, patch.hook, state)
