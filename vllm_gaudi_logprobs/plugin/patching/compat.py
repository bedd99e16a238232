"""Every difference between the vLLM releases that the plugin serves, which are 0.24 to 0.36."""

import functools
import importlib.metadata
import re
from collections.abc import Collection
from http import HTTPStatus
from typing import Any, cast

from .drift import source_of
from .seams import Request, Seams, Step

# Once vLLM has dropped its first GPU runner (by 0.35), it sends a resumed request as a new one.
_LISTS_RESUMED = source_of("vllm.v1.worker.gpu_model_runner").exists()
RESUMED: Seams = (
    {"vllm.v1.core.sched.output:CachedRequestData": "resumed_req_ids"} if _LISTS_RESUMED else {}
)

_TOKEN_MODULE = "vllm.entrypoints.scale_out.token_in_token_out.serving"
if not source_of(_TOKEN_MODULE).exists():  # before 0.26
    _TOKEN_MODULE = "vllm.entrypoints.serve.disagg.serving"
TOKEN_ROUTE, TOKEN_REQUEST = f"{_TOKEN_MODULE}:ServingTokens", f"{_TOKEN_MODULE}:GenerateRequest"


def is_before(*release: int) -> bool:
    """Whether vLLM, whose numbers vllm-gaudi's releases share, may be older than this release.

    A build from a clone without tags has a version such as 0.1.dev7, and so counts as old.
    """
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return True
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < release


def resumed_ids(step: Step) -> Collection[str]:
    return getattr(step.scheduled_cached_reqs, "resumed_req_ids", ())


def allow_cache_hit(request: Request, is_allowed: bool) -> None:
    if "skip_reading_prefix_cache" in vars(request):  # before 0.35
        request.skip_reading_prefix_cache = not is_allowed
    else:
        request.prefix_cache_hit_limit = request.num_prompt_tokens if is_allowed else 0


def drop_sampled_logprobs(output: Any) -> None:
    """From 0.36 on they travel beside the outputs, and the front end reads one for each token."""
    if hasattr(output, "new_logprobs"):
        output.new_logprobs = None


def append_output(batch: Any, output: Any) -> None:
    batch.outputs.append(output)
    if (packed := getattr(batch, "packed_logprobs", None)) is not None:  # from 0.36 on
        packed.cu_num_generated_tokens.append(len(packed.logprobs))  # its first row; it has none


def takes_chosen_ids(config: Any) -> bool:
    """vLLM has chosen ids from 0.33 on, but refuses them while it is set to its first runner."""
    from vllm.sampling_params import SamplingParams

    has_field = hasattr(SamplingParams, "prompt_logprob_token_ids")
    return has_field and getattr(config, "use_v2_model_runner", True)


def native_chosen_ids(params: Any) -> Any:
    return getattr(params, "prompt_logprob_token_ids", None)


def native_start(params: Any) -> int:
    return getattr(params, "prompt_logprob_start", None) or 0


def attach_chosen_scores(output: Any, scores: Any) -> None:
    output.prompt_token_id_logprobs = scores


@functools.cache
def start_applies_to_prompt_logprobs() -> bool:
    """In 0.33 alone the start is only for the chosen ids, and the front end expects every row."""
    from vllm.v1.engine.logprobs import LogprobsProcessor

    return "prompt_logprob_start" in LogprobsProcessor.from_new_request.__code__.co_names


def echo_mask(prompt: Any) -> list[bool]:
    """By 0.36, `echo` leaves out the special tokens that the tokenizer has added to a text."""
    return prompt.get("prompt_echo_mask") or []


@functools.cache
def lists_all_for_minus_one() -> bool:
    """Before 0.33, `top_logprobs` is empty if `logprobs` is -1."""
    return not is_before(0, 33)


def keep_alive_seconds(raw_request: Any) -> float | None:
    """From 0.30 on, the operator can have a silent stream send comments, for a proxy's sake."""
    args = getattr(raw_request.app.state, "args", None)
    return max(getattr(args, "sse_keep_alive_interval", 0), 0) or None


def generation_error(
    message: str, status: HTTPStatus = HTTPStatus.INTERNAL_SERVER_ERROR
) -> Exception:
    """The class moves between releases, but this module always imports it."""
    from vllm.entrypoints.openai.completion.serving import GenerationError

    error = GenerationError(message)
    error.status_code = status
    return cast(Exception, error)
