"""This library's cache with its own tensors, in every mix of layers and every format."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import kvcache as kv
from kvcache._util.arrays import Array
from kvcache.conformance.adapter import PROMISES, Feed, Refused, Setup
from kvcache.conformance.adapters.library import LibraryAdapter
from kvcache.layers import Layer, attention_layers, recurrent_layers
from kvcache.tensors.formats.table import FORMATS

_KINDS = ("full", "window", "chunk", "recurrent")
MIXES = [mix for size in range(1, 5) for mix in itertools.combinations(_KINDS, size)]
_TOLERANCE = {"f32": 1e-5, "f16": 5e-4, "bf16": 4e-3, "q8_0": 0.01, "q5_1": 0.06, "q5_0": 0.08}
_TOLERANCE |= {
    "fp8": 0.06,
    "q4_1": 0.12,
    "q4_0": 0.15,
    "iq4_nl": 0.15,
}
_TOLERANCE |= {f"r{name}": 1.5 * _TOLERANCE[name] for name in ("q8_0", "q5_0", "q4_0")}
# One row in millions has a rotated value far past the top level. A wrong row is off by 1.4.
_TOLERANCE |= {"tq4": 0.5, "tq3": 0.65}


def random_layers(kinds: tuple[str, ...], random: Random) -> list[Layer]:
    def attention(**rule: Any) -> kv.Attention:
        ropes = [kv.Rope(), kv.Rope(100.0, dims=8, interleaved=True), kv.Rope(dims=0), None]
        return kv.Attention(
            random.choice([1, 2]), 32, rope=random.choices(ropes, [9, 6, 1, 1])[0], **rule
        )

    layers: list[Layer] = []
    for kind in kinds:
        if kind == "recurrent":
            layers.append(kv.Recurrent({"conv": (2, 3), "state": (4,)}))
        else:
            layers.append(
                attention(**({} if kind == "full" else {kind: random.choice([1, 4, 7, 8])}))
            )
    first, last = layers[0], layers[-1]
    if isinstance(first, kv.Attention) and isinstance(last, kv.Recurrent) and first.kv_heads == 2:
        layers[0] = kv.Parallel(first, last)
    extra = random.choice([None, None, "window", "shared"])
    if extra == "window" and "window" in kinds:
        layers.append(attention(window=12))
    elif extra == "shared":
        layers += [None, kv.Shared(0) if isinstance(first, kv.Attention) else None]
    return layers


def _setups() -> Iterator[Setup]:
    random = Random(0)
    pairs = [(name, name) for name in FORMATS] + [("q8_0", "tq4")]
    for (k, v), mix in itertools.product(pairs, MIXES):
        caching = random.random() < 0.9
        checkpoints = random.choice([0, 1, 2, 2, 4])
        stored = caching and checkpoints > 0 and random.random() < 0.4
        eviction = random.choice(["lru", "lru", "adaptive"])
        broken = {"reuse": not caching, "block_reuse": not caching, "store": not stored}
        yield Setup(
            random_layers(mix, random),
            random.choice([24, 64, 64, 160]),
            block_size=random.choice([1, 3, 4, 16]),
            checkpoint_interval=random.choice([5, 8, 32]),
            sequences=random.choice([1, 2, 3]),
            max_batch=random.choice([4, 12]),
            checkpoints=checkpoints,
            rewind=random.choice([0, 1, 3]),
            exact_recent=0 if FORMATS[v].exact else random.choice([0, 0, 1, 5]),
            tolerance=max(_TOLERANCE[k], _TOLERANCE[v]),
            exact_moves=True,
            promises=[promise for promise in PROMISES if not broken.get(promise)],
            options={"k": k, "v": v, "prefix_caching": caching, "eviction": eviction},
        )
    for name in ("f32", "q8_0"):
        latent = kv.Attention(1, 64, v_head_dim=32, latent=True, rope=kv.Rope(dims=32))
        yield Setup(
            [latent],
            64,
            tolerance=_TOLERANCE[name],
            exact_moves=True,
            promises=PROMISES,
            options={"k": name},
        )


class OwnCache(LibraryAdapter):
    setups = tuple(_setups())
    examples = len(setups)
    timeout = 60.0  # a first step compiles its kernels

    def __init__(self, setup: Setup) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._file = Path(self._folder.name, "sequence")
        self._store = self._folder.name if "store" in setup.promises else None
        self._settings: dict[str, Any] = {"model_id": "oracle"}
        if self._store:
            self._settings |= {"store": self._store, "store_timeout": self.timeout}
        super().__init__(setup, **self._settings)

    def compute(self, step: kv.Step, feeds: list[Feed]) -> list[dict[int, Any]]:
        for number, layer in attention_layers(self.setup.layers).items():
            k = np.concatenate([feed.k[number] for feed in feeds])
            v = np.concatenate([feed.v[number] for feed in feeds])
            step.write(number, k, None if layer.latent else v)
        out = {n: step.attend(n, np.concatenate([f.q[n] for f in feeds])) for n in feeds[0].q}
        for number, feed in itertools.product(recurrent_layers(self.setup.layers), feeds):
            state = step.state(number, self.live[feed.seq])
            for name, new in feed.advance(number, state).items():
                state[name] = new
        rows = [step.rows(self.live[feed.seq]) for feed in feeds]
        return [{number: each[own] for number, each in out.items()} for own in rows]

    def shift(self, seq: int, start: int, stop: int | None, delta: int) -> None:
        self.live[seq].shift(start, stop, delta)

    def divide(self, seq: int, start: int, stop: int | None, divisor: int) -> None:
        self.live[seq].divide(start, stop, divisor)

    def save(self, seq: int) -> bytes:
        self.live[seq].save(self._file)
        return self._file.read_bytes()

    def restore(self, new: int, saved: bytes) -> None:
        self._file.write_bytes(saved)
        self.live[new] = self.cache.load(self._file)

    def restart(self) -> None:
        self.cache.close()
        self.cache = self.new_cache(**self._settings)

    def reload_weights(self, adapter: str | None) -> None:
        """`clear` leaves a store as it is, so there new weights need a new `model_id`."""
        if not self._store:
            super().reload_weights(adapter)
        elif self.live:
            raise Refused("a new model_id needs a new cache")
        else:
            self._settings["model_id"] += ", reloaded"
            self.restart()

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        return self.live[seq].read(layer)

    def state(self, seq: int, layer: int) -> Mapping[str, Array]:
        return dict(self.live[seq].state(layer))

    def close(self) -> None:
        super().close()
        self._folder.cleanup()
