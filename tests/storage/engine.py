"""An engine with its own tensors and a transfer. It writes the bytes that `tests.support` does."""

import threading

import numpy as np

import kvcache as kv
from kvcache.layers import attention_layers, recurrent_layers
from tests.support import rotated, rows_of, state_after

UNWRITTEN = 0xFF  # two of these are a NaN in f16


def packed(history, count, layer):
    """The keys and values of the last `count` tokens, as NumPy rounds them to f16."""
    k, v = rows_of(history, count, layer)
    k = rotated(k, range(len(history) - count, len(history)), layer.rope) if layer.rope else k
    halves = [k] if layer.latent else [k, v]
    return [np.ascontiguousarray(x.astype(np.float32), np.float16).view(np.uint8) for x in halves]


class Engine:
    def __init__(self, layers, capacity=4096, page_size=4, **settings):
        settings = {"model_id": "toy", "tensors": "external", "transfer": self} | settings
        if "store" in settings:
            settings.setdefault("store_timeout", 60)  # a busy machine must not cause a miss
        self.cache = kv.Cache(layers, capacity, page_size=page_size, **settings)
        self.attention, self.recurrent = attention_layers(layers), recurrent_layers(layers)
        self.pools, self.threads, self.rows, self.states = self.cache.stats().pools, set(), {}, {}
        for pool in self.pools:
            for n in pool.layers:
                if pool.kind == "recurrent":
                    self.states[n] = np.full((pool.size, 2), np.nan, np.float32)
                else:
                    shapes = [(pool.size, *x.shape[1:]) for x in packed([0], 1, self.attention[n])]
                    self.rows[n] = [np.full(shape, UNWRITTEN, np.uint8) for shape in shapes]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cache.close()

    # The transfer

    def read(self, layer, cells):
        self.threads.add(threading.get_ident())
        k, *v = (half[cells] for half in self.rows[layer])
        assert not np.isnan(k.view(np.float16)).any(), "a cell that has no row was read"
        return k, *(v or [None])

    def write(self, layer, cells, k, v):
        self.threads.add(threading.get_ident())
        assert (v is None) == self.attention[layer].latent
        for half, new in zip(self.rows[layer], (k, v), strict=False):
            assert (new.dtype, new.shape) == (np.uint8, half[cells].shape)
            half[cells] = new

    def read_state(self, layer, slot):
        self.threads.add(threading.get_ident())
        assert not np.isnan(self.states[layer][slot]).any(), "a slot that has no state was read"
        return {"sum": self.states[layer][slot]}  # a view, as an engine may well give

    def write_state(self, layer, slot, state):
        self.threads.add(threading.get_ident())
        self.states[layer][slot] = state["sum"]

    # Passes

    def append(self, seq, new):
        history, start = [*seq.tokens, *new], len(seq)
        copies = seq.reserve(len(new), states=int(bool(self.recurrent)))
        for pool, cells in zip(self.pools, copies, strict=True):
            for n in pool.layers if len(cells) else ():
                for half in self.rows[n]:
                    half[cells[:, 1]] = half[cells[:, 0]]
        for n, layer in self.attention.items():
            cells = self.cache.table(n, {seq: range(start, len(history))}).slots
            for half, rows in zip(self.rows[n], packed(history, len(new), layer), strict=True):
                half[cells] = rows
        states = {}
        for n in self.recurrent:
            source, (states[seq], *_) = seq.slots()
            before = self.states[n][source] if source >= 0 else (0, 0)
            self.states[n][states[seq]] = state_after(new, before)
        self.cache.commit({seq: new}, states=states)
        return seq

    def prefill(self, seq):
        for piece in seq.chunks():
            self.append(seq, piece)
        return seq

    def assert_cold(self, seq):
        """It holds the bytes of a cold run, for all that its next token will see."""
        length, size = len(seq), self.cache.page_size
        for n, layer in self.attention.items():
            seen = min(length, layer.window - 1) if layer.window else length
            seen = length % layer.chunk if layer.chunk else seen
            if seen:
                (first, pages), indices = seq.pages(n), np.arange(length - seen, length)
                cells = pages[indices // size - first] * size + indices % size
                for half, rows in zip(self.rows[n], packed(seq.tokens, seen, layer), strict=True):
                    assert np.array_equal(half[cells], rows)
        for n in self.recurrent if length else ():
            assert self.states[n][seq.slots()[0]].tolist() == state_after(seq.tokens)

    def serve(self, prompt, answer=(), **identity):
        with self.cache.begin(prompt, **identity) as seq:
            self.assert_cold(seq)
            self.prefill(seq)
            for token in answer:
                self.append(seq, [token])
            self.assert_cold(seq)
        self.cache.check()
        return seq.reuse
