"""A small cache of another design than the library's, with faults that can be switched on.

Rows are objects that sequences share, prefixes are a dict of block hashes, and a window drops the
rows behind it. With no fault it keeps the whole contract.
"""

import copy
from dataclasses import dataclass, field

import numpy as np

import kvcache as kv
from kvcache.conformance import Adapter, Refused, Setup
from tests.support import attention, rotated

FULL = kv.Attention(1, 8, rope=kv.Rope(10.0, dims=4))
WINDOW = kv.Attention(1, 8, rope=kv.Rope(10.0, dims=4), window=6)
STATE = kv.Recurrent({"state": (2,)})
BLOCK, INTERVAL, REWIND = 4, 8, 2
SETUPS = [
    Setup(
        layers, 64, block_size=BLOCK, checkpoint_interval=INTERVAL, rewind=REWIND, promises=promises
    )
    for layers, promises in [
        ([FULL], ["room", "reuse", "rewind", "guards"]),
        ([WINDOW], ["reuse", "rewind", "guards"]),
        ([FULL, STATE], ["reuse", "rewind", "guards"]),
    ]
]


@dataclass(eq=False)
class Cell:
    token: int
    position: int
    k: np.ndarray
    v: np.ndarray


@dataclass
class Seq:
    names: list  # the identity of each token of the prompt, after the salt and adapter
    cells: list = field(default_factory=list)
    gone: int = 0  # rows behind the window
    state: dict | None = None
    clean: bool = True
    prompt: int = 0
    pin: "Seq | None" = None

    def copy(self):
        return Seq(
            list(self.names), list(self.cells), self.gone, self.state, self.clean, self.prompt
        )


class Toy(Adapter):
    setups = SETUPS
    fault = None

    def __init__(self, setup):
        super().__init__(setup)
        self.layer, self.recurrent = setup.layers[0], len(setup.layers) > 1
        self.live, self.prefixes, self.leaked, self.cached = {}, {}, 0, 0

    def bug(self, name):
        return self.fault == name

    def key(self, seq, length):
        names = seq.names[: length + 1]
        if self.bug("block hash leaves out its parent") and length > BLOCK:
            names = [names[0], length, *names[-BLOCK:]]
        if self.bug("a hash hit does not compare tokens"):
            return (
                repr(names[0]),
                length,
                sum(name[0] for name in names[1:]),
                *(n[1:] for n in names[1:]),
            )
        return repr(names)

    def begin(self, seq, prompt, salt=None, adapter=None, media=(), positions=None):
        scope = (salt, None if self.bug("adapter is not hashed") else adapter)
        if self.bug("salt and adapter are not told apart"):
            scope = (salt or "") + (adapter or "")
        names = [scope]
        for i, token in enumerate(prompt):
            image = [
                (a, b, d[self.bug("digest loses its first byte") :])
                for a, b, d in media
                if a <= i < b
            ]
            position = positions[i] if positions and not self.bug("positions are not hashed") else i
            names.append((token, position, repr(image)))
        new = Seq(names, prompt=len(prompt))
        for length in range(len(prompt) - (not self.bug("the whole prompt is reused")), 0, -1):
            if found := self.prefixes.get(self.key(new, length)):
                new.cells, new.gone, new.state = found.cells[:length], found.gone, found.state
                if self.has_rows(new, length, new.names[min(length + 1, len(prompt))][1]):
                    break
                new.cells, new.gone, new.state = [], 0, None
        self.live[seq] = new
        return len(new.cells)

    def has_rows(self, seq, length, position=None):
        if not seq.gone or not length:
            return True
        last = seq.cells[length - 1].position + 1
        position = last if position is None else min(position, last)
        return seq.gone <= length and position - seq.cells[seq.gone - 1].position >= WINDOW.window

    def publish(self, seq, start):
        if not seq.clean and not self.bug("edited rows are offered"):
            return
        stop = len(seq.cells)
        if self.bug("a resend behind the window misses") and self.layer.window:
            for length in range(1, stop - 2 * WINDOW.window):
                self.prefixes.pop(self.key(seq, length), None)
        for length in [stop] if self.recurrent else range(start + 1, stop + 1):
            filed = length
            if (
                self.bug("one list of hashes, two block sizes")
                and self.recurrent
                and length % INTERVAL == 0
            ):
                filed = length // INTERVAL * BLOCK
            self.prefixes[self.key(seq, filed)] = self.kept(seq, length)
        if self.bug("state is taken from the nearest checkpoint") and self.recurrent:
            self.prefixes.setdefault(self.key(seq, stop - 1), self.kept(seq, stop))

    def kept(self, seq, length):
        kept = seq.copy()
        kept.gone = (
            min(seq.gone, max(length - WINDOW.window, 0)) if length < len(seq.cells) else seq.gone
        )
        return kept

    def used(self):
        return len({id(cell) for seq in self.live.values() for cell in seq.cells}) + self.leaked

    def step(self, feed):
        seq = self.live[feed.seq]
        taken = self.used() + self.cached * self.bug("cached cells are never evicted")
        if taken + len(feed.tokens) > self.setup.capacity:
            if self.bug("a refused step keeps its state") and self.recurrent:
                seq.state = feed.advance(1, seq.state)
            raise Refused("full")
        seq.cells += map(Cell, feed.tokens, feed.positions, feed.k[0], feed.v[0])
        more = [(c.token, c.position, "[]") for c in seq.cells[len(seq.names) - 1 :]]
        seq.names += more
        if self.recurrent:
            new = feed.advance(1, seq.state)
            if self.bug("a shared state is written in place") and seq.state:
                seq.state.update(new)
            else:
                seq.state = new
        out = self.attend(seq, feed)
        self.publish(seq, feed.start)
        if self.layer.window and len(seq.cells) > REWIND:
            slack = 0 if self.bug("nothing is kept for a rejected draft") else REWIND
            oldest = seq.cells[-1 - slack].position - WINDOW.window
            seq.gone = max(seq.gone, sum(cell.position <= oldest for cell in seq.cells))
        return {0: out}

    def attend(self, seq, feed):
        cells = seq.cells[seq.gone :]
        distance = np.subtract.outer(feed.positions, [cell.position for cell in cells])
        mask = np.tri(*distance.shape, len(cells) - len(feed.tokens), dtype=bool)
        if self.bug("the mask goes by position alone"):
            mask = distance >= 0
        if self.layer.window:
            mask &= distance < WINDOW.window + self.bug("the window is one too wide")
        return attention(
            feed.q[0], np.array([c.k for c in cells]), np.array([c.v for c in cells]), mask
        )

    def abort(self, feeds):
        for feed in feeds:
            before, prefixes = self.live[feed.seq], dict(self.prefixes)
            self.live[feed.seq] = before.copy()
            try:
                self.step(feed)
            finally:
                self.live[feed.seq] = before
                if not self.bug("aborted rows are offered"):
                    self.prefixes = prefixes
            self.leaked += self.bug("an abort leaks a cell")

    def fork(self, seq, new):
        self.live[new] = self.live[seq].copy()

    def checkpoint(self, seq):
        self.live[seq].pin = self.live[seq].copy()

    def truncate(self, name, length):
        seq = self.live[name]
        if not length:
            seq.gone, seq.state = 0, None
        elif seq.pin and len(seq.pin.cells) == length:
            seq.gone, seq.state = seq.pin.gone, seq.pin.state
        elif self.recurrent and length < len(seq.cells) and not self.bug("a state is truncated"):
            raise Refused(
                "no state", nearest=length - 1 if self.bug("nearest does not work") else 0
            )
        elif not self.has_rows(seq, length) and not self.bug("truncation ignores the window"):
            raise Refused("evicted", nearest=0)
        del seq.cells[length:], seq.names[length + 1 :]
        seq.gone, seq.prompt = min(seq.gone, length), 0
        if seq.pin and len(seq.pin.cells) > length:
            seq.pin = None

    def edit(self, name, start, stop, to):
        seq = self.live[name]
        inside = [start <= c.position and (stop is None or c.position < stop) for c in seq.cells]
        after = [
            to(c.position) if hit else c.position for c, hit in zip(seq.cells, inside, strict=True)
        ]
        left = [position for position in after if position is not None]
        if self.recurrent or seq.gone or seq.prompt > len(seq.cells):
            raise Refused("cannot edit")
        if min(left, default=0) < 0 or (
            left != sorted(left) and not self.bug("tokens may be reordered")
        ):
            raise Refused("out of order")
        if after != [cell.position for cell in seq.cells]:
            pairs = zip(seq.cells, after, strict=True)
            seq.cells = [self.moved(cell, at) for cell, at in pairs if at is not None]
            seq.names[1:] = [(cell.token, cell.position, "[]") for cell in seq.cells]
            seq.clean, seq.pin, seq.prompt = False, None, 0

    def moved(self, cell, position):
        if position == cell.position:
            return cell
        delta, rope = position - cell.position, self.layer.rope
        if self.bug("keys turn the wrong way"):
            delta = -delta
        if self.bug("the whole head is rotated"):
            rope = kv.Rope(10.0)
        new = cell if self.bug("shared cells are moved in place") else copy.copy(cell)
        new.position, new.k = position, rotated(cell.k[None], [delta], rope)[0]
        new.stale = cell.k
        return new

    def remove(self, seq, start, stop):
        self.edit(seq, start, stop, lambda position: None)

    def shift(self, seq, start, stop, delta):
        self.edit(seq, start, stop, lambda position: position + delta)

    def divide(self, seq, start, stop, divisor):
        self.edit(seq, start, stop, lambda position: position // divisor)

    def release(self, seq):
        self.cached += len(self.live.pop(seq).cells)

    def save(self, seq):
        saved = copy.deepcopy(self.live[seq].copy())
        for cell in saved.cells if self.bug("a save has the keys from before a shift") else ():
            cell.k = getattr(cell, "stale", cell.k)
        if self.bug("a save leaves the state out"):
            saved.state = None
        return saved

    def restore(self, new, saved):
        if self.used() + len(saved.cells) > self.setup.capacity:
            if self.bug("a failed load clobbers a sequence") and self.live:
                next(iter(self.live.values())).cells.clear()
            raise Refused("full")
        self.live[new] = copy.deepcopy(saved)

    def read(self, name, layer):
        seq = self.live[name]
        k, v = (np.array([getattr(cell, half) for cell in seq.cells[seq.gone :]]) for half in "kv")
        return (np.round(k * 4) / 4 if self.bug("a coarser format is used in silence") else k), v

    def state(self, seq, layer):
        return self.live[seq].state

    def positions(self, seq):
        return [cell.position for cell in self.live[seq].cells]

    def token_at(self, seq, position):
        below = [cell for cell in self.live[seq].cells if cell.position <= position]
        if below and self.bug("a tie goes to the first token"):
            return max(below, key=lambda cell: cell.position).token
        return below[-1].token if below else -1


def with_fault(name):
    return type("Faulty", (Toy,), {"fault": name})
