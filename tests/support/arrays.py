"""Asks as the array route makes them, and its answers as `Rows`."""

import base64
import io

import numpy as np

from vllm_gaudi_logprobs.plugin.wire import extra_args, results
from vllm_gaudi_logprobs.scoring.params import ScoringParams
from vllm_gaudi_logprobs.scoring.rows import Rows


def ask_for(length, k=0, start=0, m=0, entropy=False, vocab_size=1000, temperature=1.0):
    """The chosen ids are random, and about a tenth of them are padding."""
    random, shape = np.random.default_rng(length), (length - 1 - start, m)
    ids = np.where(random.random(shape) < 0.1, -1, random.integers(vocab_size, size=shape))
    return ScoringParams(k, start, ids.astype(np.int32) if m else None, entropy, temperature)


def sampling_options(ask):
    """For `SamplingParams`. `ask` is an `ScoringParams`, or a k for vLLM's own field."""
    if isinstance(ask, ScoringParams):
        return {"extra_args": {extra_args.KEY: extra_args.pack(ask)}, "max_tokens": 1}
    return {"prompt_logprobs": ask}


def encode(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return base64.b64encode(file.getvalue()).decode()


def rows_of_output(output):
    from msgspec import msgpack

    packed = output.kv_transfer_params[extra_args.KEY]
    if isinstance(packed[0][0][2], msgpack.Ext):  # an engine in this process sends no message
        packed = msgpack.decode(msgpack.encode(packed), ext_hook=lambda code, view: view)
    return Rows._make(map(np.concatenate, zip(*results.unpack(packed), strict=True)))


def rows_of_answer(answer):
    files = {name: base64.b64decode(text) for name, text in answer.items() if isinstance(text, str)}
    prompt = answer["prompt_token_ids"]
    arrays = {name: np.load(io.BytesIO(data)) for name, data in files.items()}
    for name, array in arrays.items():
        assert array.dtype == (np.int32 if name in ("ranks", "top_token_ids") else np.float32)
        assert array.ndim == (1 if name in ("logprobs", "ranks", "entropy") else 2)
    count = len(arrays["logprobs"])
    targets, absent = np.array(prompt[len(prompt) - count :], np.int32), np.empty((count, 0))
    return Rows(
        np.column_stack([targets, arrays["top_token_ids"]]),
        np.column_stack([arrays["logprobs"], arrays["top_logprobs"]]),
        arrays["ranks"][:, None],
        arrays.get("prompt_token_id_logprobs", absent),
        arrays["entropy"][:, None] if "entropy" in arrays else absent,
    )
