"""The simplest cache: each sequence has two arrays that grow."""

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.floating]
"""An array of [tokens, dim]: one head's query, key or value for each token."""


class Cache:
    """Keeps the keys and values of one head. `seq` is a sequence's name, such as "A"."""

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self.keys: dict[str, Rows] = {}
        self.values: dict[str, Rows] = {}

    def begin(self, seq: str) -> None:
        """Start a sequence with no tokens."""
        self.keys[seq] = np.zeros((0, self.dim))
        self.values[seq] = np.zeros((0, self.dim))

    def append(self, seq: str, k: Rows, v: Rows) -> None:
        """Keep the keys and values of a pass's new tokens."""
        # step 1: Put them after those that the sequence has.
        self.keys[seq] = np.concatenate([self.keys[seq], k])
        self.values[seq] = np.concatenate([self.values[seq], v])
        # end

    def attend(self, seq: str, q: Rows) -> Rows:
        """The attention of the last `len(q)` tokens, whose keys and values are already kept.

        Two heads of queries share these rows, as in most models, so each pass calls this twice.
        """
        # step 1: A query's weights are softmax(keys @ query / sqrt(dim)), over its own token and
        # all before it. Its result is weights @ values. A prefill brings several queries, and
        # none may see a later token. Return one row for each query.
        keys, values = self.keys[seq], self.values[seq]
        results = []
        for index, query in enumerate(q, len(keys) - len(q)):
            weights = np.exp(keys[: index + 1] @ query / self.dim**0.5)
            results.append(weights @ values[: index + 1] / weights.sum())
        return np.array(results)
        # end

    def release(self, seq: str) -> None:
        """End a sequence."""
        del self.keys[seq], self.values[seq]
