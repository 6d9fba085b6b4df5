"""Tell a consumer, such as a router, which whole blocks the prefix tree has.

The journal keeps no list of what happened. It notes how the tree differs from what was last
reported, and makes events of that when asked. So it is never larger than the tree is and was, and
cannot overflow however long nobody asks.
"""

from dataclasses import dataclass
from operator import attrgetter

from kvcache._util.inputs import Label
from kvcache.events import Cleared, Event, Removed, Stored
from kvcache.prefix.chain import HashChain
from kvcache.prefix.node import Node
from kvcache.prefix.policy import TreeObserver


@dataclass(slots=True)
class _Blocks:
    """The blocks whose last token is in one node."""

    digests: list[bytes]
    adapter: Label | None
    reported: int = 0
    """How many of the first ones the consumer knows. It knows all their ancestors too."""


class Journal(TreeObserver):
    """Owns the digest of each whole block in one tree."""

    def __init__(self, block_size: int) -> None:
        self._size = block_size
        self._blocks: dict[Node, _Blocks] = {}
        self._unreported: dict[Node, _Blocks] = {}  # those of them that have new blocks
        self._removed: list[bytes] = []
        self._is_cleared = False

    def has_news(self) -> bool:
        return bool(self._unreported or self._removed or self._is_cleared)

    def take(self) -> list[Event]:
        """The events that bring the consumer up to date, if it applies them in order."""
        events: list[Event] = [Cleared()] if self._is_cleared else []
        if self._removed:
            events.append(Removed(self._removed))
        for node in sorted(self._unreported, key=attrgetter("start")):  # parents first
            blocks = self._unreported[node]
            events.append(self._stored(node, blocks))
            blocks.reported = len(blocks.digests)
        self._unreported, self._removed, self._is_cleared = {}, [], False
        return events

    def on_clear(self) -> None:
        """The tree is empty, or has been replaced by an empty one."""
        self._blocks, self._unreported, self._removed, self._is_cleared = {}, {}, [], True

    def on_extend(self, leaf: Node, chain: HashChain) -> None:
        """A leaf has gained tokens, from the sequence that has this `chain`."""
        blocks = self._blocks.get(leaf) or _Blocks([], chain.adapter)
        first = leaf.start // self._size + len(blocks.digests)
        if new := chain.block_digests(first, leaf.stop // self._size):
            blocks.digests += new
            self._blocks[leaf] = self._unreported[leaf] = blocks

    def on_split(self, head: Node, tail: Node) -> None:
        if both := self._pop(tail):
            count, adapter = self._count(head), both.adapter
            self._file(head, _Blocks(both.digests[:count], adapter, min(both.reported, count)))
            self._file(tail, _Blocks(both.digests[count:], adapter, max(both.reported - count, 0)))

    def on_join(self, head: Node, tail: Node) -> None:
        if later := self._pop(tail):
            both = self._pop(head) or _Blocks([], later.adapter)
            both.digests += later.digests
            both.reported += later.reported
            self._file(head, both)

    def on_shorten(self, leaf: Node) -> None:
        if blocks := self._pop(leaf):
            count = self._count(leaf)
            self._removed += reversed(blocks.digests[count : blocks.reported])
            del blocks.digests[count:]
            blocks.reported = min(blocks.reported, count)
            self._file(leaf, blocks)

    def _count(self, node: Node) -> int:
        return node.stop // self._size - node.start // self._size

    def _file(self, node: Node, blocks: _Blocks) -> None:
        if blocks.digests:
            self._blocks[node] = blocks
        if blocks.reported < len(blocks.digests):
            self._unreported[node] = blocks

    def _pop(self, node: Node) -> _Blocks | None:
        self._unreported.pop(node, None)
        return self._blocks.pop(node, None)

    def _stored(self, node: Node, blocks: _Blocks) -> Stored:
        """A node's new blocks. The first, or the block before it, may begin in an ancestor."""
        size, new = self._size, blocks.digests[blocks.reported :]
        start = (node.start // size + blocks.reported) * size
        stop = start + len(new) * size
        if blocks.reported:  # as while decoding: the node has them whole, and their parent
            tokens = node.tokens.values[start - node.start : stop - node.start].tolist()
            return Stored(new, blocks.digests[blocks.reported - 1], tokens, blocks.adapter)
        tokens = []
        while node.stop > start:
            tokens[:0] = node.tokens.values[max(start - node.start, 0) : stop - node.start].tolist()
            if node.start < start:
                break
            node = node.parent
        # `node` now has the token before `start`, which ends the parent block.
        parent = self._blocks[node].digests[-1] if start else None
        return Stored(new, parent, tokens, blocks.adapter)
