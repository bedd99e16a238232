"""Reads what a request asks from its `SamplingParams`, in every process alike."""

import struct
from typing import Any

import numpy as np

from ...scoring.params import ScoringParams
from ...scoring.shapes import real_k
from ..patching import compat
from ..patching.seams import Request

# The array route's ask travels under this key in `extra_args`, and its result comes back under it
# in `kv_transfer_params`. vLLM passes both on unread, and so builds no object for each score.
KEY = "gaudi_logprobs"
FAILURE_KEY = "gaudi_logprobs_failure"  # in `kv_transfer_params` too: a failure's label
KNOWN_FAULT = "known_fault"  # the label of a request that the engine has refused
# k, start, entropy, temperature, and the shape of the chosen ids or -1s
_HEADER = struct.Struct("<qq?dqq7x")


def scoring_params_of(params: Any, vocab_size: int) -> ScoringParams | None:
    if wants_arrays(params):
        return _unpack(params.extra_args[KEY])
    k, chosen = getattr(params, "prompt_logprobs", None), compat.native_chosen_ids(params)
    if k is None and chosen is None:
        return None
    start = compat.native_start(params)
    if chosen is not None:
        chosen = np.asarray(chosen, np.int32)
    if start and k is not None and not compat.start_applies_to_prompt_logprobs():
        if chosen is not None:
            chosen = np.pad(chosen, ((start, 0), (0, 0)), constant_values=-1)
        start = 0
    return ScoringParams(real_k(k or 0, vocab_size), start, chosen)


def wants_arrays(params: Any) -> bool:
    """A client can set `extra_args` too, but JSON cannot make bytes."""
    return isinstance((getattr(params, "extra_args", None) or {}).get(KEY), bytes)


def is_prefilled_elsewhere(request: Request) -> bool:
    """The runner takes such a request for a decode, even if its connector's hit is declined."""
    params = request.kv_transfer_params  # a client can make it anything
    return isinstance(params, dict) and any(
        map(params.get, ("do_remote_prefill", "remote_block_ids"))
    )


def pack(scoring: ScoringParams) -> bytes:
    fields = (scoring.k, scoring.start, scoring.entropy, scoring.temperature)
    if scoring.chosen is None:
        return _HEADER.pack(*fields, -1, -1)
    return _HEADER.pack(*fields, *scoring.chosen.shape) + scoring.chosen.tobytes()


def _unpack(data: bytes) -> ScoringParams:
    k, start, entropy, temperature, rows, m = _HEADER.unpack_from(data)
    ids = np.frombuffer(data, np.int32, offset=_HEADER.size)
    return ScoringParams(k, start, None if m < 0 else ids.reshape(rows, m), entropy, temperature)
