"""The parts of a transformer that work on each token alone, and so need no cache."""

from dataclasses import dataclass

import numpy as np

from kvcache._util.arrays import Floats


@dataclass(frozen=True)
class Linear:
    weight: Floats  # [out, in]
    bias: Floats | None = None

    def __call__(self, x: Floats) -> Floats:
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class RMSNorm:
    weight: Floats
    epsilon: float = 1e-6

    def __call__(self, x: Floats) -> Floats:
        mean_square = np.square(x).sum(axis=-1, keepdims=True) / x.shape[-1]
        normed: Floats = x / np.sqrt(mean_square + self.epsilon) * self.weight
        return normed


@dataclass(frozen=True)
class FeedForward:
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, x: Floats) -> Floats:
        return self.down(silu(self.gate(x)) * self.up(x))


def sigmoid(x: Floats) -> Floats:
    squashed: Floats = np.tanh(x / 2)  # which never overflows, as exp would
    return (squashed + 1) * np.float32(0.5)


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)
