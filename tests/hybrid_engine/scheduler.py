"""A scheduler for a hybrid model that keeps up to `depth` passes in flight.

A request's working slots, one for its last token and one for each draft, are updated in place. So
one of them is handed over only when no pass in flight will write it. A checkpoint on the way is
copied into a spare slot instead.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

import kvcache as kv
from tests.hybrid_engine.worker import STOP, Job, Stream, Worker

DRAFTS, LOOKAHEAD, MAX_RUNNING, MAX_BATCH = 3, 2, 6, 48


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    guesses: list[int]
    cancel_at: int | None = None
    """Its client goes away once this many tokens are committed."""
    answer: list[int] = field(default_factory=list)
    reused: int | None = None
    """The hit when it first began."""

    @property
    def tokens(self):
        return self.prompt + self.answer


@dataclass(eq=False)
class Run:
    """A request, from one admission until its release."""

    request: Request
    seq: kv.Sequence
    stream: Stream
    in_flight: deque[int] = field(default_factory=deque)
    """The most tokens that each of its jobs in flight may compute."""
    pages_sent: Counter = field(default_factory=Counter)
    working_slots: list[int] = field(default_factory=list)
    last_slot: int | None = None
    """The working slot that had the state after the committed tokens."""
    is_preempted: bool = False


class Scheduler:
    def __init__(self, windows, capacity, page_size, depth):
        layers = [*(kv.Attention(1, 8, window=each) for each in windows), kv.Recurrent({"s": (1,)})]
        self.cache = kv.Cache(
            layers,
            capacity,
            tensors="external",
            page_size=page_size,
            sequences=MAX_RUNNING,
            checkpoints=MAX_RUNNING * (DRAFTS + 1) + 16,  # the working slots come out of these
            checkpoint_interval=64,
            max_batch=3 * MAX_BATCH,
            rewind=0,
        )
        pools = self.cache.stats().pools
        self.pool_of = [
            next(number for number, pool in enumerate(pools) if layer in pool.layers)
            for layer in range(len(windows))
        ]
        cells = [pools[number].size for number in self.pool_of]
        self.worker = Worker(windows, cells, pools[-1].size, page_size, LOOKAHEAD)
        self.depth, self.passes = depth, deque()
        self.waiting, self.running, self.ended = deque(), [], []
        self.is_admitting = True
        self.counts = self.worker.counts

    def step(self):
        """Plan a pass. The worker runs the oldest only when no more can be planned."""
        if jobs := self.schedule():
            self.passes.append(jobs)
            self.counts["passes behind two others"] += len(self.passes) > 2
        if self.passes and (not jobs or len(self.passes) == self.depth):
            jobs = self.passes.popleft()
            results = self.worker.run(list(jobs.values()))
            for (run, job), result in zip(jobs.items(), results, strict=True):
                if run in self.running:
                    self.commit(run, job, result)

    def schedule(self):
        jobs, budget, turn = {}, MAX_BATCH, 0
        while budget > DRAFTS and (turn < len(self.running) or self.admit()):
            run, turn = self.running[turn], turn + 1
            try:
                job = None if run.is_preempted else self.plan(run, budget - DRAFTS)
            except kv.CacheFullError:
                assert len(self.running) > 1 or run.in_flight, "one request must fit"
                self.preempt(self.running[-1])
                break
            if job:
                jobs[run] = job
                budget -= run.in_flight[-1]
        return jobs

    def admit(self):
        if not (self.waiting and self.is_admitting and len(self.running) < MAX_RUNNING):
            return False
        request = self.waiting[0]
        if not self.cache.admits(request.tokens):
            return False
        seq, end = self.cache.begin(request.tokens), len(request.prompt) + request.max_tokens
        if request.reused is None:
            request.reused = len(seq)
        stream = Stream(request.tokens, len(seq), seq.slots()[0], end, request.guesses)
        self.running.append(Run(self.waiting.popleft(), seq, stream))
        return True

    def plan(self, run, budget):
        seq, known, checkpoint = run.seq, len(run.request.tokens), run.seq.next_checkpoint
        latest = len(seq) + sum(run.in_flight)  # where it starts if every draft is accepted
        count = min(max(known - latest, 1), budget)
        if latest < checkpoint:
            count = min(count, checkpoint - latest)
        elif latest < known - 1:
            return None  # the cache names the next cut in the prompt once this one is committed
        most = count + DRAFTS * (latest + count >= known)
        copies = seq.reserve(latest + most + LOOKAHEAD - len(seq), states=DRAFTS + 2)
        reserved = seq.slots()[1].tolist()
        run.working_slots = run.working_slots or reserved[: DRAFTS + 1]
        (spare,) = set(reserved) - set(run.working_slots)
        self.counts["jobs planned before their token"] += latest >= known
        run.in_flight.append(most)
        pages = [self.new_pages(run, layer) for layer in range(len(self.pool_of))]
        copies = [copies[number] for number in self.pool_of]
        return Job(run.stream, count, pages, copies, run.working_slots, (checkpoint, spare))

    def new_pages(self, run, layer):
        first, pages = run.seq.pages(layer)
        sent, run.pages_sent[layer] = run.pages_sent[layer], first + len(pages)
        return {number: page for number, page in enumerate(pages.tolist(), first) if number >= sent}

    def commit(self, run, job, result):
        seq, request, tokens = run.seq, run.request, result.computed
        run.in_flight.popleft()
        checkpoint, spare = job.snapshot
        if 0 < (before := checkpoint - len(seq)) <= len(tokens):
            self.cache.commit({seq: tokens[:before]}, states={seq: spare})
            self.counts["states handed over in flight"] += bool(run.in_flight)
            tokens = tokens[before:]
        self.cache.commit({seq: tokens})
        run.last_slot = result.slot
        request.answer += result.sampled
        if STOP in result.sampled or len(request.answer) == request.max_tokens:
            self.counts["ends in flight"] += bool(run.in_flight)
            self.release(run, has_state=True)  # the worker skips the jobs of a stream that ended
            self.end(request)
        elif request.cancel_at is not None and len(seq) >= request.cancel_at:
            self.counts["cancels in flight"] += bool(run.in_flight)
            self.release(run, has_state=not run.in_flight)
            self.end(request)
        elif run.is_preempted:
            self.preempt(run)

    def preempt(self, run):
        """Wait for its jobs in flight, since its state would be lost to them."""
        run.is_preempted, self.is_admitting = True, False
        if not run.in_flight:
            self.release(run, has_state=run.last_slot is not None)
            self.waiting.appendleft(run.request)
            self.is_admitting = not self.running
            self.counts["preemptions"] += 1

    def release(self, run, has_state):
        if has_state:
            self.cache.commit({run.seq: []}, states={run.seq: run.last_slot})
        run.seq.release()
        self.running.remove(run)

    def end(self, request):
        self.ended.append(request)
        self.is_admitting = True
