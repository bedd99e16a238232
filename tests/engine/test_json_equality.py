"""The JSON answer equals what vLLM's own code makes of the same arrays, keys in order."""

import json
import random
import shutil
from importlib import resources

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from vllm.v1.engine import logprobs as vllm_logprobs

from tests.engine.front_end import CHAT, COMPLETIONS, FAILING, TOKENS, VLLM, front_end
from vllm_gaudi_logprobs.plugin.json_answer import answer as json_answer
from vllm_gaudi_logprobs.plugin.json_answer import scores

TEXT = (
    'He said "a\\b" , didn\'t he ?\n\t\x00\x1f\x7f\u2028 [{"0": null}] \ufffd '
    "東京の天気は晴れ、京都は雨です。Привет, мир! Grüße 🙂🙃 𠮷 €€ "
)  # fmt: skip
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
PAST = 8  # the model has this many ids more than the tokenizer
CASES = 70


def byte_level(path):
    """Its merges cut across characters, as GPT-2's do."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, special_tokens=["<s>"])
    tokenizer.train_from_iterator([TEXT], trainer)
    return _save(tokenizer, path)


def sentence_piece(path):
    """It has a mark for a space, a token for each byte, and tokens of its own around a text."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abdehis\"\\'京€\ufffd", "▁a", "▁▁", "he", "▁he"]
    merges = [("▁", "a"), ("▁", "▁"), ("h", "e"), ("▁", "he")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> <s> $A <s>", None, [("<s>", 0)])
    return _save(tokenizer, path)


def _save(tokenizer, path):
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template=TEMPLATE
    ).save_pretrained(path)
    return tokenizer.get_vocab_size(), {}


def mistral(name, saved_as, size):
    def save(path):
        shutil.copy(resources.files("mistral_common") / "data" / name, path / saved_as)
        return size, {"tokenizer_mode": "mistral"}

    return save


KINDS = {
    "byte-level": byte_level,
    "SentencePiece": sentence_piece,
    "Mistral's Tekken": mistral("tekken_240911.json", "tekken.json", 2**17),
    "Mistral's SentencePiece": mistral(
        "mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3", 2**15
    ),
    "none": lambda path: (300, {"skip_tokenizer_init": True}),
}


@pytest.fixture(params=KINDS)
def front(request, register, tmp_path):
    register()
    (path := tmp_path / "model").mkdir()
    size, options = KINDS[request.param](path)
    config = transformers.LlamaConfig(vocab_size=size + PAST, architectures=["LlamaForCausalLM"])
    config.save_pretrained(path)
    with front_end(path, **options) as front:
        front.size, front.tokenizer = size, front.engine.renderer.tokenizer
        ids = front.tokenizer.encode(TEXT) if front.tokenizer else []
        front.core.candidates = np.unique([*ids, *range(20, 50)])
        # vLLM's own code raises on an id past any other tokenizer.
        front.takes_any_id = request.param in ("byte-level", "none")
        if front.takes_any_id:
            front.core.candidates = np.arange(size + PAST)
        yield front


def draw_prompt(draw, front, as_text):
    """Mostly text. Other ids break into its characters, and it may start within one."""
    start = draw.randrange(len(TEXT))
    text = (TEXT * 2)[start : start + draw.choice([1, 5, 60])]
    if as_text:
        return text
    ids = front.tokenizer.encode(text, add_special_tokens=False) if front.tokenizer else [20] * 9
    for _ in range(draw.choice([0, 2, 20])):
        ids.insert(draw.randint(0, len(ids)), int(draw.choice(front.core.candidates)))
    ids = ids[draw.randrange(len(ids)) :][: draw.choice([1, 2, 999, 999, 999])]
    return [20 if token in FAILING else token for token in ids]


def draw_request(draw, front):
    ks = [0, 1, 2, 20, *[-1] * front.takes_any_id]
    k, stream = draw.choice(ks), draw.random() < 0.3
    common = {"n": 1 if stream else draw.choice([1, 1, 3]), "max_tokens": draw.choice([1, 3])}
    kind = draw.choice(["echo", "echo", "echo", "scores", "tokens", "chat"])
    if kind == "tokens":
        params = {"prompt_logprobs": k, "detokenize": draw.random() < 0.7, **common}
        # A client can set this, whether or not it streams. 2 is the final output alone.
        params["output_kind"] = 1 if common == {"n": 1, "max_tokens": 1} else 2
        prompt = draw_prompt(draw, front, as_text=False)
        if VLLM >= (0, 35) and len(prompt) > 5:
            params["prompt_logprob_start"] = draw.randrange(4)
        return TOKENS, {"token_ids": prompt, "sampling_params": params}
    if kind == "chat" and front.tokenizer:
        messages = [{"role": "user", "content": f"a{draw_prompt(draw, front, as_text=True)}"}]
        asks = [{"prompt_logprobs": k}, {"echo": True, "logprobs": True, "top_logprobs": abs(k)}]
        return CHAT, {"messages": messages, **draw.choice(asks), **common}
    as_text = bool(front.tokenizer) and draw.random() < 0.4
    prompts = [draw_prompt(draw, front, as_text) for _ in range(draw.choice([1, 1, 3]))]
    body = {"prompt": prompts, "return_token_ids": draw.random() < 0.15, **common}
    if kind != "echo":
        return COMPLETIONS, body | {"prompt_logprobs": k}
    body |= {"echo": True, "logprobs": abs(k) if VLLM < (0, 30) else k, "stream": stream}
    body |= {"return_tokens_as_token_ids": not front.tokenizer or draw.random() < 0.2}
    body |= {"return_token_ids": True} if not front.tokenizer else {}
    body |= {"prompt_logprobs": draw.choice(ks)} if not stream and draw.random() < 0.4 else {}
    return COMPLETIONS, body | {"max_tokens": draw.choice([0, 1, 3])}


def parsed(answer):
    """Objects become lists of pairs, so their order counts, and so does a repeated key."""

    def pairs(items):
        return [(key, value) for key, value in items if key not in ("id", "created", "request_id")]

    if "event-stream" not in answer.headers["content-type"]:
        return answer.status_code, json.loads(answer.content, object_pairs_hook=pairs)
    *events, done, _ = (part.removeprefix(b"data: ") for part in answer.content.split(b"\n\n"))
    if errors := [event for event in events if event.startswith(b'{"error')]:
        return 500, errors  # vLLM cannot echo a prompt whose text is empty, for one
    assert done == b"[DONE]"
    events.sort(key=lambda event: json.loads(event)["choices"][0]["index"])
    return answer.status_code, [json.loads(event, object_pairs_hook=pairs) for event in events]


def test_the_answer_is_vllms_own(front, monkeypatch):
    made, append = [], vllm_logprobs.append_logprobs_for_next_position
    monkeypatch.setattr(
        vllm_logprobs,
        "append_logprobs_for_next_position",
        lambda rows, *args: made.append(rows[:1] == [None]) or append(rows, *args),
    )
    vllms_rows = errors = 0
    for seed in range(CASES):
        draw = random.Random(seed)
        path, body = draw_request(draw, front)
        monkeypatch.setattr(scores, "_ENTRIES_AT_ONCE", draw.choice([1, 7, 50, 2048]))
        monkeypatch.setattr(json_answer, "_LEAST_BYTES", least := draw.choice([200, 2**16]))
        monkeypatch.setattr(json_answer, "_MOST_BYTES", 4 * least)
        ours = parsed(front.post(path, **body))
        assert not any(made), "vLLM has made objects of a prompt's scores"
        with monkeypatch.context() as patch:
            patch.delitem(front.app.state._state, "gaudi_logprobs_answer_class")
            assert ours == parsed(front.post(path, **body)), (seed, path, body)
        vllms_rows, errors = vllms_rows + sum(made), errors + (ours[0] != 200)
        made.clear()
    assert vllms_rows > 5 * CASES and errors < CASES / 10

    # Ids past the tokenizer have no text, also where vLLM's own code would raise.
    front.core.candidates = np.arange(front.size, front.size + PAST)
    split = front.tokenizer.encode("𠮷", add_special_tokens=False) if front.tokenizer else [20, 21]
    prompt = [20, *split[:-1], front.size, split[-1], *[20] * 9]
    answer = front.post(COMPLETIONS, prompt=prompt, prompt_logprobs=PAST, max_tokens=1)
    assert answer.ok, answer.text
    (choice,) = answer.json()["choices"]
    rows = choice["prompt_logprobs"][1:]
    texts = {row[key]["decoded_token"] for row in rows for key in row if int(key) >= front.size}
    assert texts == {"" if front.tokenizer else None}
