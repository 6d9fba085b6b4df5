"""Work out which server is at a URL, which model to ask for, and which fields it takes."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvcache.errors import InvalidInputError
from kvcache.servers import dialects
from kvcache.servers.connection import BadReply, Connection
from kvcache.servers.dialects import Dialect, Fields, Reply

LLAMA_SERVER, OLLAMA, OTHER = "llama-server", "Ollama", "OpenAI-compatible"
PARTS = {"system": "a system message", "tool": "tools", "thought": "a thinking turn"}
_ENDPOINT = re.compile(r"/(chat/completions|completions?|models|api(/\w+)?)$")


@dataclass
class Endpoint:
    dialect: Dialect
    path: str
    length: str
    fields: Fields
    """What every request has."""
    cold_fields: Fields = field(default_factory=dict)
    parts: dict[str, int] = field(default_factory=dict)
    """Those of `PARTS` that it takes, each with the tokens that the template adds for it."""

    def form(self, more: Fields | None = None) -> Fields:
        """What `build_body` needs to know."""
        return {
            "fields": self.fields | (more or {}),
            "length": self.length,
            "is_chat": self.dialect.is_chat,
            "thought": self.dialect.thought,
        }


@dataclass
class Server:
    name: str
    version: str
    model: str | None
    main: Endpoint
    """The one that is judged: chat, if the server has it."""
    raw: Endpoint | None
    """Completions with no template. It may be `main`."""


class _Candidate(NamedTuple):
    name: str
    version: str
    models: list[str]
    routes: list[tuple[Dialect, str]]
    """Each dialect with its base path, chat first."""


def discover(connection: Connection, model: str | None) -> Server:
    failures = []
    for candidate in _candidates(connection):
        default = None if model else _default_model(connection, candidate)
        chosen = None if default else model or _only_model(connection, candidate)
        endpoints = []
        for dialect, base in candidate.routes:
            try:
                endpoints.append(_negotiate(connection, dialect, base, chosen))
            except BadReply as failure:
                if failure.is_passing and (endpoints or dialect.is_chat):
                    raise  # rather than judge another endpoint than the one that people use
                cause = str(failure)
                is_absent = failure.status in (404, 405) and "model" not in cause
                if model and candidate.models and model not in candidate.models:
                    cause += f". {_listed(connection, candidate)}"
                failures.append((is_absent, cause))
        if endpoints:
            raw = None if endpoints[-1].dialect.is_chat else endpoints[-1]
            return Server(candidate.name, candidate.version, default or chosen, endpoints[0], raw)
    _, cause = min(failures, key=lambda failure: failure[0])
    raise InvalidInputError(f"{connection.origin} gives no completion: {cause}")


def _candidates(connection: Connection) -> Iterator[_Candidate]:
    """A server's own API comes first, since it tells the most."""
    path = connection.path.rstrip("/")
    base = _ENDPOINT.sub("", path)
    root = base.removesuffix("/v1")
    props, name, version = _field(connection.get(f"{root}/props"), dict), OTHER, ""
    if "default_generation_settings" in props or props.get("role") == "router":
        name, version = LLAMA_SERVER, _field(props.get("build_info"), str)
        routes = [(dialects.CHAT, f"{root}/v1"), (dialects.LLAMA_SERVER_RAW, root)]
        yield _Candidate(name, version, _models(connection, f"{root}/v1"), routes)
    elif found := _field(connection.get(f"{root}/api/version"), dict).get("version"):
        tags = _field(connection.get(f"{root}/api/tags"), dict).get("models")
        if isinstance(tags, list):
            name, version = OLLAMA, _field(found, str)
            routes = [(dialects.OLLAMA_CHAT, root), (dialects.OLLAMA_RAW, root)]
            yield _Candidate(name, version, _names(tags, "name"), routes)
    guesses = [] if re.search(r"/v\d+$", base) else [f"{base}/v1", f"{base}/v3"]
    if path.endswith("/api"):
        guesses += [path, f"{path}/v1"]
    for each in [*guesses[:1], base, *guesses[1:]]:
        routes = [(dialects.CHAT, each), (dialects.COMPLETIONS, each)]
        yield _Candidate(name, version, _models(connection, each), routes)


def _negotiate(connection: Connection, dialect: Dialect, base: str, model: str | None) -> Endpoint:
    """Find the plainest request that works, and then add each helpful field that is taken."""
    named, refusals = {"model": model} if model else {}, []
    for sampling, length in itertools.product(dialect.sampling, dialect.lengths):
        endpoint = Endpoint(dialect, base + dialect.path, length, named | sampling)
        try:
            plain = _ask(connection, endpoint, {})
            break
        except BadReply as refusal:
            if refusal.status not in (400, 422):
                raise
            refusals.append(refusal)
    else:
        raise refusals[0]
    for fields in dialect.logprobs:
        reply = _if_taken(connection, endpoint, fields)
        if reply and any(each.logprobs for each in reply.choices):
            endpoint.fields |= fields
            break
    for fields in dialect.extras:
        endpoint.fields |= fields if _if_taken(connection, endpoint, fields) else {}
    for fields in dialect.cold:
        endpoint.cold_fields |= fields if _if_taken(connection, endpoint, fields) else {}
    for part in PARTS if dialect.is_chat else ():
        parts = dict.fromkeys([*endpoint.parts, part], "Help")
        if reply := _if_taken(connection, endpoint, {}, ["Hello", "Hi", "Hello"], **parts):
            added = (reply.prompt_tokens or 0) - (plain.prompt_tokens or 0)
            endpoint.parts[part], plain = max(added, 0), reply
    return endpoint


def _if_taken(
    connection: Connection,
    endpoint: Endpoint,
    fields: Fields,
    turns: Sequence[str] = ("Hello",),
    **parts: str,
) -> Reply | None:
    try:
        return _ask(connection, endpoint, fields, turns, **parts)
    except BadReply as refusal:
        if refusal.is_passing:
            raise
        return None


def _ask(
    connection: Connection,
    endpoint: Endpoint,
    fields: Fields,
    turns: Sequence[str] = ("Hello",),
    **parts: str,
) -> Reply:
    body = dialects.build_body(endpoint.form(fields), turns, 4, **parts)
    return endpoint.dialect.reply(connection.post(endpoint.path, body, tokens=32, seconds=0).found)


def _models(connection: Connection, base: str) -> list[str]:
    return _names(_field(connection.get(f"{base}/models"), dict).get("data"), "id")


def _names(listed: Any, key: str) -> list[str]:
    names = (_field(_field(each, dict).get(key), str) for each in _field(listed, list))
    return list(filter(None, names))


def _field(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()


def _default_model(connection: Connection, server: _Candidate) -> str | None:
    """The model that answers a request that names none, if the server takes such a request.

    Some servers, such as mlx_lm.server, list every model on their disk, and unload the one that
    they serve when a request names another. So we name one only if we must, or are told to.
    """
    if server.name != OTHER or not server.models:
        return None
    for dialect, base in server.routes:
        endpoint = Endpoint(dialect, base + dialect.path, dialect.lengths[0], {})
        body = dialects.build_body(endpoint.form(), ["Hello"], 1)
        with contextlib.suppress(BadReply):
            found = connection.post(endpoint.path, body, tokens=32, seconds=0).found
            dialect.reply(found)
            return _field(found.get("model"), str) or "its default model"
    return None


def _only_model(connection: Connection, server: _Candidate) -> str | None:
    if len(server.models) > 1:
        raise InvalidInputError(f"choose a model with --model. {_listed(connection, server)}")
    if server.name == OLLAMA and not server.models:
        raise InvalidInputError(f"the Ollama at {connection.origin} has no model; pull one first")
    return server.models[0] if server.models else None


def _listed(connection: Connection, server: _Candidate) -> str:
    more = " and more" * (len(server.models) > 20)
    return f"The server has {connection.safe(', '.join(server.models[:20]))}{more}"
