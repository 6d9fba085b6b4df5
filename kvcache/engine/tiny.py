"""A small model with seeded random weights, for demonstrations and tests. It needs no download."""

from collections.abc import Iterable

import numpy as np

import kvcache as kv
from kvcache._util import inputs
from kvcache._util.arrays import Floats
from kvcache.engine.attention import SelfAttention
from kvcache.engine.delta_rule import DeltaRule
from kvcache.engine.model import Block, Model
from kvcache.engine.parts import FeedForward, Linear, RMSNorm

VOCABULARY, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 256, 64, 4, 2, 32


def tiny_model(kinds: Iterable[str], *, window: int = 32, seed: int = 0) -> Model:
    """A layer for each of `kinds`: "full", "window", "chunk" (of `window` tokens) or "recurrent".

    Its tokens are 0 to 255. Its recurrent layers remember for hundreds of tokens: random weights
    usually forget at once, and would then hide a wrong state.
    """
    rng = np.random.default_rng(inputs.integer("seed", seed))

    def normal(*shape: int) -> Floats:
        return rng.standard_normal(shape, np.float32)

    def linear(out: int, into: int = HIDDEN, gain: float = 1.0) -> Linear:
        return Linear(normal(out, into) * (gain * into**-0.5))

    def norm(size: int = HIDDEN) -> RMSNorm:
        return RMSNorm(np.ones(size, np.float32))

    def mixer(kind: str) -> SelfAttention | DeltaRule:
        wide, narrow = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
        if kind == "recurrent":
            return DeltaRule(
                project=linear(3 * narrow),
                convolution=linear(3 * narrow, 4).weight,
                forget=linear(KV_HEADS),
                forget_rate=np.geomspace(0.001, 0.01, KV_HEADS, dtype=np.float32),
                strength=Linear(linear(KV_HEADS).weight, np.full(KV_HEADS, -3, np.float32)),
                norm=norm(HEAD_DIM),
                output=linear(HIDDEN, narrow),
            )
        if kind not in ("full", "window", "chunk"):
            raise kv.InvalidInputError(
                f"unknown kind of layer {kind!r}; the kinds are full, window, chunk and recurrent"
            )
        layer = kv.Attention(
            KV_HEADS,
            HEAD_DIM,
            window=window if kind == "window" else None,
            chunk=window if kind == "chunk" else None,
            rope=kv.Rope(),
        )
        projections = linear(wide, gain=2), linear(narrow), linear(narrow), linear(HIDDEN, wide)
        return SelfAttention(layer, *projections)

    def feed_forward() -> FeedForward:
        return FeedForward(linear(2 * HIDDEN), linear(2 * HIDDEN), linear(HIDDEN, 2 * HIDDEN))

    blocks = tuple(Block(norm(), mixer(kind), norm(), feed_forward()) for kind in kinds)
    return Model(normal(VOCABULARY, HIDDEN), blocks, norm(), linear(VOCABULARY))
