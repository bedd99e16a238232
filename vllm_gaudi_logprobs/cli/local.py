"""A transformers model: the reference, and the plugin's pipeline driven without vLLM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import settings
from ..hpu import has_hpu, hpu_execution
from ..scoring import factory
from ..scoring.accumulator import Accumulator, Piece
from ..scoring.ask import Ask
from ..scoring.device import Execution
from ..scoring.failure import Failure
from ..scoring.layout import Chunk
from ..scoring.pipeline import Pipeline
from ..scoring.scorer import Head
from ..scoring.shapes import Shapes
from ..scoring.warmup import Probe
from .errors import CannotVerify
from .verdict import TOP, Position

_CHUNK = 256


class Checkpoint:
    def __init__(self, name: str) -> None:
        transformers.utils.logging.set_verbosity_error()
        self.name = name
        self.model = self._load(transformers.AutoModelForCausalLM, dtype=torch.float32)
        self._config = self.model.config.get_text_config()
        self.context: int | None = getattr(self._config, "max_position_embeddings", None)

    def tokenize(self, text: str) -> list[int]:
        return list(self._load(transformers.AutoTokenizer).encode(text, split_special_tokens=True))

    @torch.inference_mode()
    def reference(self, prompt: Sequence[int]) -> list[Position]:
        """One unchunked fp32 forward on the CPU. It shares no code with the plugin's scorer."""
        ids = torch.tensor([prompt])
        found = []
        for logits, target in zip(self.model(ids).logits[0], prompt[1:], strict=False):
            scores = logits.log_softmax(-1)
            values, top = scores.topk(TOP)
            rank = int((scores >= scores[target]).sum())
            pairs = list(zip(top.tolist(), values.tolist(), strict=True))
            found.append(Position(float(scores[target]), rank, pairs))
        return found

    @torch.inference_mode()
    def check_head(self, prompt: Sequence[int]) -> None:
        ids = torch.tensor([prompt[:2]])
        ours = self._project(self.model.base_model(ids).last_hidden_state, None)
        if not torch.allclose(ours, self.model(ids).logits, atol=1e-3, equal_nan=True):
            raise CannotVerify(f"{self.name} has a head that only `verify --url` can check")

    def move_to_hpu_if_any(self) -> bool:
        if found := has_hpu():
            self.model.to(device="hpu", dtype=torch.bfloat16)
        return found

    @torch.inference_mode()
    def score(self, prompt: Sequence[int], progress: Callable[[str], None]) -> list[Position]:
        """The model's output goes through the pipeline chunk by chunk, as a runner's does."""
        pipeline, token_ids = self._pipeline(), torch.tensor([prompt])
        hidden = self.model.base_model(token_ids.to(self.model.device)).last_hidden_state
        ask = Ask(TOP)
        accumulator = Accumulator(prompt, ask, settings.load().max_host_mb)
        for start in range(0, len(prompt), _CHUNK):
            chunk = Chunk("text", prompt, ask, start, min(_CHUNK, len(prompt) - start))
            progress(f"scoring tokens {start} to {start + chunk.length - 1} of {len(prompt)}")
            inputs, output = (whole[:, start : start + _CHUNK] for whole in (token_ids, hidden))
            pipeline.begin([chunk])
            pipeline.expect([([chunk.req_id], inputs)], {chunk.req_id: chunk.length})
            pipeline.collect(inputs, output)
            accumulator.write(chunk.positions, pipeline.finish().get(chunk.req_id, Piece()))
        if isinstance(rows := accumulator.read(), Failure):
            raise CannotVerify(f"the text cannot be scored: {rows.value}")
        return [
            Position(scores[0], rank, list(zip(ids[1:], scores[1:], strict=True)))
            for ids, scores, (rank,) in zip(*(part.tolist() for part in rows[:3]), strict=True)
        ]

    def _pipeline(self) -> Pipeline:
        device = self.model.device
        vocab_size, hidden_size = self.model.get_output_embeddings().weight.shape
        execution = hpu_execution(may_compile=True) if device.type == "hpu" else Execution()
        shapes = Shapes.fit(settings.load().rows, TOP, vocab_size)
        probe = Probe(hidden_size, self.model.dtype, device)
        head = Head(self._project, vocab_size)
        return factory.build(head, shapes, execution, settings.load(), probe)

    def _project(self, hidden: Tensor, lora_mask: Tensor | None) -> Any:
        """transformers has no `compute_logits`, so the usual scales and caps are applied here."""
        logits = self.model.get_output_embeddings()(hidden)
        if scale := getattr(self._config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    def _load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:  # the hub, the file system and each format raise their own
            reason = str(error).strip().partition("\n")[0]
            raise CannotVerify(f"transformers cannot load {self.name}: {reason}") from error
