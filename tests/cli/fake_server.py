"""Answers as `vllm serve` does, from a transformers model, with faults to order."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer

ARRAYS = "/v1/prompt_logprobs"
VLLM_METRICS = 'vllm:num_requests_running{engine="0",model_name="tiny"} 0.0\n'
ACTIVE = 'gaudi_logprobs_active{engine="0",scorer="fused",version="0.1.0"} 1.0\n'
BLOCK = 128


class FakeServer(ThreadingHTTPServer):
    """It also answers a request that is sent to it as a proxy."""

    request_queue_size = 128

    def __init__(self, checkpoint, context=700, arrays=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.checkpoint, self.context, self.name = checkpoint, context, "tiny"
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint.path)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key, self.keys_seen, self.requests, self.owner = None, set(), [], "vllm"
        self.metrics, self.error = VLLM_METRICS + ACTIVE, {"error": {"message": "no"}}
        # By path: a status, or a function from the body to one. 0 hangs up.
        self.statuses = {} if arrays else {ARRAYS: 404}
        self.spoil_scores = self.spoil_reused = lambda scores: scores
        self.spoil_decode = lambda scores, length, prompts: scores  # its context, and its batch
        self.version, self.max_logprobs = "0.26.0", 1000
        self.spoil_entries = self.spoil_arrays = lambda answer: None
        self.rows_reused, self._blocks, self.lock = 0, set(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that gives up leaves broken pipes."""

    def add_token(self, text):
        with self.lock:  # a run that was refused may still have requests under way
            self.tokenizer.add_tokens(text)

    def answer(self, path, body):
        if path == "/metrics":
            counter = f'gaudi_logprobs_rows_reused_total{{engine="0"}} {self.rows_reused}.0\n'
            return self.metrics + counter * (ACTIVE in self.metrics)
        if path == "/v1/models":
            card = {"id": self.name, "root": self.checkpoint.path, "max_model_len": self.context}
            return {"data": [card | {"owned_by": self.owner}]}
        if path == "/version":
            return {"version": self.version}
        if path == "/tokenize":
            return {"tokens": self._tokenize(body)}
        if path == "/detokenize":
            return {"prompt": self.tokenizer.decode(body["tokens"])}
        if path == "/v1/completions":
            if (k := body.get("logprobs") or body.get("prompt_logprobs", 0)) > self.max_logprobs:
                raise BadRequest(f"Requested logprobs of {k}, which is greater than max allowed")
            prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
            if body["max_tokens"] > 1:
                choices = [self._generated(prompt, body, len(prompts)) for prompt in prompts]
            else:
                choices = [self._choice(prompt, body) for prompt in prompts]
            return {"choices": [{"index": i, **choice} for i, choice in enumerate(choices)]}
        return self._arrays(body) if path == ARRAYS else {}

    def _tokenize(self, body):
        text = body.get("prompt") or self.tokenizer.apply_chat_template(
            [_as_vllm_passes_it(message) for message in body["messages"]],
            tools=body["tools"],
            add_generation_prompt=body["add_generation_prompt"],
            tokenize=False,
            **body.get("chat_template_kwargs", {}),
        )
        return self.tokenizer.encode(text, add_special_tokens=body.get("add_special_tokens", True))

    def _scores(self, prompt, body):
        assert len(prompt) < self.context
        scores = self.spoil_scores(self.checkpoint.reference(prompt))
        ends = range(BLOCK, len(prompt), BLOCK)
        blocks = {(body.get("cache_salt"), *prompt[: end + 1]) for end in ends}
        reused = BLOCK * len(blocks & self._blocks)
        self._blocks |= blocks
        self.rows_reused += reused
        return torch.cat([self.spoil_reused(scores[:reused]), scores[reused:]])

    def _arrays(self, body):
        prompt, start = body["prompt"], body.get("prompt_logprob_start", 0)
        scores = self._scores(prompt, body)[start:]
        own = scores.gather(1, torch.tensor(prompt[start + 1 :])[:, None])
        top, ids = scores.topk(body["prompt_logprobs"])
        arrays = {"logprobs": own[:, 0], "ranks": (scores >= own).sum(1).int()}
        arrays |= {"top_token_ids": ids.int(), "top_logprobs": top}
        if body.get("entropy"):
            arrays["entropy"] = torch.special.entr(scores.exp()).sum(1)
        if chosen := body.get("prompt_logprob_token_ids"):
            if isinstance(chosen, str):
                chosen = np.load(io.BytesIO(base64.b64decode(chosen)))
            chosen = torch.tensor(chosen).long()
            if chosen.shape[1] > self.max_logprobs:
                raise BadRequest(f"it has more ids, but --max-logprobs allows {self.max_logprobs}")
            if chosen.max() > (most := scores.shape[1] - 1):
                raise BadRequest(f"prompt_logprob_token_ids: its ids must be from 0 to {most}")
            found = scores.gather(1, chosen.clamp(min=0))
            arrays["prompt_token_id_logprobs"] = found.masked_fill(chosen < 0, -torch.inf)
        answer = arrays | {"prompt_token_ids": prompt, "usage": {"prompt_tokens": len(prompt)}}
        self.spoil_arrays(answer)
        return {name: _npy(v) if torch.is_tensor(v) else v for name, v in answer.items()}

    @torch.inference_mode()
    def _generated(self, prompt, body, prompts):
        assert len(prompt) + body["max_tokens"] <= self.context
        new, cache, tokens, tops = prompt, None, [], []
        for step in range(body["max_tokens"]):
            output = self.checkpoint.model(torch.tensor([new]), past_key_values=cache)
            row, cache = output.logits[0, -1].log_softmax(-1), output.past_key_values
            if step:  # the first token comes from the prefill
                row = self.spoil_decode(row, len(prompt) + step, prompts)
            values, ids = (it.tolist() for it in row.topk(body["logprobs"]))
            new = ids[:1]
            tokens.append(f"token_id:{ids[0]}")
            tops.append({f"token_id:{i}": value for i, value in zip(ids, values, strict=True)})
        return {"logprobs": {"tokens": tokens, "top_logprobs": tops}}

    def _choice(self, prompt, body):
        k = body["logprobs" if body.get("echo") else "prompt_logprobs"]
        entries = [None]
        for token, row in zip(prompt[1:], self._scores(prompt, body), strict=True):
            ranks = {token: int((row >= row[token]).sum())}
            ranks |= {best: place for place, best in enumerate(torch.topk(row, k)[1].tolist(), 1)}
            entries.append(
                {i: {"logprob": row[i].item(), "rank": rank} for i, rank in ranks.items()}
            )
        self.spoil_entries(entries)
        if not body.get("echo"):
            return {"prompt_logprobs": entries}
        top = [e and {f"token_id:{i}": v["logprob"] for i, v in e.items()} for e in entries]
        tokens = [f"token_id:{token}" for token in [*prompt, 0]]
        scores = [entry and entry.get(token) for entry, token in zip(top, tokens, strict=False)]
        scores, top = [*scores, -1.0], [*top, {tokens[-1]: -1.0}]  # the sampled token
        return {"logprobs": {"tokens": tokens, "token_logprobs": scores, "top_logprobs": top}}


class BadRequest(Exception):
    pass


def _as_vllm_passes_it(message):
    kept = {name: message[name] for name in ("role", "content", "name") if name in message}
    if "reasoning" in message:
        kept["reasoning"] = kept["reasoning_content"] = message["reasoning"]
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
        kept.setdefault("tool_calls", []).append({"id": call["id"], "function": function})
    return kept


def _npy(tensor):
    np.save(buffer := io.BytesIO(), tensor.contiguous().numpy())
    return base64.b64encode(buffer.getvalue()).decode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with server.lock:
            server.requests.append((path, body))
            server.keys_seen.add(key := self.headers.get("Authorization"))
            status = server.statuses.get(path, 200)
            status = status(body) if callable(status) else status
            if server.key and key != f"Bearer {server.key}":
                status = 401
            try:
                answer = server.answer(path, body) if status == 200 else server.error
            except (BadRequest, TemplateError) as error:
                status, answer = 400, {"error": {"message": str(error)}}
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass
