"""A small engine with the parts in which real schedulers go wrong, and faults to plant in it.

It plans a pass while the last is in flight, preempts by priority, verifies trees of drafts, keeps
a drafter's rows and a recurrent state, and offloads blocks to a second tier.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

import kvcache as kv
from kvcache.conformance import Chunk, DeviceError, SchedulerAdapter, Setup

TARGET, DRAFTER, STATE = range(3)
LAYERS = kv.Attention(1, 8), kv.Attention(1, 8), kv.Recurrent({"state": (4,)})
BLOCK, HOST_BLOCKS, LOOKAHEAD = 4, 40, 2
TREE = [-1, -1, 0, 1]


@dataclass(eq=False)
class Request:
    number: int
    tokens: list[int]
    prompt_length: int
    end: int
    rank: tuple[int, int]
    salt: str | None
    adapter: str | None
    stop_token: int | None
    is_cancelled: bool = False
    may_load: bool = True


@dataclass(eq=False)
class Progress:
    """The worker's record of a run. It is ahead of the scheduler's."""

    tokens: list[int]
    computed: int
    state: tuple | None


@dataclass(eq=False)
class Run:
    """A request, from one admission until its blocks are freed."""

    request: Request
    scope: tuple
    slot: int
    table: list[int] = field(default_factory=list)
    computed: int = 0
    in_flight: deque[int] = field(default_factory=deque)
    progress: Progress | None = None
    load: tuple | None = None
    """The transfer that it waits for, and the keys of its blocks."""


def cells(*blocks):
    parts = [*itertools.product((TARGET, DRAFTER), range(BLOCK)), (STATE,)]
    return [(block, *part) for block in blocks for part in parts]


class ToyScheduler(SchedulerAdapter):
    setups = tuple(
        Setup(LAYERS, 80, options={"tree": tree, "offload": offload}, promises=["room"])
        for offload in (False, True)
        for tree in ([], TREE)
    )
    streams = "compute", "load", "store"
    may_fail = streams
    fault = None

    def bug(self, name):
        return name == self.fault

    def __init__(self, setup, oracle):
        super().__init__(setup, oracle)
        self.tree, self.offloads = setup.options["tree"], setup.options["offload"]
        self.size = setup.capacity // BLOCK
        self.free, self.references = dict.fromkeys(range(self.size)), Counter()
        self.cached, self.slots = {}, list(range(setup.sequences))
        self.host, self.host_free = {}, [("host", n) for n in range(HOST_BLOCKS)]
        self.stores, self.abandoned, self.slot_tables = [], [], {}
        self.waiting, self.running, self.passes = [], [], deque()
        self.versions = Counter()

    # What the oracle calls

    def submit(
        self, request, prompt, max_tokens, salt=None, adapter=None, priority=0, stop_token=None
    ):
        lengths, rank = (len(prompt), len(prompt) + max_tokens), (priority, request)
        self.waiting.append(Request(request, prompt, *lengths, rank, salt, adapter, stop_token))

    def cancel(self, number):
        for run in [run for run in self.running if run.request.number == number]:
            run.request.is_cancelled = True
            if self.bug("a cancel publishes what its pass in flight was to write"):
                self.publish(
                    run, min(run.computed + sum(run.in_flight), len(run.request.tokens) - 1)
                )
            if self.bug("a cancel leaks what its pass in flight writes to") and run.in_flight:
                run.table.pop()
            self.release(run)
        self.waiting = [request for request in self.waiting if request.number != number]

    def tick(self):
        self.end_transfers()
        if jobs := self.schedule():
            self.passes.append((jobs, self.oracle.launch(lambda: self.compute(jobs))))
        if self.passes and (not jobs or len(self.passes) > 1):
            self.collect(*self.passes.popleft())

    def reload_weights(self, adapter):
        if adapter:
            self.versions[adapter] += not self.bug("a reloaded adapter keeps its name")
            return
        if not self.bug("running requests publish old rows after a reload"):
            self.restart_all()
        if not self.bug("a reload keeps the cached blocks"):
            self.cached.clear()
        self.oracle.synchronize()
        if not self.bug("a store in flight outlives a reload"):
            self.end_transfers()
        if not self.bug("a reload keeps the offloaded blocks"):
            self.host_free += self.host.values()
            self.host.clear()

    def used(self):
        host = HOST_BLOCKS - len(self.host_free) - len(self.host)
        return self.size - len(self.free) + self.setup.sequences - len(self.slots) + host

    # Blocks

    def keys(self, run, length):
        """One for each whole block. A drafter's row depends on the token after it too."""
        after = not self.bug("a block's key leaves out the token that the drafter saw")
        tokens = run.request.tokens
        return [(run.scope, *tokens[: stop + after]) for stop in range(BLOCK, length + 1, BLOCK)]

    def hold(self, block):
        self.references[block] += 1
        self.free.pop(block, None)
        return block

    def drop(self, blocks):
        for block in reversed(blocks):
            self.references[block] -= 1
            if self.references[block] <= 0:
                self.free[block] = None

    def grow(self, run, length):
        if (count := -(-length // BLOCK) - len(run.table)) > len(self.free):
            return False
        new = [self.hold(next(iter(self.free))) for _ in range(count)]
        if new:
            self.cached = {key: block for key, block in self.cached.items() if block not in new}
        run.table += new
        return True

    def publish(self, run, length):
        for key, block in zip(self.keys(run, length), run.table, strict=False):
            if key not in self.cached:
                self.cached[key] = block
                self.store(key, block)

    def release(self, run):
        self.running.remove(run)
        self.slots.append(run.slot)
        if run.load and not self.bug("blocks are freed while a load writes to them"):
            self.abandoned.append(run)
        else:
            self.drop(run.table)

    # The second tier

    def store(self, key, block):
        if not self.offloads or key in self.host or any(key == each[1] for each in self.stores):
            return
        loading = {key for run in self.running + self.abandoned if run.load for key in run.load[1]}
        if self.bug("an offloaded block is evicted while it is loaded"):
            loading = set()
        if not self.host_free and (old := next((k for k in self.host if k not in loading), None)):
            self.host_free.append(self.host.pop(old))
        if self.host_free:
            place = self.host_free.pop()
            task = self.oracle.launch(lambda: self.oracle.copy(cells(block), cells(place)), "store")
            held = [] if self.bug("a block is reused while it is stored") else [self.hold(block)]
            self.stores.append((task, key, place, held))

    def start_load(self, run, keys):
        first = len(run.table)
        self.grow(run, (first + len(keys)) * BLOCK)
        sources, targets = cells(*map(self.host.get, keys)), cells(*run.table[first:])
        after = [] if self.bug("a load overtakes a finished request's pass") else ["compute"]
        run.load = (
            self.oracle.launch(lambda: self.oracle.copy(sources, targets), "load", after),
            keys,
        )

    def end_transfers(self):
        while self.stores and self.stores[0][0].done():
            task, key, place, held = self.stores.pop(0)
            self.drop(held)
            if task.failed and not self.bug("a failed store is offered"):
                self.host.pop(key, None)
                self.host_free.append(place)
            else:
                self.host[key] = place
        for run in [run for run in self.abandoned if run.load[0].done()]:
            self.abandoned.remove(run)
            self.drop(run.table)
        for run in [run for run in self.running if run.load and run.load[0].done()]:
            (task, keys), run.load = run.load, None
            if not task.failed or self.bug("a failed load is used"):
                self.start(run)
            elif self.bug("a failed load is waited for for ever"):
                run.load = task, keys
            else:
                if self.bug("a failed load leaks its blocks"):
                    del run.table[-len(keys) :]
                run.request.may_load = False
                self.preempt(run)

    # The scheduler

    def admit(self):
        request = min(self.waiting, key=lambda each: each.rank, default=None)
        if not (request and self.slots and len(self.free) > len(request.tokens) // BLOCK + 1):
            return False
        self.waiting.remove(request)
        scope = request.salt, request.adapter, self.versions[request.adapter]
        self.running.append(run := Run(request, scope, self.slots.pop()))
        keys = self.keys(run, len(request.tokens) - 1)
        for key in itertools.takewhile(self.cached.__contains__, keys):
            run.table.append(self.hold(block := self.cached[key]))
            if self.bug("a hit on a running request's block takes no reference"):
                self.references[block] -= self.references[block] > 1
        offloaded = list(itertools.takewhile(self.host.__contains__, keys[len(run.table) :]))
        if offloaded and request.may_load:
            self.start_load(run, offloaded)
        else:
            self.start(run)
        return True

    def start(self, run):
        tokens, run.computed = run.request.tokens, len(run.table) * BLOCK
        state = (run.table[-1], STATE) if run.table else None
        is_resumed = len(tokens) > run.request.prompt_length
        if is_resumed and self.bug("a resumed request trusts the state in its slot"):
            state = "slot", run.slot
        if is_resumed and self.bug("a resumed request computes only its prompt again"):
            tokens = tokens[: max(run.request.prompt_length, run.computed + 1)]
        run.progress = Progress(list(tokens), run.computed, state)

    def schedule(self):
        jobs, budget, turn = {}, self.setup.max_batch, 0
        while budget and (turn < len(self.running) or self.admit()):
            run, turn = self.running[turn], turn + 1
            if run.load:
                continue
            known, latest = len(run.request.tokens), run.computed + sum(run.in_flight)
            count = min(max(known - latest, 1), budget, self.setup.max_batch // 2)
            drafts = len(self.tree) * (latest + count >= known)
            room = latest + count + drafts + LOOKAHEAD * bool(drafts)
            if drafts and self.bug("no room is kept for the drafter's guesses"):
                room -= LOOKAHEAD + len(self.tree) // 2
            if not self.grow(run, room):
                if len(self.running) > 1:
                    victim = max(self.running, key=lambda each: each.request.rank)
                    self.preempt(victim, is_planned=bool(jobs.pop(victim, None)))
                break
            run.in_flight.append(count + drafts)
            jobs[run] = count, list(run.table)
            self.slot_tables[run.slot] = list(run.table)
            budget -= count
            if self.bug("a block is stored before its pass has run"):
                for each in zip(
                    self.keys(run, min(latest + count, known - 1)), run.table, strict=False
                ):
                    self.store(*each)
        return jobs

    def preempt(self, run, is_planned=False):
        if is_planned and self.bug("a request that is taken out of a pass publishes its chunk"):
            self.publish(run, min(run.computed + sum(run.in_flight), len(run.request.tokens) - 1))
        if not (is_planned and self.bug("a request that is taken out of a pass is lost")):
            self.waiting.append(run.request)
        if run.in_flight and self.bug("a preemption frees its blocks twice"):
            self.drop(run.table)
        self.release(run)

    def restart_all(self):
        for run in list(self.running):
            self.preempt(run)

    def collect(self, jobs, task):
        try:
            results = task.result()
        except DeviceError:
            if not self.bug("the pass behind a failed one is trusted"):
                self.restart_all()
            return
        for run, (computed, sampled) in results.items():
            request = run.request
            if run not in self.running:
                is_back = any(other.request is request for other in self.running)
                if is_back and self.bug("a token from before a preemption is sent twice"):
                    self.oracle.reply(request.number, sampled)
                if request.is_cancelled and self.bug("a cancelled pass publishes freed blocks"):
                    self.publish(run, min(computed, len(request.tokens) - 1))
                continue
            run.in_flight.popleft()
            sampled = sampled[: request.end - len(request.tokens)]
            if has_stopped := request.stop_token in sampled:
                stop = sampled.index(request.stop_token) + 1
                sampled = sampled if self.bug("drafts are sent after the stop") else sampled[:stop]
            request.tokens += sampled
            run.computed = min(computed, len(request.tokens) - 1)
            self.publish(run, run.computed)
            is_finished = has_stopped or len(request.tokens) == request.end
            self.oracle.reply(request.number, sampled, is_finished)
            if is_finished:
                self.release(run)

    # The worker

    def compute(self, jobs):
        chunks, tables = {}, {}
        for run, (count, table) in jobs.items():
            if not run.request.is_cancelled:
                if self.bug("a pass in flight gets the table of its slot's next owner"):
                    table = self.slot_tables[run.slot]
                tables[run] = [*table, *[0] * self.size]  # as a tensor of block tables is padded
                chunks[run] = self.chunk(run, count, tables[run])
        samples = self.oracle.forward(chunks.values(), drafter=[DRAFTER])
        return {
            run: self.accept(run, chunk, sample, tables[run])
            for (run, chunk), sample in zip(chunks.items(), samples, strict=True)
        }

    def chunk(self, run, count, table):
        progress, number = run.progress, run.request.number
        start, tokens = progress.computed, progress.tokens[progress.computed :][:count]
        tree = self.tree if start + len(tokens) == len(progress.tokens) else []
        drafts = self.oracle.draft(number, start + len(tokens), tree)
        indices = range(start + len(tokens) + len(drafts))
        rows = {n: [cell(table, n, index) for index in indices] for n in (TARGET, DRAFTER)}
        after = {n + 1: ("after", run.slot, n) for n in range(len(tokens) + len(drafts))}
        states = {STATE: (progress.state, after)}
        return Chunk(number, start, tokens, rows, drafts=drafts, parents=tree, states=states)

    def accept(self, run, chunk, sample, table):
        """Move the accepted branch's rows together, and keep the states that are wanted."""
        progress, known, start = run.progress, len(chunk.tokens), chunk.start
        path = [*range(known), *(known + draft for draft in sample.accepted)]
        layers = [TARGET, DRAFTER]
        if self.bug("an accepted branch is not moved"):
            layers = []
        if self.bug("the drafter's rows of an accepted branch are not moved"):
            layers = [TARGET]
        moves = [
            (cell(table, layer, start + number), cell(table, layer, index))
            for layer in layers
            for index, number in enumerate(path, start)
        ]
        moves += [
            (("after", run.slot, number), (table[index // BLOCK], STATE))
            for index, number in enumerate(path, start)
            if (index + 1) % BLOCK == 0
        ]
        last = len(path) - 1 if self.bug("a tree's state is picked as a chain's") else path[-1]
        progress.state = "slot", run.slot
        self.oracle.copy(*zip(*moves, (("after", run.slot, last), progress.state), strict=True))
        progress.computed = start + len(path)
        sampled = sample.tokens if start + known == len(progress.tokens) else []
        progress.tokens += sampled
        guesses = range(progress.computed, progress.computed + LOOKAHEAD * bool(chunk.drafts))
        self.oracle.zero(cell(table, DRAFTER, index) for index in guesses)
        return progress.computed, sampled


def cell(table, layer, index):
    return table[index // BLOCK], layer, index % BLOCK


def with_fault(fault):
    return type("Faulty", (ToyScheduler,), {"fault": fault})
