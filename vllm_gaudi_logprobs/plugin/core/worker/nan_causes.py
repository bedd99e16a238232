"""The causes of NaN that vllm-gaudi knows, and that a setting avoids."""

import os
from collections.abc import Iterator

from ....hpu import MASK_BYTES, is_lazy
from ...patching.fault import PULLS, LoadedModel

_INPUT_REUSE = "PT_HPU_ENABLE_SYNAPSE_INPUT_REUSE"


def remedies(model: LoadedModel) -> Iterator[str]:
    """A sentence for each cause that fits this server."""
    if model.is_fused and model.setting("enable_fsdpa_slicing"):
        yield (
            f"vllm-gaudi's slicing of attention can give NaN ({PULLS}1906): set "
            "VLLM_HPU_FSDPA_SLICE_ENABLED=false."
        )
    is_compiled = not (is_lazy() or model.config.enforce_eager)
    has_delta_nets = "linear_attention" in (model.stated("layer_types") or ())
    if is_compiled and has_delta_nets and os.environ.get(_INPUT_REUSE) not in ("0", "false"):
        yield f"Compiled linear attention can give NaN ({PULLS}1753): set {_INPUT_REUSE}=0."
    tokens = safe = min(model.runner.max_num_batched_tokens, model.config.max_model_len)
    while safe * model.config.max_model_len * model.config.dtype.itemsize >= MASK_BYTES:
        safe //= 2
    if model.is_fused and safe < tokens:
        yield (
            f"An attention mask of 2 GiB gives NaN ({PULLS}1749): set "
            f"--max-num-batched-tokens {safe}."
        )
