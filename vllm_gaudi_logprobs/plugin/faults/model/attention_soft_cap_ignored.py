"""vllm-gaudi's attention drops the soft cap."""

from ...patching.seams import MODEL_CONFIG
from .. import Fault

FAULT = Fault(
    "attention_soft_cap_ignored",
    "all scores may be off: attention logits are not capped",
    {MODEL_CONFIG: "hf_text_config"},
    in_model=lambda model: vars(model.config.hf_text_config).get("attn_logit_softcapping"),
)
