"""GLM-4.5's experts take only a flat input. The runner flattens GLM-4.5's, but not GLM-4.5V's."""

from .. import FIELD_REPORTS, Fault, LoadedModel
from .experts import flatten_inputs

FAULT = Fault(
    "glm_experts_stop_on_batches",
    "GLM-4.5V stops the engine at its first request",
    upstream=f"{FIELD_REPORTS}glm4-moe-3d-input.md",
    in_model=lambda model: (
        bool(model.of_class("Glm4MoE"))
        and not (model.model_type == "glm4_moe" and model.setting("flatten_input"))
    ),
)


@FAULT.mend("vllm.model_executor.models.glm4_moe:Glm4MoE", "forward")
def flatten(model: LoadedModel) -> None:
    """Gives GLM-4.5V's experts one axis of tokens."""
    flatten_inputs(model.of_class("Glm4MoE"))
