"""The offline optimum: evict what is next needed furthest in the future, as Bélády did."""

import sys
from collections.abc import Iterable

from kvcache.policy.lru import UNSTAMPED, LeastRecentlyUsed, Stamp
from kvcache.prefix.chain import HashChain
from kvcache.prefix.policy import Request
from kvcache.prefix.tree import PrefixTree
from kvcache.replay import index


class Foresight(LeastRecentlyUsed):
    """It is given the requests to come, the last first. A stamp's time is that of the next use."""

    def __init__(self, backwards: Iterable[HashChain]) -> None:
        super().__init__()
        later = PrefixTree(None, next_uses := _NextUses())
        for chain in backwards:
            index.serve(later, chain, sys.maxsize)
        self._future = next_uses.found

    def stamps(self, request: Request) -> dict[int, Stamp]:
        by_length, length = sorted(self._future.pop().items(), reverse=True), request.cursor.length
        cut = {min(stop, length): stamp for stop, stamp in by_length if stop}
        return dict(reversed(cut.items()))

    def worth(self, stamp: Stamp) -> float:
        return stamp[1]


class _NextUses(LeastRecentlyUsed):
    """Sees the requests backwards, so the stamps that each one finds are those of its next uses."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[dict[int, Stamp]] = []

    def stamps(self, request: Request) -> dict[int, Stamp]:
        length, matched = request.cursor.length, request.cursor.back_to(request.reuse.matched)
        path = {stop: self._records[node].stamp for node, stop in matched.path()}
        self.found.append({length: UNSTAMPED} | path)
        return {length: (0, len(self.found))}  # the greater, the sooner
