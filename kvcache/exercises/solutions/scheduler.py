"""A scheduler on that cache: continuous batching, preemption, and passes in flight."""

from dataclasses import dataclass

from kvcache.exercises.solutions.cache import Cache
from kvcache.spec import CacheFullError


@dataclass
class Request:
    tokens: list[int]  # its prompt, and its answer so far
    left: int  # how many more tokens its answer needs


@dataclass
class Chunk:
    """One request's part of a pass: `tokens` from index `start` on, after making the `copies`."""

    seq: str
    start: int
    tokens: list[int]
    copies: list[tuple[int, int]]


class Scheduler:
    """Decides what each pass computes. A request has a sequence in the cache while it is running.

    The engine calls `submit` when a request comes, and `cancel` if its client goes. It calls
    `schedule`, runs that pass in the pages that `cache.table` gives, and then calls `finish` for
    each of the pass's chunks. A chunk has at most `chunk_size` tokens.
    """

    def __init__(self, cache: Cache, chunk_size: int) -> None:
        self.cache, self.chunk_size = cache, chunk_size
        self.requests: dict[str, Request] = {}
        self.waiting: list[str] = []  # the next to run first
        self.running: list[str] = []  # the oldest first
        # from step 8
        # The engine now calls `schedule` again while a pass runs, and passes finish in any order.
        self.in_flight: set[str] = set()  # those with a chunk that is scheduled and not finished
        self.cancelled: set[str] = set()  # those in flight whose clients have gone
        # end

    def submit(self, seq: str, prompt: list[int], max_tokens: int) -> None:
        """A request comes. Its answer ends after exactly `max_tokens` tokens."""
        self.requests[seq] = Request(prompt, max_tokens)
        self.waiting.append(seq)

    def schedule(self) -> list[Chunk]:
        """The chunks of the next pass, with their pages reserved."""
        self.admit()
        batch = []
        for seq in list(self.running):
            if seq not in self.running:  # it has just been preempted
                continue
            # step 8: Pass over a request that is in flight. Its next token is not known yet.
            if seq in self.in_flight:
                continue
            # end
            start = self.cache.length(seq)
            tokens = self.requests[seq].tokens[start : start + self.chunk_size]
            copies = self.make_room(seq, len(tokens))
            if copies is None:
                break
            batch.append(Chunk(seq, start, tokens, copies))
            # step 8: This request is now in flight.
            self.in_flight.add(seq)
            # end
        return batch

    def admit(self) -> None:
        """Start the next waiting request if its tokens so far fit. Its answer may not."""
        room = self.cache.pool.room() * self.cache.page_size
        if self.waiting and len(self.requests[self.waiting[0]].tokens) <= room:
            seq = self.waiting.pop(0)
            self.running.append(seq)
            self.cache.begin(seq)
            self.cache.reuse(seq, self.requests[seq].tokens, None, None)

    def make_room(self, seq: str, count: int) -> list[tuple[int, int]] | None:
        """Reserve cells for `count` tokens and return the copies, or None if `seq` cannot run."""
        # step 5: While the cache is full, preempt the youngest running request: release its
        # sequence, and put it first among the waiting. That may be `seq` itself.
        while seq in self.running:
            try:
                return self.cache.reserve(seq, count)
            except CacheFullError:
                victim = self.running[-1]
            # step 8: A pass may still be using the victim's pages. Then `seq` has to wait.
            if victim in self.in_flight:
                return None
            # end
            self.running.remove(victim)
            self.cache.release(victim)
            self.waiting.insert(0, victim)
        return None
        # end

    def finish(self, chunk: Chunk, sampled: int) -> int | None:
        """A chunk has been computed, and the model chose `sampled` to follow its last token.

        Return that token for the client, or None if it is no part of the answer.
        """
        seq = chunk.seq
        # step 8: It is no longer in flight. If it was cancelled meanwhile, end it and return None.
        self.in_flight.remove(seq)
        if seq in self.cancelled:
            self.cancelled.remove(seq)
            self.end(seq)
            return None
        # end
        request = self.requests[seq]
        self.cache.commit(seq, chunk.tokens)
        if self.cache.length(seq) < len(request.tokens):  # more of its prefill is to come
            return None
        request.tokens.append(sampled)
        request.left -= 1
        if not request.left:
            self.end(seq)
        return sampled

    def cancel(self, seq: str) -> None:
        """Its client has gone."""
        # step 8: If it is in flight, its pages must stay its own until that pass has finished.
        if seq in self.in_flight:
            self.cancelled.add(seq)
            return
        # end
        self.end(seq)

    def end(self, seq: str) -> None:
        del self.requests[seq]
        if seq in self.waiting:
            self.waiting.remove(seq)
        else:
            self.running.remove(seq)
            self.cache.release(seq)
