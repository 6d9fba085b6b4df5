"""Find the earlier request that each one continues, among interleaved conversations.

A request is compared with a few candidates that indexes give, and never with all.
"""

import collections
import heapq
from collections.abc import Iterator, Sequence

from kvcache.replay.chats import edits, values
from kvcache.replay.chats.edits import DISTINCTIVE, Alignment
from kvcache.replay.chats.parts import SYSTEM_ROLES, Chat, Part, common_at_ends

_CANDIDATES = 4  # from each index
_SAME_HISTORY = 64  # requests kept for one history, such as a greeting, under different prompts
_A_FEW_LINES = 200  # characters


class Conversations:
    """The indexes that find the request that another continues."""

    def __init__(self, chats: Sequence[Chat]) -> None:
        self._chats = chats
        self._latest: dict[int, int] = {}  # by a hash of the history, and of what stands before it
        self._with_history = _recent(_SAME_HISTORY)  # by a hash of the history alone
        self._ending_with = _recent(_CANDIDATES)  # by the names of their last few messages
        self._first_sender: dict[int, int] = {}  # by a message's identity

    def add(self, index: int) -> tuple[Alignment | None, int | None]:
        """How the request continues another; or else the one that shares most with it."""
        chat = self._chats[index]
        found = self._by_lines(chat) if chat.is_text else self._by_history(chat)
        result = (found, None) if found else self._by_messages(chat)
        history = chat.messages[chat.head :]
        if chat.is_text:
            self._latest[hash((chat.messages[:-1], chat.scope))] = index
        else:
            for key in _keys(chat, history, chat.reply):
                self._latest[key] = index
            self._with_history[hash(history)].append(index)
        continued = result[0]
        for each in chat.answered[continued.stop if continued and not continued.edits else 0 :]:
            self._first_sender.setdefault(each.identity, index)
        for key in _names(chat, chat.answered[chat.head :][-3:]):
            self._ending_with[key].append(index)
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
            is_unique = len(candidates) == 1 and len(history[-1].text) >= DISTINCTIVE
            if not (is_answered or likeness >= 0.5 or is_unique or len(history) > 2):
                return None  # two applications were asked the same
        return edits.continuation(parent, self._chats[parent], chat)

    def _by_lines(self, chat: Chat) -> Alignment | None:
        """The usual case for plain text: it extends the prompt that brought its newest line."""
        first_sender = self._first_sender
        senders = [first_sender[e.identity] for e in chat.messages if e.identity in first_sender]
        # Short lines, such as "go on", may all be older. Then go by the lines before the answer.
        asked = self._latest.get(hash((chat.messages[: edits.turn_start(chat)], chat.scope)))
        for index in (max(senders, default=None), asked):
            found = None if index is None else self._continuation(index, chat)
            if found and not found.edits:
                return found
        return None

    def _by_messages(self, chat: Chat) -> tuple[Alignment | None, int | None]:
        """The client edited the history. Try the requests that share most of its messages."""
        history = chat.messages[chat.head :]
        weights = {each.identity: len(each.text) + 1 for each in history}
        senders = {self._first_sender[each] for each in weights if each in self._first_sender}
        candidates = set(heapq.nlargest(_CANDIDATES, senders))
        for key in _names(chat, history[-8:]):
            candidates.update(self._ending_with.get(key, ()))
        if len(history) > 1 and not chat.is_text:
            for key in _ends(history[0]):
                candidates.update(self._ending_with.get(key, ()))

        def shared(index: int) -> tuple[int, bool]:
            other = self._chats[index]
            common = {each.identity for each in other.answered} & weights.keys()
            return sum(map(weights.__getitem__, common)), _system(other) == _system(chat)

        alike = (each for each in candidates if self._chats[each].is_text == chat.is_text)
        ranked = sorted(((*shared(each), each) for each in alike), reverse=True)
        best = [index for weight, _, index in ranked[:_CANDIDATES] if weight == ranked[0][0]]
        # Another user may be a turn ahead with the same messages, so try this user's best too.
        best += [index for _, has_same_system, index in ranked if has_same_system][:1]
        for index in dict.fromkeys(best):
            if found := self._continuation(index, chat):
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
            kept = sum(
                len(old.text) if edits.are_alike(old, new) else common_at_ends(old.text, new.text)
                for old, new in paired
            )
            foreign = _size(chat.messages[: found.stop]) - kept
            is_known = any(len(each.text) >= DISTINCTIVE for each in own)
            return found if is_known and foreign <= max(_A_FEW_LINES, kept // 20) else None
        if any(each.role == "assistant" for each in same):
            return found
        # Only questions are shared, so they must be rare or long, and in the same application.
        is_rare = any(len(self._ending_with.get(each.identity, ())) == 1 for each in own)
        is_known = is_rare or any(len(each.text) >= DISTINCTIVE for each in same)
        is_sure = is_known and 2 * len(same) > len(paired) and _system(parent) == _system(chat)
        return found if is_sure else None


def _system(chat: Chat) -> tuple[str, ...]:
    return tuple(values.steady(each.text) for each in chat.messages[: chat.head])


def _names(chat: Chat, messages: Sequence[Part]) -> list[int]:
    """Each message's alone, and under this system prompt, since many users may send the same."""
    system = hash(_system(chat))
    return [key for each in messages for key in (each.identity, hash((system, each.identity)))]


def _ends(question: Part) -> list[int]:
    """Names for a first question that stay if a client takes a time or a document out of it."""
    text = values.timeless(question.text)
    return [hash(text), hash((text[:DISTINCTIVE], "")), hash(("", text[-DISTINCTIVE:]))]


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
    is_answered = bool(parent.reply and parent.reply.identity == chat.messages[start].identity)
    return is_answered, (common_at_ends(old, new) + 1) / (max(len(old), len(new)) + 1)
