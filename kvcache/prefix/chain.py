"""The hash chain, which gives every prefix of a sequence a name: its digest.

A prefix is its tokens and its *marks*. A mark stands where something other than token ids starts
to shape the rows: the salt and adapter at index 0, each change of media or of the stride of the
positions, and each end of a bidirectional span. Two prefixes with equal tokens and equal marks have
the same rows.

    digest(n) = SHA-256(digest(start of the block), the block's tokens up to n, its marks up to n)

A digest is asked for by its length in tokens, never by a block number. So nothing can be filed
under the wrong prefix by counting in blocks of another size.

Stores file their entries under these digests, so the bytes that are hashed must never change.
"""

import hashlib
import itertools
import struct
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from kvcache._util.arrays import Ints
from kvcache._util.buffer import Buffer
from kvcache._util.inputs import Label

Mark: TypeAlias = tuple[int, bytes]
"""An index, and what holds from that token on. Empty bytes mean plain text."""

_ROOT = bytes(32)
_HASHED_ID = np.dtype("<u4")
_MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # large odd numbers


class Media(NamedTuple):
    """The tokens `start .. stop - 1` stand for the content that `digest` names."""

    start: int
    stop: int
    digest: Label


def tagged(tag: bytes, value: Label | None) -> bytes:
    """Bytes that no other tag, type or value gives, alone or joined with others."""
    if value is None:
        return b""
    if isinstance(value, bytes):
        data = b"b" + value
    elif isinstance(value, str):
        data = b"s" + value.encode("utf-8", "surrogatepass")
    else:
        data = b"i%x" % value
    return tag + struct.pack("<Q", len(data)) + data


def scope_for(salt: Label | None, adapter: Label | None) -> bytes:
    """What sets a whole sequence apart from others with the same tokens."""
    return tagged(b"S", salt) + tagged(b"L", adapter)


def stride_in(context: bytes) -> int:
    """How far apart the positions are, from a mark with this context on."""
    stride = _untagged(b"P", context)
    return stride if isinstance(stride, int) else 1


def _untagged(tag: bytes, joined: bytes) -> Label | None:
    """Undo `tagged`: the value that has this tag, among several that were joined."""
    while joined:
        end = 9 + struct.unpack_from("<Q", joined, 1)[0]
        if joined.startswith(tag):
            kind, data = joined[9:10], joined[10:end]
            if kind == b"s":
                return data.decode("utf-8", "surrogatepass")
            return data if kind == b"b" else int(data, 16)
        joined = joined[end:]
    return None


def marks_for(media: Sequence[Media], positions: Ints | None) -> list[Mark]:
    """The marks of a prompt. Its media are in order, and plain text follows it."""
    if positions is None and not media:
        return []
    strides = np.ones(1, np.int64)
    if positions is not None:
        strides = np.append(np.diff(positions, prepend=-1), 1)
    edges = set(np.flatnonzero(np.diff(strides, prepend=1)).tolist())
    edges.update(edge for item in media for edge in (item.start, item.stop))
    marks = []
    for index in sorted(edges):
        stride = strides.item(min(index, len(strides) - 1))
        context = tagged(b"P", None if stride == 1 else stride)
        started = bisect_left(media, (index + 1,))
        if started and index < (item := media[started - 1]).stop:
            context += (
                tagged(b"M", item.digest) + tagged(b"A", item.start) + tagged(b"Z", item.stop)
            )
        marks.append((index, context))
    return marks


def with_bidirectional(
    marks: list[Mark], spans: Sequence[tuple[int, int]], tokens: Ints
) -> list[Mark]:
    """Even a span's first row depends on its last token, so its mark has a hash of all of it."""
    if not spans:
        return marks
    contexts = dict(marks)
    for edge in itertools.chain.from_iterable(spans):
        begun = bisect_left(marks, (edge + 1,))
        contexts[edge] = marks[begun - 1][1] if begun else b""
    for start, stop in spans:
        inner = between(marks, start, stop)
        content = tokens[start:stop].astype(_HASHED_ID).tobytes() + _mark_bytes(inner)
        for index in {start, *dict(inner)}:
            contexts[index] += tagged(b"B", hashlib.sha256(content).digest())
    return sorted(contexts.items())


class HashChain:
    """Owns one sequence's marks and digests. Each block is hashed once, when first needed."""

    def __init__(self, tokens: Buffer, block_size: int, scope: bytes, marks: list[Mark]) -> None:
        self.tokens = tokens
        self.block_size = block_size
        self._scope = scope
        self._marks = marks
        self._digests = [_ROOT]  # of 0, 1, 2, … whole blocks
        self._asked_last = 0, _ROOT  # a branch is looked for, and then made, under one digest

    @property
    def identity(self) -> tuple[bytes, list[Mark]]:
        """The scope and the marks, from which the same chain can be made again."""
        return self._scope, self._marks.copy()

    @property
    def adapter(self) -> Label | None:
        return _untagged(b"L", self._scope)

    def fork(self, tokens: Buffer) -> "HashChain":
        """The same chain, over a copy of its tokens."""
        # Not `copy.copy`, which imports as it runs, and so fails while Python is shutting down.
        twin = HashChain(tokens, self.block_size, self._scope, self._marks)
        twin._digests, twin._asked_last = self._digests.copy(), self._asked_last
        return twin

    @property
    def plain_from(self) -> int:
        """The index from which all tokens are plain text."""
        return self._marks[-1][0] if self._marks else 0

    def truncate(self, length: int) -> None:
        """The tokens from index `length` on will change. The marks never do."""
        self._asked_last = 0, _ROOT
        del self._digests[length // self.block_size + 1 :]

    def marks(self, start: int, stop: int) -> list[Mark]:
        """The marks of the tokens `start .. stop - 1`."""
        marks = between(self._marks, start, stop) if self._marks else []
        if start == 0 < stop and self._scope:
            own = marks.pop(0)[1] if marks and marks[0][0] == 0 else b""
            marks.insert(0, (0, self._scope + own))
        return marks

    def digest(self, length: int) -> bytes:
        """The name of the first `length >= 1` tokens."""
        if length != self._asked_last[0]:
            last = length - 1
            name = self.branch(last, self.tokens.at(last), self.marks(last, length))
            self._asked_last = length, name
        return self._asked_last[1]

    def block_digests(self, first: int, stop: int) -> list[bytes]:
        """The names of the prefixes that end with the whole blocks `first .. stop - 1`."""
        self._hash_blocks(stop)
        return self._digests[first + 1 : stop + 1]

    def fingerprints(self, length: int) -> Ints:
        """A number for each prefix of up to `length` tokens, far quicker to find than its digest.

        Two prefixes could share one, so they serve statistics and never a hit.
        """
        mixed = self.tokens.values[:length] + (np.arange(length) << 32)
        for at, context in self.marks(0, length):
            mixed[at] ^= zlib.crc32(context) << 31
        for multiplier in _MIXERS:
            mixed ^= mixed >> 29
            mixed *= multiplier
        return mixed.cumsum()

    def branch(self, length: int, token: int, marks: list[Mark]) -> bytes:
        """The name of the first `length` tokens followed by another one, with its mark if any."""
        block = length // self.block_size
        self._hash_blocks(block)
        start = block * self.block_size
        tokens = self._token_bytes(start, length) + struct.pack("<I", token)
        extras = _mark_bytes(self.marks(start, length) + marks)
        return hashlib.sha256(self._digests[block] + tokens + extras).digest()

    def _hash_blocks(self, count: int) -> None:
        size, done = self.block_size, len(self._digests) - 1
        if done >= count:
            return
        start, stop = done * size, count * size
        data, marks = self._token_bytes(start, stop), self.marks(start, stop)
        if count == done + 1 and not marks:  # as while decoding
            self._digests.append(hashlib.sha256(self._digests[-1] + data).digest())
            return
        blocks = np.frombuffer(data, f"V{4 * size}").tolist()
        for block, own in itertools.groupby(marks, key=lambda mark: mark[0] // size):
            blocks[block - done] += _mark_bytes(list(own))
        digest, sha256 = self._digests[-1], hashlib.sha256
        self._digests += [digest := sha256(digest + block).digest() for block in blocks]

    def _token_bytes(self, start: int, stop: int) -> bytes:
        return self.tokens.values[start:stop].astype(_HASHED_ID).tobytes()


def between(marks: list[Mark], start: int, stop: int) -> list[Mark]:
    return marks[bisect_left(marks, (start,)) : bisect_left(marks, (stop,))] if marks else []


def _mark_bytes(marks: list[Mark]) -> bytes:
    """What follows a block's tokens. Four bytes that no token id has set it apart from them."""
    encoded = b"".join(tagged(b"I", at) + tagged(b"C", context) for at, context in marks)
    return encoded and b"\xff" * 4 + encoded
