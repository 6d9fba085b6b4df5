"""Find the model's reply in a log's record, whether it came whole or as a stream of events."""

import contextlib
import json
import re
from typing import Any, NamedTuple

_HTTP_BODIES = ("response", "response_body", "responseBody", "response_obj", "resp", "res")
FIELDS = (*_HTTP_BODIES, "output", "completion", "reply", "result")
"""Where records have it."""

_ENVELOPES = ("body", "body_raw", "json", "data", "content", "text", *FIELDS)
_NO_WORDS = re.compile(r"\s*(\{|data:|event:|<html|<!doctype|-\Z)", re.IGNORECASE)
"""An HTTP body that is an error, a cut stream, or nginx's sign for none."""


class Reply(NamedTuple):
    items: list[Any]
    """Messages, or the items of a response."""
    id: Any = None


def find(record: dict[str, Any]) -> Reply | None:
    """None if it has no reply in a known form. Its request can be replayed without one."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError, RecursionError):
        for name in filter(record.get, FIELDS):
            if reply := _reply(value := record[name]):
                return reply
            if isinstance(value, str) and not (name in _HTTP_BODIES and _NO_WORDS.match(value)):
                return _words(value)
    return None


def _words(text: str) -> Reply:
    return Reply([{"role": "assistant", "content": text}])


def _reply(value: Any) -> Reply | None:
    if isinstance(value, str):
        value = _parsed(value)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        is_items = "role" in value[0] or value[0].get("type") in ("reasoning", "function_call")
        return Reply(value) if is_items else _streamed(value)
    if not isinstance(value, dict):
        return None
    if value.get("choices"):
        choice = value["choices"][0]
        return Reply([choice["message"]]) if "message" in choice else _words(choice["text"])
    if isinstance(value.get("output"), list):
        return Reply(value["output"], value.get("id"))
    if value.get("role") == "assistant" or value.get("type") == "message":
        return Reply([value | {"role": "assistant"}])
    if isinstance(value.get("message"), dict):
        return Reply([value["message"]])
    if "done" in value and isinstance(value.get("response"), str):
        return _words(value["response"])
    return next(filter(None, (_reply(value.get(name)) for name in _ENVELOPES)), None)


def _parsed(text: str) -> Any:
    """A body that was logged as text: JSON, server-sent events, or Ollama's lines of JSON."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    lines = (line.removeprefix("data:").strip() for line in text.split("\n"))
    with contextlib.suppress(ValueError):
        return [json.loads(line) for line in lines if line.startswith("{")]
    return None


def _streamed(events: list[dict[str, Any]]) -> Reply | None:
    if isinstance(events[-1].get("response"), dict):  # Responses ends with the whole of it
        return _reply(events[-1]["response"])
    text, thinking = "", ""
    calls: dict[int, dict[str, Any]] = {}
    for event in events:
        choice = (event.get("choices") or [event])[0]
        delta = choice.get("delta") or choice.get("message") or {}
        text += delta.get("content") or delta.get("text") or choice.get("text") or ""
        thinking += delta.get("reasoning_content") or delta.get("reasoning") or ""
        thinking += delta.get("thinking") or ""
        if (block := event.get("content_block", {})).get("type") == "tool_use":
            calls[event["index"]] = {"id": block["id"], "name": block["name"], "arguments": ""}
        if "partial_json" in delta and event["index"] in calls:
            calls[event["index"]]["arguments"] += delta["partial_json"]
        for piece in delta.get("tool_calls") or ():
            first = {"id": piece.get("id"), "name": piece["function"].get("name"), "arguments": ""}
            call = calls.setdefault(piece.get("index", len(calls)), first)
            more = piece["function"].get("arguments") or ""
            call["arguments"] = call["arguments"] + more if isinstance(more, str) else more
    message = {"content": text, "thinking": thinking, "tool_calls": list(calls.values())}
    return Reply([message | {"role": "assistant"}]) if any(message.values()) else None
