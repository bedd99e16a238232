"""Each family of tests/runner/families.py against transformers, however it is scheduled.

A few families always run. `FAMILIES=all` runs every one, and `-s` shows the largest errors.

Each model has two layers (Gemma 4 E has four), enlarged features and no remedy set. It runs in
bf16, on the path for fused attention, with a stand-in for each kernel. Fixed schedules score a
prompt in one chunk, in several, beside other prompts and decodes, on a reused prefix, and from a
start offset. Seeded random schedules add crowded steps, preemption, aborts and a neighbour that
gives NaN, with prefix caching on and off. `SCHEDULES` sets how many.

A row must also reuse exactly the expected prefixes, mend the expected faults and refuse the
expected requests.
"""

import collections
import os
import random
from dataclasses import replace

import pytest
import torch

from tests.runner import events
from tests.runner.events import add, limit_steps, steps
from tests.runner.families import FAMILIES, accepted, assert_refused, mended, refusing
from tests.runner.probes import runner_of
from tests.support.arrays import ask_for, rows_of_output
from tests.support.checks import assert_positions, assert_rows
from tests.support.models import prompt_of
from tests.support.schedules import STEPS, draw_requests

ALWAYS = ("Mistral v0.1", "Gemma 3", "gpt-oss", "Qwen3-Next", "OLMoE, FP8 by channel")
VOCABULARY = 900  # the ids above it may stand for images
POISON = 950  # its embedding is NaN in the random schedules
SCHEDULES = int(os.environ.get("SCHEDULES", "2"))  # for each engine


def error_of(output, model):
    """The largest, over the targets and the top k."""
    ids, scores = map(torch.as_tensor, rows_of_output(output)[:2])
    reference = model.reference(list(output.prompt_token_ids))[-len(ids) :]
    return (reference.gather(1, ids.long()) - scores).abs().max().item()


def is_served(family, model, output, ask):
    """A scored request must be refused if the family's fault reaches it, and right if not."""
    prompt, (fault, longest) = list(output.prompt_token_ids), family.refusal
    if len(prompt) <= longest:
        assert_refused(output, fault)
        return False
    assert output.outputs[0].finish_reason == "length", output.outputs[0].stop_reason
    reference, tolerance = model.reference(prompt), family.tolerance
    if isinstance(ask, int):
        assert_positions(output.prompt_logprobs, prompt, reference, ask, tolerance)
    else:
        assert_rows(rows_of_output(output), prompt, reference, ask, tolerance)
    return True


def text(length, seed=0):
    return prompt_of(length, seed, VOCABULARY)


def play_cases(engine):
    """The output and the ask of each way in which a prompt can be scheduled."""
    cases = {}

    def play(prompts, *before, start=0):
        asks = {name: ask_for(len(prompt), 5, start) for name, prompt in prompts.items()}
        done = engine.play(*before, *(add(name, prompts[name], asks[name]) for name in prompts))
        cases.update({name: (done[name], asks[name]) for name in prompts})
        return done.schedule

    play({"one chunk": text(300)})
    play({f"a full step, {n}": text(n, 4) for n in (400, 520, 200, 101)})
    schedule = play({"several chunks": text(900)}, limit_steps(256))
    assert not any(schedule) or schedule[2].keys() == {"several chunks"}

    # Three decodes make a padded batch, and the prompts' chunks then start inside KV blocks.
    decodes = [add(f"decode {n}", text(20, n), None, max_tokens=12) for n in range(3)]
    crowd = {f"beside others, {length}": text(length) for length in (40, 150, 700)}
    assert len(play(crowd, *decodes, steps(1))[1]) >= 3

    context = text(400)
    play({"first": context + text(90, 1)})
    play({"reused": context + text(300, 2)})
    play({"from an offset": context + text(90, 3)}, start=399)

    # Decodes write this prompt's second block.
    forced = add("generation", text(250, 1), None, max_tokens=10, allowed_token_ids=[7])
    engine.play(forced)
    play({"from an offset, after a generation": text(250, 1) + [7] * 9 + text(60)}, start=258)
    return cases


def _play_with_poison(llm, script):
    def spoil(module, args, output):
        return output.masked_fill((args[0] == POISON)[..., None], torch.nan)

    layers = runner_of(llm).get_model().modules()
    embedding = next(x for x in layers if type(x).__name__ == "VocabParallelEmbedding")
    with embedding.register_forward_hook(spoil):
        return events.play(llm, script)


def play_at_random(engine, family, seed):
    """Crowded steps, preemption, aborts and a neighbour that gives NaN. Counts what happened."""
    choose = random.Random(seed)
    requests = [
        replace(r, prompt=[t % VOCABULARY if t >= 0 else POISON for t in r.prompt])
        for r in draw_requests(choose, 128, poison=-1)
    ]
    spoiled = {"name": "spoiled", "prompt": [*text(300, seed), POISON, 5], "ask": 1, "fails": True}
    requests.append(replace(requests[0], **spoiled, aborted_at=None))
    # vLLM does not start with a limit below a hybrid model's block, which is 256 tokens here.
    least = 100 if family.reuses else 256
    script = [limit_steps(choose.choice([least + 50, 333, 700, 1024]))]
    script += [events.limit_chunks(choose.choice([0, 0, least, least + 28]))]
    upsets = dict(zip(choose.sample(range(1, 6), 2), (events.preempt, events.reset), strict=True))
    for now in range(STEPS):
        for r in requests:
            script += [add(r.name, r.prompt, r.ask, max_tokens=r.max_tokens)] * (now == r.arrives)
            script += [events.abort(r.name)] * (now == r.aborted_at)
        script += [upsets[now](), steps(1)] if now in upsets else [steps(1)]
    done = engine.run(_play_with_poison, script)

    seen = collections.Counter(preempted=len(done.preempted + done.forced))
    for r in requests:
        if r.name not in done:
            assert r.aborted_at is not None
            seen["aborted"] += 1
        elif r.ask is None:
            assert done[r.name].outputs[0].finish_reason == "length"
        elif r.fails and len(r.prompt) > family.refusal[1]:
            assert "NaN" in done[r.name].outputs[0].stop_reason
            seen["NaN"] += 1
        elif is_served(family, engine.checkpoint, done[r.name], r.ask):
            seen["right"] += 1
    return seen


def check_cases(name, family, model, cases):
    served = {case: it[0] for case, it in cases.items() if is_served(family, model, *it)}
    errors = {case: round(error_of(output, model), 2) for case, output in served.items()}
    hits = {case: n for case, output in served.items() if (n := output.num_cached_tokens)}
    print(f"\n{name}: largest error {max(errors.values(), default=None)}, tokens reused {hits}")
    for feature, value in family.without.items():
        error = error_of(served["several chunks"], model.changed(feature, value))
        assert error > 2 * family.tolerance, f"{feature} is idle"
    reuses = family.reuses and served
    expected = dict.fromkeys(["reused", "from an offset"], 384) if reuses else {}
    assert hits == expected or family.reuses is None


@pytest.mark.parametrize("caches", [True, False], ids=["prefix caching", "no prefix caching"])
@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, caches, tmp_path):
    if not (name in ALWAYS and caches) and os.environ.get("FAMILIES") != "all":
        pytest.skip("FAMILIES=all runs every family")
    family = FAMILIES[name]
    model = family.build(tmp_path)
    with family.serve(model, max_num_batched_tokens=1024, enable_prefix_caching=caches) as engine:
        assert mended(engine) == family.mends.split() and not accepted(engine)
        assert refusing(engine) == [fault for fault in family.refusal[:1] if fault]
        if caches:
            check_cases(name, family, model, play_cases(engine))
        seeds = [f"{name} {caches} {number}" for number in range(SCHEDULES)]
        seen = sum((play_at_random(engine, family, seed) for seed in seeds), collections.Counter())
        print(f"\n{name}: at random {dict(seen)}")
