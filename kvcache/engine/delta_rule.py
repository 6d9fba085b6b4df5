"""A gated delta-rule layer, the linear attention of hybrid models such as Qwen3.5.

In place of a row for each token it keeps two arrays of fixed size: the last inputs of a short
convolution, and for each head a matrix that maps keys to values. Each token overwrites part of
that matrix, which is why a state cannot be rewound.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

import kvcache as kv
from kvcache._util.arrays import Floats
from kvcache.engine.parts import Linear, RMSNorm, sigmoid, silu


@dataclass(frozen=True)
class DeltaRule:
    project: Linear  # to every head's query, key and value
    convolution: Floats  # [channels, width]
    forget: Linear
    forget_rate: Floats  # [heads]
    strength: Linear
    norm: RMSNorm
    output: Linear

    @property
    def layer(self) -> kv.Recurrent:
        (channels, width), heads = self.convolution.shape, len(self.forget_rate)
        dim = channels // (3 * heads)
        return kv.Recurrent({"conv": (channels, width - 1), "state": (heads, dim, dim)})

    def __call__(
        self, x: Floats, step: kv.Step, number: int, sequences: Collection[kv.Sequence]
    ) -> Floats:
        mixed = []
        for seq in sequences:
            state, own = step.state(number, seq), x[step.rows(seq)]
            qkv = self._convolve(self.project(own), state["conv"])
            mixed.append(self._recall(own, qkv, state["state"]))
        return self.output(self.norm(np.concatenate(mixed)).reshape(len(x), -1))

    def _convolve(self, inputs: Floats, past: Floats) -> Floats:
        """A causal convolution that starts from `past`, and leaves its last inputs there."""
        line = np.concatenate([past, inputs.T], axis=1)
        past[...] = line[:, len(inputs) :]
        windows = np.lib.stride_tricks.sliding_window_view(line, self.convolution.shape[1], axis=1)
        return silu(np.einsum("ctw,cw->tc", windows, self.convolution))

    def _recall(self, x: Floats, qkv: Floats, memory: Floats) -> Floats:
        """Token by token: fade `memory`, correct what it holds under the key, and query it."""
        q, k, v = qkv.reshape(len(x), 3, len(memory), 1, -1).swapaxes(0, 1)
        q, k = (each / np.sqrt(np.square(each).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
        decay = np.exp(-self.forget_rate * np.logaddexp(0, self.forget(x)))[..., None, None]
        strength = sigmoid(self.strength(x))[..., None, None]
        out: Floats = np.empty_like(v)
        for t in range(len(x)):
            memory *= decay[t]
            memory += k[t].swapaxes(1, 2) * (strength[t] * (v[t] - k[t] @ memory))
            out[t] = q[t] @ memory
        return out[:, :, 0]
