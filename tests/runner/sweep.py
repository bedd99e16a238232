"""Serves a tiny model of every architecture, and holds its scores against transformers'.

    python -m tests.runner.sweep [--write] [--workers N] [NAME ...]

It fails on a wrong score, and if a model that docs/models.md lists as right no longer is. `--write`
puts the results into that page. Each model runs in bf16 under default settings, on the path for
fused attention. Its errors against fp32 may be three times the largest that transformers makes in
bf16, and their RMS twice that of transformers.
"""

import argparse
import collections
import contextlib
import copy
import io
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from tests.runner import architectures, models_page
from tests.runner.environment import VLLM
from tests.runner.events import add, limit_steps, steps
from tests.support.arrays import ask_for, rows_of_output
from tests.support.models import prompt_of

RIGHT, REFUSED, STOPS, UNCHECKED, WRONG = "right", "refused", "does not run", "not checked", "wrong"
TEXT = prompt_of(900, vocab_size=900)  # the ids above may stand for images
PROMPTS = {
    "short": TEXT[::-1][:40],
    "one chunk": TEXT[::-1][100:400],
    "several chunks": TEXT,
    "reused": TEXT[:400] + TEXT[:50],
}
# What an error means, by the first pattern that its traceback has. A checkpoint that does not load
# may only differ from the published ones, so that says nothing about those.
_CAUSES = {
    "not supported with alibi": (STOPS, "ALiBi needs unfused attention and contiguous KV blocks"),
    "defragmentation.py|named '(cls|generator_predictions)'": (
        STOPS,
        "vLLM takes it for an encoder",
    ),
    "block_table.py": (STOPS, "the runner needs an attention layer"),
    "mamba_mixer|in determine_available_memory.*IndexError|set_allocator|_resolve_state_ind": (
        STOPS,
        "the runner cannot serve its recurrent layers",
    ),
    "is_act_and_mul|make_expert_params_mapping": (STOPS, "vllm-gaudi cannot build its experts"),
    "in sample_tokens": (STOPS, "its first request stops the engine"),
    "out of meta tensor": (UNCHECKED, "it cannot start without its image processor"),
    "in _start|BrokenProcessPool": (UNCHECKED, "vLLM does not load the tiny checkpoint"),
    "in build": (UNCHECKED, "transformers cannot build the tiny model"),
}


@dataclass
class Outcome:
    result: str
    cause: str = ""
    detail: str = ""


def _scored(name):
    return add(name, PROMPTS[name], ask_for(len(PROMPTS[name]), 5))


def play(engine):
    """Two whole prompts, chunks that start inside KV blocks beside decodes, and a shared prefix."""
    decodes = [add(f"decode {n}", TEXT[n : n + 20], None, max_tokens=3) for n in range(2)]
    done = engine.play(_scored("short"), _scored("one chunk"))
    done |= engine.play(*decodes, steps(1), limit_steps(400), _scored("several chunks"))
    return done | engine.play(_scored("reused"))


def _errors(model, outputs):
    """Ours and those of transformers in bf16, at each target and each of our top k."""
    rounded, ours, theirs = copy.copy(model), [], []
    rounded.model, rounded._references = copy.deepcopy(model.model), {}
    for name, weight in rounded.model.state_dict(keep_vars=True).items():
        if weight.is_floating_point() and "correction_bias" not in name:  # as when it is loaded
            weight.data = weight.data.bfloat16()
    for output in outputs:
        prompt = list(output.prompt_token_ids)
        ids, scores = map(torch.as_tensor, rows_of_output(output)[:2])
        exact = model.reference(prompt).gather(1, ids.long())
        ours.append(scores - exact)
        theirs.append(rounded.reference(prompt).gather(1, ids.long()) - exact)
    return torch.cat(ours), torch.cat(theirs)


def _largest_and_rms(errors):
    return errors.abs().max().item(), errors.square().mean().sqrt().item()


def judge(model, outputs):
    """A model counts as refused if any request is. Those that are served must still be right."""
    reasons = [
        it.outputs[0].stop_reason for it in outputs if it.outputs[0].finish_reason == "error"
    ]
    served = [it for it in outputs if it.outputs[0].finish_reason != "error"]
    detail = f"{len(served)} of {len(outputs)} served"
    if served:
        (largest, rms), (bf16, bf16_rms) = map(_largest_and_rms, _errors(model, served))
        detail += f", largest error {largest:.2f} (bf16 {bf16:.2f}), RMS {rms:.3f} ({bf16_rms:.3f})"
        assert bf16 < 1, f"this tiny model is too noisy to judge: {detail}"
        if not (largest <= 3 * bf16 and rms <= 2 * bf16_rms):
            return Outcome(WRONG, "", detail)
    if not reasons:
        return Outcome(RIGHT, "", detail)
    fault = re.search(r"\(known_fault\).*? (\w+): ", reasons[0])
    return Outcome(REFUSED, f"`{fault[1]}`" if fault else reasons[0], detail)


def run(case, path, env=None, before=None):
    try:
        model = case.build(path)
        with case.serve(model, env, before=before) as engine:
            done = play(engine)
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        for pattern, (result, cause) in _CAUSES.items():
            if re.search(pattern, trace, re.DOTALL):
                return Outcome(result, cause, trace)
        return Outcome(STOPS, type(error).__name__, trace)
    return judge(model, [done[name] for name in PROMPTS])


def _run_quietly(name):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return run(architectures.case_of(name), Path(folder))


def is_a_failure(outcome, listed):
    """The page is for one release. Another may not run a model, but must not refuse more."""
    if outcome.result == WRONG:
        return True
    worse = (REFUSED, STOPS, UNCHECKED) if VLLM[:2] == models_page.RELEASE else (REFUSED,)
    return listed == RIGHT and outcome.result in worse


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="model types or variants; all by default")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--write", action="store_true", help="update docs/models.md")
    args = parser.parse_args()
    if args.write and VLLM[:2] != models_page.RELEASE:
        parser.error(f"the page is for vLLM {models_page.RELEASE}")
    os.environ["VLLM_PLUGINS"] = ""  # so that only the engines load the HPU platform
    names, listed, failed = args.names or architectures.names(), models_page.read(), []
    results = dict(listed) if args.names else {}
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        for name, outcome in zip(names, pool.map(_run_quietly, names), strict=True):
            results[name] = outcome.result, outcome.cause
            detail = outcome.detail if args.names else outcome.detail.strip().split("\n")[-1][:150]
            print(f"{name}: {outcome.result} {outcome.cause} | {detail}", flush=True)
            failed += [name] * is_a_failure(outcome, listed.get(name, [None])[0])
    print(dict(collections.Counter(results[name][0] for name in names)), "failed:", failed)
    if args.write and not failed:
        models_page.write(results)
    return bool(failed)


if __name__ == "__main__":
    from tests.runner import sweep  # an engine's process cannot import `__main__`

    sys.exit(sweep.main())
