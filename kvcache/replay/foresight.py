"""The offline optimum: evict what is next needed furthest in the future, as Bélády did."""

from collections.abc import Iterable

from kvcache.prefix.chain import HashChain
from kvcache.prefix.policy import UNSTAMPED, EvictionPolicy, FinishedRequest, Stamp
from kvcache.prefix.tree import PrefixTree


class Foresight(EvictionPolicy):
    """It is given the requests to come, the last first. A stamp's time is that of the next use."""

    def __init__(self, backwards: Iterable[HashChain]) -> None:
        super().__init__()
        self._future: list[dict[int, Stamp]] = []
        later = PrefixTree(None, lambda checkpoint: None, EvictionPolicy())
        for soon, chain in enumerate(backwards, 1):  # the greater, the sooner
            length = len(chain.tokens)
            cursor = later.match(chain, length, later.start())
            path = reversed(list(cursor.path()))
            self._future.append({length: UNSTAMPED} | {stop: node.stamp for node, stop in path})
            cursor = later.insert(chain, length, cursor)
            later.settle(cursor)
            later.touch(cursor, {length: (0, soon)})

    def stamps(self, request: FinishedRequest) -> dict[int, Stamp]:
        by_length = sorted(self._future.pop().items(), reverse=True)
        cut = {min(stop, request.length): stamp for stop, stamp in by_length if stop}
        return dict(reversed(cut.items()))

    def worth(self, stamp: Stamp) -> float:
        return stamp[1]
