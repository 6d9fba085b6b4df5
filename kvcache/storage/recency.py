"""Which entries are stored, and which are still to be *touched*: marked as used, and evicted later.

A prefix is touched from its end to its beginning, so that its end is evicted first. Doing that at
each release would cost as much as the prefix is long. So uses are collected, and an entry that many
requests share is touched once for all of them. A round of touches begins when the releases, the
writes and the time since the last one have paid for it, which for short prefixes is at once.
"""

import collections
import enum
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kvcache.storage.folder import entry_footprint

KEYS_A_RELEASE = 16
KEYS_A_SECOND = 2000

_KEYS_AT_ONCE = 512
_REMEMBERED = 1 << 13


class Status(enum.Enum):
    STORED = enum.auto()
    """Or queued to be."""
    LOST = enum.auto()
    """It has vanished, or could not be written."""
    NEWER = enum.auto()
    """Its key holds an entry of a newer format version, which is left alone."""


@dataclass(eq=False, slots=True)
class StoredEntry:
    """What this process knows of an entry that it has written or read."""

    key: str
    nbytes: int
    links: list[str] = field(default_factory=list)
    parts: "list[StoredEntry] | None" = None
    """None if it has only been read, so that its parts and links are not known."""
    status: Status = Status.STORED
    footprint: int = field(init=False)
    """At most the bytes that it takes in a folder, with its links."""

    def __post_init__(self) -> None:
        self.footprint = entry_footprint(self.nbytes, len(self.links))

    def add_links(self, links: list[str]) -> list[str]:
        """Return those that are new."""
        linked = set(self.links)
        new = [link for link in links if link not in linked]
        self.links = self.links + new
        self.footprint = entry_footprint(self.nbytes, len(self.links))
        return new


class KnownEntries:
    """The entries lately written or read. Forgetting one costs at most a needless write.

    When the newer of two generations is full, the older is dropped.
    """

    def __init__(self) -> None:
        self._newer: dict[str, StoredEntry] = {}
        self._older: dict[str, StoredEntry] = {}

    def get(self, key: str) -> StoredEntry | None:
        return self._newer.get(key) or self._older.get(key)

    def stored(self, key: str) -> StoredEntry | None:
        """`get`, unless the entry is lost."""
        entry = self.get(key)
        return None if entry is None or entry.status is Status.LOST else entry

    def remember(self, entries: Mapping[str, StoredEntry]) -> None:
        self._newer.update(entries)
        if len(self._newer) > _REMEMBERED + len(entries):
            self._older, self._newer = self._newer, {}

    def clear(self) -> None:
        self._newer, self._older = {}, {}


class PendingTouches:
    """Owns the entries that were used and not yet touched. Only the writing thread calls it."""

    def __init__(self) -> None:
        self._used: dict[StoredEntry, int] = {}  # in the order of touching, with each one's keys
        self._keys = self._paid = 0
        self._since = 0.0
        self._round: collections.deque[StoredEntry] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._used or self._round)

    def add(self, prefix: Iterable[StoredEntry]) -> None:
        """The entries of a prefix that has just been used, from its end to its beginning."""
        used = self._used
        if not used:
            self._since = time.monotonic()
        for entry in prefix:
            self._keys -= used.pop(entry, 0)
            used[entry] = keys = 1 + len(entry.links)
            self._keys += keys

    def pay(self, keys: int) -> None:
        self._paid += keys

    def is_due(self) -> bool:
        paid = self._paid + (time.monotonic() - self._since) * KEYS_A_SECOND
        return bool(self._used) and paid >= self._keys

    def begin_round(self) -> None:
        self._round.extend(self._used)
        self._used, self._keys, self._paid = {}, 0, 0

    def next_batch(self) -> list[StoredEntry]:
        """Some entries of the round that has begun; none if it is over."""
        batch, keys = [], 0
        while self._round and keys < _KEYS_AT_ONCE:
            if (entry := self._round.popleft()).status is Status.STORED:
                batch.append(entry)
                keys += 1 + len(entry.links)
        return batch
