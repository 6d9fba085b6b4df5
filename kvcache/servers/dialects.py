"""The ways in which servers take a prompt, and in which they answer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvcache.servers.connection import BadReply

Fields = dict[str, Any]
_TOP = 20  # logprobs a token. The more there are, the steadier their mean gap


class Choice(NamedTuple):
    """One token of an answer, and the logprobs of the likeliest ones in its place."""

    token: str
    logprobs: dict[str, float]


@dataclass
class Reply:
    text: str
    prompt_tokens: int | None
    answer_tokens: int | None
    cached_tokens: int | None = None
    """What the server says that it reused."""
    prefill_seconds: float | None = None
    choices: list[Choice] = field(default_factory=list)
    # The client fills in the rest.
    seconds: float = 0.0
    """Of the whole request, by our clock."""
    size: int = 0
    """The prompt's tokens, by the server's count or else by our estimate."""
    turns: Sequence[str] = ()
    tokens_asked: int = 0


# A finding's script has the source of the next two functions, so they use nothing else.
def build_body(form: "Fields", turns: "Sequence[str]", tokens: int, **parts: str) -> "Fields":
    """The turns are the user's, then the model's, and so on. A chat may have more `parts`."""
    body = dict(form["fields"])
    if "options" in body:
        body["options"] = body["options"] | {form["length"]: tokens}
    else:
        body[form["length"]] = tokens
    if not form["is_chat"]:
        return body | {"prompt": "".join(turns)}
    roles = "user", "assistant"
    messages = [{"role": roles[at % 2], "content": turn} for at, turn in enumerate(turns)]
    if "thought" in parts:
        messages[1][form["thought"]] = parts["thought"]
    if "system" in parts:
        messages.insert(0, {"role": "system", "content": parts["system"]})
    if "tool" in parts:
        schema = {"type": "object", "properties": {"word": {"type": "string"}}}
        tool = {"description": parts["tool"], "name": "look_up", "parameters": schema}
        body["tools"] = [{"type": "function", "function": tool}]
    return body | {"messages": messages}


def answer_text(found: "Any") -> "Any":
    """A model that thinks may have said nothing else so far."""
    choice = found["choices"][0] if "choices" in found else found
    if "message" not in choice:
        return choice["text"] if "text" in choice else choice.get("content", choice.get("response"))
    said = choice["message"]
    thought = said.get("reasoning_content") or said.get("reasoning") or said.get("thinking")
    return (thought or "") + (said.get("content") or "")


@dataclass(frozen=True)
class Dialect:
    """One API. Each list holds alternatives, of which the first that the server takes is used."""

    path: str
    is_chat: bool
    read: Callable[[Any], Reply]
    lengths: list[str]
    """The names that the answer's length may have."""
    sampling: list[Fields]
    logprobs: list[Fields]
    extras: list[Fields] = field(default_factory=list)
    cold: list[Fields] = field(default_factory=list)
    """Fields that may make the server ignore its cache. A string in them is made unique."""
    thought: str = "reasoning_content"
    """Where a message holds what the model thought."""

    def reply(self, found: Any) -> Reply:
        try:
            reply = self.read(found)
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise BadReply(f"the answer is not a completion ({type(error).__name__})") from None
        if not isinstance(reply.text, str):
            raise BadReply("the answer is not a completion (it has no text)")
        return reply


def _read_llama_server(found: Any) -> Reply:
    """Its `tokens_cached` is what the slot holds afterwards, and not what was reused."""
    total, timings = _count(found.get("tokens_evaluated")), found.get("timings") or {}
    return Reply(
        answer_text(found),
        total,
        _count(found.get("tokens_predicted")),
        _cached_by_timings(timings, total),
        _seconds(timings.get("prompt_ms"), 1e-3),
        _choices(found.get("completion_probabilities")),
    )


def _read_ollama(found: Any) -> Reply:
    """Its `prompt_eval_count` is the whole prompt, whatever was reused."""
    if found["done"] is not True:
        raise BadReply("Ollama gave up on the answer, as it does on one that repeats itself")
    return Reply(
        answer_text(found),
        _count(found.get("prompt_eval_count")),
        _count(found.get("eval_count")),
        _count(found.get("prompt_eval_cached_count")),
        _seconds(found.get("prompt_eval_duration"), 1e-9),
        _choices(found.get("logprobs")),
    )


def _read_openai(found: Any) -> Reply:
    usage, timings = found.get("usage") or {}, found.get("timings") or {}
    total = _count(usage.get("prompt_tokens"))
    counts = (
        _cached_by_timings(timings, total),
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        usage.get("prompt_cache_hit_tokens"),  # DeepSeek's name
    )
    return Reply(
        answer_text(found),
        total,
        _count(usage.get("completion_tokens")),
        next((_count(each) for each in counts if each is not None), None),
        _seconds(timings.get("prompt_ms"), 1e-3),
        _openai_choices(found["choices"][0].get("logprobs")),
    )


_GREEDY: list[Fields] = [{"temperature": 0}, {"seed": 1}, {}]
_TOP_LOGPROBS: list[Fields] = [{"logprobs": True, "top_logprobs": n} for n in (_TOP, 10, 5)]
_IGNORE_EOS: list[Fields] = [{"ignore_eos": True}]
_COLD: list[Fields] = [{"cache_salt": "cold"}, {"cache_prompt": False}]
# Ollama gives up on an answer that repeats itself, as greedy ones do, so we sample, seeded.
_OLLAMA: Fields = {"stream": False, "truncate": False} | {
    "options": {"temperature": 2, "top_k": 8, "top_p": 1, "repeat_penalty": 1, "seed": 1}
}

CHAT = Dialect(
    "/chat/completions",
    is_chat=True,
    read=_read_openai,
    lengths=["max_tokens", "max_completion_tokens"],
    sampling=_GREEDY,
    logprobs=[*_TOP_LOGPROBS, {"logprobs": True}],
    extras=_IGNORE_EOS,
    cold=_COLD,
)
COMPLETIONS = Dialect(
    "/completions",
    is_chat=False,
    read=_read_openai,
    lengths=["max_tokens", "max_completion_tokens"],
    sampling=_GREEDY,
    # mlx_lm.server wants the chat's form, and OpenVINO Model Server takes only 1.
    logprobs=[{"logprobs": _TOP}, {"logprobs": 5}, _TOP_LOGPROBS[1], {"logprobs": 1}],
    extras=_IGNORE_EOS,
    cold=_COLD,
)
LLAMA_SERVER_RAW = Dialect(
    "/completion",
    is_chat=False,
    read=_read_llama_server,
    lengths=["n_predict"],
    sampling=_GREEDY[:1],
    logprobs=[{"n_probs": _TOP}],
    extras=_IGNORE_EOS,
    cold=_COLD[1:],
)
OLLAMA_CHAT = Dialect(
    "/api/chat",
    is_chat=True,
    read=_read_ollama,
    lengths=["num_predict"],
    sampling=[_OLLAMA],
    logprobs=_TOP_LOGPROBS[:1],
    thought="thinking",
)
OLLAMA_RAW = Dialect(
    "/api/generate",
    is_chat=False,
    read=_read_ollama,
    lengths=["num_predict"],
    sampling=[_OLLAMA | {"raw": True}],
    logprobs=_TOP_LOGPROBS[:1],
)


def _cached_by_timings(timings: Any, total: int | None) -> int | None:
    """An older llama-server says only how many tokens it computed."""
    cached, computed = _count(timings.get("cache_n")), _count(timings.get("prompt_n"))
    if cached is None and total and computed is not None:
        return max(total - computed, 0)
    return cached


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _seconds(value: Any, unit: float) -> float | None:
    return value * unit if type(value) in (int, float) and 0 < value * unit < 1e6 else None


def _openai_choices(logprobs: Any) -> list[Choice]:
    """llama-server answers in the chat shape at either path."""
    if not isinstance(logprobs, dict):
        return []
    if "tokens" not in logprobs:
        return _choices(logprobs.get("content"))
    tokens = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [{}] * len(tokens)
    own = logprobs.get("token_logprobs") or [None] * len(tokens)
    listed = zip(tokens, own, tops, strict=False)
    return [
        _choice(token, [(token, value), *dict(top or {}).items()]) for token, value, top in listed
    ]


def _choices(listed: Any) -> list[Choice]:
    def name(entry: Any) -> str:
        """Several tokens that are parts of a character all have the same text."""
        return str(entry.get("id", entry.get("bytes") or entry["token"]))

    return [
        _choice(
            name(each), [(name(e), e["logprob"]) for e in [each, *(each.get("top_logprobs") or ())]]
        )
        for each in listed or ()
        if "logprob" in each
    ]


def _choice(token: str, pairs: list[tuple[str, Any]]) -> Choice:
    known = ((name, value) for name, value in pairs if type(value) in (int, float))
    finite = {str(name): float(value) for name, value in known if math.isfinite(value)}
    return Choice(str(token), finite)
