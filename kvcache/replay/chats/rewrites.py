"""Find where a chat template rewrites history, and what one that only appends would give.

The template is to blame when a request only adds messages to its parent's, and its prompt still
does not begin with the parent's. A template is a program, so the way to learn where a message
stands in its output is to put a mark in that message.
"""

import dataclasses
import re
from collections.abc import Sequence

from kvcache.replay.chats.parts import Chat, Part, common_length
from kvcache.replay.chats.pieces import Piece, text_of
from kvcache.replay.chats.prompts import MARK, Prompt, Tokens


def only_appends(parent: Chat, chat: Chat) -> bool:
    """Whether the client left everything of `parent` as it was, and added a turn."""
    count = len(parent.messages)
    return (
        not chat.is_text
        and (parent.tools, parent.settings) == (chat.tools, chat.settings)
        and parent.messages == chat.messages[:count]
        and len(chat.messages) > count
        and chat.messages[count].role == "assistant" != parent.messages[-1].role
    )


def expected(parent: Chat, prompt: Prompt, chat: Chat) -> tuple[Piece, ...]:
    """What `chat`'s prompt should begin with: the parent's, and its reply if that was sent back."""
    return prompt.cached if _has_reply(parent, chat) else prompt.pieces


def begins_with(pieces: tuple[Piece, ...], start: tuple[Piece, ...]) -> bool:
    same = common_length(pieces, start)
    return text_of(pieces[same:]).startswith(text_of(start[same:]).rstrip())


def added_text(
    tokens: Tokens, parent: Chat, before: Prompt, chat: Chat, after: Prompt
) -> str | None:
    """What the new turn adds to the parent's prompt. None if the template hides the mark."""
    start = expected(parent, before, chat)
    if begins_with(after.pieces, start):
        return text_of(after.pieces)[len(text_of(start)) :]
    added = _after_the_parent(tokens, parent, before, chat)
    # Mistral's templates move the system prompt and the tools to the last question. One that only
    # appends would leave them where they first stood, and not say them again.
    preamble = (*chat.messages[: chat.head], *chat.tools)
    if added and any(each.text and each.text in added for each in preamble):
        return _after_the_parent(tokens, _turns_only(parent), before, _turns_only(chat)) or added
    return added


def _turns_only(chat: Chat) -> Chat:
    return dataclasses.replace(chat, messages=chat.messages[chat.head :] or chat.messages, tools=())


def _after_the_parent(tokens: Tokens, parent: Chat, before: Prompt, chat: Chat) -> str | None:
    """The text of `chat`'s prompt that follows the parent's messages, and its logged reply."""
    count = len(parent.messages)
    if before.reply and _has_reply(parent, chat) and len(chat.messages) > count + 1:
        marked = _marked(chat.messages, count + 1, MARK, "")
        earlier, mark, rest = tokens.render(chat, marked).partition(MARK)
        _, found, between = earlier.rpartition(before.reply.rstrip()[-8:] or MARK)
        return between * bool(found) + rest if mark else None
    old, new = (
        tokens.render(each, _marked(each.messages, count - 1, "", MARK)).partition(MARK)[2]
        for each in (parent, chat)
    )
    # Both go on with the end of that message and the start of an answer, in whole tags or lines.
    shared = re.sub(r"<[^>\n]*\Z", "", new[: common_length(old, new)])
    return new[len(shared) :] if new else None


def rewritten_message(tokens: Tokens, parent: Chat, before: Prompt, chat: Chat) -> int:
    """The index of the first message that the template renders differently."""

    def numbered(each: Chat) -> str:
        count = len(parent.messages)
        marked = [_with(m, "", f"{MARK}{at}{MARK}") for at, m in enumerate(each.messages[:count])]
        return tokens.render(each, [*marked, *each.messages[count:]])

    old, new = numbered(parent) + before.reply, numbered(chat)
    passed = re.findall(f"{MARK}([0-9]+){MARK}", new[: common_length(old, new)])
    return int(passed[-1]) + 1 if passed else 0


def _has_reply(parent: Chat, chat: Chat) -> bool:
    return parent.reply is chat.messages[len(parent.messages)]


def _marked(messages: Sequence[Part], index: int, before: str, after: str) -> list[Part]:
    return [*messages[:index], _with(messages[index], before, after), *messages[index + 1 :]]


def _with(part: Part, before: str, after: str) -> Part:
    text = before + part.text + after
    return dataclasses.replace(part, text=text, data=part.data | {"content": text})
