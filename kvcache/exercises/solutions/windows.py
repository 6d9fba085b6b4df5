"""That cache, for sliding-window layers."""

from kvcache.exercises.solutions.cache import Cache


class WindowCache(Cache):
    """For layers in which a token sees only the last `window` tokens, counting itself."""

    def __init__(self, pages: int, page_size: int, window: int) -> None:
        super().__init__(pages, page_size)
        self.window = window

    def first_needed(self, length: int) -> int:
        """The first entry of its table that a sequence of this length needs in order to go on."""
        # step 6: Its next token has the index `length`. Which is the first token that it sees?
        return max(length + 1 - self.window, 0) // self.page_size
        # end

    def commit(self, seq: str, tokens: list[int]) -> None:
        super().commit(seq, tokens)
        # step 6: Take the pages that have left the window out of the table, and drop them.
        table, first = self.table(seq), self.first_needed(self.length(seq))
        for number in sorted(table):
            if number < first:
                self.pool.drop(table.pop(number))
        # end

    def reuse(self, seq: str, prompt: list[int], salt: str | None, lora: str | None) -> int:
        """As in `Cache`, but a prefix needs only the pages of its last window."""
        sequence = self.sequences[seq]
        sequence.salt, sequence.lora = salt, lora
        # step 6: Earlier pages may be gone, so try each whole number of pages, the most first.
        # Hold only the pages that are needed, and fill in the sequence's table and tokens.
        names = self.block_hashes(seq, prompt[:-1])
        for count in range(len(names), 0, -1):
            needed = range(self.first_needed(count * self.page_size), count)
            if all(names[number] in self.pool.by_name for number in needed):
                for number in needed:
                    sequence.table[number] = self.pool.by_name[names[number]]
                    self.pool.hold(sequence.table[number])
                sequence.tokens = prompt[: count * self.page_size]
                break
        # end
        return len(sequence.tokens)
