"""Under which keys a store keeps a prefix, and how a prompt finds it again.

A key is a hash of the cache's signature, a role, and the digest of a prefix.

- A *piece* has the full pool's rows of up to `piece_size` tokens, from a multiple of that size.
- A *checkpoint* has the other pools' rows at one length.
- A *link* leads to either from a shorter prefix that it serves: from each block's end, and from
  each length where a prompt is likely to resume. So large entries are found to within a block.
- A *part* has some of the rows of a piece or a checkpoint that is too large for one value.
- A *flag*, at a block's start, says that a checkpoint is linked from inside that block.

A key only says where to look. What is found there has its tokens and marks compared.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvcache._util.arrays import Array, Mask
from kvcache.prefix.chain import HashChain
from kvcache.storage import saved_rows
from kvcache.storage.reader import Reader
from kvcache.storage.record import Record
from kvcache.storage.saved_rows import Contents, Part
from kvcache.storage.store import Entry
from kvcache.tensors.transfer import Mover

PIECE, CHECKPOINT, PART = "piece", "checkpoint", "part"
PART_BYTES = 16 << 20

_LEAST_PIECE = 256
_KEYS_AT_ONCE = 512
_REMEMBERED_KEYS = 1 << 14


class Source(NamedTuple):
    """One pool's rows of some `tokens`, which are not copied until they are asked for."""

    mover: Mover
    tokens: range
    copy: Callable[[Part], dict[str, Array]]


class Piece(NamedTuple):
    contents: Contents
    end: int
    """The length at which its rows end."""
    agreed: int
    """The length up to which their tokens are the sequence's."""


class Match(NamedTuple):
    length: int
    pieces: Callable[[int], Iterator[Piece]]
    """Reads the pieces up to a length, until one fails."""


class Keys:
    """The keys of one sequence's prefixes in the `scope` of one signature, and their entries."""

    def __init__(self, scope: bytes, chain: HashChain, key_before: dict[str, str]) -> None:
        """`key_before` is shared by all sequences. By a piece's key it has the previous one's."""
        self._scope, self.chain, self._key_before = scope, chain, key_before
        self.block = chain.block_size
        self.piece_size = -(-_LEAST_PIECE // self.block) * self.block

    def key(self, role: str, length: int) -> str:
        return hashlib.sha256(self._scope + self.chain.digest(length) + role.encode()).hexdigest()

    def of_pieces(self, length: int) -> list[str]:
        """A key names its whole prefix, so those of a shared beginning are hashed only once."""
        before, size = self._key_before, self.piece_size
        if len(before) > _REMEMBERED_KEYS:
            before.clear()
        keys = [self.key(PIECE, length)] if length else []
        for stop in reversed(range(size, length, size)):
            keys.append(before.get(keys[-1]) or before.setdefault(keys[-1], self.key(PIECE, stop)))
        return keys[::-1]

    def past(self, start: int) -> str:
        return self.key("past", start) if start else self._scope.hex()

    def marks(self, start: int, stop: int) -> dict[str, str]:
        """Hashed, since a salt may be a secret."""
        marks = self.chain.marks(start, stop)
        return {str(index): hashlib.sha256(context).hexdigest() for index, context in marks}

    def edges(self, start: int, stop: int) -> range:
        """The ends of blocks above `start` and up to `stop`."""
        return range(start // self.block * self.block + self.block, stop + 1, self.block)

    def piece(self, start: int, stop: int, exact: Iterable[int], sources: list[Source]) -> Entry:
        lengths = {*self.edges(start, stop), stop, *(n for n in exact if start < n < stop)}
        return self._entry(PIECE, start, stop, self._links(PIECE, lengths), sources)

    def checkpoint(self, served: Mask, ends: list[int], sources: list[Source]) -> Entry:
        """`served` says, for each length up to its own, whether it can resume there.

        It is linked from `ends`, and from each block's end that it serves.
        """
        length = len(served) - 1
        edges = (np.flatnonzero(served[self.block :: self.block]) + 1) * self.block
        links = self._links(CHECKPOINT, {*edges.tolist(), *ends})
        blocks = {(end - 1) // self.block * self.block for end in ends} - {0}
        flags = [self.key("flag", start) for start in sorted(blocks)]
        return self._entry(CHECKPOINT, 0, length, links + flags, sources)

    def _links(self, kind: str, lengths: set[int]) -> list[str]:
        return [self.key(f"{kind} link", length) for length in sorted(lengths)]

    def _entry(
        self, kind: str, start: int, stop: int, links: list[str], sources: list[Source]
    ) -> Entry:
        """The entry, with its parts if it needs any. No row is copied until it is built."""
        key, parts, listed = self.key(kind, stop), [], []
        if sum(each.mover.cell_bytes * len(each.tokens) for each in sources) > PART_BYTES:
            for mover, tokens, copy in sources:
                for part in saved_rows.in_parts(mover, tokens, PART_BYTES):
                    own = self.key(f"{PART} {part.start} {' '.join(part.names)}", part.stop)
                    parts.append(Entry(own, [], partial(_part, own, copy, part)))
                    listed.append([own, *part])

        def build() -> Record:
            fields = {"key": key, "past": self.past(start), "marks": self.marks(start, stop)}
            arrays = {"tokens": self.chain.tokens.values[start:stop].astype(np.int32)}
            if parts:
                return Record(kind, {**fields, "parts": listed}, dict(arrays))
            for mover, tokens, copy in sources:
                arrays |= copy(Part(tokens.start, tokens.stop, list(mover.arrays)))
            return Record(kind, fields, dict(arrays))

        return Entry(key, links, build, parts)


class Catalogue:
    """Finds what a store has of one prompt."""

    def __init__(self, reader: Reader, keys: Keys) -> None:
        self._reader, self._keys = reader, keys

    def match(self, start: int, most: int, cell_bytes: int) -> Match:
        """How far the stored pieces go on from token `start`, up to `most`. One piece is read."""
        size, nbytes = self._keys.piece_size, cell_bytes * self._keys.piece_size
        first = start // size * size
        stops = range(first + size, most + 1, size) if start < most else range(0)
        found = list(itertools.takewhile(lambda probe: probe[1], self._probe(PIECE, stops)))
        end = first + size * len(found)
        last = self._last_piece(max(start, end), min(most, end + size), nbytes)

        def pieces(length: int) -> Iterator[Piece]:
            wanted = [stop for stop, _ in found if stop - size < length]
            records = itertools.chain(self._read(PIECE, PIECE, wanted, nbytes), last)
            for at, saved in zip(itertools.count(first, size), records, strict=False):
                if (agreed := self.agreement(saved, at, length)) > at:
                    end = at + len(saved.tensors["tokens"])
                    yield Piece(self.contents(saved, end), end, agreed)
                if agreed < at + size:
                    return

        return Match(max([start, end, *(self.agreement(each, end, most) for each in last)]), pieces)

    def checkpoints(self, start: int, most: int, nbytes: int) -> Iterator[Record]:
        """Checkpoints that may serve a length above `start` and up to `most`, the longest first."""
        block, link = self._keys.block, f"{CHECKPOINT} link"
        edges = range(most // block * block, start // block * block - 1, -block)
        for at in range(0, len(edges), _KEYS_AT_ONCE):
            some = [edge for edge in edges[at : at + _KEYS_AT_ONCE] if edge]
            flagged = {0, *self._found("flag", some)}
            linked = set(self._found(link, [edge for edge in some if edge > start]))
            for edge in edges[at : at + _KEYS_AT_ONCE]:
                inside = range(max(edge, start) + 1, min(edge + block, most + 1))
                lengths = self._found(link, inside)[::-1] if edge in flagged else []
                for length in lengths + [edge] * (edge in linked):
                    yield from self._read(CHECKPOINT, link, [length], nbytes)

    def agreement(self, saved: Record, start: int, most: int) -> int:
        """The index, up to `most`, to which an entry from token `start` on equals the sequence."""
        tokens = saved.tensors.get("tokens")
        if saved.fields.get("past") != self._keys.past(start) or tokens is None or tokens.ndim != 1:
            return start
        stop = min(start + len(tokens), most)
        own = self._keys.chain.tokens.values[start:stop]
        differing = np.flatnonzero(tokens[: stop - start] != own)
        marks = set(self._keys.marks(start, stop).items()) ^ set(saved.fields["marks"].items())
        return min([stop, *(start + differing[:1]).tolist(), *(int(index) for index, _ in marks)])

    def contents(self, saved: Record, end: int) -> Contents:
        """The rows of an entry whose last token is `end - 1`. It has none if a part is gone."""
        if "parts" not in saved.fields:
            return Contents.of(saved.tensors, end)
        parts = {key: Part(*part) for key, *part in saved.fields["parts"]}
        if not all(self._reader.has(list(parts))):
            self._reader.reject("has lost a part, or that was evicted", saved.fields["key"])
            parts = {}

        def read(wanted: list[Part]) -> Iterator[dict[str, Array]]:
            keys = [key for key, part in parts.items() if part in wanted]
            return (each.tensors for each in self._reader.get(keys, PART, PART_BYTES))

        return Contents(list(parts.values()), read)

    def _last_piece(self, start: int, most: int, nbytes: int) -> list[Record]:
        """The one piece that goes on furthest from token `start`, if any does."""
        link, block = f"{PIECE} link", self._keys.block

        def within_block_after(edge: int) -> range:
            return range(edge + 1, min(edge + block, most + 1))

        # Most prompts part from what is stored in their first block, so ask for that at once.
        all_edges = self._keys.edges(start, most)
        lengths = self._found(link, sorted({*all_edges, *within_block_after(start)}))
        edges = [length for length in lengths if length in all_edges]
        inside = self._found(link, within_block_after(edges[-1])) if edges else lengths
        for length in [*inside[-1:], *edges[-1:]]:
            if found := list(self._read(PIECE, link, [length], nbytes)):
                return found
        return []

    def _read(self, kind: str, role: str, lengths: list[int], nbytes: int) -> Iterator[Record]:
        """The entries that are filed under these lengths, up to the first that is of no use."""
        keys, size = [self._keys.key(role, length) for length in lengths], self._keys.piece_size
        for key, length, saved in zip(
            keys, lengths, self._reader.get(keys, kind, nbytes), strict=False
        ):
            start = (length - 1) // size * size if kind == PIECE else 0
            if self.agreement(saved, start, length) < length:
                self._reader.reject("leads to another prefix", key)
                return
            yield saved

    def _found(self, role: str, lengths: range | list[int]) -> list[int]:
        return [length for length, there in self._probe(role, lengths) if there]

    def _probe(self, role: str, lengths: range | list[int]) -> Iterator[tuple[int, bool]]:
        for at in range(0, len(lengths), _KEYS_AT_ONCE):
            some = lengths[at : at + _KEYS_AT_ONCE]
            found = self._reader.has([self._keys.key(role, n) for n in some])
            yield from zip(some, found, strict=True)


def _part(key: str, copy: Callable[[Part], dict[str, Array]], part: Part) -> Record:
    return Record(PART, {"key": key}, copy(part))


def first_served(served: Mask) -> int:
    """Where the unbroken stretch of lengths that a checkpoint serves begins; at least 1."""
    return max(served.tobytes().rfind(0), 0) + 1


def scope_of(signature: dict[str, Any], whole_layers: list[int], block_size: int) -> bytes:
    """`whole_layers` are those in the full pool, which a window's are if they save nothing."""
    described = json.dumps([signature, whole_layers, block_size], sort_keys=True)
    return hashlib.sha256(described.encode()).digest()
