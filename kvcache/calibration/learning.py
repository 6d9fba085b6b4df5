"""Learn one layer's calibration from samples of its queries, keys and values.

All that is learnt of keys is taken before RoPE, so it holds at positions that no sample had.
"""

from dataclasses import replace

import numpy as np

from kvcache._util.arrays import Array, Floats
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Rope, rope_speeds, rotated_dims, value_dim
from kvcache.tensors.calibrated import Learnt, Pairs
from kvcache.tensors.formats.code_search import DIRECTIONS

FEWEST_TOKENS = 16

_MOST_QUERIES = 512  # of each head in a sample
_DRAWS = 2048  # pairs of a query and a key, for each KV head of a sample
_FLOOR = 0.01  # of a head's mean power: a channel that was quiet may not be so in other text
_FAR_SHARE = 0.1  # of the queries, taken to be further from their keys than a sample is long
_CHECKED_KEYS = 500  # that other RoPEs are tried on
_WRONG_ROPE = 1.5  # times the variance that another RoPE leaves


class Moments:
    """The mean and the variance of each channel of [tokens, kv_heads, dim], a sample at a time."""

    def __init__(self, heads: int, dim: int) -> None:
        self.count, self._sums = 0, np.zeros((2, heads, dim))

    def add(self, rows: Array) -> None:
        self.count += len(rows)
        self._sums += rows.sum(axis=0, dtype=float), np.square(rows, dtype=float).sum(axis=0)

    @property
    def mean(self) -> Array:
        return np.asarray(self._sums[0] / self.count)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self._sums[1] / self.count - self.mean**2, 0))


class Learner:
    """Keeps sums only, so samples can be of any size."""

    def __init__(self, number: int, layer: Attention) -> None:
        self._number, self._layer, self._pairs = number, layer, Pairs(layer)
        heads, dim = layer.kv_heads, layer.head_dim
        self._keys, self._first_keys = Moments(heads, dim), Moments(heads, dim)
        self._values, self._first_values = (Moments(heads, value_dim(layer)) for _ in range(2))
        self._queries = np.zeros((heads, dim, dim))
        ropes = layer, *_with_other_ropes(layer)
        self._by_rope = [(Pairs(each), Moments(heads, dim)) for each in ropes]

    def add(self, q: Floats, k: Floats, v: Floats) -> None:
        """One text from its start, as `Step.write` and `Step.attend` take it."""
        back = -np.arange(1, len(k))[:, None]
        self._first_keys.add(k[:1])
        self._first_values.add(v[:1])
        self._values.add(v[1:])
        self._keys.add(self._pairs.turned(k[1:], back))
        for pairs, moments in self._by_rope:
            if moments.count < _CHECKED_KEYS:
                moments.add(pairs.turned(k[1:], back))
        by_kv_head = q.reshape(len(q), self._layer.kv_heads, -1, q.shape[2])
        for head, total in enumerate(self._queries):
            total += self._query_moment(by_kv_head[:, head], k[:, head], v[:, head])

    def finish(self) -> Learnt:
        if self._keys.count + self._first_keys.count < FEWEST_TOKENS:
            raise InvalidInputError(
                f"layer {self._number} needs samples of at least {FEWEST_TOKENS} tokens, and has "
                f"{self._keys.count + self._first_keys.count}; a few thousand are best"
            )
        if not self._keys.count:
            raise InvalidInputError(f"layer {self._number} needs samples of more than one token")
        self._require_right_rope()
        pairs, queries = self._pairs, _normalised(self._queries)
        power = self._by_pair(queries.diagonal(axis1=1, axis2=2))
        far = (_FAR_SHARE * power + _FLOOR / 3)[:, None] * np.eye(pairs.dim)
        key_scale, directions = self._balanced((1 - _FAR_SHARE) * queries + far)
        lost = abs(pairs.split(self._keys.mean)) ** 2 * (1 - pairs.kept_in_a_block() ** 2)
        floats = (
            *(self._keys.mean, key_scale, self._first_keys.mean),
            *(self._values.mean, _scales(1 / _floored(self._values.variance))),
            *(self._first_values.mean, directions),
        )
        order = np.argsort(-lost * key_scale[:, pairs.x] ** 2, axis=1, kind="stable")
        arrays: list[Array] = [np.ascontiguousarray(each, np.float32) for each in floats]
        return Learnt._make([*arrays, order.astype(np.int64)])

    def _query_moment(self, q: Floats, k: Floats, v: Floats) -> Array:
        """The sum of `q qᵀ`, with each query as a key sees it before RoPE.

        An error in a score moves the output by the key's weight, times its value's distance from
        the output. Pairs of a query and a key are drawn in proportion to the square of that.
        """
        asked = np.arange(len(q))[:: -(-len(q) // _MOST_QUERIES)]
        queries, own = q[asked].reshape(-1, q.shape[2]), asked.repeat(q.shape[1])
        weights = queries @ k.T * np.float32(q.shape[2] ** -0.5)
        weights[self._hidden(own[:, None], np.arange(len(k)))] = -np.inf
        weights = np.exp(np.maximum(weights - weights.max(axis=1, keepdims=True), -30))
        weights /= weights.sum(axis=1, keepdims=True)
        v = v - v.mean(axis=0)
        out = weights @ v
        distances = np.square(v).sum(axis=1) + np.square(out).sum(axis=1)[:, None] - 2 * out @ v.T
        harm = np.square(weights) * np.maximum(distances, 0)
        harm[:, 0] = 0  # the first token's key is known almost exactly
        running = harm.cumsum(dtype=float)
        drawn = running.searchsorted((np.arange(_DRAWS) + 0.5) / _DRAWS * running[-1])
        query, key = np.divmod(drawn, len(k))
        seen = self._pairs.turned(queries[query], -key)
        return np.asarray(seen.T @ seen * running[-1])

    def _hidden(self, query: Array, key: Array) -> Array:
        window, chunk = self._layer.window, self._layer.chunk
        first = query + 1 - window if window else query - query % chunk if chunk else 0
        return np.asarray((key > query) | (key < first))

    def _balanced(self, queries: Array) -> tuple[Array, Array]:
        """The keys' scales, and the directions in which the scaled queries are strongest.

        Rounding steers clear of those, so the scales are chosen again for what is left.
        """
        variance, left = _floored(self._by_pair(self._keys.variance)), queries
        count = min(DIRECTIONS, self._pairs.dim - 1)
        for _ in range(4):
            scale = _scales(_floored(self._by_pair(left.diagonal(axis1=1, axis2=2))) / variance)
            both = scale[:, :, None] * scale[:, None]
            powers, axes = np.linalg.eigh(queries / both)
            powers, axes = powers[:, ::-1], axes[:, :, ::-1]
            left = axes * np.minimum(powers, powers[:, count, None])[:, None] @ axes.mT * both
        excess = powers[:, :count] / powers[:, count:].mean(axis=1, keepdims=True) - 1
        directions = (axes[:, :, :count] * np.sqrt(np.maximum(excess, 0))[:, None]).mT
        return scale, np.pad(directions, [(0, 0), (0, DIRECTIONS - count), (0, 0)])

    def _by_pair(self, power: Array) -> Array:
        """RoPE mixes a pair's two channels, so each gets their mean."""
        pairs = self._pairs
        both = pairs.split(power)
        x, y, mean = both.real, both.imag, (both.real + both.imag) / 2
        return pairs.join(np.where(pairs.speeds, mean, x), np.where(pairs.speeds, mean, y))

    def _require_right_rope(self) -> None:
        """Under the wrong RoPE, a mean would point the wrong way at other positions."""
        own, *others = (moments.variance.sum() for _, moments in self._by_rope)
        if own > _WRONG_ROPE * min(others) + 1e-6 * (self._keys.mean**2).sum():
            raise UnsupportedError(
                f"the keys of layer {self._number} do not turn as its {self._layer.rope} says, so "
                "a calibration cannot follow them; check its theta, scaling, dims and "
                "interleaved, and give keys after RoPE"
            )


def _with_other_ropes(layer: Attention) -> list[Attention]:
    """The usual mistakes: other pairs, another number of them, another base, or no scaling."""
    rope = layer.rope or Rope(dims=0)
    sizes = {layer.head_dim // 2 * 2, layer.head_dim // 4 * 2, 0} - {rotated_dims(layer)}
    ropes = [Rope(rope.theta, dims=dims, interleaved=rope.interleaved) for dims in sizes]
    ropes.append(replace(rope, interleaved=not rope.interleaved))
    if dims := rotated_dims(layer):
        bases = (rope_speeds(Rope(theta), dims) for theta in (1e4, 1e5, 5e5, 1e6, 1e7))
        scaled = (rope_speeds(rope, dims) / factor for factor in (2, 4, 8))
        ropes += [replace(rope, frequencies=speeds) for speeds in (*bases, *scaled)]
    return [replace(layer, rope=each) for each in ropes]


def _normalised(moments: Array) -> Array:
    """With a mean of 1 on each diagonal, unless it is all zeros."""
    power = moments.diagonal(axis1=1, axis2=2).mean(axis=1)[:, None, None]
    return np.asarray(moments / np.where(power > 0, power, 1))


def _floored(power: Array) -> Array:
    mean = power.mean(axis=1, keepdims=True)
    return np.asarray(power / np.where(mean > 0, mean, 1) + _FLOOR)


def _scales(ratio: Array) -> Array:
    """Rounding adds the same noise to each channel, and costs least under the fourth root of the
    ratio of the channel's importance to its variance. Their geometric mean is 1."""
    logs = np.log(ratio) / 4
    return np.asarray(np.exp(logs - logs.mean(axis=1, keepdims=True)))
