"""A checkpoint in transformers: `verify`'s reference, and the model of a run with no server."""

import copy
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from .. import settings
from ..hpu import has_hpu, hpu_execution
from ..scoring import factory
from ..scoring.accumulator import Accumulator, ChunkResult
from ..scoring.device import Execution
from ..scoring.failure import Failure
from ..scoring.layout import Chunk
from ..scoring.params import ScoringParams
from ..scoring.rows import Rows
from ..scoring.scorer import Head
from ..scoring.shapes import Shapes
from ..scoring.warmup import Probe
from . import fp8, offload
from .answers import Position
from .errors import CannotRun, Unscorable

_CHUNK = 256
_EAGER_BYTES = 4 * offload.GIB  # past this, a prompt counts as long


class Checkpoint:
    """The first use of `model` loads all weights into memory; `within` loads them under a bound."""

    def __init__(self, name: str) -> None:
        transformers.utils.logging.set_verbosity_error()
        logging.getLogger("accelerate").setLevel(logging.ERROR)
        self.name = name
        _refuse_an_adapter(Path(name))
        self._whole_config = config = self._load(transformers.AutoConfig)
        self._loader = transformers.AutoModelForCausalLM
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
            type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        ):
            self._loader = transformers.AutoModelForImageTextToText  # it takes text alone too
        self._config = config.get_text_config()
        self._quantization = getattr(config, "quantization_config", None) or {}
        self.is_fp8 = fp8.is_fp8(self._quantization)
        self.context: int | None = getattr(self._config, "max_position_embeddings", None)
        self._is_on_disk = False

    @cached_property
    def model(self) -> Any:
        return self._load_weights(torch.float32)

    @contextmanager
    def within(self, gib: float | None, prompts: Sequence[Sequence[int]]) -> Iterator[None]:
        """Loads the model for these prompts, with at most `gib` of its weights in memory."""
        working = max(len(b) * self._working_bytes(len(b[0])) for b in _batches(prompts))
        with tempfile.TemporaryDirectory(prefix="vllm-gaudi-logprobs-") as folder:
            options = offload.plan(self._skeleton, gib, working, folder, self._needs_converting)
            self.model = self._load_weights(torch.float32, **options)
            self._is_on_disk = bool(options)
            yield

    def load_tokenizer(self) -> Any:
        return self._load(transformers.AutoTokenizer)

    def tokenize(self, text: str, **options: bool) -> list[int]:
        return list(self.load_tokenizer().encode(text, **options))

    @torch.inference_mode()
    def references(self, prompts: Sequence[Sequence[int]], k: int) -> list[list[Position]]:
        """Unchunked fp32 forwards on the CPU. They share no code with the plugin's scorer.

        Each forward reads all weights, so prompts of like length share one. They are padded on
        the right, which no earlier token can see.
        """
        batches = _batches(prompts)
        found: dict[tuple[int, ...], list[Position]] = {}
        with self._layer_by_layer(len(batches)):
            for batch in batches:
                ids = torch.tensor([[*p, *[p[-1]] * (len(batch[0]) - len(p))] for p in batch])
                with offload.OnlyLoadedWeights():
                    logits = self.model(ids, use_cache=False).logits
                found |= {tuple(p): _positions(logits[i], p, k) for i, p in enumerate(batch)}
                del logits  # before the next forward makes its own
        return [found[tuple(prompt)] for prompt in prompts]

    def hidden_states(self, token_ids: Tensor) -> Any:
        """[1, N, H], for the scorer. Eager attention takes memory by the square of N, so a long
        prompt gets transformers' fused attention, if that computes the same for this model."""
        model = self.model
        if model._supports_sdpa and not getattr(self._config, "attn_logit_softcapping", None):
            is_long = self._attention_bytes(token_ids.shape[1]) > _EAGER_BYTES
            model.set_attn_implementation("sdpa" if is_long else "eager")
        return model.base_model(token_ids.to(model.device), use_cache=False)[0]

    @torch.inference_mode()
    def check_head(self) -> None:
        """Refuses a model whose logits `project` does not reproduce."""
        ids = torch.tensor([[1, 2]])
        ours = self.project(self.model.base_model(ids)[0], None)
        if not torch.allclose(ours, self.model(ids).logits, atol=1e-3, equal_nan=True):
            raise CannotRun(f"{self.name} has a head that only a server can run; give --url")

    def move_to_hpu_if_any(self) -> bool:
        if found := has_hpu():
            if self._is_on_disk:  # accelerate cannot move such a model
                self.model, self._is_on_disk = self._load_weights(torch.bfloat16), False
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
    def _skeleton(self) -> Any:
        """The model in fp32, with shapes but no weights."""
        config = copy.deepcopy(self._whole_config)
        with torch.device("meta"):
            return self._loader.from_config(config, dtype=torch.float32, trust_remote_code=False)

    @torch.inference_mode(False)  # its first use may be under that mode
    def _load_weights(self, dtype: torch.dtype, **options: Any) -> Any:
        config = copy.deepcopy(self._whole_config)
        if self.is_fp8:
            fp8.check_blocks(self._quantization, self._skeleton)
            options |= fp8.dequantize(config)
        # transformers' default attention drops Gemma 2's soft cap.
        options |= {"config": config, "dtype": dtype, "attn_implementation": "eager"}
        model, loaded = self._load(self._loader, output_loading_info=True, **options)
        if missing := loaded["missing_keys"]:  # transformers fills them with random numbers
            raise CannotRun(f"{self.name} lacks {len(missing)} weight(s), such as {min(missing)}")
        fp8.check_scales(self.name, model, loaded["unexpected_keys"])
        return model

    def _needs_converting(self) -> bool:
        names = ("model.safetensors.index.json", "model.safetensors")
        has_safetensors = any(transformers.utils.has_file(self.name, name) for name in names)
        return bool(self._quantization) or not has_safetensors

    def _working_bytes(self, tokens: int) -> int:
        logits: int = 2 * 4 * tokens * self._config.vocab_size  # a soft cap makes a second copy
        return max(self._attention_bytes(tokens), logits)

    def _attention_bytes(self, tokens: int) -> int:
        """Eager attention holds two fp32 squares for each head, and a few more as masks."""
        heads: int = getattr(self._config, "num_attention_heads", 0)
        return 4 * (2 * heads + 3) * tokens**2

    @contextmanager
    def _layer_by_layer(self, forwards: int) -> Iterator[None]:
        """Shows progress, and releases memory, after each layer."""
        kinds = self.model._no_split_modules or ()
        layers = [m for m in self.model.get_decoder().modules() if type(m).__name__ in kinds]
        bar = tqdm(desc="layers", total=forwards * len(layers), disable=not self._is_on_disk)

        def after_layer(*_: Any) -> None:
            bar.update()
            offload.release_free_memory()

        with bar, ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(after_layer))
            yield

    def _load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:  # the hub, the file system and each format raise their own
            reason = str(error).strip().partition("\n")[0]
            raise CannotRun(f"transformers cannot load {self.name}: {reason}") from error


def _refuse_an_adapter(folder: Path) -> None:
    weights = (*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin"))
    if (folder / "adapter_config.json").is_file() and not weights:
        raise CannotRun(
            f"{folder} holds only an adapter; merge it into its base model, or serve it with "
            "`vllm serve BASE --enable-lora --lora-modules NAME=FOLDER` and give --url and "
            "--model NAME"
        )


def _batches(prompts: Sequence[Sequence[int]]) -> list[list[Sequence[int]]]:
    """Longest first. Padding a prompt to over twice its length would cost more than a forward."""
    batches: list[list[Sequence[int]]] = []
    for prompt in sorted(prompts, key=len, reverse=True):
        if not batches or len(batches[-1][0]) > 2 * len(prompt):
            batches.append([])
        batches[-1].append(prompt)
    return batches


def _positions(logits: Tensor, prompt: Sequence[int], k: int) -> list[Position]:
    found = []
    for row, target in zip(logits, prompt[1:], strict=False):
        scores = row.log_softmax(-1)
        values, top = scores.topk(k)
        rank = int((scores >= scores[target]).sum())
        pairs = list(zip(top.tolist(), values.tolist(), strict=True))
        entropy = float(torch.special.entr(scores.exp()).sum())
        found.append(Position(float(scores[target]), rank, pairs, entropy))
    return found


class LocalScorer:
    """The plugin's pipeline, driven around a checkpoint in place of vLLM's runner."""

    def __init__(self, checkpoint: Checkpoint, max_k: int, extras: bool = False) -> None:
        self._checkpoint, model = checkpoint, checkpoint.model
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

    def rows(self, prompt: Sequence[int], scoring: ScoringParams) -> Rows:
        """The model's output goes through the pipeline chunk by chunk, as a runner's does."""
        pipeline, token_ids = self._pipeline, torch.tensor([prompt])
        accumulator = Accumulator(prompt, scoring, settings.load().max_host_mb)
        with torch.inference_mode():
            hidden = self._checkpoint.hidden_states(token_ids)
            for start in range(0, len(prompt), _CHUNK):
                chunk = Chunk("text", prompt, scoring, start, min(_CHUNK, len(prompt) - start))
                inputs, output = (whole[:, start : start + _CHUNK] for whole in (token_ids, hidden))
                pipeline.begin([chunk])
                pipeline.expect([([chunk.req_id], inputs)], {chunk.req_id: chunk.length})
                pipeline.collect(inputs, output)
                accumulator.write(
                    chunk.positions, pipeline.finish().get(chunk.req_id, ChunkResult())
                )
        if isinstance(rows := accumulator.read(), Failure):
            raise Unscorable(f"the text gets no scores: {rows.value}")
        return rows

    def positions(self, prompt: Sequence[int], k: int) -> list[Position]:
        columns = (part.tolist() for part in self.rows(prompt, ScoringParams(k))[:3])
        return [
            Position(scores[0], rank, list(zip(ids[1:], scores[1:], strict=True)))
            for ids, scores, (rank,) in zip(*columns, strict=True)
        ]
