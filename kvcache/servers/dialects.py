"""The ways in which servers take a prompt, and in which they answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from kvcache.servers.connection import BadReply

_TOP = 5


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
    seconds: float = 0.0
    """Of the whole request, by our clock."""


class Dialect:
    """A prompt is a list of turns: the user's, then the model's, and so on."""

    path: ClassVar[str]
    plain: ClassVar[dict[str, Any]]
    extras: ClassVar[list[dict[str, Any]]] = []
    """Fields that help, and that some servers refuse."""
    cold: ClassVar[dict[str, Any]] = {}
    """Fields that may make the server ignore its cache. A string in them is made unique."""
    is_chat = False
    # For a script: how to set the prompt and the length in `body`, and read the answer from `r`.
    script_request: ClassVar[str]
    script_text: ClassVar[str]

    def body(self, fixed: dict[str, Any], turns: Sequence[str], tokens: int) -> dict[str, Any]:
        raise NotImplementedError

    def reply(self, found: Any) -> Reply:
        try:
            reply = self._reply(found)
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise BadReply(f"the answer is not a completion ({type(error).__name__})") from None
        if not isinstance(reply.text, str):
            raise BadReply("the answer is not a completion (it has no text)")
        return reply

    def _reply(self, found: Any) -> Reply:
        raise NotImplementedError


class LlamaServer(Dialect):
    path = "/completion"
    plain: ClassVar = {"temperature": 0}
    extras: ClassVar = [{"n_probs": _TOP}, {"ignore_eos": True}]
    cold: ClassVar = {"cache_prompt": False}
    script_request = 'body.update(prompt="".join(turns), n_predict=tokens)'
    script_text = 'r["content"]'

    def body(self, fixed: dict[str, Any], turns: Sequence[str], tokens: int) -> dict[str, Any]:
        return fixed | {"prompt": "".join(turns), "n_predict": tokens}

    def _reply(self, found: Any) -> Reply:
        """Its `tokens_cached` is what the slot holds afterwards, and not what was reused."""
        total, timings = _count(found.get("tokens_evaluated")), found.get("timings") or {}
        cached, computed = _count(timings.get("cache_n")), _count(timings.get("prompt_n"))
        if cached is None and total and computed is not None:
            cached = max(total - computed, 0)
        return Reply(
            found["content"],
            total,
            _count(found.get("tokens_predicted")),
            cached,
            _seconds(timings.get("prompt_ms"), 1e-3),
            _choices(found.get("completion_probabilities")),
        )


class Ollama(Dialect):
    """It gives up on an answer that repeats itself, as greedy ones do, so we sample, seeded."""

    path = "/api/generate"
    plain: ClassVar = {"raw": True, "stream": False, "truncate": False} | {
        "options": {"temperature": 2, "top_k": 8, "top_p": 1, "repeat_penalty": 1, "seed": 1}
    }
    extras: ClassVar = [{"logprobs": True, "top_logprobs": _TOP}]
    script_request = 'body["prompt"], body["options"]["num_predict"] = "".join(turns), tokens'
    script_text = 'r["response"]'

    def body(self, fixed: dict[str, Any], turns: Sequence[str], tokens: int) -> dict[str, Any]:
        options = fixed["options"] | {"num_predict": tokens}
        return fixed | {"prompt": "".join(turns), "options": options}

    def _reply(self, found: Any) -> Reply:
        """Its `prompt_eval_count` is the whole prompt, whatever was reused."""
        if found["done"] is not True:
            raise BadReply("Ollama gave up on the answer, as it does on one that repeats itself")
        return Reply(
            found["response"],
            _count(found.get("prompt_eval_count")),
            _count(found.get("eval_count")),
            prefill_seconds=_seconds(found.get("prompt_eval_duration"), 1e-9),
            choices=_choices(found.get("logprobs")),
        )


class Completions(Dialect):
    path = "/completions"
    plain: ClassVar = {"temperature": 0}
    extras: ClassVar = [{"logprobs": _TOP}, {"ignore_eos": True}]
    cold: ClassVar = {"cache_salt": "cold", "cache_prompt": False}
    script_request = 'body.update(prompt="".join(turns), max_tokens=tokens)'
    script_text = 'r["choices"][0]["text"]'

    def body(self, fixed: dict[str, Any], turns: Sequence[str], tokens: int) -> dict[str, Any]:
        return fixed | {"prompt": "".join(turns), "max_tokens": tokens}

    def _reply(self, found: Any) -> Reply:
        choice, usage = found["choices"][0], found.get("usage") or {}
        timings, details = found.get("timings") or {}, usage.get("prompt_tokens_details") or {}
        counts = timings.get("cache_n"), details.get("cached_tokens")
        return Reply(
            self._text(choice),
            _count(usage.get("prompt_tokens")),
            _count(usage.get("completion_tokens")),
            next((_count(each) for each in counts if each is not None), None),
            _seconds(timings.get("prompt_ms"), 1e-3),
            _openai_choices(choice.get("logprobs")),
        )

    def _text(self, choice: Any) -> Any:
        return choice["text"]


class Chat(Completions):
    path = "/chat/completions"
    extras: ClassVar = [{"logprobs": True, "top_logprobs": _TOP}, {"ignore_eos": True}]
    is_chat = True
    script_request = (
        'roles = ["user", "assistant", "user"]\n'
        '    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns)]\n'
        "    body.update(messages=messages, max_tokens=tokens)"
    )
    script_text = 'r["choices"][0]["message"]["content"] or ""'

    def body(self, fixed: dict[str, Any], turns: Sequence[str], tokens: int) -> dict[str, Any]:
        roles = ("user", "assistant", "user")
        messages = [
            {"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)
        ]
        return fixed | {"messages": messages, "max_tokens": tokens}

    def _text(self, choice: Any) -> Any:
        """A model that thinks may have said nothing else so far."""
        message = choice["message"]
        thoughts = message.get("reasoning_content") or message.get("reasoning") or ""
        return thoughts + (message.get("content") or "")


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
    return [_choice(token, [(token, value), *(top or {}).items()]) for token, value, top in listed]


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
    return Choice(str(token), {name: float(value) for name, value in known if math.isfinite(value)})
