"""The built-in model's forward pass over a whole sequence at once, in float64, with no cache."""

import numpy as np

from kvcache.engine.attention import SelfAttention
from tests.support import attention, rotated, stored, visible


def logits(model, tokens, format):
    x = model.embedding[tokens].astype(float)
    for block in model.blocks:
        mixer = _attention if isinstance(block.mixer, SelfAttention) else _delta_rule
        x = x + mixer(block.mixer, block.mixer_norm(x), format)
        x = x + block.feed_forward(block.feed_forward_norm(x))
    return model.head(model.norm(x))


def _attention(mixer, x, format):
    at, shape = np.arange(len(x)), (len(x), -1, mixer.layer.head_dim)
    q, k, v = (each(x).reshape(shape) for each in (mixer.query, mixer.key, mixer.value))
    k, v = stored(rotated(k, at), format), stored(v, format)
    return mixer.output(
        attention(rotated(q, at), k, v, visible(mixer.layer, at, at)).reshape(len(x), -1)
    )


def _delta_rule(mixer, x, format):
    heads, dim, _ = mixer.layer.shapes["state"]
    padded = np.pad(mixer.project(x), [(3, 0), (0, 0)])
    mixed = sum(padded[tap : tap + len(x)] * mixer.convolution[:, tap] for tap in range(4))
    mixed = (mixed / (1 + np.exp(-mixed))).reshape(len(x), 3, heads, dim)
    decay = np.exp(-mixer.forget_rate * np.log1p(np.exp(mixer.forget(x))))
    beta = 1 / (1 + np.exp(-mixer.strength(x)))
    out = np.zeros((len(x), heads, dim))
    for h in range(heads):
        memory = np.zeros((dim, dim))
        for t, (q, k, v) in enumerate(mixed[:, :, h]):
            q, k = q / np.sqrt(q @ q + 1e-6), k / np.sqrt(k @ k + 1e-6)
            erase = np.eye(dim) - beta[t, h] * np.outer(k, k)
            memory = decay[t, h] * erase @ memory + beta[t, h] * np.outer(k, v)
            out[t, h] = q @ memory
    return mixer.output(mixer.norm(out).reshape(len(x), -1))
