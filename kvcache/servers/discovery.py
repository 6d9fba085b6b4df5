"""Work out which server is at a URL, which model to ask for, and which fields it takes."""

import contextlib
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvcache.errors import InvalidInputError
from kvcache.servers import dialects
from kvcache.servers.connection import BadReply, Connection

LLAMA_SERVER, OLLAMA, OTHER = "llama-server", "Ollama", "OpenAI-compatible"
_ENDPOINT = re.compile(r"/(chat/completions|completions?|models|api(/\w+)?)$")


@dataclass
class Server:
    name: str
    version: str
    dialect: dialects.Dialect
    base: str
    models: list[str]
    fields: dict[str, Any] = field(default_factory=dict)
    """What every request has."""
    cold_fields: dict[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return self.base + self.dialect.path


def discover(connection: Connection, model: str | None) -> Server:
    failures = []
    for server in _candidates(connection):
        server.fields = copy.deepcopy(server.dialect.plain)
        if chosen := model or _only_model(connection, server):
            server.fields["model"] = chosen
        try:
            _ask(connection, server, {})
        except BadReply as failure:
            failures.append(
                (failure.status in (404, 405) and "model" not in str(failure), str(failure))
            )
            if model and server.models and model not in server.models:
                failures[-1] = failures[-1][0], f"{failure}. {_listed(connection, server)}"
            continue
        for extra in server.dialect.extras:
            server.fields |= _if_taken(connection, server, extra)
        for name, value in server.dialect.cold.items():
            server.cold_fields |= _if_taken(connection, server, {name: value})
        return server
    _, cause = min(failures, key=lambda failure: failure[0])
    raise InvalidInputError(f"{connection.origin} gives no completion: {cause}")


def _candidates(connection: Connection) -> Iterator[Server]:
    """A server's own API comes first, since it tells the most."""
    path = connection.path.rstrip("/")
    base = _ENDPOINT.sub("", path)
    root = base.removesuffix("/v1")
    props, name, version = _field(connection.get(f"{root}/props"), dict), OTHER, ""
    if "default_generation_settings" in props or props.get("role") == "router":
        name, version = LLAMA_SERVER, _field(props.get("build_info"), str)
        yield Server(name, version, dialects.LlamaServer(), root, _models(connection, f"{root}/v1"))
    elif found := _field(connection.get(f"{root}/api/version"), dict).get("version"):
        tags = _field(connection.get(f"{root}/api/tags"), dict).get("models")
        if isinstance(tags, list):
            name, version = OLLAMA, _field(found, str)
            yield Server(name, version, dialects.Ollama(), root, _names(tags, "name"))
    kinds = [dialects.Completions(), dialects.Chat()][:: -1 if "/chat/" in path else 1]
    guesses = [] if re.search(r"/v\d+$", base) else [f"{base}/v1", f"{base}/v3"]
    if path.endswith("/api"):
        guesses += [path, f"{path}/v1"]
    for each in [*guesses[:1], base, *guesses[1:]]:
        models = _models(connection, each)
        yield from (Server(name, version, dialect, each, models) for dialect in kinds)


def _models(connection: Connection, base: str) -> list[str]:
    return _names(_field(connection.get(f"{base}/models"), dict).get("data"), "id")


def _names(listed: Any, key: str) -> list[str]:
    names = (_field(_field(each, dict).get(key), str) for each in _field(listed, list))
    return list(filter(None, names))


def _field(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()


def _only_model(connection: Connection, server: Server) -> str | None:
    if len(server.models) > 1:
        raise InvalidInputError(f"choose a model with --model. {_listed(connection, server)}")
    if server.name == OLLAMA and not server.models:
        raise InvalidInputError(f"the Ollama at {connection.origin} has no model; pull one first")
    return server.models[0] if server.models else None


def _listed(connection: Connection, server: Server) -> str:
    more = " and more" * (len(server.models) > 20)
    return f"The server has {connection.safe(', '.join(server.models[:20]))}{more}"


def _if_taken(connection: Connection, server: Server, fields: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(BadReply):
        _ask(connection, server, fields)
        return fields
    return {}


def _ask(connection: Connection, server: Server, fields: dict[str, Any]) -> None:
    body = server.dialect.body(server.fields | fields, ["Hello"], 1)
    server.dialect.reply(connection.post(server.path, body, tokens=8, seconds=0))
