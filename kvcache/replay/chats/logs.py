"""Find the requests in a file's records: bare, in a batch, or inside a proxy's record."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from kvcache.errors import InvalidInputError
from kvcache.replay.chats import replies
from kvcache.replay.chats.dialects import Dialects
from kvcache.replay.chats.parts import Chat, Part, Parts

_ENVELOPES = ("request", "req", "body", "request_body", "params", "proxy_server_request")
_NOT_ENVELOPES = {"headers", "metadata", "prompt", "usage", *replies.FIELDS}
_DEEPEST = 4
_ADDRESSES = ("url", "path", "endpoint", "uri", "request_uri")
_METHODS = ("method", "request_method")
_ONLY_ASK = ("GET", "HEAD", "OPTIONS", "DELETE")
_REQUEST_LINE = re.compile(r"([A-Z]+) (\S+)(?: HTTP/[\d.]+)?")  # nginx's $request
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_GENERATES = re.compile(r"(completions?|responses|messages|chat|generate)/?(\?|$)")
_ALSO_TAKES_TEXT = re.compile(r"count_tokens|input_tokens|embed|tokenize|moderations|rerank|audio")
_ONLY_IN_RESPONSES = ("model", "instructions", "tools", "previous_response_id")


class Log:
    """A file's requests. It also keeps the lines of the records that it leaves out."""

    def __init__(self, name: str, is_lines: bool = False) -> None:
        self.name = name
        self.is_lines = is_lines
        """Whether the file is not JSON, and has a prompt on each line."""
        self.parts = Parts()
        self.chats: list[Chat] = []
        self.other_lines: list[int] = []
        """Of records that ask for no generation, such as a health check or a reply alone."""
        self.unknown_history_lines: list[int] = []
        """Of requests that go on from a history that only the server has."""
        self.with_media = 0
        self._dialects = Dialects(self.parts)
        self._responses: dict[str, tuple[Part, ...]] = {}  # by id: the conversation so far

    def add(self, record: Any, line: int) -> None:
        if isinstance(record, str) or _is_list_of(str, record):
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise InvalidInputError("it must be a JSON object or string, as the first record is")
        if (several := _records_in(record)) is not None:
            for number, each in enumerate(several, 1):
                try:
                    self.add(each, line)
                except InvalidInputError as error:
                    raise InvalidInputError(f"in its request {number}, {error}") from None
            return
        method, address = _method_and_address(record)
        if method in _ONLY_ASK or _ALSO_TAKES_TEXT.search(address):
            self.other_lines.append(line)
            return
        found = _request_in(record)
        has_messages = found and found[1] == "messages"
        if not found and address and not _GENERATES.search(address):
            self.other_lines.append(line)
        elif not has_messages and (name := _broken_body(record)):
            # A field such as `text` beside it is then the proxy's own, and no prompt.
            raise InvalidInputError(
                f"its {name} is not whole JSON; the proxy may have cut it short"
            )
        elif found:
            self._add_request(*found, address, replies.find(record), line)
        elif _is_only_a_reply(record):
            self.other_lines.append(line)
        elif address:
            raise InvalidInputError("it has no body with messages, a prompt or an input")
        else:
            raise InvalidInputError(
                "it needs messages, a prompt or an input; or hash_ids and input_length; or a list "
                "of tokens. One file has either text or ids"
            )

    def _add_request(
        self, body: dict[str, Any], field: str, address: str, reply: replies.Reply | None, line: int
    ) -> None:
        previous = body.get("previous_response_id")
        is_stored = field == "input" and body.get("conversation")
        if is_stored or (previous and str(previous) not in self._responses):
            self.unknown_history_lines.append(line)
            return
        value, media = body[field], self._dialects.media
        if _is_chat(body, field, address):
            earlier = self._responses[str(previous)] if previous else ()
            chats = [self._dialects.chat(body, field, earlier)]
        else:
            texts = [value] if isinstance(value, str) else value
            chats = [self._dialects.text(body, field, each) for each in texts]
        self.with_media += self._dialects.media > media
        for chat in chats:
            number = len(self.chats) + len(self.unknown_history_lines) + 1
            answer = self._answer(reply) if reply and len(chats) == 1 else None
            chat = dataclasses.replace(chat, reply=answer, number=number, line=line)
            self.chats.append(chat)
            if reply and reply.id:  # a response does not hand its instructions on
                self._responses[str(reply.id)] = chat.answered["instructions" in chat.sources :]

    def _answer(self, reply: replies.Reply) -> Part | None:
        with contextlib.suppress(InvalidInputError):
            messages = self._dialects.messages(reply.items, "output")
            if len(messages) == 1 and messages[0][1].role == "assistant":
                return messages[0][1]
        return None


def _records_in(record: dict[str, Any]) -> list[Any] | None:
    """The records of an Anthropic batch, or of a browser's or a proxy's HAR file."""
    archive = record.get("log")
    found = archive.get("entries") if isinstance(archive, dict) else record.get("requests")
    return found if isinstance(found, list) else None


def _method_and_address(record: dict[str, Any]) -> tuple[str, str]:
    """The request's HTTP method and path. Each is empty unless the record says."""
    request = record.get("request")
    holders = [each for each in (request, record) if isinstance(each, dict)]

    def first(names: tuple[str, ...]) -> str:
        found = (holder.get(name) for holder in holders for name in names)
        return next((each for each in found if isinstance(each, str)), "")

    line = _REQUEST_LINE.fullmatch(request) if isinstance(request, str) else None
    method, url = line.groups() if line else (first(_METHODS), first(_ADDRESSES))
    return method, re.sub(r"^\w+://[^/]*", "", url)


def _broken_body(record: dict[str, Any]) -> str | None:
    """The name of a body that was logged as text, and that only begins as JSON."""
    for holder in _objects(record, _DEEPEST):
        for name in _ENVELOPES:
            body = holder.get(name)
            if isinstance(body, str) and _JSON_OBJECT.match(body) and _from_json(body) is None:
                return name
    return None


def _request_in(record: dict[str, Any]) -> tuple[dict[str, Any], str] | None:
    """The request's body, and the field that has its prompt. Messages win over plain text."""
    with_text = None
    for body in _objects(record, _DEEPEST):
        if isinstance(body.get("messages"), str):  # a database's column
            body = body | {"messages": _from_json(body["messages"])}
        for field in ("messages", "input", "prompt", "text"):
            value = body.get(field)
            if isinstance(value, list) and (field == "messages" or _is_list_of(dict, value)):
                return body, field
            if not with_text and (isinstance(value, str) or _is_list_of(str, value)):
                with_text = body, field
    return with_text


def _objects(record: dict[str, Any], depth: int) -> Iterator[dict[str, Any]]:
    """The record and the objects within it, from the likeliest to be the request."""

    def within(names: list[str]) -> Iterator[dict[str, Any]]:
        for name in names if depth else ():
            value = record[name]
            if isinstance(value, str) and _JSON_OBJECT.match(value):
                value = _from_json(value)
            if isinstance(value, dict):
                yield from _objects(value, depth - 1)

    yield from within([name for name in _ENVELOPES if name in record])
    parameters = record.get("model_parameters")  # LiteLLM has the tools there
    yield parameters | record if isinstance(parameters, dict) else record
    yield from within([n for n in record if n not in _ENVELOPES and n not in _NOT_ENVELOPES])


def _from_json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}


def _is_chat(body: dict[str, Any], field: str, address: str) -> bool:
    """Whether a server would put the prompt through the chat template."""
    if isinstance(value := body[field], list):
        return field == "messages" or isinstance(value[0], dict)
    if field == "input":
        return "responses" in address or any(name in body for name in _ONLY_IN_RESPONSES)
    return not body.get("raw") and ("/api/generate" in address or "system" in body)


def _is_only_a_reply(record: dict[str, Any]) -> bool:
    """Some proxies log the reply in a record of its own."""
    has_request = any(name in record for name in ("request", "req", "request_body", "messages"))
    return not has_request and ("response" in record or bool(replies.find({"response": record})))
