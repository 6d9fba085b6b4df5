"""A request, whatever its API, as a list of parts.

Equal parts are one object. So a long chat's history is held once however often it was sent, and
comparing two requests compares pointers.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

SYSTEM_ROLES = ("system", "developer")
DEFINITION, LINE = "tool definition", "line of text"
"""The roles of the parts that are not messages."""

Blocks: TypeAlias = tuple[tuple[int, str], ...]
"""For each block of a part's text: its offset, and its path within the message as it was sent."""

Paths: TypeAlias = tuple[tuple[str, str], ...]
"""For each other field of a part's data: its name, and its path within the message as sent."""

_ONE_BLOCK: Blocks = ((0, ".content"),)


@dataclass(frozen=True, eq=False)
class Part:
    """A message, a tool's definition, or a line of a plain prompt with the line end before it."""

    role: str
    text: str
    """A message's content, or a tool's description."""
    data: dict[str, Any]
    """All of it, as a chat template takes it."""
    blocks: Blocks = _ONE_BLOCK
    paths: Paths = ()

    @property
    def answer(self) -> str:
        """The text without the thinking."""
        text = self.text.rpartition("</think>")[2] if self.role == "assistant" else self.text
        return text.strip()

    @property
    def has_thinking(self) -> bool:
        in_text = self.role == "assistant" and "</think>" in self.text
        return in_text or "reasoning_content" in self.data

    @property
    def name(self) -> str:
        """A tool's."""
        function = self.data.get("function", self.data)
        return str(function.get("name") or self.data.get("type"))

    @functools.cached_property
    def identity(self) -> int:
        """A number that stays when a client trims a message, or takes out its thinking."""
        calls = json.dumps(self.data.get("tool_calls"), sort_keys=True)
        return hash((self.role, self.answer, calls))

    def as_text(self) -> str:
        if self.role == LINE:
            return self.text
        if self.role == DEFINITION:
            return json.dumps(self.data, ensure_ascii=False) + "\n"
        rest = {k: v for k, v in self.data.items() if k not in ("role", "content")}
        thinking = rest.pop("reasoning_content", "")
        fields = json.dumps(rest, ensure_ascii=False) if rest else ""
        return f"{self.role}: {thinking}{self.text}{fields}\n"


class Parts:
    """Makes parts, and owns the one copy of each."""

    def __init__(self) -> None:
        self._known: dict[object, Part] = {}
        self._lines: dict[str, Part] = {}

    def message(self, data: dict[str, Any], blocks: Blocks = (), paths: Paths = ()) -> Part:
        role, text = data["role"], data["content"]
        rest = len(data) > 2 and repr([item for item in data.items() if item[0] != "content"])
        if (part := self._known.get(key := (role, text, rest))) is None:
            part = self._known[key] = Part(role, text, data, blocks or _ONE_BLOCK, paths)
        return part

    def tool(self, data: dict[str, Any]) -> Part:
        if (part := self._known.get(key := repr(data))) is None:
            description = data.get("function", {}).get("description")
            text = description if isinstance(description, str) else ""
            part = self._known[key] = Part(DEFINITION, text, data)
        return part

    def lines(self, text: str) -> tuple[Part, ...]:
        first, *rest = text.split("\n")
        known, lines = self._lines, [first, *["\n" + each for each in rest]]
        return tuple([known.get(each) or self._line(each) for each in lines])

    def with_text(self, part: Part, text: str) -> Part:
        if part.role == LINE:
            return self._line(text)
        if part.role == DEFINITION:
            function = part.data["function"] | {"description": text}
            return self.tool(part.data | {"function": function})
        return self.message(part.data | {"content": text}, part.blocks, part.paths)

    def _line(self, text: str) -> Part:
        return self._lines.setdefault(text, Part(LINE, text, {"role": LINE, "content": text}))


@dataclass(frozen=True, eq=False, slots=True)
class Chat:
    """One request."""

    messages: tuple[Part, ...]
    tools: tuple[Part, ...]
    settings: tuple[tuple[str, str], ...]
    """By name, as JSON: the model, the salt, and what the chat template is told."""
    reply: Part | None
    field: str
    """The request's name for its messages, or for its plain prompt."""
    sources: Sequence[int | str]
    """For each message, its index in that field, or the name of another field that it came from."""
    number: int = 0
    """Among the file's requests, from 1."""
    line: int = 0

    @property
    def is_text(self) -> bool:
        return self.messages[0].role == LINE

    @property
    def head(self) -> int:
        """How many system messages it starts with."""
        others = (at for at, each in enumerate(self.messages) if each.role not in SYSTEM_ROLES)
        return next(others, len(self.messages))

    @property
    def answered(self) -> tuple[Part, ...]:
        """The messages, and the reply if the log has it."""
        return (*self.messages, self.reply) if self.reply else self.messages

    @property
    def scope(self) -> tuple[tuple[str, str], ...]:
        """Requests share no prefix unless these settings agree."""
        return tuple(each for each in self.settings if each[0] in ("model", "cache_salt"))

    def path(self, index: int, offset: int | None = None) -> str:
        """Where the request has a message, or with an `offset` that place in its text."""
        if self.is_text:
            return self.field
        source = self.sources[index]
        blocks = () if offset is None else self.messages[index].blocks
        inner = next((path for start, path in reversed(blocks) if start <= (offset or 0)), "")
        if isinstance(source, str):
            return source + inner.removeprefix(".content")
        return f"{self.field}[{source}]{inner}"


def common_at_ends(first: str, second: str) -> int:
    """How many characters two texts share at their start and at their end."""
    both = common_length(first, second) + common_length(first[::-1], second[::-1])
    return min(both, len(first), len(second))


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix, found by halving so that slices are compared in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
