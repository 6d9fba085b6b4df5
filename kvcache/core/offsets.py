"""How far each of a sequence's tokens has moved since its key was stored.

Rotating a stored key would round it again, and a stream of shifts would wear it away. So a key is
never rewritten. Attention rotates the query back by the offset instead, which gives the same score.
"""

from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import Ints


class KeyOffsets(NamedTuple):
    """Runs of tokens. Each stored key is rotated for its token's position less its run's offset.

    New tokens join the last run, so a stream with attention sinks has two runs however long it goes
    on. Costs are in the number of runs.
    """

    starts: Ints
    """The index of each run's first token. The first is 0."""
    offsets: Ints

    def __bool__(self) -> bool:
        """Whether any token has moved."""
        return len(self.offsets) > 1 or self.offsets.item() != 0

    def at(self, indices: Ints) -> Ints:
        return self.offsets[self.starts.searchsorted(indices, "right") - 1]

    def between(self, start: int, stop: int) -> Ints:
        """The offset of each of the tokens `start .. stop - 1`."""
        return self.at(np.arange(start, stop))

    def moved(self, starts: Ints, deltas: Ints, length: int) -> "KeyOffsets":
        """After the tokens from each of `starts` up to the next have moved by that one's delta."""
        edges = np.union1d(self.starts, starts)
        edges = edges[edges < length]
        by = np.append(0, deltas)[starts.searchsorted(edges, "right")]
        return _joined(edges, self.at(edges) + by)

    def without(self, start: int, stop: int, length: int) -> "KeyOffsets":
        """After the tokens `start .. stop - 1` have left a sequence of `length`."""
        edges = np.union1d(self.starts, [stop])
        edges = edges[(edges < start) | ((stop <= edges) & (edges < length))]
        return _joined(np.where(edges < start, edges, edges - (stop - start)), self.at(edges))


UNMOVED = KeyOffsets(np.zeros(1, np.int64), np.zeros(1, np.int64))


def _joined(starts: Ints, offsets: Ints) -> KeyOffsets:
    """Neighbouring runs with one offset become one run."""
    if not len(starts):
        return UNMOVED
    differs = np.append(True, offsets[1:] != offsets[:-1])
    return KeyOffsets(starts[differs], offsets[differs])
