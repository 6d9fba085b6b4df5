"""Who may have a window's cells or a state for a prefix? Only those near its end are asked.

So a search costs the same among ten sequences and checkpoints as among ten thousand.
"""

import collections
from bisect import bisect_right
from itertools import islice
from typing import Any

from kvcache.prefix.node import Checkpoint, Node, PrefixCursor, by_length

_FEW = 3  # of each kind, on each side of the place where a prefix leaves a node
_MOST_BRANCHES = 64  # in one search; about half of them may be those of one node


class Nearby:
    """`checkpoints` and live `sequences`, each with the tokens that it shares with a prefix.

    A state serves one length, so it must lie on the prefix. A window also serves some lengths
    before its own, so with `beyond` the search goes a little way into what follows.
    """

    def __init__(self, cursor: PrefixCursor, beyond: bool) -> None:
        self.checkpoints: list[tuple[int, Checkpoint]] = []
        self.sequences: list[tuple[int, Any]] = []
        self._beyond, self._branches_left = beyond, _MOST_BRANCHES
        on_the_way, came_from = 0, None
        for node, stop in cursor.path():
            if not stop or on_the_way >= _FEW:
                return
            is_served = on_the_way or (node.checkpoints and node.checkpoints[-1].length == stop)
            if self._look_at(node, stop) and not is_served:
                self._look_below(node, stop, came_from)
            on_the_way += bisect_right(node.checkpoints, stop, key=by_length)
            came_from = node

    def _look_at(self, node: Node, shared: int) -> bool:
        """Return whether to look below it, where windows have moved on even further."""
        if not (node.checkpoints or node.holders):
            return self._beyond
        after = _FEW if self._beyond else 0
        at = bisect_right(node.checkpoints, shared, key=by_length)
        for checkpoint in reversed(node.checkpoints[max(at - _FEW, 0) : at + after]):
            self.checkpoints.append((min(checkpoint.length, shared), checkpoint))
        lengths = sorted(node.holders)
        count = bisect_right(lengths, shared)
        for length in lengths[max(count - _FEW, 0) : count + after]:
            for sequence in islice(node.holders[length].values(), _FEW):
                self.sequences.append((min(length, shared), sequence))
        return self._beyond and at == len(node.checkpoints)

    def _look_below(self, top: Node, shared: int, skipped: Node | None) -> None:
        """Ask a node's first branches, which the others diverged from, and then its newest."""
        parents = collections.deque([top])
        while parents:
            children = parents.popleft().children.values()
            newest = islice(reversed(children), _MOST_BRANCHES // 2)
            for child in dict.fromkeys([*islice(children, _FEW), *newest]):
                if not self._branches_left:
                    return
                if child is not skipped:
                    self._branches_left -= 1
                    if self._look_at(child, shared):
                        parents.append(child)
