"""A stand-in model with a real one's habits: large means, uneven channels, an odd first token."""

import functools

import numpy as np

import kvcache as kv
from kvcache.layers import attention_layers, recurrent_layers
from tests.support import attention, normal, rotated, visible

GROUP = 3
LAYER = kv.Attention(2, 64, rope=kv.Rope())


def qkv(layer, positions, seed=0, group=GROUP):
    """Its habits depend on the shapes alone, and its noise on the `seed`."""
    positions, heads, dim = np.asarray(positions), layer.kv_heads, layer.head_dim
    count, rng = len(positions), np.random.default_rng(seed)

    def rows(habit, heads, dim, mean):
        usual, first, spread = normal(3, heads, dim, seed=habit)
        x = rng.standard_normal((count, heads, dim)) * np.exp(spread / 2) * 0.5 + usual * mean
        if count and positions[0] == 0:
            x[0] = first
        return x

    q = rows(1, heads * group, dim, 0.5) * 0.5
    k, v = rows(2, heads, dim, 3), rows(3, heads, layer.v_head_dim or dim, 3)
    return rotated(q, positions, layer.rope), rotated(k, positions, layer.rope), v


@functools.cache
def calibrated(*layers, seed=100, **more):
    samples = [
        (number, *qkv(layer, range(128), seed + piece))
        for number, layer in attention_layers(layers).items()
        for piece in range(2)
    ]
    return kv.Calibration.from_samples(layers, samples, **more)


def make(layers=(LAYER,), format="tq4", capacity=4096, **settings):
    settings = {"k": format, "v": format, "calibration": calibrated(*layers)} | settings
    return kv.Cache(layers, capacity, **settings)


def feed(cache, batch, group=GROUP, check=True, **options):
    """One step. Attention must be that on the rows which are read back. Gives the last layer's."""
    with cache.step(batch) as step:
        for number in recurrent_layers(cache.layers):
            for seq in batch:
                step.state(number, seq)
        for number, layer in attention_layers(cache.layers).items():
            parts = [qkv(layer, step.positions[step.rows(s)], len(s), group) for s in batch]
            q, k, v = map(np.concatenate, zip(*parts, strict=True))
            step.write(number, k, v)
            out = step.attend(number, q, **options)
            for seq in batch if check else ():
                own = step.rows(seq)
                expected = attention(q[own], *step.read(number, seq), **options)
                np.testing.assert_allclose(out[own], expected, atol=3e-3)
    return out


def error(cache, positions, seed=7):
    """How far attention in layer 0 is from the exact one, over a text at these positions."""
    layer = cache.layers[0]
    q, k, v = qkv(layer, positions, seed)
    seq = cache.begin(range(len(q)), positions=positions)
    with cache.step({seq: range(len(q))}) as step:
        step.write(0, k, v)
        out = step.attend(0, q)
    return np.linalg.norm(out - attention(q, k, v, visible(layer, positions, positions)))
