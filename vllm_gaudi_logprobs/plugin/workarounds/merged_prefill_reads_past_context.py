"""With merged prefill, a chunk that starts inside a KV block attends to the rest of that block.

The runner's mask opens whole context blocks. This closes the slots past the context's end.
"""

import math
from typing import Any

from ..hooks import Original, around, shadowed
from ..seams import MaskingRunner, PrefillContents, WorkerModule


def patch(module: WorkerModule) -> None:
    around(module.HPUModelRunner, "_form_prefill_batch")(_form)


def _form(
    form: Original, runner: MaskingRunner, contents: PrefillContents, *args: Any, **kwargs: Any
) -> Any:
    make_bias, lengths = runner._make_attn_bias, list(contents.context_lens)

    def make_tight_bias(*args: Any, **kwargs: Any) -> Any:
        # On the host: [1, 1, tokens, each request's context blocks and then the tokens].
        bias, column = make_bias(*args, **kwargs), 0
        for length in lengths:
            end = column + length + -length % runner.attn_block_size
            bias[..., column + length : end] = -math.inf
            column = end
        return bias

    with shadowed(runner, "_make_attn_bias", make_tight_bias):
        return form(runner, contents, *args, **kwargs)
