"""Decides which parts of the plugin can be used, and patches each module once it is imported."""

import functools
import importlib
import os
from typing import Any

from .. import settings
from ..log import logger
from . import drift, parts
from .late import after_import


@functools.cache
def install() -> list[parts.Part]:
    """Returns the parts that are in use."""
    from vllm import envs
    from vllm.platforms import current_platform

    if current_platform.device_type != "hpu":
        return []
    # vLLM warns about `VLLM_*` names that are not listed here, and sends those that are to Ray.
    for name in settings.NAMES:
        envs.environment_variables[name] = functools.partial(os.getenv, name)
    if settings.load().scorer == "stock":
        logger.info("vllm-gaudi-logprobs: off, since %s=stock.", settings.SCORER)
        return []
    off = drift.survey()
    if parts.CORE in off:
        reasons = "; ".join(off[parts.CORE])
        message = "vllm-gaudi-logprobs: off, and %s: %s. %s"
        logger.error(message, parts.CORE.without, reasons, drift.REMEDY)
        return []
    for part in off:
        message = "vllm-gaudi-logprobs: %s. Upgrade the plugin, or use a release that it lists."
        logger.error(message, drift.describe(part, off[part]))
    in_use = [part for part in (parts.CORE, *parts.OPTIONAL) if part not in off]
    for part in in_use:
        for host, ours in part.patches.items():
            after_import(host, functools.partial(_patch, ours))
    return in_use


def _patch(ours: str, host: Any) -> None:
    importlib.import_module(f"{__package__}.{ours}").patch(host)
