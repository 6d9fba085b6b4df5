"""Turn a request of OpenAI's, Anthropic's or Ollama's into what a server gives its chat template.

The APIs' blocks and items have different types, so one reader serves them all, and a request may
mix them. What no template sees, such as `cache_control`, is dropped.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

from kvcache.errors import InvalidInputError
from kvcache.replay.chats.parts import Chat, Part, Parts

_THINKING = ("reasoning_content", "reasoning", "thinking")
_OUR_NAMES = {
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "function_call": "tool_calls",
    "tool_name": "name",
}
"""For the fields of a message that a template knows by another name."""
_SYSTEM_FIELDS = ("system", "instructions")


class Dialects:
    """`media` counts the images, sounds and files that it has met."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.media = 0

    def chat(self, body: dict[str, Any], field: str, earlier: tuple[Part, ...] = ()) -> Chat:
        """`field` has the messages. `earlier` are those of the response that it goes on from."""
        found: list[tuple[int | str, Part]] = []
        for name in _SYSTEM_FIELDS:
            if body.get(name):  # servers join these blocks with nothing between
                found += [(name, each) for each in self._message("system", body[name], {}, "")]
        found += [("previous_response_id", each) for each in earlier]
        if isinstance(items := body[field], str):
            found += [(field, each) for each in self._message("user", items, body)]
        else:
            found += self.messages(items, field)
        if not found:
            raise InvalidInputError(f"its {field} is empty")
        sources, messages = zip(*found, strict=True)
        tools = body.get("tools") or body.get("functions") or []
        if not isinstance(tools, list) or not all(isinstance(each, dict) for each in tools):
            raise InvalidInputError("its tools must be a list of objects")
        definitions = tuple(self._parts.tool(_definition(each)) for each in tools)
        return Chat(messages, definitions, _settings(body), None, field, sources)

    def text(self, body: dict[str, Any], field: str, text: str) -> Chat:
        return Chat(self._parts.lines(text), (), _settings(body), None, field, ())

    def messages(self, items: list[Any], field: str) -> list[tuple[int, Part]]:
        """Each message, with the index of the item that it came from."""
        found: list[tuple[int, Part]] = []
        for index, item in enumerate(items):
            try:
                for part in self._item(item):
                    # In Responses, the thinking, words and calls of one turn are separate items.
                    goes_on = field != "messages" and found and found[-1][1].role == "assistant"
                    if goes_on and part.role == "assistant":
                        found[-1] = found[-1][0], self._joined(found[-1][1], part)
                    else:
                        found.append((index, part))
            except InvalidInputError as error:
                raise InvalidInputError(f"{field}[{index}] {error}") from None
        return found

    def _item(self, item: Any) -> list[Part]:
        if not isinstance(item, dict):
            raise InvalidInputError("must be an object")
        role, content, kind = item.get("role"), item.get("content"), str(item.get("type"))
        if isinstance(role, str):
            if len(item) == 2 and isinstance(content, str):  # nearly every message
                return [self._parts.message({"role": role, "content": content})]
            return self._message(role, content, item)
        if kind == "reasoning":
            thinking = self._plain(content or item.get("summary"))
            return self._message("assistant", "", {"thinking": thinking})
        if kind.endswith("_call_output"):
            text = self._plain(item.get("output"))
            data = {"role": "tool", "content": text} | _named(tool_call_id=item.get("call_id"))
            return [self._parts.message(data, ((0, ".output"),))]
        if kind.endswith("_call"):
            return self._message("assistant", "", {"tool_calls": [item]})
        if "type" in item:  # such as a reference to an item that only the server has
            return self._message("user", [item], {})
        raise InvalidInputError("has no role")

    def _message(
        self, role: str, content: Any, fields: dict[str, Any], gap: str = "\n"
    ) -> list[Part]:
        """The message. Anthropic's tool results become messages of their own, before it."""
        results, texts, calls = [], [], _list(fields.get("tool_calls"), "tool_calls")
        calls += _list(fields.get("function_call"), "function_call")
        thinking = next((fields[n] for n in _THINKING if isinstance(fields.get(n), str)), "")
        paths = {ours: f".{name}" for name, ours in _OUR_NAMES.items() if fields.get(name)}
        for at, block in enumerate(_blocks(content)):
            path = f".content[{at}]" if isinstance(content, list) else ".content"
            if block.get("type") == "tool_result":
                result = {"role": "tool", "content": self._plain(block.get("content"))}
                result |= _named(tool_call_id=block.get("tool_use_id"))
                id_path = ("tool_call_id", f"{path}.tool_use_id")
                results.append(self._parts.message(result, ((0, f"{path}.content"),), (id_path,)))
            elif block.get("type") in ("tool_use", "server_tool_use"):
                calls.append(block)
                paths["tool_calls"] = ".content" if "tool_calls" in paths else path
            elif block.get("type") in ("thinking", "redacted_thinking"):
                thinking += str(block.get("thinking") or "")
                paths.setdefault("reasoning_content", path)
            else:
                has_text = isinstance(content, list) and "text" in block
                texts.append((path + ".text" * has_text, self._text(block)))
        images = fields.get("images") if isinstance(fields.get("images"), list) else None
        texts += [(".images", self._text({"image": each})) for each in images or ()]
        if results and not texts:
            return results
        data = {"role": role, "content": gap.join(text for _, text in texts)} | _named(
            reasoning_content=thinking if role == "assistant" else None,
            tool_calls=list(map(_call, calls)),
            tool_call_id=fields.get("tool_call_id"),
            name=fields.get("name") or fields.get("tool_name"),
        )
        blocks = tuple(_offsets(texts, len(gap)))
        return [*results, self._parts.message(data, blocks, tuple(paths.items()))]

    def _plain(self, content: Any) -> str:
        return "\n".join(map(self._text, _blocks(content)))

    def _text(self, block: dict[str, Any]) -> str:
        """A block that is no text stands as a hash of itself, so that another image differs."""
        if isinstance(text := block.get("text", block.get("refusal")), str):
            return text
        self.media += 1
        data = json.dumps(_without_markers(block), sort_keys=True).encode()
        return f"[media {hashlib.sha256(data).hexdigest()[:12]}]"

    def _joined(self, first: Part, second: Part) -> Part:
        old, new = first.data, second.data
        data = {"role": "assistant", "content": first.text + second.text} | _named(
            reasoning_content=old.get("reasoning_content", "") + new.get("reasoning_content", ""),
            tool_calls=old.get("tool_calls", []) + new.get("tool_calls", []),
        )
        return self._parts.message(data)


def _blocks(content: Any) -> list[dict[str, Any]]:
    if content is None:
        return []
    blocks = content if isinstance(content, list) else [content]
    if not all(isinstance(each, str | dict) for each in blocks):
        raise InvalidInputError("has content that is neither text nor a list of blocks")
    return [{"text": each} if isinstance(each, str) else each for each in blocks]


def _list(value: Any, name: str) -> list[dict[str, Any]]:
    values = list(value) if isinstance(value, list) else [value] * isinstance(value, dict)
    if not all(isinstance(each, dict) for each in values):
        raise InvalidInputError(f"has {name} that are not objects")
    return values


def _offsets(texts: list[tuple[str, str]], gap: int) -> Iterator[tuple[int, str]]:
    offset = 0
    for path, text in texts:
        yield offset, path
        offset += len(text) + gap


def _named(**fields: Any) -> dict[str, Any]:
    """The fields that are not empty."""
    return {name: value for name, value in fields.items() if value}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments", function.get("input", function.get("action"))) or {}
    if isinstance(arguments, str):  # servers parse them, since templates expect an object
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {"name": str(function.get("name", call.get("type"))), "arguments": arguments}
    label = _named(id=call.get("call_id") or call.get("id"))
    return label | {"type": "function", "function": function}


def _definition(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool in the form of OpenAI's chat. The keys keep their order, which a template shows."""
    tool = _without_markers(tool)
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _without_markers(tool["function"])}
    function = {"parameters" if k == "input_schema" else k: v for k, v in tool.items()}
    function.setdefault("name", function.pop("type", None))  # a built-in tool has only a type
    return {"type": "function", "function": function}


def _without_markers(block: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in block.items() if name != "cache_control"}


def _settings(body: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    if isinstance(extra := body.get("extra_body"), dict):  # as a client's own log has it
        body = body | extra
    names = "model", "cache_salt", "reasoning_effort", "add_generation_prompt", "think"
    found = {name: body.get(name) for name in names}
    if isinstance(reasoning := body.get("reasoning"), dict):
        found["reasoning.effort"] = reasoning.get("effort")
    if isinstance(options := body.get("chat_template_kwargs"), dict):
        found |= {f"chat_template_kwargs.{name}": value for name, value in options.items()}
    return tuple(sorted((k, json.dumps(v)) for k, v in found.items() if v is not None))


def template_options(chat: Chat) -> dict[str, Any]:
    """The variables that a server sets for this request's template."""
    options = {}
    for name, saved in chat.settings:
        value = json.loads(saved)
        if name == "think":  # Ollama's: a switch, or a level
            options["enable_thinking" if isinstance(value, bool) else "reasoning_effort"] = value
        elif name not in ("model", "cache_salt"):
            options[name.removeprefix("chat_template_kwargs.").replace(".", "_")] = value
    return options
