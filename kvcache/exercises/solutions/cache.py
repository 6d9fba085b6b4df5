"""A paged cache: block tables, reference counts, block hashes and eviction."""

import hashlib  # from step 4
from dataclasses import dataclass, field

from kvcache.spec import CacheFullError


class Pool:
    """Hands out the pages from 0 up to `size`."""

    def __init__(self, size: int) -> None:
        self.free = list(range(size))
        # from step 3
        self.refs = [0] * size  # how many sequences hold each page
        # end
        # from step 4
        self.by_name: dict[str, int] = {}  # the page that has each name
        self.names: dict[int, str] = {}  # the name of each page that has one
        # end
        # from step 5
        self.cached: list[int] = []  # named pages that nobody holds, the longest unused first
        # end

    def room(self) -> int:
        """How many pages `allocate` can give."""
        room = len(self.free)
        # step 5: Cached pages are room too, now that they can be evicted.
        room += len(self.cached)
        # end
        return room

    def allocate(self, count: int) -> list[int]:
        """Take `count` pages. If there is no room, raise CacheFullError and take none."""
        # step 2: Take them from `self.free`.
        if count > self.room():
            raise CacheFullError(f"{count} pages are wanted, and there is room for {self.room()}")
        # step 5: If too few are free, evict just enough cached pages, the least recently used
        # first. An evicted page will get new rows, so it must lose its name.
        while len(self.free) < count:
            evicted = self.cached.pop(0)
            del self.by_name[self.names.pop(evicted)]
            self.free.append(evicted)
        # end
        pages, self.free = self.free[:count], self.free[count:]
        # step 3: Each of these pages now has one holder.
        for page in pages:
            self.refs[page] = 1
        # end
        return pages
        # end

    # from step 3
    def hold(self, page: int) -> None:
        """One more sequence holds this page."""
        # step 3: Count it.
        self.refs[page] += 1
        # step 5: A page that is held must not be evicted.
        if page in self.cached:
            self.cached.remove(page)
        # end
        # end

    # end
    def drop(self, page: int) -> None:
        """A sequence has no more use for this page."""
        # step 2: It is free again.
        # step 3: Count one holder fewer. While any remain, the page is not free.
        self.refs[page] -= 1
        if self.refs[page]:
            return
        # end
        # step 4: If nobody holds it but it has a name, it keeps its rows, and is not free.
        if page in self.names:
            # step 5: It is the newest of the cached pages.
            self.cached.append(page)
            # end
            return
        # end
        self.free.append(page)
        # end

    # from step 4
    def publish(self, page: int, name: str) -> None:
        """Offer a page for reuse under this name."""
        # step 4: Two sequences may compute the same page. Let the first keep the name.
        if name not in self.by_name:
            self.names[page] = name
            self.by_name[name] = page
        # end

    # end


@dataclass
class Sequence:
    """Its committed tokens, and its block table: token `i` is in page `table[i // page_size]`.

    The table is a dict with the keys 0, 1, 2 and so on, so that step 6 can remove early entries.
    """

    tokens: list[int] = field(default_factory=list)
    table: dict[int, int] = field(default_factory=dict)
    # from step 4
    salt: str | None = None  # keeps one tenant's prompts from another's
    lora: str | None = None  # the name of its LoRA adapter, which changes every row
    # end


class Cache:
    """Keeps the books for `pages` pages of `page_size` cells. The engine has the tensors.

    For each pass the engine calls `reserve`, makes the copies that it returns, writes the new
    rows where `table` says, and calls `commit`. `seq` is a sequence's name, such as "A".
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pool, self.page_size = Pool(pages), page_size
        self.sequences: dict[str, Sequence] = {}

    def begin(self, seq: str) -> None:
        """Start a sequence with no tokens."""
        self.sequences[seq] = Sequence()

    def length(self, seq: str) -> int:
        return len(self.sequences[seq].tokens)

    def table(self, seq: str) -> dict[int, int]:
        return self.sequences[seq].table

    def reserve(self, seq: str, count: int) -> list[tuple[int, int]]:
        """See that the table has pages in which the sequence may write `count` more tokens.

        Return the (from, to) pages that the engine must copy first. If the tokens do not fit,
        raise CacheFullError and change nothing.
        """
        # step 2: Add only the pages that are missing. The last page may still have room. Nothing
        # needs copying yet, so return [].
        table, start = self.table(seq), self.length(seq)
        first, last = start // self.page_size, (start + count - 1) // self.page_size
        # The entries of the table that need a new page
        wanted = [number for number in range(first, last + 1) if number not in table]
        # step 3: If its last page is partly filled, and shared, add that entry to `wanted` too.
        if first in table and self.pool.refs[table[first]] > 1:
            wanted.append(first)
        # end
        copies: list[tuple[int, int]] = []
        for number, page in zip(wanted, self.pool.allocate(len(wanted)), strict=True):
            # step 3: A new page that replaces a shared one starts as its copy. Add that pair to
            # `copies`, and drop the old page.
            if number in table:
                copies.append((table[number], page))
                self.pool.drop(table[number])
            # end
            table[number] = page
        return copies
        # end

    def commit(self, seq: str, tokens: list[int]) -> None:
        """The engine has written the rows of these tokens."""
        sequence = self.sequences[seq]
        sequence.tokens = sequence.tokens + tokens
        # step 4: Publish each page that these tokens have filled.
        names = self.block_hashes(seq, sequence.tokens)
        for number in range((len(sequence.tokens) - len(tokens)) // self.page_size, len(names)):
            self.pool.publish(sequence.table[number], names[number])
        # end

    def release(self, seq: str) -> None:
        """End a sequence."""
        # step 2: Forget it, and drop its pages.
        table = self.sequences.pop(seq).table
        numbers = sorted(table)
        # step 5: A prefix's later pages are useless without its earlier ones. Drop them in an order
        # that has the later ones evicted first.
        numbers.reverse()
        # end
        for number in numbers:
            self.pool.drop(table[number])
        # end

    # from step 3
    def fork(self, seq: str, new: str) -> None:
        """Start `new` with the same tokens as `seq`."""
        # step 3: It gets a table of its own, which lists the same pages.
        old = self.sequences[seq]
        twin = self.sequences[new] = Sequence(list(old.tokens), dict(old.table))
        # step 4: It has the same salt and LoRA adapter too.
        twin.salt, twin.lora = old.salt, old.lora
        # end
        for page in twin.table.values():
            self.pool.hold(page)
        # end

    # end
    # from step 4
    def block_hashes(self, seq: str, tokens: list[int]) -> list[str]:
        """A name for each whole page of `tokens`, under this sequence's salt and LoRA adapter."""
        # step 4: A name must depend on all that the page's rows depend on, and on the salt.
        # `digest`, below, hashes any values.
        sequence, names = self.sequences[seq], []
        name = digest(sequence.salt, sequence.lora)
        for stop in range(self.page_size, len(tokens) + 1, self.page_size):
            name = digest(name, tokens[stop - self.page_size : stop])
            names.append(name)
        return names
        # end

    def reuse(self, seq: str, prompt: list[int], salt: str | None, lora: str | None) -> int:
        """Give a sequence that has just begun the longest prefix of its prompt that can be found.

        Return the length of that prefix. The engine then computes the rest of the prompt.
        """
        sequence = self.sequences[seq]
        sequence.salt, sequence.lora = salt, lora
        # step 4: Look its pages up by name, until one is missing. Hold them, and fill in the
        # sequence's table and tokens. The prompt's last token must be left to compute.
        for number, name in enumerate(self.block_hashes(seq, prompt[:-1])):
            if name not in self.pool.by_name:
                break
            sequence.table[number] = self.pool.by_name[name]
            self.pool.hold(sequence.table[number])
        sequence.tokens = prompt[: len(sequence.table) * self.page_size]
        # end
        return len(sequence.tokens)

    # end


# from step 4
def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


# end
