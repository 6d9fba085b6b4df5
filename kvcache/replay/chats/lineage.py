"""Work out which earlier request each one continues, among interleaved conversations.

A request *continues* one whose messages it repeats to the end, and goes on. Any difference between
the two is an edit. Every other request *branches*: it is a new conversation, a regenerated answer
or an edited question. A branch may differ as it likes, so its only edits are the order of the same
tools, and volatile values in the same text.

Each request is compared with a few candidates that indexes give, and never with all.
"""

import collections
import heapq
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from kvcache.replay.chats import edits, values
from kvcache.replay.chats.edits import Alignment, Edit, Group, Kind
from kvcache.replay.chats.parts import SYSTEM_ROLES, Chat, Part, common_length

_CANDIDATES = 4  # from each index
_SAME_HISTORY = 64  # requests kept for one history, such as a greeting, under different prompts
_DISTINCTIVE = 24  # characters: a shorter message, such as "go on", could be anybody's
_OPENING_LINES = 200
_A_FEW_LINES = 200  # characters
# A value between new conversations matters only if this many characters after it are the same.
_AFTER_IN_SYSTEM, _AFTER_ELSEWHERE = 32, 200


class Link(NamedTuple):
    messages: Alignment | None
    tools: Alignment | None
    continues: bool


class Lineage:
    """`links` has one for each request. The other lists name those of which it cannot tell."""

    def __init__(self, chats: Sequence[Chat]) -> None:
        self._chats = chats
        self.without_parent: list[int] = []
        """They have earlier turns, which no earlier request has."""
        self.unexplained_values: list[int] = []
        """A value sets their system prompt apart, and may belong to the user or to the request."""
        conversations = _Conversations(chats)
        found = [conversations.add(index) for index in range(len(chats))]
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
        if nearest is not None and chats[nearest].scope == chat.scope:
            branch = self._branch(nearest, index)
            if any(each.role == "assistant" for each in chat.messages[: branch.stop]):
                return Link(branch, self._same_tools(index, nearest), False)
        theirs = () if nearest is None else chats[nearest].messages
        is_like_another = any(
            each.role == "assistant" and each in theirs for each in chat.messages[-3:]
        )
        is_greeting = edits.turn_start(chat) == chat.head
        has_earlier_turns = edits.turn_start(chat) < len(chat.messages) - 1 and not is_greeting
        if has_earlier_turns and not is_like_another:
            self.without_parent.append(index)
        similar = self._with_like_opening(index)
        opening = None if similar is None else self._branch(similar, index)
        return Link(opening, self._same_tools(index, None), False)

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


class _Conversations:
    """The indexes that find the request that another continues."""

    def __init__(self, chats: Sequence[Chat]) -> None:
        self._chats = chats
        self._latest: dict[int, int] = {}  # by a hash of the history, and of what stands before it
        self._with_history = _recent(_SAME_HISTORY)
        self._ending_with = _recent(_CANDIDATES)
        self._first_sender: dict[int, int] = {}  # by a message's identity

    def add(self, index: int) -> tuple[Alignment | None, int | None]:
        """How the request continues another; or else the one that shares most with it."""
        chat = self._chats[index]
        found = self._by_lines(chat) if chat.is_text else self._by_history(chat)
        result = (found, None) if found else self._by_messages(chat)
        history = chat.messages[chat.head :]
        if not chat.is_text:
            for key in _keys(chat, history, chat.reply):
                self._latest[key] = index
            self._with_history[hash(history)].append(index)
        continued = result[0]
        for each in chat.answered[continued.stop if continued and not continued.edits else 0 :]:
            self._first_sender.setdefault(each.identity, index)
        for each in chat.answered[chat.head :][-3:]:
            self._ending_with[each.identity].append(index)
        for key in _ends(history[0]) if len(history) == 1 else ():
            self._ending_with[key].append(index)
        return result

    def _by_history(self, chat: Chat) -> Alignment | None:
        """The usual case: an earlier request had exactly the messages before the last answer."""
        start = min(edits.turn_start(chat), len(chat.messages) - 1)
        if not (history := chat.messages[chat.head : start]):
            return None
        keys = _keys(chat, history, chat.messages[start])
        parent = next((self._latest[key] for key in keys if key in self._latest), None)
        if parent is None:
            if not (candidates := self._with_history.get(hash(history))):
                return None
            ranked = ((_likeness(self._chats[each], chat, start), each) for each in candidates)
            (is_answered, likeness), parent = max(ranked)
            is_unique = len(candidates) == 1 and len(history[-1].text) >= _DISTINCTIVE
            if not (is_answered or likeness >= 0.5 or is_unique or len(history) > 2):
                return None  # two applications were asked the same
        return edits.continuation(parent, self._chats[parent], chat)

    def _by_lines(self, chat: Chat) -> Alignment | None:
        """The usual case for plain text: it extends the prompt that brought its newest line."""
        first_sender = self._first_sender
        senders = [first_sender[e.identity] for e in chat.messages if e.identity in first_sender]
        found = self._continuation(max(senders), chat) if senders else None
        return found if found and not found.edits else None

    def _by_messages(self, chat: Chat) -> tuple[Alignment | None, int | None]:
        history = chat.messages[chat.head :]
        weights = {each.identity: len(each.text) + 1 for each in history}
        senders = {self._first_sender[each] for each in weights if each in self._first_sender}
        candidates = set(heapq.nlargest(_CANDIDATES, senders))
        for each in history[-8:]:
            candidates.update(self._ending_with.get(each.identity, ()))
        if len(history) > 1 and not chat.is_text:
            for key in _ends(history[0]):
                candidates.update(self._ending_with.get(key, ()))

        def shared(index: int) -> tuple[int, bool]:
            other = self._chats[index]
            common = {each.identity for each in other.answered} & weights.keys()
            return sum(map(weights.__getitem__, common)), _system(other) == _system(chat)

        alike = (each for each in candidates if self._chats[each].is_text == chat.is_text)
        ranked = sorted(((*shared(each), each) for each in alike), reverse=True)
        for weight, _, index in ranked[:_CANDIDATES]:
            if weight == ranked[0][0] and (found := self._continuation(index, chat)):
                return found, None
        return None, ranked[0][2] if ranked and ranked[0][0] else None

    def _continuation(self, index: int, chat: Chat) -> Alignment | None:
        """The alignment, if what the two share is more than strangers could."""
        parent = self._chats[index]
        if not (found := edits.continuation(index, parent, chat)):
            return None
        if not found.edits:
            return found if found.stop > chat.head else None
        paired = [
            (before, chat.messages[at])
            for before, at in zip(parent.answered, found.pairs, strict=False)
            if at is not None and before.role not in SYSTEM_ROLES
        ]
        same = [before for before, after in paired if edits.are_alike(before, after)]
        own = [each for each in same if self._first_sender.get(each.identity) == index]
        if chat.is_text:
            # Two tasks in one template share much too, but each has a stretch of its own.
            kept, foreign = _size(same), _size(chat.messages[: found.stop]) - _size(same)
            is_known = any(len(each.text) >= _DISTINCTIVE for each in own)
            return found if is_known and foreign <= max(_A_FEW_LINES, kept // 20) else None
        if any(each.role == "assistant" for each in same):
            return found
        # Only questions are shared, so they must be rare or long, and in the same application.
        is_rare = any(len(self._ending_with.get(each.identity, ())) == 1 for each in own)
        is_known = is_rare or any(len(each.text) >= _DISTINCTIVE for each in same)
        is_sure = is_known and len(same) == len(paired) and _system(parent) == _system(chat)
        return found if is_sure else None


def _system(chat: Chat) -> tuple[str, ...]:
    return tuple(values.steady(each.text) for each in chat.messages[: chat.head])


def _ends(question: Part) -> list[int]:
    """Names for a first question that stay if a client takes a time or a document out of it."""
    text = values.timeless(question.text)
    return [hash(text), hash((text[:_DISTINCTIVE], "")), hash(("", text[-_DISTINCTIVE:]))]


def _size(parts: Sequence[Part]) -> int:
    return sum(len(each.text) for each in parts)


def _recent(count: int) -> dict[int, collections.deque[int]]:
    return collections.defaultdict(lambda: collections.deque(maxlen=count))


def _keys(chat: Chat, history: tuple[Part, ...], reply: Part | None) -> Iterator[int]:
    """Names for a request with this history, from the most exact."""
    system = chat.messages[: chat.head]
    exact = hash((history, system, chat.tools, chat.settings))
    yield hash((exact, reply))
    yield exact
    yield hash((history, system, chat.scope))
    steady = hash((history, _system(chat), chat.scope))
    yield hash((steady, chat.tools, reply))
    yield hash((steady, chat.tools))
    yield steady


def _likeness(parent: Chat, chat: Chat, start: int) -> tuple[bool, float]:
    """Whether its reply is the message at `start`, and the share of system prompt in common."""
    old, new = ("".join(e.text for e in each.messages[: each.head]) for each in (parent, chat))
    common = common_length(old, new) + common_length(old[::-1], new[::-1])
    is_answered = bool(parent.reply and parent.reply.identity == chat.messages[start].identity)
    return is_answered, min((common + 1) / (max(len(old), len(new)) + 1), 1)


def _opening(chat: Chat) -> tuple[Part, ...]:
    """What conversations of one application may have in common."""
    return chat.messages[: _OPENING_LINES if chat.is_text else chat.head + 1]


def _skeleton(parts: Sequence[Part]) -> str:
    return "".join(values.parse(each.text).skeleton + "\0" for each in parts)


def _whatever_the_order(tool: Part) -> str:
    function: dict[str, Any] = tool.data["function"] | {"description": values.steady(tool.text)}
    return json.dumps(function, sort_keys=True)
