"""A small OpenAI-compatible server on loopback, with a toy model, a cache and planted faults."""

import contextlib
import json
import random
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.servers import toy_model
from tests.servers.toy_cache import ToyCache


@dataclass
class Toy:
    fault: str | None = None
    """One of `ToyCache`'s, or "batch leak"."""
    wrong_as: str = "other text"  # or "nothing", "NaN": how an answer from a wrong cache looks
    logprobs: bool = True
    count: str | None = "true"  # or "zero", "all", "if any", None
    noise: float = 0.0
    """What another order of summing does to the logits."""
    is_smooth: bool = False
    """Whether a small change to a prompt moves the logits a little, as in a transformer."""
    heeds: int | None = None
    """How many of a prompt's first tokens its answer depends on, if not all."""
    samples: bool = False
    template: str = "appends"  # or "moves the system text", "tells the time", "flickers"
    block: int = 1
    has_drafter: bool = False
    least_cached: int = 0
    takes_salt: bool = True
    replicas: int = 1
    is_round_robin: bool = False
    raw_bypasses_cache: bool = False
    refuses: object = None
    """Given a request's path and body, it says whether that gets status 400."""
    requests_a_minute: int | None = None
    seconds_a_token: float = 0.0
    seconds_a_request: tuple = (0.0, 0.0)  # the least and the most
    clock: object = time
    context: int = 8192
    cuts_in_silence: bool = False
    base: str = "/v1"
    paths: tuple = ("/completions", "/chat/completions")
    models: tuple = ("toy",)
    default_model: str | None = None
    """The one that answers a request that names none."""
    key: str | None = None
    intercept: object = None
    """Given a POST's number, it may give a (status, headers, bytes) to answer with."""
    seed: int = 0

    def __post_init__(self):
        self.keys = []  # the Authorization header of each request
        self.requests, self.too_soon, self._served, self._last = [], 0, [], None
        self._random, self._overlap = random.Random(self.seed), threading.Barrier(2)
        settings = self.fault, self.block, self.has_drafter, self.least_cached
        self._caches = [ToyCache(*settings) for _ in range(self.replicas)]

    def answer(self, path, body):
        is_chat, length = "chat" in path, body.get("max_tokens") or body["max_completion_tokens"]
        if (model := body.get("model", self.default_model)) not in self.models:
            return 404, {"error": {"message": f"no model {model}"}}
        if wait := self._wait():
            return 429, {"error": {"message": "slow down"}}, {"Retry-After": wait}
        if self.refuses and self.refuses(path, body):
            return 400, {"error": {"message": "unsupported parameter"}}
        prompt = self._render(body) if is_chat else body["prompt"]
        if len(prompt) + length > self.context:
            if not self.cuts_in_silence:
                return 400, {"error": {"message": "the prompt is too long"}}
            prompt = prompt[-max(self.context - length, 1) :]
        salt = body.get("cache_salt") if self.takes_salt else None
        if self.raw_bypasses_cache and not is_chat:
            salt = self._random.random()
        text, rows, reused = self._complete(prompt, length, salt)
        choice = {"message": {"content": text}} if is_chat else {"text": text}
        if self.logprobs and body.get("logprobs"):
            choice["logprobs"] = {"tokens": list(text), "top_logprobs": toy_model.top(rows)}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(text)}
        if self.count and (reused or self.count != "if any"):
            said = {"zero": 0, "all": len(prompt)}.get(self.count, reused)
            usage["prompt_tokens_details"] = {"cached_tokens": said}
        return 200, {"model": model, "choices": [choice], "usage": usage}

    def _complete(self, prompt, length, salt):
        turn = len(self.requests) if self.is_round_robin else self._random.randrange(self.replicas)
        cache = self._caches[turn % self.replicas]
        reused, seen = cache.look_up(prompt, salt)
        seconds = (len(prompt) - reused) * self.seconds_a_token
        if seconds := seconds + self._random.uniform(*self.seconds_a_request):
            self.clock.sleep(seconds)
        is_back = reused == len(prompt) - 1 and prompt != self._last
        self._last = prompt
        if self.fault == "batch leak" and is_back and self._overlaps():
            seen = toy_model.stale(seen, 0.5)
        noise, seed = (2, self._random.getrandbits(30)) if self.samples else (self.noise, reused)
        text, rows = toy_model.generate(seen[: self.heeds], length, self.is_smooth, noise, seed)
        if seen != prompt and self.wrong_as != "other text":
            text = "!" * length * (self.wrong_as == "NaN")
            rows = rows[: len(text)] * float("nan")
        cache.keep(prompt, text, salt)
        return text, rows, reused

    def _overlaps(self):
        """Whether another request comes while this one runs."""
        barrier = self._overlap
        try:
            barrier.wait(0.1)
        except threading.BrokenBarrierError:
            self._overlap = threading.Barrier(2)
            return False
        return True

    def _render(self, body):
        messages = [
            f"<{each.get('reasoning_content', '')}{each['content']}" for each in body["messages"]
        ]
        if self.template == "moves the system text" and body["messages"][0]["role"] == "system":
            messages.insert(-1, messages.pop(0))
        now = f"{len(self.requests) * 7919 % 1000:03}" * (self.template == "tells the time")
        if self.template == "flickers" and body["messages"][0]["role"] == "system":
            now = str(len(self.requests) // 3)
        tools = json.dumps(body["tools"]) if "tools" in body else ""
        return "".join([now, tools, *messages, "<"])

    def _wait(self):
        if not self.requests_a_minute:
            return 0
        now = self.clock.monotonic()
        self._served = [each for each in self._served if each > now - 60]
        if len(self._served) < self.requests_a_minute:
            self._served.append(now)
            return 0
        self.too_soon += 1
        return int(self._served[0] + 60 - now) + 1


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
