"""Link each request to an earlier one, with the edits that lead from that to it.

A request *continues* one whose messages it repeats to the end, and goes on. Any difference between
the two is an edit. Every other request *branches*: it is a new conversation, a regenerated answer
or an edited question. A branch may differ as it likes, so its only edits are the order of the same
tools, and volatile values in the same text.
"""

import collections
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from kvcache.replay.chats import edits, values
from kvcache.replay.chats.conversations import Conversations
from kvcache.replay.chats.edits import Alignment, Edit, Group, Kind
from kvcache.replay.chats.parts import SYSTEM_ROLES, Chat, Part, common_length

_OPENING_LINES = 200
# A value between new conversations matters only if this many characters after it are the same.
_AFTER_IN_SYSTEM, _AFTER_ELSEWHERE = 32, 200


class Link(NamedTuple):
    messages: Alignment | None
    tools: Alignment | None
    continues: bool


class Lineage:
    """`links` has one for each request. The other lists name those that need a note."""

    def __init__(self, chats: Sequence[Chat]) -> None:
        self._chats = chats
        self.without_parent: list[int] = []
        """They have earlier turns, which no earlier request has."""
        self.unexplained_values: list[int] = []
        """A value sets their system prompt apart, and may belong to the user or to the request."""
        self.part_early: list[int] = []
        """Their system prompt is mostly another conversation's, but not at its start."""
        self._first_ending_in: dict[object, str] = {}
        conversations = Conversations(chats)
        found = [conversations.add(index) for index in range(len(chats))]
        # A value that changes between turns is volatile, whatever it looks like.
        self._varying = {
            (chats[index].messages[edit.new or 0].role, label)
            for index, (alignment, _) in enumerate(found)
            for edit in (alignment.edits if alignment else ())
            for label in edit.labels
            if edit.differs
        }
        self._skeletons: dict[object, SortedList[str]] = collections.defaultdict(SortedList)
        self._first_with: dict[object, int] = {}
        self.links = [self._link(index, *each) for index, each in enumerate(found)]

    def _link(self, index: int, continued: Alignment | None, nearest: int | None) -> Link:
        chats, chat = self._chats, self._chats[index]
        if continued:
            tools = edits.of_tools(continued.parent, chats[continued.parent], chat)
            return Link(continued, tools, True)
        if _has_unknown_answer(chat, None if nearest is None else chats[nearest]):
            self.without_parent.append(index)
        if nearest is not None and chats[nearest].scope == chat.scope:
            branch = self._branch(nearest, index)
            if any(each.role == "assistant" for each in chat.messages[: branch.stop]):
                return Link(branch, self._same_tools(index, nearest), False)
        similar = self._with_like_opening(index)
        opening = None if similar is None else self._branch(similar, index)
        has_edits = opening and any(edit.differs for edit in opening.edits)
        if self._parts_early(chat) and not has_edits and index not in self.unexplained_values[-1:]:
            self.part_early.append(index)
        return Link(opening, self._same_tools(index, None), False)

    def _parts_early(self, chat: Chat) -> bool:
        """Volatile values do not count here, since they make a break."""
        own = "\n".join(values.steady(each.text) for each in chat.messages[: chat.head])
        other = self._first_ending_in.setdefault((chat.scope, own[-_AFTER_ELSEWHERE:]), own)
        return common_length(own[::-1], other[::-1]) > common_length(own, other)

    def _with_like_opening(self, index: int) -> int | None:
        """The earlier branch whose opening agrees furthest with this one's, but for values."""
        chat = self._chats[index]
        skeleton, known = _skeleton(_opening(chat)), self._skeletons[chat.scope]
        at = known.bisect_left(skeleton)
        neighbours = known[max(at - 1, 0) : at + 1]
        if self._first_with.setdefault((chat.scope, skeleton), index) == index:
            known.add(skeleton)
        best = max(neighbours, key=lambda each: common_length(each, skeleton), default=None)
        return None if best is None else self._first_with[chat.scope, best]

    def _same_tools(self, index: int, nearest: int | None) -> Alignment | None:
        chats, chat = self._chats, self._chats[index]
        if nearest is None or chats[nearest].tools != chat.tools:
            key = chat.scope, frozenset(map(_whatever_the_order, chat.tools))
            nearest = self._first_with.setdefault(key, index)
        return None if nearest == index else edits.of_tools(nearest, chats[nearest], chat)

    def _branch(self, earlier: int, index: int) -> Alignment:
        """What the two requests share from the start, with the volatile values that differ."""
        parent, chat = self._chats[earlier], self._chats[index]
        found: list[Edit] = []
        stop, opening = 0, _opening(chat)
        shared = common_length(_skeleton(_opening(parent)), _skeleton(opening))
        for at, (before, after) in enumerate(zip(parent.messages, chat.messages, strict=False)):
            if before is not after:
                if at >= len(opening) or shared <= 0 or before.role != after.role:
                    break
                found.append(Edit(Group(Kind.UNRELATED), at, at, differs=False))
                found += self._values(before, index, at, shared)
                is_question = after.role not in SYSTEM_ROLES and not chat.is_text
                if is_question and values.steady(before.text) != values.steady(after.text):
                    return Alignment(earlier, range(at + 1), at + 1, found)
            stop = at + 1
            shared -= len(values.parse(after.text).skeleton) + 1 if at < len(opening) else 0
        return Alignment(earlier, range(stop), stop, found)

    def _values(self, before: Part, index: int, at: int, shared: int) -> list[Edit]:
        """`shared` is how far the skeletons agree, from the start of this message."""
        chat = self._chats[index]
        after = chat.messages[at]
        earlier, later = values.parse(before.text), values.parse(after.text)
        is_system = after.role in SYSTEM_ROLES
        is_whole = (is_system or chat.is_text) and shared >= len(later.skeleton)

        def matters(value: values.Value) -> bool:
            least = _AFTER_IN_SYSTEM if is_system or chat.is_text else _AFTER_ELSEWHERE
            return shared - value.gap > (1 if is_whole else least)

        def is_volatile(value: values.Value) -> bool:
            return value.is_volatile or (after.role, value.label) in self._varying

        differing = (v for k, v in later.values.items() if earlier.values.get(k, v).text != v.text)
        first = next((each for each in differing if not is_volatile(each)), None)
        if first and is_system and not first.is_personal and shared - first.gap > _AFTER_ELSEWHERE:
            self.unexplained_values.append(index)
        return edits.of_values(before, after, at, at, chat, lambda v: matters(v) and is_volatile(v))


def _has_unknown_answer(chat: Chat, nearest: Chat | None) -> bool:
    """Whether it goes on from an answer that the most similar request lacks too."""
    start = edits.turn_start(chat)
    is_turn = chat.head < start < len(chat.messages) - 1  # and no greeting, or answer to go on with
    return is_turn and not (nearest and chat.messages[start] in nearest.messages)


def _opening(chat: Chat) -> tuple[Part, ...]:
    """What conversations of one application may have in common."""
    return chat.messages[: _OPENING_LINES if chat.is_text else chat.head + 1]


def _skeleton(parts: Sequence[Part]) -> str:
    return "".join(values.parse(each.text).skeleton + "\0" for each in parts)


def _whatever_the_order(tool: Part) -> str:
    function: dict[str, Any] = tool.data["function"] | {"description": values.steady(tool.text)}
    return json.dumps(function, sort_keys=True)
