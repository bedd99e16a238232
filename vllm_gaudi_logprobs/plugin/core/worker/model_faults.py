"""Finds the known faults of a loaded model, and mends those that it can."""

import os
from contextlib import suppress
from typing import Any

from .... import settings
from ....log import logger
from ...patching import plan
from ...patching.fault import (
    CHECK_RESULTS,
    EVERY_REQUEST,
    NOT_AFFECTED,
    Checked,
    Fault,
    LoadedModel,
    NoSuchLayer,
)
from ...patching.seams import Runner
from ...reuse import eligibility
from ...wire.status import ModelStatus
from . import nan_causes


def search_and_mend(runner: Runner) -> ModelStatus:
    from vllm_gaudi.extension.runtime import get_config

    model = LoadedModel(runner, runner.model_config, _layers(runner), get_config().get)
    for name, fault in () if runner.is_pooling_model else plan.faults_among(plan.applied).items():
        if plan.applied[fault].state is not plan.State.NOT_NEEDED and (
            found := _unmended(fault, model)
        ):
            model.unmended[name] = found
            if runner.is_driver_worker:
                _announce(fault)
    return ModelStatus(
        scorer=None,
        unmended_faults=model.unmended,
        attention_checks={kind: _sum_up(kind, it) for kind, it in model.attention_checks.items()},
        quantization=_quantization(runner),
        reuse_obstacle=eligibility.obstacle_in(model),
        nan_remedies=_nan_remedies(model),
    )


def _layers(runner: Runner) -> list[Any]:
    """The Transformers back end keeps its attention layers where `modules()` does not look."""
    registered = runner.vllm_config.compilation_config.static_forward_context.values()
    roots = [runner.get_model(), *(it for it in registered if hasattr(it, "modules"))]
    return list(dict.fromkeys(layer for root in roots for layer in root.modules()))


def _unmended(fault: Fault, model: LoadedModel) -> Any:
    """What `reaches` needs to know, or nothing if the model is clear of the fault or mended."""
    found = None
    try:  # upstream may have renamed what a fault reads, and that must not stop an engine
        found = (fault.in_model or fault.at_risk)(model)
        return None if found and _mends(fault, model) else found
    except NoSuchLayer:
        pass
    except Exception:
        message = "vllm-gaudi-logprobs: the search for known faults raised an exception, at %s"
        logger.exception(message, fault.name)
    with suppress(Exception):
        return found or fault.at_risk(model)
    return EVERY_REQUEST


def _mends(fault: Fault, model: LoadedModel) -> bool:
    if not (fault.patches and plan.is_on(fault)):
        return False
    for patch in fault.patches:
        if patch.kind == "mend" and (result := patch.hook(model)) is not True:
            return result is NOT_AFFECTED
    logger.info("vllm-gaudi-logprobs: mended in this model: %s.", fault.name)
    return True


def _sum_up(kind: str, checks: dict[str, Checked]) -> str:
    """Logs what the check of attention found in one kind of layer, and returns it in a word."""
    result = max((it.result for it in checks.values()), key=CHECK_RESULTS.index)
    details = ", ".join(f"{name} {it.result} ({it.error:.2f})" for name, it in checks.items())
    message = "vllm-gaudi-logprobs: attention check of %s: %s. With errors in tolerances: %s."
    (logger.warning if result == "failed" else logger.info)(message, kind, result, details)
    return result


def _announce(fault: Fault) -> None:
    if settings.lists(settings.load().accept_faults, fault.name):
        basis = "Reproduced on a CPU" if fault.is_reproduced else "Reported, not reproduced"
        message = "vllm-gaudi-logprobs: known fault %s: %s. %s. %s"
        logger.warning(message, fault.name, fault.without, basis, fault.way_out())
    else:
        message = "vllm-gaudi-logprobs: the scored requests that this reaches are refused: %s"
        logger.warning(message, fault.explain())


def _nan_remedies(model: LoadedModel) -> list[str]:
    with suppress(Exception):  # advice must not stop an engine
        return list(nan_causes.remedies(model))
    return []


def _quantization(runner: Runner) -> list[str]:
    """vllm-gaudi runs Intel Neural Compressor whenever `QUANT_CONFIG` is set."""
    weights = "inc" if os.environ.get("QUANT_CONFIG") else runner.model_config.quantization
    has_fp8_cache = runner.vllm_config.cache_config.cache_dtype.startswith("fp8")
    return list(filter(None, (weights, has_fp8_cache and "fp8_kv_cache")))
