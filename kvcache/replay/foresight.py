"""The offline optimum: evict what is next needed furthest in the future, as Bélády did."""

from collections.abc import Iterable

from kvcache._util.buffer import NOTHING
from kvcache.prefix.chain import Chain
from kvcache.prefix.node import UNSTAMPED, Stamp
from kvcache.prefix.order import Order, Visit
from kvcache.prefix.tree import PrefixTree


class Foresight(Order):
    """It is given the requests to come, the last first. A stamp's time is that of the next use."""

    def __init__(self, backwards: Iterable[Chain]) -> None:
        super().__init__()
        self._future: list[dict[int, Stamp]] = []
        later = PrefixTree(None, lambda checkpoint: None, Order())
        for soon, chain in enumerate(backwards, 1):  # the greater, the sooner
            length = len(chain.tokens)
            place = later.match(chain, length)
            path = reversed(list(place.path()))
            self._future.append({length: UNSTAMPED} | {stop: node.stamp for node, stop in path})
            place = later.insert(chain, length, place, NOTHING)
            later.touch(place, chain, {length: (0, soon)})

    def stamps(self, visit: Visit) -> dict[int, Stamp]:
        by_length = sorted(self._future.pop().items(), reverse=True)
        cut = {min(stop, visit.length): stamp for stop, stamp in by_length if stop}
        return dict(reversed(cut.items()))

    def worth(self, stamp: Stamp) -> float:
        return stamp[1]
