"""A finding's script: its probe, with nothing but Python's standard library around it."""

import inspect

from kvcache.servers.agenda import Probe
from kvcache.servers.client import SHORT_ANSWER, WORDS, Client
from kvcache.servers.keys import OPENAI_KEY, OWN_KEY, may_have_openai_key

_FRAME = """\
import json, os, random, secrets, time, types, urllib.request
{imports}
URL = {url!r}
WORDS = {words!r}.split()
OPENER = urllib.request.build_opener({handlers})
{key}


def text(tokens):
    words = " ".join([secrets.token_hex(3), *random.choices(WORDS, k=4 * tokens)])
    return words[: max(round((tokens - {overhead:.1f}) * {characters:.3f}), 6)]


def ask(*turns, tokens={tokens}, cold=False):
    body = {fields!r}
    if cold:
        ask(text(1), tokens=1)
        body.update({cold})
    {request}
    request = urllib.request.Request(URL, json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    if KEY:
        request.add_unredirected_header("Authorization", "Bearer " + KEY.strip())
    start = time.time()
    r = json.load(OPENER.open(request))
    return types.SimpleNamespace(text={text}, seconds=time.time() - start, json=r)


{probe}

{ending}
"""
_REUSE = """\
cold, warm = ask(text({size})), {call}[0][1]
for name, reply in ("a new prompt", cold), ("the cached one", warm):
    said = [reply.json.get(key) for key in ("usage", "timings", "prompt_eval_duration")]
    print(f"{{name}}: {{reply.seconds:.3f}} s; the server says", *filter(None, said))"""
_LOGITS = """\
def logprobs(found):
    if isinstance(found, dict):
        own = found.get("token_logprobs") or [found.get("logprob")] * ("logprob" in found)
        return own or logprobs(list(found.values()))
    return [n for each in found for n in logprobs(each)] if isinstance(found, list) else []


for _ in range(3):
    for pair in {call}:
        for name, reply in zip(("cold", "warm"), pair):
            print(name, repr(reply.text[:40]), *(f"{{n:.2f}}" for n in logprobs(reply.json)[:6]))"""


def write_script(client: Client, probe: Probe, rule: str) -> str:
    server, connection = client.server, client.connection
    call = f"{probe.function.__name__}(ask, text, {', '.join(map(str, probe.arguments))})"
    source = inspect.getsource(probe.function)
    cold = (
        f"{name}={'secrets.token_hex()' if isinstance(value, str) else value}"
        for name, value in server.cold_fields.items()
    )
    return _FRAME.format(
        imports="from concurrent.futures import ThreadPoolExecutor\n" * ("ThreadPool" in source),
        url=connection.origin + server.path,
        handlers="urllib.request.ProxyHandler({})" * connection.is_loopback,
        key=_key_source(connection.key_variable),
        words=" ".join(WORDS.split()[:12]),
        overhead=client.overhead,
        characters=client.characters_per_token,
        tokens=1 if rule == "reuse" else SHORT_ANSWER,
        fields=server.fields,
        cold=", ".join(cold),
        request=server.dialect.script_request,
        text=server.dialect.script_text,
        probe=source,
        ending=(_REUSE if rule == "reuse" else _LOGITS).format(call=call, size=probe.size),
    )


def _key_source(variable: str | None) -> str:
    """A script is passed on and edited, so it decides anew where OpenAI's key may go."""
    if variable != OPENAI_KEY:
        return f'KEY = os.environ["{variable}"]' if variable else "KEY = None"
    return (
        f"\n\n{inspect.getsource(may_have_openai_key)}\n\n"
        f'KEY = os.environ.get("{OPENAI_KEY}" if may_have_openai_key(URL) else "{OWN_KEY}")'
    )
