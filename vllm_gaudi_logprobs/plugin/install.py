"""Decides whether the plugin takes part, and then installs all of its hooks or none."""

import functools
import os
from typing import Any

from .. import settings
from ..log import logger
from . import compat
from .late import after_import


@functools.cache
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
    elif drift := compat.drift():
        logger.error(
            "vllm-gaudi-logprobs: off, and the stock runner serves prompt logprobs: %s. %s",
            "; ".join(drift),
            compat.REMEDY,
        )
    else:
        after_import(compat.INPUT_PROCESSOR, _patch_front_end)
        after_import(compat.SCHEDULER, _patch_scheduler)
        after_import(compat.WORKER, _patch_worker)


def _patch_front_end(module: Any) -> None:
    from vllm.platforms import current_platform

    from . import admission

    admission.patch(module.InputProcessor, type(current_platform))


def _patch_scheduler(module: Any) -> None:
    from . import delivery

    delivery.patch(module.Scheduler)


def _patch_worker(module: Any) -> None:
    from . import runner

    # The worker builds each runner from this name, at start-up and at a model swap.
    module.HPUModelRunner = runner.subclass(module.HPUModelRunner)
    logger.info("vllm-gaudi-logprobs: active; this worker's runner scores prompt logprobs with it.")
