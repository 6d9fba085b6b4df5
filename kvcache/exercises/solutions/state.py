"""That cache, for a model with both attention and recurrent layers."""

from kvcache.exercises.solutions.cache import Cache, Pool
from kvcache.spec import CacheFullError


class HybridCache(Cache):
    """Has pages for the attention layers, and `slots` slots that each take one recurrent state.

    A pass reads a sequence's state from one slot, and writes the state after its last token to
    another. Slots are held, dropped, published and evicted just as pages are.
    """

    def __init__(self, pages: int, page_size: int, slots: int) -> None:
        super().__init__(pages, page_size)
        self.states = Pool(slots)
        self.source: dict[str, int] = {}  # each sequence's state. One with no tokens has none
        self.target: dict[str, int] = {}  # between `reserve` and `commit`, its next state

    def slots(self, seq: str) -> tuple[int | None, int | None]:
        """Where a pass reads the state (None for zeros), and where it writes the next."""
        return self.source.get(seq), self.target.get(seq)

    def reserve(self, seq: str, count: int) -> list[tuple[int, int]]:
        """Reserve pages and a target slot, or neither."""
        if not self.states.room():
            raise CacheFullError("there is no room for a state")
        copies = super().reserve(seq, count)
        self.target[seq] = self.states.allocate(1)[0]
        return copies

    def commit(self, seq: str, tokens: list[int]) -> None:
        super().commit(seq, tokens)
        # step 7: The target becomes the source, and the old source is dropped. If the sequence
        # ends where a page does, publish the new state under that page's name: a checkpoint.
        if seq in self.source:
            self.states.drop(self.source[seq])
        self.source[seq] = self.target.pop(seq)
        if self.length(seq) % self.page_size == 0:
            names = self.block_hashes(seq, self.sequences[seq].tokens)
            self.states.publish(self.source[seq], names[-1])
        # end

    def fork(self, seq: str, new: str) -> None:
        super().fork(seq, new)
        # step 7: No pass writes to a source, so the two can share it.
        if seq in self.source:
            self.source[new] = self.source[seq]
            self.states.hold(self.source[new])
        # end

    def release(self, seq: str) -> None:
        super().release(seq)
        if seq in self.source:
            self.states.drop(self.source.pop(seq))

    def reuse(self, seq: str, prompt: list[int], salt: str | None, lora: str | None) -> int:
        """As in `Cache`, but a prefix needs a checkpoint at its end as well as all its pages."""
        sequence = self.sequences[seq]
        sequence.salt, sequence.lora = salt, lora
        # step 7: Find the longest such prefix. Hold its pages and its state, and fill in the
        # sequence's table, tokens and source.
        names, count = self.block_hashes(seq, prompt[:-1]), 0
        for number, name in enumerate(names):
            if name not in self.pool.by_name:
                break
            if name in self.states.by_name:
                count = number + 1
        if count:
            self.source[seq] = self.states.by_name[names[count - 1]]
            self.states.hold(self.source[seq])
        super().reuse(seq, prompt[: count * self.page_size + 1], salt, lora)
        # end
        return len(sequence.tokens)
