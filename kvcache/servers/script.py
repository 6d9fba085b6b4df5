"""A finding's script: its probe, with nothing but Python's standard library around it."""

import inspect
from typing import Any

from kvcache.servers.agenda import Probe
from kvcache.servers.client import SHORT_ANSWER, Client
from kvcache.servers.dialects import answer_text, build_body
from kvcache.servers.keys import OPENAI_KEY, OWN_KEY, may_have_openai_key
from kvcache.servers.words import WORDS, Writer

_FRAME = """\
import json, os, random, secrets, string, time, types, urllib.request
{imports}
URL = {url!r}
FORM = {form!r}
WORDS = {words!r}
OPENER = urllib.request.build_opener({handlers})
{key}


{sources}

def ask(*turns, tokens={tokens}, cold=False, **parts):
    body = build_body(FORM, turns, tokens, **parts)
    if cold:
        {cold}
    request = urllib.request.Request(URL, json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    if KEY:
        request.add_unredirected_header("Authorization", "Bearer " + KEY.strip())
    for waits in range(7):
        try:
            start = time.time()
            r = json.load(OPENER.open(request))
            return types.SimpleNamespace(text=answer_text(r), seconds=time.time() - start, json=r)
        except urllib.request.HTTPError as error:
            if error.code != 429 or waits == 6:
                raise
            asked = error.headers.get("Retry-After", "")
            time.sleep(int(asked) if asked.isdecimal() else 2**waits)


text = Writer(None, {characters:.3f})
{ending}
"""
_REUSE = """\
def show(name, reply):
    said = [reply.json.get(key) for key in ("usage", "timings", "prompt_eval_duration")]
    print(f"{{name}}: {{reply.seconds:.3f}} s; the server says", *filter(None, said))


show("a new prompt", ask(text({size})))
for _ in range({tries}):
    show("a cached one", {call}[0][1])"""
_LOGITS = """\
def logprobs(found):
    if isinstance(found, dict):
        own = found.get("token_logprobs") or [found.get("logprob")] * ("logprob" in found)
        return own or logprobs(list(found.values()))
    return [n for each in found for n in logprobs(each)] if isinstance(found, list) else []


for _ in range({tries}):
    for pair in filter(all, {call}):
        same = len(os.path.commonprefix([reply.text for reply in pair]))
        start = max(same - 20, 0) if same < min(len(reply.text) for reply in pair) else 0
        for name, reply in zip(("cold", "warm"), pair):
            first = ("nan" if n is None else f"{{n:.2f}}" for n in logprobs(reply.json)[:6])
            print(name, repr(reply.text[start : start + 50]), *first)"""


def write_script(client: Client, probe: Probe, rule: str, can_run_cold: bool) -> str:
    server, connection = client.server, client.connection
    endpoint = (probe.is_raw and server.raw) or server.main
    call = f"{probe.function.__name__}(ask, text, {', '.join(map(repr, probe.arguments))})"
    copied: list[Any] = [Writer, build_body, answer_text, probe.function]
    sources = "\n\n".join(map(inspect.getsource, copied))
    fields = ", ".join(
        f"{name}={'secrets.token_hex()' if isinstance(value, str) else value}"
        for name, value in endpoint.cold_fields.items()
    )
    cold = "ask(text(0), tokens=1)\n        " * client.displaces + f"body.update({fields})"
    ending, tries = (_REUSE, 5) if rule == "reuse" else (_LOGITS, 3)
    script = _FRAME.format(
        imports="from concurrent.futures import ThreadPoolExecutor\n" * ("ThreadPool" in sources),
        url=connection.origin + endpoint.path,
        form=endpoint.form(),
        words=WORDS,
        handlers="urllib.request.ProxyHandler({})" * connection.is_loopback,
        key=_key_source(connection.key_variable),
        sources=sources,
        tokens=1 if rule == "reuse" else SHORT_ANSWER,
        cold=cold if can_run_cold and rule == "logits" else "return None",
        characters=client.text.characters_per_token,
        ending=ending.format(call=call, size=probe.arguments[0], tries=tries),
    )
    return connection.redact(script)


def _key_source(variable: str | None) -> str:
    """A script is passed on and edited, so it decides anew where OpenAI's key may go."""
    if variable != OPENAI_KEY:
        return f'KEY = os.environ["{variable}"]' if variable else "KEY = None"
    return (
        f"\n\n{inspect.getsource(may_have_openai_key)}\n\n"
        f'KEY = os.environ.get("{OPENAI_KEY}" if may_have_openai_key(URL) else "{OWN_KEY}")'
    )
