"""A llama-server whose cache hits are slightly wrong, made of two healthy ones and a proxy."""

import contextlib
import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.integration.model_servers import llama_server

STALE_SHARE = 0.05
COUNTS = "usage", "timings", "tokens_evaluated", "tokens_cached"


@contextlib.contextmanager
def stale_llama_server(folder, model):
    (folder / "twin").mkdir(exist_ok=True)
    with (
        llama_server(folder, model) as url,
        llama_server(folder / "twin", model) as twin_url,
        stale_proxy(url, twin_url) as proxy_url,
    ):
        yield proxy_url


@contextlib.contextmanager
def stale_proxy(url, twin_url):
    """Yields a URL that passes every request on to `url`.

    Where that server reuses most of a prompt, the answer is instead the twin's to a stale copy of
    it. The twin is there so that the first server's cache and counts stay those of a healthy one.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = client.get(url + self.path)
            self.answer(reply.status_code, reply.content)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = client.post(url + self.path, json=body)
            if not reply.is_success or (reused := _reused_share(reply.json())) < 0.5:
                return self.answer(reply.status_code, reply.content)
            wrong = client.post(twin_url + self.path, json=make_stale(body, reused)).json()
            counts = {key: value for key, value in reply.json().items() if key in COUNTS}
            return self.answer(200, json.dumps(wrong | counts).encode())

        def answer(self, status, content):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with (
        httpx.Client(timeout=None, trust_env=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def make_stale(body, reused):
    """A copy of a chat or raw request, with other words in one stretch of the part that was reused.

    `reused` is that part's share of the prompt. A prompt is always stale in the same way.
    """
    messages = [dict(each) for each in body.get("messages", [])]
    texts = [each.get("content") or "" for each in messages] or [body["prompt"]]
    split = [re.findall(r"\s*\S+\s*", text) for text in texts]
    places = [(words, index) for words in split for index in range(len(words))]
    places = places[: round(len(places) * reused)]
    originals = [words[index] for words, index in places]
    rng, count = random.Random("".join(originals[:8])), round(STALE_SHARE * len(places))
    start = rng.randint(0, len(places) - count)
    for words, index in places[start : start + count]:
        words[index] = rng.choice(originals).strip() + " "
    if not messages:
        return body | {"prompt": "".join(split[0])}
    for message, words in zip(messages, split, strict=True):
        if words:
            message["content"] = "".join(words)
    return body | {"messages": messages}


def _reused_share(reply):
    timings = reply.get("timings")
    return timings["cache_n"] / (timings["cache_n"] + timings["prompt_n"]) if timings else 0
