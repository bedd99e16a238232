"""The host's part of the start-up check of attention, for the layers of published models.

python -m benchmarks.attention_check

A fault's check runs at most these shapes, and a kind of layer has at most five checks.
"""

import time
from types import SimpleNamespace
from typing import Any

import torch

from vllm_gaudi_logprobs.plugin.faults import attention_probe
from vllm_gaudi_logprobs.plugin.faults.attention_check import shapes_of
from vllm_gaudi_logprobs.plugin.faults.attention_inputs import OLDEST, Inputs, Kind

KINDS = {
    "gpt-oss-120b": Kind(128, None, True, False, 64, 8, 64),
    "Gemma 3 27B": Kind(1024, None, False, False, 32, 16, 128),
    "Mistral 7B v0.1": Kind(4096, None, False, False, 32, 8, 128),
}


def main() -> None:
    server: Any = SimpleNamespace(
        config=SimpleNamespace(max_model_len=131072),
        runner=SimpleNamespace(max_num_batched_tokens=8192, attn_block_size=128),
        setting={}.get,
        is_fused=True,
        unmended={},
    )
    print("| Layer | Shapes | CPU seconds | Largest upload, MiB |\n|---|---|---|---|")
    for name, kind in KINDS.items():
        shapes, start, largest = shapes_of(server, kind), time.process_time(), 0
        sinks, scale = torch.zeros(kind.heads) if kind.has_sinks else None, kind.size**-0.5
        for shape in shapes:
            inputs = Inputs(lambda kind, shape: [OLDEST])
            prefill = attention_probe.build(kind, shape, inputs, scale, sinks, torch.bfloat16)
            attention_probe.plain_attention(prefill, kind, scale, sinks, None)
            largest = max(largest, sum(tensor.nbytes for tensor in prefill[:3]))
        print(f"| {name} | {len(shapes)} | {time.process_time() - start:.1f} | {largest >> 20} |")


if __name__ == "__main__":
    main()
