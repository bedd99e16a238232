"""A checkpoint in transformers: `verify`'s reference, and the model of a run with no server."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from ..hpu import has_hpu
from .answers import Position
from .errors import CannotRun


class Checkpoint:
    def __init__(self, name: str) -> None:
        transformers.utils.logging.set_verbosity_error()
        self.name = name
        config = self._load(transformers.AutoConfig)
        loader = transformers.AutoModelForCausalLM
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
            type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        ):
            loader = transformers.AutoModelForImageTextToText  # it takes text alone too
        self.model, loaded = self._load(loader, dtype=torch.float32, output_loading_info=True)
        if missing := loaded["missing_keys"]:  # transformers fills them with random numbers
            raise CannotRun(f"{name} lacks {len(missing)} weight(s), such as {min(missing)}")
        self._config = self.model.config.get_text_config()
        self.context: int | None = getattr(self._config, "max_position_embeddings", None)

    def tokenize(self, text: str, **options: bool) -> list[int]:
        return list(self._tokenizer.encode(text, **options))

    @torch.inference_mode()
    def reference(self, prompt: Sequence[int], k: int) -> list[Position]:
        """One unchunked fp32 forward on the CPU. It shares no code with the plugin's scorer."""
        ids = torch.tensor([prompt])
        found = []
        for logits, target in zip(self.model(ids).logits[0], prompt[1:], strict=False):
            scores = logits.log_softmax(-1)
            values, top = scores.topk(k)
            rank = int((scores >= scores[target]).sum())
            pairs = list(zip(top.tolist(), values.tolist(), strict=True))
            entropy = float(torch.special.entr(scores.exp()).sum())
            found.append(Position(float(scores[target]), rank, pairs, entropy))
        return found

    @torch.inference_mode()
    def check_head(self) -> None:
        """Refuses a model whose logits `project` does not reproduce."""
        ids = torch.tensor([[1, 2]])
        ours = self.project(self.model.base_model(ids)[0], None)
        if not torch.allclose(ours, self.model(ids).logits, atol=1e-3, equal_nan=True):
            raise CannotRun(f"{self.name} has a head that only a server can run; give --url")

    def move_to_hpu_if_any(self) -> bool:
        if found := has_hpu():
            self.model.to(device="hpu", dtype=torch.bfloat16)
        return found

    def project(self, hidden: Tensor, lora_mask: Tensor | None) -> Any:
        """transformers has no `compute_logits`, so the usual scales and caps are applied here."""
        logits = self.model.get_output_embeddings()(hidden)
        if scale := getattr(self._config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load(transformers.AutoTokenizer)

    def _load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:  # the hub, the file system and each format raise their own
            reason = str(error).strip().partition("\n")[0]
            raise CannotRun(f"transformers cannot load {self.name}: {reason}") from error
