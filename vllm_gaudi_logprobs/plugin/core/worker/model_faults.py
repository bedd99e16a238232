"""Finds the known faults of a loaded model, and mends those that it can.

A fault is matched against the layers as vLLM has built them, since families name the same setting
in different ways.
"""

from typing import Any

from .... import settings
from ....log import logger
from ...faults import Fault, LoadedModel
from ...patching import plan
from ...patching.order import FAULTS
from ...patching.seams import Runner


def mend(runner: Runner) -> dict[str, Any]:
    """Returns the faults that remain, each with what its `in_model` found."""
    from vllm_gaudi.extension.runtime import get_config

    config, layers = runner.model_config, list(runner.get_model().modules())
    model_type = getattr(config.hf_config, "model_type", "")
    model, unmended = LoadedModel(runner, config, model_type, layers, get_config().get), {}
    for name, fault in () if runner.is_pooling_model else FAULTS.items():
        if plan.applied[fault].state is plan.State.NOT_NEEDED:
            continue
        try:  # upstream may have renamed what a fault reads, and that must not stop an engine
            if found := fault.in_model(model):
                unmended[name] = found
                if _mends(fault, model):
                    del unmended[name]
                    logger.info("vllm-gaudi-logprobs: mended in this model: %s.", name)
        except Exception:
            message = "vllm-gaudi-logprobs: the search for known faults raised an exception, at %s"
            logger.exception(message, name)
    for name in unmended if runner.is_driver_worker else ():
        _announce(FAULTS[name])
    return unmended


def _mends(fault: Fault, model: LoadedModel) -> bool:
    if not (fault.patches and plan.is_on(fault)):
        return False
    return all(patch.hook(model) is not False for patch in fault.patches if patch.kind == "mend")


def _announce(fault: Fault) -> None:
    if settings.lists(settings.load().accept_faults, fault.name):
        basis = "Reproduced on a CPU" if fault.is_reproduced else "Reported, not reproduced"
        message = "vllm-gaudi-logprobs: known fault %s: %s. %s. %s"
        logger.warning(message, fault.name, fault.without, basis, fault.way_out())
    else:
        message = "vllm-gaudi-logprobs: the scored requests that this reaches are refused: %s"
        logger.warning(message, fault.explain())
