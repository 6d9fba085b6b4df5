"""An attention layer. Full or windowed, it makes the same two calls: `write`, then `attend`."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import kvcache as kv
from kvcache._util.arrays import Array, Floats
from kvcache.engine.parts import Linear, RMSNorm
from kvcache.layers import rope_speeds


@dataclass(frozen=True)
class SelfAttention:
    layer: kv.Attention
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None

    def __call__(
        self, x: Floats, step: kv.Step, number: int, sequences: Collection[kv.Sequence]
    ) -> Floats:
        heads = (len(x), -1, self.layer.head_dim)
        q, k, v = (project(x).reshape(heads) for project in (self.query, self.key, self.value))
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        turns = np.exp(1j * step.positions[:, None, None] * self._frequencies).astype(np.complex64)

        step.write(number, _rotate(k, turns), v)
        mixed = step.attend(number, _rotate(q, turns))
        return self.output(mixed.reshape(len(x), -1))

    @cached_property
    def _frequencies(self) -> Array:
        return rope_speeds(self.layer.rope or kv.Rope(), self.layer.head_dim)


def _rotate(x: Floats, turns: Array) -> Floats:
    """RoPE: a head's two halves are the real and imaginary parts of numbers that turn."""
    half = x.shape[-1] // 2
    turned = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([turned.real, turned.imag], axis=-1)
