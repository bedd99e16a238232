"""What `verify`'s reference costs, and the tolerance that an FP8 server needs.

    python -m benchmarks.reference [--experts]
    python -m benchmarks.reference --fp8 HuggingFaceTB/SmolLM2-135M-Instruct

The first form uses two random bf16 checkpoints, and a process for each run. Its peak memory is
anonymous memory above that of the imports; the kernel can drop the checkpoint's mapped pages.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from tests.support import fp8
from tests.support.models import prompt_of
from vllm_gaudi_logprobs.cli import text
from vllm_gaudi_logprobs.cli.local import Checkpoint
from vllm_gaudi_logprobs.cli.verify.remote import Trial
from vllm_gaudi_logprobs.cli.verify.verdict import TOP, judge

SHAPES = [(512, 7), (1024, 19)]  # width and layers: about 30M and 300M parameters
IN_MEMORY, ON_DISK, ONE_BY_ONE = "in memory", "a quarter in memory", "that, a pass for each prompt"
TOLERANCES = [step / 20 for step in range(1, 81)]


def prompts_of(tokens: list[int]) -> list[Any]:
    """Those that `verify --url` computes a reference for."""
    found: list[Any] = []
    Trial(None, tokens, lambda prompts: found.extend(prompts) or prompts, 0)
    return found


def save(path: Path, width: int, layers: int, experts: bool) -> int:
    shape = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": 2048}
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": width // 8}
    if experts:
        shape |= {"num_experts": 15, "num_experts_per_tok": 2, "moe_intermediate_size": width // 4}
    family = "qwen3_moe" if experts else "llama"
    config = transformers.AutoConfig.for_model(family, intermediate_size=width * 15 // 4, **shape)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(path)
    return model.num_parameters()


def anonymous_mib() -> float:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(path: Path, gib: float, one_by_one: bool, tokens: int) -> tuple[str, list[float]]:
    model, prompts = Checkpoint(str(path)), prompts_of(prompt_of(tokens))
    model._skeleton  # noqa: B018 (it imports the family's code)
    samples, passes = [anonymous_mib()], []

    def sample() -> None:
        while True:
            samples.append(anonymous_mib())
            time.sleep(0.005)

    threading.Thread(target=sample, daemon=True).start()
    wall, cpu = time.perf_counter(), time.process_time()
    with model.within(gib, prompts):
        model.model.register_forward_pre_hook(lambda *_: passes.append(None))
        groups = [[prompt] for prompt in prompts] if one_by_one else [prompts]
        found = [scores for group in groups for scores in model.references(group, TOP)]
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    figures = f"{len(passes)} | {wall:.1f} | {cpu:.1f} | {max(samples) - samples[0]:.0f}"
    return figures, [position.logprob for scores in found for position in scores]


def costs(folder: Path, tokens: int, experts: bool) -> None:
    print("| Parameters | Weights | Passes | Wall, s | CPU, s | Peak, MiB | Largest difference |")
    for width, layers in SHAPES:
        size, first = save(folder / str(width), width, layers, experts), None
        for way in (IN_MEMORY, ON_DISK, ONE_BY_ONE):
            gib = size * (5 if way == IN_MEMORY else 1) / 2**30  # fp32 takes 4 bytes
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                run = process.submit(measure, folder / str(width), gib, way == ONE_BY_ONE, tokens)
                figures, scores = run.result()
            first = first or scores
            error = max(abs(a - b) for a, b in zip(first, scores, strict=True))
            print(f"| {size / 1e6:.0f}M | {way} | {figures} | {error:.1g} |", flush=True)


def round_activations(model: Any, per_token: bool) -> None:
    """As an FP8 matrix product does. One scale for a tensor is that of a perfect calibration."""

    def rounded(_: Any, inputs: Any) -> Any:
        x = inputs[0].float()
        scale = (x.abs().amax(-1, keepdim=True) if per_token else x.abs().max()) / 448
        return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(inputs[0].dtype)

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(rounded)


def tolerances(folder: Path, name: str) -> None:
    """transformers in bf16 plays the server, on the FP8 copy's weights."""
    source = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    path = str(fp8.copy(source, folder / "fp8", "rows"))
    exact = Checkpoint(path)
    prompts = prompts_of(exact.tokenize(text.built_in()))
    expected = exact.references(prompts, TOP)
    print("| Activations | Least tolerance that passes | Largest that finds 16 shifted rows |")
    for way, per_token in (("bf16", None), ("FP8 by token", True), ("FP8 by tensor", False)):
        server = Checkpoint(path)
        server.model.bfloat16()
        server.model.lm_head.register_forward_hook(lambda *call: call[2].float())
        if per_token is not None:
            round_activations(server.model, per_token)
        found = server.references(prompts, TOP)
        cases = list(zip(prompts, found, expected, strict=True))
        least = next((t for t in TOLERANCES if not any(differs(*c, t) for c in cases)), None)
        rows = found[0]
        shifted = [
            (prompts[0], [*rows[:i], *rows[i + 1 : i + 17], *rows[i + 16 :]], expected[0])
            for i in range(0, len(rows) - 17, 50)
        ]
        largest = next(t for t in reversed(TOLERANCES) if all(differs(*c, t) for c in shifted))
        print(f"| {way} | {least} | {largest} |", flush=True)


def differs(prompt: Any, found: Any, expected: Any, tolerance: float) -> bool:
    """By the comparison alone. Shifted rows also fail the checks that need no reference."""
    problems = judge("", prompt, TOP, found, expected, tolerance).problems
    return any("off by" in problem or "log-likelihood" in problem for problem in problems)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=1024, help="the length of the long prompt")
    parser.add_argument("--experts", action="store_true", help="use mixtures of experts")
    parser.add_argument("--fp8", metavar="MODEL", help="a one-file Llama-like model on the hub")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.fp8:
            tolerances(Path(folder), options.fp8)
        else:
            costs(Path(folder), options.tokens, options.experts)


if __name__ == "__main__":
    main()
