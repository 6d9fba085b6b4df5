"""A small OpenAI-compatible server on loopback, with a toy recurrent model and planted faults.

A token is a character. The state after a token is a checksum of all the tokens so far, and the
logits follow from it, so a wrong state shows as it would in a hybrid model.
"""

import contextlib
import json
import string
import threading
import time
import zlib
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

LETTERS = string.ascii_lowercase
LOGITS = np.random.default_rng(0).normal(0, 2, (4099, len(LETTERS)))
INTERVAL = 128  # of the checkpoints in the hybrid fault


@dataclass
class Toy:
    fault: str | None = None
    logprobs: bool = True
    count: str | None = "true"  # or "zero", "all", None
    noise: float = 0.0
    """Added to the logits of each warm request, as another order of summing would."""
    seconds_a_token: float = 0.0
    context: int = 8192
    cuts_in_silence: bool = False
    base: str = "/v1"
    paths: tuple = ("/completions", "/chat/completions")
    models: tuple = ("toy",)
    key: str | None = None
    intercept: object = None
    """Given a POST's number, it may give a (status, headers, bytes) to answer with."""

    def __post_init__(self):
        self.keys = []  # the Authorization header of each request
        self.requests, self._kept, self._running = [], [], []
        self._rng = np.random.default_rng(1)

    def complete(self, prompt, length, salt):
        reused, states = self._lookup(prompt, salt)
        time.sleep((len(prompt) - reused) * self.seconds_a_token)
        for token in prompt[reused:]:
            states.append(zlib.crc32(token.encode(), states[-1]))
        if self.fault == "batch leak":
            self._running.append(prompt)
            time.sleep(0.02 * (reused > 100))
            states[-1] += len(self._running) > 1
            time.sleep(0.005)
            self._running.remove(prompt)
        text, rows = prompt, []
        for _ in range(length):
            logits = LOGITS[states[-1] % len(LOGITS)]
            if self.noise and reused:
                logits = logits + self._rng.normal(0, self.noise, len(LETTERS))
            if self.fault == "slightly wrong rows" and reused > 16:
                logits = logits + 0.3 * LOGITS[(states[-1] + 1) % len(LOGITS)]
            rows.append(logits - np.logaddexp.reduce(logits))
            text += LETTERS[logits.argmax()]
            states.append(zlib.crc32(text[-1].encode(), states[-1]))
        self._kept = [*self._kept[-7:], (salt, text, states)]
        return text[len(prompt) :], rows, reused

    def _lookup(self, prompt, salt):
        best = 0, [0]
        for own_salt, text, states in self._kept:
            shared = np.frombuffer(text.encode()[: len(prompt) - 1], np.uint8)
            differs = shared != np.frombuffer(prompt.encode(), np.uint8)[: len(shared)]
            match = int(differs.argmax()) if differs.any() else len(shared)
            if self.fault == "no cache" or own_salt != salt:
                match = 0
            if self.fault == "window" and len(text) - match > 512:
                match = 0
            found = states[: match + 1]
            # The checkpoint of a block that was completed by the answer is taken for the prompt's.
            block_end = -(-match // INTERVAL) * INTERVAL
            if self.fault == "hybrid" and 16 < match == len(prompt) - 1 and block_end < len(states):
                found[-1] = states[block_end]
            if self.fault == "stale state" and 64 < match < len(prompt) - 1 and match < len(text):
                found[-1] = states[-1]
            best = max(best, (match, found), key=lambda each: each[0]) if match >= best[0] else best
        return best

    def answer(self, path, body):
        is_chat = "chat" in path
        if body.get("model", self.models[0]) not in self.models:
            return 404, {"error": {"message": f"no model {body['model']}"}}
        prompt = body.get("prompt") or "".join(f"<{m['content']}" for m in body["messages"]) + "<"
        length = body["max_tokens"]
        if len(prompt) + length > self.context:
            if not self.cuts_in_silence:
                return 400, {"error": {"message": "the prompt is too long"}}
            prompt = prompt[-max(self.context - length, 1) :]
        text, rows, reused = self.complete(prompt, length, body.get("cache_salt"))
        choice = {"message": {"content": text}} if is_chat else {"text": text}
        if self.logprobs and body.get("logprobs"):
            tops = [{LETTERS[i]: row[i] for i in np.argsort(-row)[:5]} for row in rows]
            choice["logprobs"] = {"tokens": list(text), "top_logprobs": tops}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": length}
        if self.count:
            said = {"true": reused, "zero": 0, "all": len(prompt)}[self.count]
            usage["prompt_tokens_details"] = {"cached_tokens": said}
        return 200, {"choices": [choice], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        toy = self.server.toy
        if self._is_allowed():
            listed = 200, {"data": [{"id": name} for name in toy.models]}
            self._send(*(listed if self.path == f"{toy.base}/models" else (404, {})))

    def do_POST(self):
        toy = self.server.toy
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        toy.requests.append(body)
        if special := toy.intercept and toy.intercept(len(toy.requests)):
            self._send(special[0], special[2], special[1])
        elif self._is_allowed():
            is_known = self.path in [toy.base + path for path in toy.paths]
            self._send(*(toy.answer(self.path, body) if is_known else (404, {})))

    def _is_allowed(self):
        given = self.headers.get("Authorization")
        self.server.toy.keys.append(given)
        if self.server.toy.key and given != f"Bearer {self.server.toy.key}":
            self._send(401, {"error": f"bad key: {given}"})
            return False
        return True

    def _send(self, status, content, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(data)} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(toy, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.toy = toy
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
