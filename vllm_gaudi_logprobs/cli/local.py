"""A checkpoint in transformers: `verify`'s reference, and the model of a run with no server."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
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
from ..scoring.rows import Rows
from ..scoring.scorer import Head
from ..scoring.shapes import Shapes
from ..scoring.warmup import Probe
from .answers import Position
from .errors import CannotRun, Unscorable, describe

_CHUNK = 256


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
        # transformers' default attention drops Gemma 2's soft cap.
        self.model, loaded = self._load(
            loader, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        if missing := loaded["missing_keys"]:  # transformers fills them with random numbers
            raise CannotRun(f"{name} lacks {len(missing)} weight(s), such as {min(missing)}")
        self._config = self.model.config.get_text_config()
        self.context: int | None = getattr(self._config, "max_position_embeddings", None)

    def tokenize(self, text: str, add_special_tokens: bool = True, **options: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, **options))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any] | None, add_generation_prompt: bool
    ) -> list[int]:
        if not self._tokenizer.chat_template:
            raise CannotRun(f"{self.name} has no chat template")
        if self._template_drops_strings:
            raise CannotRun(
                f"{self.name} has a chat template that only a server can run; give --url"
            )
        # A server would turn such a message into a system prompt, and so score other tokens.
        has_developer = any(message["role"] == "developer" for message in messages)
        if has_developer and "developer" not in str(self._tokenizer.chat_template):
            raise Unscorable("the chat template lacks the role 'developer'; rename it to 'system'")
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Unscorable(f"the chat template refuses it ({describe(error)})") from error
        return self.tokenize(rendered, add_special_tokens=False)

    def declared_bos(self) -> int | None:
        """The tokenizer may name a BOS token that it does not add."""
        token: int | None = self._tokenizer.bos_token_id
        return token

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

    @cached_property
    def _template_drops_strings(self) -> bool:
        """Some multimodal templates print only lists of parts. A server wraps a string in one."""
        with suppress(Exception):  # `render` reports a template that raises
            probe = [{"role": "user", "content": "Hello"}]
            return "Hello" not in self._tokenizer.apply_chat_template(probe, tokenize=False)
        return False

    def _load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:  # the hub, the file system and each format raise their own
            reason = str(error).strip().partition("\n")[0]
            raise CannotRun(f"transformers cannot load {self.name}: {reason}") from error


class LocalScorer:
    """The plugin's pipeline, driven around a checkpoint in place of vLLM's runner."""

    def __init__(self, checkpoint: Checkpoint, max_k: int, extras: bool = False) -> None:
        self._model = model = checkpoint.model
        vocab_size, hidden_size = model.get_output_embeddings().weight.shape
        self.vocab_size: int = vocab_size
        on_hpu = model.device.type == "hpu"
        with torch.inference_mode():
            self._pipeline = factory.build(
                Head(checkpoint.project, vocab_size),
                Shapes.fit(settings.load().rows, max_k, vocab_size, extras),
                hpu_execution(may_compile=True) if on_hpu else Execution(),
                settings.load(),
                Probe(hidden_size, model.dtype, model.device),
            )
        self.name = self._pipeline.scorer_name

    def rows(self, prompt: Sequence[int], ask: Ask) -> Rows:
        """The model's output goes through the pipeline chunk by chunk, as a runner's does."""
        pipeline, token_ids = self._pipeline, torch.tensor([prompt])
        accumulator = Accumulator(prompt, ask, settings.load().max_host_mb)
        with torch.inference_mode():
            hidden = self._model.base_model(token_ids.to(self._model.device), use_cache=False)[0]
            for start in range(0, len(prompt), _CHUNK):
                chunk = Chunk("text", prompt, ask, start, min(_CHUNK, len(prompt) - start))
                inputs, output = (whole[:, start : start + _CHUNK] for whole in (token_ids, hidden))
                pipeline.begin([chunk])
                pipeline.expect([([chunk.req_id], inputs)], {chunk.req_id: chunk.length})
                pipeline.collect(inputs, output)
                accumulator.write(chunk.positions, pipeline.finish().get(chunk.req_id, Piece()))
        if isinstance(rows := accumulator.read(), Failure):
            raise Unscorable(f"the text gets no scores: {rows.value}")
        return rows

    def positions(self, prompt: Sequence[int], k: int) -> list[Position]:
        columns = (part.tolist() for part in self.rows(prompt, Ask(k))[:3])
        return [
            Position(scores[0], rank, list(zip(ids[1:], scores[1:], strict=True)))
            for ids, scores, (rank,) in zip(*columns, strict=True)
        ]
