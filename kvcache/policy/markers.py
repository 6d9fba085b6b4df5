"""Requests leave markers in the prefix tree, by which later prompts know their conversation."""

from bisect import bisect_right, insort
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvcache.prefix.node import Node, PrefixCursor, by_length
from kvcache.prefix.policy import TreeObserver

_Conversation = TypeVar("_Conversation")


@dataclass(eq=False)
class ConversationMarker(Generic[_Conversation]):
    length: int
    conversation: _Conversation


class Markers(TreeObserver, Generic[_Conversation]):
    """Owns each node's markers, the shortest first. A marker goes when its token is evicted."""

    def __init__(self) -> None:
        self._markers: dict[Node, list[ConversationMarker[_Conversation]]] = {}

    def last_before(self, cursor: PrefixCursor) -> ConversationMarker[_Conversation] | None:
        for node, stop in cursor.path():
            if (own := self._markers.get(node)) and own[0].length <= stop:
                return own[bisect_right(own, stop, key=by_length) - 1]
        return None

    def leave(self, cursor: PrefixCursor, conversation: _Conversation) -> int:
        """Returns the marker's length."""
        node, length = cursor.find()
        own = self._markers.setdefault(node, [])
        own[:] = [each for each in own if each.length != length]
        insort(own, ConversationMarker(length, conversation), key=by_length)
        return length

    def on_split(self, head: Node, tail: Node) -> None:
        if own := self._markers.get(tail):
            count = bisect_right(own, head.stop, key=by_length)
            self._markers[head], self._markers[tail] = own[:count], own[count:]

    def on_join(self, head: Node, tail: Node) -> None:
        self._markers.setdefault(head, []).extend(self._markers.pop(tail, ()))

    def on_shorten(self, leaf: Node) -> None:
        own = self._markers.pop(leaf, ())
        if left := [each for each in own if each.length <= leaf.stop]:
            self._markers[leaf] = left
