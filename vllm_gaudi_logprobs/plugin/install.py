"""The one list of everything that patches upstream, and the code that applies it.

Where two patches have the same target, the later one wraps the earlier one. A feature comes after
those that it needs. `vllm-gaudi-logprobs doctor --verbose` shows the result, target by target.
"""

import functools
import os
from operator import attrgetter
from types import ModuleType

from .. import settings
from ..log import logger
from ..version import __version__
from .arrays.feature import ARRAYS
from .core.drifted import ENGINE_REFUSAL, FRONT_END_REFUSAL
from .core.feature import CORE
from .core.front_end import IMAGE_HANDOVER
from .faults import (
    batching,
    experts,
    flat_input,
    fused_kernel,
    http,
    hybrid,
    images,
    nan,
    overlooked,
    preemption,
    prefix_cache,
    quantization,
    refused,
    rope,
    sampling,
    speculation,
    windows,
)
from .http.feature import GAUGES, HTTP, ROUTES
from .json_answer.feature import JSON_ANSWER
from .patching import plan, seams
from .patching.fault import Fault
from .patching.feature import Patch
from .patching.finder import after_import
from .patching.hooks import Call, wrap
from .patching.plan import State
from .patching.seams import Scheduler
from .reuse.feature import REUSE


def _faults_in(*subjects: ModuleType) -> list[Fault]:
    return [it for subject in subjects for it in vars(subject).values() if isinstance(it, Fault)]


FEATURES = (
    CORE,
    IMAGE_HANDOVER,
    REUSE,
    *_faults_in(overlooked),  # first, since it sets up layers that the later searches read
    *_faults_in(sampling, speculation, preemption, prefix_cache, batching, hybrid, nan, http),
    *_faults_in(fused_kernel, windows, experts, flat_input, rope, images, quantization, refused),
    HTTP,
    ROUTES,
    GAUGES,
    ARRAYS,
    JSON_ANSWER,
)
# If the core has drifted, only these are patched, so that unscored requests run as on stock.
IF_DRIFTED = (CORE, FRONT_END_REFUSAL, ENGINE_REFUSAL, IMAGE_HANDOVER, HTTP, ROUTES)
FAULTS, WORKAROUNDS = plan.faults_among(FEATURES), plan.workarounds_among(FEATURES)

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
    for warning in settings.misspelt(os.environ):
        logger.warning("vllm-gaudi-logprobs: %s.", warning)
    if settings.load().scorer == "stock":
        logger.info("vllm-gaudi-logprobs: off, since %s=stock.", settings.SCORER)
        return
    plan.check_names(FEATURES, settings.load())
    verdicts = plan.decide(FEATURES, settings.load())
    if verdicts[CORE].state is State.DRIFTED:
        verdicts = plan.decide(IF_DRIFTED, settings.load())
    plan.applied.update(verdicts)
    _announce()
    after_import({patch.place.partition(":")[0] for patch in _patches()}, _patch_module)


def _announce() -> None:
    logger.info("vllm-gaudi-logprobs: version %s.", __version__)
    for feature, verdict in plan.applied.items():
        if verdict.state is State.DRIFTED:
            remedy = (
                plan.REMEDY
                if feature is CORE
                else "Upgrade the plugin, or use a release that it lists."
            )
            logger.error("vllm-gaudi-logprobs: %s. %s", verdict.describe_drift(feature), remedy)
    workarounds = plan.workarounds_among(plan.applied)
    for state in (State.ON, State.NOT_NEEDED, State.SWITCHED_OFF):
        names = [name for name, it in workarounds.items() if plan.applied[it].state is state]
        if names or state is State.ON:
            message = "vllm-gaudi-logprobs: workarounds %s: %s."
            logger.info(message, state.value, ", ".join(names) or "none")


def _patches() -> list[Patch]:
    return [patch for feature in filter(plan.is_on, plan.applied) for patch in feature.patches]


def _patch_module(module: ModuleType) -> None:
    for patch in _patches():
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
    for feature in filter(plan.is_on, plan.applied):
        state = feature.for_scheduler(scheduler)
        for patch in feature.patches if state is not None else ():
            find_part = SCHEDULER_PARTS.get(patch.place)
            if find_part and (part := find_part(scheduler)) is not None:
                wrap(part, patch.attribute, patch.hook, state)
