"""The workarounds of attention, on masks that only later runners build, and on their own."""

from types import SimpleNamespace

import pytest
import torch

from vllm_gaudi_logprobs.plugin.faults.attention_check import TILE
from vllm_gaudi_logprobs.plugin.faults.kernel_calls import (
    hooked,
    in_tiles,
    window_as_mask,
    with_sink_keys,
)
from vllm_gaudi_logprobs.plugin.faults.windows import narrow
from vllm_gaudi_logprobs.plugin.patching.hooks import wrap

WINDOW, CONTEXT, TOKENS = 8, 10, 6


def mask(window, image):
    """[1, 1, tokens, context and then tokens]. As in Gemma 4, an image's tokens see each other."""
    keys = torch.arange(CONTEXT + TOKENS)
    distance = keys[CONTEXT:, None] - keys
    is_open = (distance >= 0) & (distance < window)
    is_open[:image, CONTEXT : CONTEXT + image] = True
    return torch.where(is_open, 0.0, -torch.inf)[None, None]


@pytest.mark.parametrize("image", [0, 4], ids=["text", "image"])
@pytest.mark.parametrize("built", [WINDOW, WINDOW + 1], ids=["right", "too wide"])
def test_only_a_token_beyond_the_window_is_closed(built, image):
    class Masks:
        gaudi_logprobs_narrows = True

        def _set_attn_bias_for_sliding_window(self, metadata, batch_size, seq_len, window_size):
            return SimpleNamespace(is_prompt=True, window_attn_bias=mask(built, image))

    wrap(Masks, "_set_attn_bias_for_sliding_window", narrow)
    result = Masks()._set_attn_bias_for_sliding_window(None, 1, TOKENS, WINDOW)
    assert torch.equal(result.window_attn_bias, mask(WINDOW, image))


def test_the_masks_of_a_long_first_chunk_do_not_grow_with_it():
    masks = []

    def forward(query, key, value, mask, *options):
        assert len(options) == 7, "an FP8 kernel takes no window_size, not even None"
        masks.append(mask.shape[-2:])
        return query

    kernel, x = hooked(forward, window_as_mask), torch.empty(1, 8, 131072, 64, device="meta")
    output = kernel(x, x, x, None, 0.0, True, 1.0, "fast", True, None, "right", (4096, 0))
    assert output.shape == x.shape and max(masks) == (TILE, 4096 + TILE)


@pytest.mark.parametrize("context", [0, 48])
def test_the_sinks_mend_is_one_graph_with_keys_of_a_hidden_length(context):
    """Operators may forbid graph breaks, and the runner may forbid guards on a context's length."""

    def kernel(query, key, value, mask, dropout, is_causal, scale, mode, recompute, lengths, side):
        logits = query @ key.mT * scale
        logits = logits + (
            logits.new_full(logits.shape[-2:], -torch.inf).triu(1) if is_causal else mask
        )
        return logits.softmax(-1) @ value

    torch.manual_seed(0)
    query, (key, value) = torch.randn(1, 2, 160, 8), torch.randn(2, 1, 2, context + 160, 8)
    causal, sinks = (
        torch.full((1, 1, 160, context + 160), -torch.inf).triu(context + 1),
        torch.randn(2),
    )
    logits = torch.cat([query @ key.mT + causal, sinks.view(1, 2, 1, 1).expand(1, 2, 160, 1)], -1)
    right = logits.softmax(-1)[..., :-1] @ value
    for tensor in (key, value) if context else ():
        torch._dynamo.decorators.mark_unbacked(tensor, 2)
    mended = hooked(hooked(kernel, with_sink_keys), in_tiles)
    options = 0.0, True, 1.0, "fast", True, None, "right", None, sinks
    with torch._dynamo.config.patch(disable=False):
        mended = torch.compile(mended, fullgraph=True, backend="eager")
        output = mended(query, key, value, causal if context else None, *options)
    torch.testing.assert_close(output, right, atol=1e-4, rtol=0)
