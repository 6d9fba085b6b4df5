"""Show one edit: where the request has it, and a short excerpt of the text before and after."""

import json
from typing import NamedTuple

from kvcache.replay.chats import values
from kvcache.replay.chats.edits import Edit, Kind
from kvcache.replay.chats.parts import Chat, Part, common_length

_BEFORE, _AFTER = 24, 40  # characters around the first difference


class Example(NamedTuple):
    where: str
    before: str
    after: str


def of_texts(where: str, before: str, after: str) -> Example:
    at = common_length(before, after)
    return Example(where, _excerpt(before, at), _excerpt(after, at))


def of_setting(name: str, parent: Chat, chat: Chat) -> Example:
    if name == "cache_salt":  # it is a secret
        return Example(name, "(one salt)", "(another)")
    return of_texts(name, *(dict(each.settings).get(name, "") for each in (parent, chat)))


def of_tools(edit: Edit, parent: Chat, chat: Chat) -> Example:
    if edit.old is None or edit.new is None or edit.group.kind is Kind.TOOL_ORDER:
        old, new = ([tool.name for tool in each.tools] for each in (parent, chat))
        if edit.old is None or edit.new is None:  # start at the tool, whatever else differs
            at = edit.old or edit.new or 0
            old, new = old[max(at - 1, 0) :], new[max(at - 1, 0) :]
        return of_texts("tools", ", ".join(old), ", ".join(new))
    before, after, where = parent.tools[edit.old], chat.tools[edit.new], f"tools[{edit.new}]"
    if edit.labels:
        return Example(where, *_around_value(edit, before, after)[1:])
    return of_texts(where, before.as_text(), after.as_text())


def of_messages(edit: Edit, parent: Chat, chat: Chat) -> Example:
    if edit.old is None:
        assert edit.new is not None
        return of_texts(chat.path(edit.new), "", _shown(chat.messages[edit.new]))
    before = parent.answered[edit.old]
    if edit.new is None:
        return of_texts(parent.path(edit.old), _shown(before), "")
    after, where = chat.messages[edit.new], chat.path(edit.new)
    if edit.group.kind is Kind.MOVED:
        return of_texts(where, _shown(before), _shown(after))
    if edit.labels:
        offset, *excerpts = _around_value(edit, before, after)
        return Example(chat.path(edit.new, offset), *excerpts)
    for name in ("reasoning_content", "content", "tool_calls", "tool_call_id", "name", "role"):
        old, new = (_field(each, name) for each in (before, after))
        if old != new:
            break
    if name != "content":
        inner = dict((after if new else before).paths).get(name, f".{name}")
        return of_texts(where + inner if chat.field == "messages" else where, old, new)
    at = [common_length(old, new)] * 2
    if edit.group.kind is Kind.SYSTEM:  # look past the values, which are another group's
        gap = common_length(values.parse(old).skeleton, values.parse(new).skeleton)
        at = [values.offset_of(text, gap) for text in (old, new)]
    return Example(chat.path(edit.new, at[1]), _excerpt(old, at[0]), _excerpt(new, at[1]))


def _around_value(edit: Edit, before: Part, after: Part) -> tuple[int, str, str]:
    """The offset of the first value that differs, and the two excerpts."""
    old, new = values.parse(before.text).values, values.parse(after.text).values
    label = next(each for each in edit.labels if old[each].text != new[each].text)
    same = common_length(old[label].text, new[label].text)
    at = new[label].start + same
    return (
        new[label].start,
        _excerpt(before.text, old[label].start + same),
        _excerpt(after.text, at),
    )


def _shown(part: Part) -> str:
    return part.text.strip() or part.as_text().strip() or part.text  # a blank line as it is


def _field(part: Part, name: str) -> str:
    value = part.data.get(name, "")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _excerpt(text: str, at: int) -> str:
    start, stop = max(at - _BEFORE, 0), at + _AFTER
    return "..." * (start > 0) + text[start:stop] + "..." * (stop < len(text))
