"""Answers as `vllm serve` does, from a transformers model, with faults to order."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoTokenizer


class FakeServer(ThreadingHTTPServer):
    def __init__(self, checkpoint, context=700):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.checkpoint, self.context = checkpoint, context
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint.path)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key, self.keys_seen = None, set()
        self.statuses = {}  # by path; 0 hangs up
        self.spoil_scores = lambda scores: scores
        self.spoil_entries = lambda entries: None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        if path == "/v1/models":
            return {
                "data": [
                    {"id": "tiny", "root": self.checkpoint.path, "max_model_len": self.context}
                ]
            }
        if path == "/tokenize":
            return {"tokens": self.tokenizer.encode(body["prompt"])}
        if path == "/v1/completions":
            return {
                "choices": [
                    {"index": i, **self._choice(p, body)} for i, p in enumerate(body["prompt"])
                ]
            }
        return {}

    def _choice(self, prompt, body):
        k = body["logprobs" if body.get("echo") else "prompt_logprobs"]
        entries = [None]
        for token, row in zip(
            prompt[1:], self.spoil_scores(self.checkpoint.reference(prompt)), strict=True
        ):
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
        return {"logprobs": {"tokens": tokens, "token_logprobs": scores, "top_logprobs": top}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.keys_seen.add(key := self.headers.get("Authorization"))
        status = server.statuses.get(self.path, 200)
        if server.key and key != f"Bearer {server.key}":
            status = 401
        if status:
            answer = (
                server.answer(self.path, body) if status == 200 else {"error": {"message": "no"}}
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass
