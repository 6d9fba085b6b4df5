"""Turn requests into the prompts that a server would compute, and those into a trace."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sortedcontainers import SortedList

from kvcache.errors import InvalidInputError
from kvcache.models.chat_template import ChatTemplate
from kvcache.replay.chats import pieces
from kvcache.replay.chats.dialects import template_options
from kvcache.replay.chats.parts import Chat, Part, common_length
from kvcache.replay.chats.pieces import Piece
from kvcache.replay.chats.vocabulary import Vocabulary
from kvcache.replay.trace import Request, Trace

MARK = "\ue001"
"""Put into a message, to find where a template shows it. It is a private-use character."""

_BEYOND_ANY_VOCABULARY = 1 << 30
_EMPTY_THINKING = re.compile(r"\A<think>\s*</think>\s*")
_NEXT_QUESTION = Part("user", "?", {"role": "user", "content": "?"})


class Prompt(NamedTuple):
    scope: object
    pieces: tuple[Piece, ...]
    cached: tuple[Piece, ...]
    """What the server has afterwards: those, and the reply if the log has it."""
    reply: str = ""


class Characters:
    """With no model, a prompt is the request's own text: the system prompt, tools and messages."""

    def __init__(self) -> None:
        self._piece = functools.cache(lambda part: pieces.of_characters(part.as_text()))

    def prompt(self, chat: Chat) -> Prompt:
        parts = *chat.messages[: chat.head], *chat.tools, *chat.messages[chat.head :]
        sent = cached = tuple(map(self._piece, parts))
        if chat.reply and chat.is_text:
            lines = re.split(r"(?<=.)(?=\n)", sent[-1].text + chat.reply.text, flags=re.DOTALL)
            cached = *sent[:-1], *map(pieces.of_characters, lines)
        elif chat.reply:
            cached = *sent, self._piece(chat.reply)
        return Prompt(chat.scope, sent, cached)


class Tokens:
    """A model's prompts. `template` is used instead of the model's own."""

    def __init__(self, vocabulary: Vocabulary, template: str | None = None) -> None:
        self._vocabulary = vocabulary
        sources = vocabulary.templates if template is None else {"default": template}
        self._templates = {name: ChatTemplate(each) for name, each in sources.items()}
        self._tokeniser = pieces.Tokeniser(vocabulary, "".join(sources.values()))
        self._need_blocks = {name for name, each in self._templates.items() if _needs_blocks(each)}
        self._start = Piece(np.array(vocabulary.start, pieces.ID).tobytes(), "")
        self.shows_tools = any("tools" in each for each in sources.values())
        # Templates differ in their names for these two.
        text = sources.get("default", "")
        self._has_developer = "developer" in text
        names = ("reasoning_content", "thinking", "reasoning")
        self._thinking = next((n for n in names if re.search(rf"[.'\"]{n}\b", text)), names[0])

    def prompt(self, chat: Chat) -> Prompt:
        if chat.is_text:
            text = "".join([each.text for each in chat.messages])
            return self.from_text(chat, text, chat.reply.text if chat.reply else "")
        text = self.render(chat, chat.messages)
        return self.from_text(chat, text, self._generated(chat, text))

    def from_text(self, chat: Chat, text: str, reply: str) -> Prompt:
        tokenise = self._tokeniser.plain if chat.is_text else self._tokeniser.chat
        sent = cached = tokenise(text)
        if reply:
            ending = tokenise(sent[-1].text + reply)
            if not b"".join(each.ids for each in ending).startswith(sent[-1].ids):
                ending = sent[-1], *tokenise(reply)  # a reply cannot change the prompt's last token
            cached = *sent[:-1], *ending
        lacks_start = self._vocabulary.starts_chats and not sent[0].ids.startswith(self._start.ids)
        if self._start.ids and (chat.is_text or lacks_start):
            sent, cached = (self._start, *sent), (self._start, *cached)
        return Prompt(chat.scope, sent, cached, reply)

    def render(self, chat: Chat, messages: Sequence[Part], **options: Any) -> str:
        """These messages, with the request's tools and settings."""
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidInputError(
                "it is a chat, and the model has no template; see --chat-template"
            )
        variables = self._vocabulary.special_tokens | template_options(chat) | options
        tools = [each.data for each in chat.tools] or None
        template, listed = self._templates[name], list(map(self._message, messages))
        if name in self._need_blocks:
            listed = list(map(_with_blocks, listed))
        try:
            return template.render(listed, tools, variables)
        except InvalidInputError:  # a few templates, such as DeepSeek-V3's, want arguments as text
            with contextlib.suppress(InvalidInputError):
                return template.render(list(map(_with_arguments_as_text, listed)), tools, variables)
            raise

    def _message(self, part: Part) -> dict[str, Any]:
        data = part.data
        if part.role == "developer" and not self._has_developer:
            return data | {"role": "system"}
        if "reasoning_content" in data and self._thinking not in data:
            # gpt-oss's template refuses a call that has both thinking and words.
            is_call = self._thinking == "thinking" and "tool_calls" in data and part.text
            return data if is_call else data | {self._thinking: data["reasoning_content"]}
        return data

    def _generated(self, chat: Chat, prompt: str) -> str:
        """The reply as the model wrote it, without the token that ended it."""
        if not (reply := chat.reply):
            return ""
        try:
            whole = self.render(chat, chat.answered, add_generation_prompt=False)
        except InvalidInputError:
            return ""
        start = common_length(prompt, whole)
        if start < len(prompt):  # the template opens a new answer otherwise than it repeats one
            words = (reply.data.get("reasoning_content", "").strip(), reply.text.strip())
            places = (whole.find(each, start) for each in words if each)
            start = next((each for each in places if each >= 0), len(whole))
        text = whole[start:]
        if "tool_calls" not in reply.data and reply.answer and reply.answer in text:
            text = text[: text.rindex(reply.answer) + len(reply.answer)]
        elif ends := [found.start() for found in self._tokeniser.special.finditer(text)]:
            text = text[: ends[-1]]
        if reply.has_thinking or not _EMPTY_THINKING.match(text):
            return text
        # Qwen3's template gives only the last answer empty thinking. The log says nothing of that.
        with contextlib.suppress(InvalidInputError):
            if self.render(chat, [*chat.answered, _NEXT_QUESTION]).startswith(prompt + text):
                return text
        return _EMPTY_THINKING.sub("", text)


def _needs_blocks(template: ChatTemplate) -> bool:
    """Some vision models' templates show content only as a list, and skip a string silently."""
    question = {"role": "user", "content": MARK}

    def shows(message: dict[str, Any]) -> bool:
        with contextlib.suppress(InvalidInputError):
            return MARK in template.render([message], None, {"bos_token": "", "eos_token": ""})
        return False

    return not shows(question) and shows(_with_blocks(question))


def _with_blocks(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [e | {"function": as_text(e["function"])} for e in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def trace_of(prompts: Sequence[Prompt]) -> Trace:
    """In sorted order, the prompt that shares most with another is one of its two neighbours."""
    earlier: dict[object, SortedList[tuple[Piece, ...]]] = collections.defaultdict(SortedList)
    seen = []
    for prompt in prompts:
        known, own = earlier[prompt.scope], prompt.cached
        at = known.bisect_left(own)
        neighbours = known[max(at - 1, 0) : at + 1]
        seen.append(max((pieces.common_ids(own, each) for each in neighbours), default=0))
        known.add(own)
    return Trace(_Requests(prompts), 1, seen=seen)


class _Requests(Sequence[Request]):
    """Joins a prompt's ids when they are asked for."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompts = prompts
        self._lengths = [pieces.length(each.pieces) for each in prompts]
        self._first_ids: dict[object, int] = {}

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, number: int) -> Request:  # type: ignore[override]
        prompt = self._prompts[number]
        ids = np.frombuffer(bytearray().join([each.ids for each in prompt.cached]), pieces.ID)
        if len(ids) and prompt.scope != self._prompts[0].scope:
            # A first id of its own keeps another model's or salt's prefixes apart.
            fresh = _BEYOND_ANY_VOCABULARY + len(self._first_ids)
            ids[0] = self._first_ids.setdefault((prompt.scope, ids.item(0)), fresh)
        return Request(ids, self._lengths[number])
