"""Random LoRA adapters, each with a copy of the checkpoint that has it merged in."""

import json

import torch
from safetensors.torch import save_file

from tests.support.models import Checkpoint

RANK = 8


def make_adapter(base, folder, number, targets):
    from vllm.lora.request import LoRARequest

    merged, weights = Checkpoint(base.path), {}
    random = torch.Generator().manual_seed(number)
    for name, module in merged.model.named_modules():
        if name.rpartition(".")[2] in targets:
            rows, columns = module.weight.shape
            scale = (module.weight.std().item() / RANK**0.5) ** 0.5
            a = (torch.randn(RANK, columns, generator=random) * scale).bfloat16()
            b = (torch.randn(rows, RANK, generator=random) * scale).bfloat16()
            module.weight.data += b.float() @ a.float()
            weights[f"base_model.model.{name}.lora_A.weight"] = a
            weights[f"base_model.model.{name}.lora_B.weight"] = b
    path = folder / f"adapter-{number}"
    path.mkdir()
    save_file(weights, path / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": targets, "peft_type": "LORA"}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(path.name, number, str(path)), merged
