"""The requests as they would have been sent, had the client not made some groups of edits.

Each request is rebuilt from its parent's mended form, with the edits that are left. So mending one
group leaves the others in place, and a replay of the result gives the true hit rate.
"""

import collections
import dataclasses
from collections.abc import Sequence, Set
from typing import TypeAlias

from kvcache.replay.chats import values
from kvcache.replay.chats.edits import Alignment, Edit, Group, Kind
from kvcache.replay.chats.lineage import Link
from kvcache.replay.chats.parts import SYSTEM_ROLES, Chat, Part, Parts

MOST_RESTORED = 64
"""A history cannot grow for ever. Once the dropped messages that were put back outnumber both this
and the request's own, they are dropped together."""

_Entry: TypeAlias = tuple[int | None, Part]
"""A part of a mended request, with its index in the request as it was sent, if it was there."""


def changed_settings(parent: Chat, chat: Chat) -> list[str]:
    return sorted({name for name, _ in set(parent.settings) ^ set(chat.settings)})


def mended(
    chats: Sequence[Chat], links: Sequence[Link], groups: Set[Group], parts: Parts
) -> list[Chat]:
    mender, result = _Mender(groups, parts), list(chats)
    # Only for the requests that mending changes.
    messages: dict[int, list[_Entry]] = {}
    tools: dict[int, list[_Entry]] = {}
    for index, (chat, link) in enumerate(zip(chats, links, strict=True)):
        changes: dict[str, object] = {}
        for name, alignment, known in (
            ("messages", link.messages, messages),
            ("tools", link.tools, tools),
        ):
            if not alignment or not (alignment.parent in known or mender.mends(alignment.edits)):
                continue
            parent, own = chats[alignment.parent], getattr(chat, name)
            inherited = known.get(alignment.parent) or list(enumerate(getattr(parent, name)))
            if name == "messages" and parent.reply:
                inherited = [*inherited, (len(parent.messages), parent.reply)]
            entries = mender.rebuild(inherited, own, alignment, link.continues)
            if (rebuilt := tuple(part for _, part in entries)) != own:
                known[index], changes[name] = entries, rebuilt
        if link.messages:
            at = link.messages.parent
            settings = _settings(chats[at], result[at], chat, groups if link.continues else set())
            changes |= {"settings": settings} if settings != chat.settings else {}
        if changes:
            result[index] = dataclasses.replace(chat, **changes)  # type: ignore[arg-type]
    return result


def _settings(
    parent: Chat, mended_parent: Chat, chat: Chat, groups: Set[Group]
) -> tuple[tuple[str, str], ...]:
    own = {n for n in changed_settings(parent, chat) if Group(Kind.SETTING, n) not in groups}
    inherited = [each for each in mended_parent.settings if each[0] not in own]
    return tuple(sorted(inherited + [each for each in chat.settings if each[0] in own]))


class _Mender:
    def __init__(self, groups: Set[Group], parts: Parts) -> None:
        self._groups, self._parts = groups, parts

    def mends(self, edits: Sequence[Edit]) -> bool:
        return any(each.group in self._groups for each in edits)

    def rebuild(
        self, inherited: list[_Entry], own: Sequence[Part], alignment: Alignment, continues: bool
    ) -> list[_Entry]:
        entries = self._carried_over(inherited, own, alignment)
        while not continues and entries and entries[-1][0] is None:
            entries.pop()  # they were dropped after the point where this request branches
        if sum(at is None for at, _ in entries) > max(MOST_RESTORED, len(own)):
            entries = [each for each in entries if each[0] is not None]
        left = [each for each in alignment.edits if each.group not in self._groups]
        if any(each.group.kind in (Kind.MOVED, Kind.TOOL_ORDER) for each in left):
            in_order = iter(
                sorted((e for e in entries if e[0] is not None), key=lambda e: e[0] or 0)
            )
            entries = [each if each[0] is None else next(in_order) for each in entries]
        at_the_end: list[_Entry] = []
        for edit in alignment.edits:
            if edit.old is not None or (new := edit.new) is None:
                continue
            if edit.group not in self._groups:
                later = (place for place, (at, _) in enumerate(entries) if (at or 0) > new)
                entries.insert(next(later, len(entries)), (new, own[new]))
            elif edit.group.kind is Kind.INSERTED:
                at_the_end.append((new, self._as_a_later_message(own[new])))
        return [*entries, *enumerate(own[alignment.stop :], alignment.stop), *at_the_end]

    def _carried_over(
        self, inherited: list[_Entry], own: Sequence[Part], alignment: Alignment
    ) -> list[_Entry]:
        edits_of = collections.defaultdict(list)
        for edit in alignment.edits:
            if edit.group.kind not in (Kind.MOVED, Kind.TOOL_ORDER):
                edits_of[edit.old].append(edit)
        entries: list[_Entry] = []
        for old, part in inherited:
            if old is None:
                entries.append((None, part))
            elif old >= len(alignment.pairs):
                continue
            elif (new := alignment.pairs[old]) is not None:
                edits = edits_of.get(old)
                entries.append((new, self._edited(part, own[new], edits) if edits else part))
            elif self.mends(edits_of[old]):
                entries.append((None, part))
        return entries

    def _edited(self, inherited: Part, own: Part, edits: list[Edit]) -> Part:
        """One part, whose text and values may have been edited apart."""
        is_rewritten = any(not e.labels and e.group not in self._groups for e in edits)
        part = own if is_rewritten else inherited
        chosen: dict[values.Label, str] = {}
        for edit in edits:
            if edit.labels:
                source = values.parse((inherited if self.mends([edit]) else own).text).values
                chosen |= {each: source[each].text for each in edit.labels if each in source}
        text = values.filled(part.text, chosen) if chosen else part.text
        return part if text == part.text else self._parts.with_text(part, text)

    def _as_a_later_message(self, part: Part) -> Part:
        """Many templates refuse a system message that is not the first."""
        is_system = part.role in SYSTEM_ROLES
        return self._parts.message(part.data | {"role": "user"}) if is_system else part
