"""The fused kernel of Gaudi software 1.24.1 ignores attention sinks."""

from .. import FIELD_REPORTS, Fault

FAULT = Fault(
    "attention_sinks_ignored",
    "all scores are off: the fused attention kernel ignores the sinks",
    {},
    upstream=f"{FIELD_REPORTS}sink-once.md",
    is_reproduced=False,
    remedy="Set VLLM_PROMPT_USE_FUSEDSDPA=0.",
    in_model=lambda model: (
        bool(model.having("sinks"))
        and model.setting("prompt_attn_impl") == "fsdpa_impl"
        and str(model.setting("build")).startswith("1.24.1")
    ),
)
