"""Short chosen runs, which come before the random ones. A docstring is the goal that is shown.

The oracle judges these too. But it lets a cache miss, refuse and evict more freely than a step
does, so a drill also says what must succeed. Pages have 4 cells, and most pools 8 pages.
"""

from collections.abc import Callable

from kvcache.exercises.run import Run, Unmet

Drill = Callable[[Run], None]


def _text(first: int, length: int) -> list[int]:
    return list(range(first, first + length))


def _share(run: Run, seq: str, other: str, pages: int) -> None:
    tables = run.board.tables
    if any(tables[seq][number] != tables[other][number] for number in range(pages)):
        raise Unmet(f"{seq} and {other} could share their first {pages} pages, and do not.")


# Attention


def decode(run: Run) -> None:
    """Each new token attends to all the tokens so far"""
    run.begin("A")
    for token in _text(10, 3):
        run.step("A", [token])


def prefill(run: Run) -> None:
    """In a pass of several tokens, none sees a later one"""
    run.begin("A")
    run.step("A", _text(10, 3))
    run.step("A", _text(13, 2))


# Pages


def grow(run: Run) -> None:
    """Two sequences grow by turns, each in its own pages"""
    run.begin("A")
    run.begin("B")
    for seq, tokens in ("A", _text(10, 3)), ("B", _text(20, 5)), ("A", _text(13, 2)):
        run.step(seq, tokens)


def fill(run: Run) -> None:
    """Every cell can be used, and a refusal takes none"""
    run.begin("A")
    run.step("A", _text(10, 26))
    run.offer("A", _text(40, 7))
    run.step("A", _text(40, 5))
    run.step("A", [45])


def recycle(run: Run) -> None:
    """Released pages serve another sequence, though they are not neighbours"""
    for seq, first, length in ("A", 10, 12), ("B", 30, 8), ("C", 40, 12):
        run.begin(seq)
        run.step(seq, _text(first, length))
    run.release("A")
    run.release("C")
    run.begin("D")
    run.step("D", _text(60, 24))


# Forking


def copy_on_write(run: Run) -> None:
    """A fork and its parent go different ways in a page that they shared"""
    run.begin("A")
    run.step("A", _text(10, 6))
    run.fork("A", "B")
    run.step("B", [20])
    run.step("A", [30])
    _share(run, "A", "B", 1)


def outlive(run: Run) -> None:
    """A page is free when its last holder has gone, and no sooner"""
    run.begin("A")
    run.step("A", _text(10, 8))
    run.fork("A", "B")
    run.release("A")
    run.begin("C")
    run.step("C", _text(20, 24))
    run.offer("C", [50])
    run.release("B")
    run.step("C", _text(50, 8))


def beams(run: Run) -> None:
    """Three branches of 22 tokens fit in 32 cells"""
    run.begin("A")
    run.step("A", _text(10, 21))
    run.fork("A", "B")
    run.fork("A", "C")
    for token, seq in enumerate("ABC", 40):
        run.step(seq, [token])
    for seq in "ABC":
        run.release(seq)
    run.begin("D")
    run.step("D", _text(50, 32))


# Prefix reuse


def next_turn(run: Run) -> None:
    """A prompt reuses the whole pages of one that has ended"""
    run.request("A", _text(10, 9))
    run.prefill("B", _text(10, 11), reuses=8)


def live_prefix(run: Run) -> None:
    """A prompt shares the pages of one that is still running"""
    run.prefill("A", _text(10, 9))
    run.prefill("B", [*_text(10, 8), 30], reuses=8)
    _share(run, "A", "B", 2)


def resend(run: Run) -> None:
    """A prompt that is cached whole still computes its last token"""
    run.request("A", _text(10, 8))
    run.prefill("B", _text(10, 8), reuses=4)


def other_past(run: Run) -> None:
    """Equal tokens after different pasts have different rows"""
    run.request("A", [1, 1, 1, 1, 5, 5, 5, 5, 9])
    run.request("B", [2, 2, 2, 2, 9])
    run.prefill("C", [2, 2, 2, 2, 5, 5, 5, 5, 9], reuses=4)


def kept(run: Run) -> None:
    """A page that can be found by its name is not written over"""
    run.request("A", _text(10, 5))
    run.begin("B")
    run.offer("B", _text(20, 32))
    run.begin("C", _text(10, 5))


def identities(run: Run) -> None:
    """Only prompts with the same salt and the same LoRA adapter share"""
    run.request("A", _text(10, 5), salt="x")
    run.request("B", _text(10, 5))
    run.request("C", _text(10, 5), adapter="x")
    run.request("D", _text(10, 5), reuses=4, salt="x")


def run_together(run: Run) -> None:
    """A salt and an adapter's name are kept apart, however they are spelt"""
    run.request("A", _text(10, 5), salt="ab", adapter="c")
    run.request("B", _text(10, 5), salt="a", adapter="bc")


def forked_identity(run: Run) -> None:
    """A fork's pages are published under its parent's salt"""
    run.prefill("A", _text(10, 3), salt="x")
    run.fork("A", "B")
    run.step("B", [13])
    run.begin("C", _text(10, 5))
    run.begin("D", _text(10, 5), reuses=4, salt="x")


# Eviction and preemption


def evict(run: Run) -> None:
    """Cached pages make way, and are then no longer found"""
    run.request("A", _text(10, 16))
    run.request("B", _text(30, 32))
    run.prefill("C", _text(10, 9))


def tail_first(run: Run) -> None:
    """Only as much is evicted as is needed, and a prefix outlives its tail"""
    run.request("A", _text(10, 24))
    run.request("B", _text(40, 16))
    run.begin("C", _text(10, 24), reuses=16)


def recently_used(run: Run) -> None:
    """A prefix that is used again outlives one that is not"""
    run.request("A", _text(10, 8))
    run.request("B", _text(20, 8))
    run.request("C", _text(10, 9), reuses=8)
    run.request("D", _text(30, 24))
    run.begin("E", _text(10, 9), reuses=8)


def held(run: Run) -> None:
    """A cached page that has been reused is held, and cannot be evicted"""
    run.request("A", _text(10, 8))
    run.begin("B", _text(10, 9), reuses=8)
    run.begin("C")
    run.offer("C", _text(20, 28))


def twins(run: Run) -> None:
    """Two sequences compute the same page, and one of the two pages is then recycled"""
    run.begin("A", _text(10, 5))
    run.begin("B", _text(10, 5))
    run.step("A", _text(10, 5))
    run.step("B", _text(10, 5))
    run.release("B")
    run.request("C", _text(20, 24))
    run.begin("D", _text(10, 5))


def preempt(run: Run) -> None:
    """Two requests run together and both end, though their answers do not fit together"""
    run.submit("A", _text(10, 14), 6)
    run.submit("B", _text(30, 14), 6)
    run.finish()
    if run.board.largest_batch < 2:
        raise Unmet("Both prompts fit, and yet no pass served both.")


def scheduled_hit(run: Run) -> None:
    """A request is scheduled from the end of its cached prefix"""
    run.submit("A", _text(10, 9), 1)
    run.finish()
    run.submit("B", _text(10, 11), 1)
    run.finish()
    if (start := run.board.first_computed["B"]) < 8:
        raise Unmet(f"B's first chunk began at its token {start}, though 8 tokens were cached.")


# Windows, of 7 tokens in 12 pages


def slide(run: Run) -> None:
    """A sequence keeps the rows that its next token sees"""
    run.begin("A")
    for token in _text(10, 10):
        run.step("A", [token])


def no_later(run: Run) -> None:
    """A page is dropped as soon as the next token does not see it"""
    for seq, first in zip("ABCDE", range(10, 60, 10), strict=True):
        run.begin(seq)
        run.step(seq, _text(first, 8))
    run.step("E", [58, 59])
    if not run.offer("E", _text(60, 8)):
        raise Unmet("reserve refused E. There is room: its token 10 sees no token before 4.")


def window_held(run: Run) -> None:
    """The window of a prefix that has been reused is held"""
    run.request("A", _text(10, 8))
    run.begin("B", _text(10, 9), reuses=8)
    run.request("C", _text(20, 48))


def outgrow(run: Run) -> None:
    """A sequence grows longer than the pool, and its next turn needs only the last window"""
    run.request("A", _text(10, 64))
    run.prefill("B", _text(10, 66), reuses=64)


def window_gone(run: Run) -> None:
    """A prefix whose window was evicted is not reused, though its tokens match"""
    run.request("A", _text(10, 56))
    run.prefill("B", _text(10, 13))


# State, in chunks of 8 tokens


def advance(run: Run) -> None:
    """Each pass goes on from the last one's state, and old slots are recycled"""
    run.begin("A")
    for token in _text(10, 30):
        run.step("A", [token])


def branch(run: Run) -> None:
    """A fork keeps its parent's state, however far the parent goes on"""
    run.begin("A")
    run.step("A", _text(10, 3))
    run.fork("A", "B")
    for token in _text(20, 17):
        run.step("A", [token])
    run.step("B", [40])


def checkpoint(run: Run) -> None:
    """A prompt resumes at the last checkpoint that it matches, though more of its rows are there"""
    run.request("A", _text(10, 16))
    run.prefill("B", [*_text(10, 13), 50], reuses=8)
    run.prefill("C", _text(10, 17), reuses=16)


def inside_a_page(run: Run) -> None:
    """A state from inside a page is not taken for the state at the page's start"""
    run.request("A", _text(10, 6))
    run.prefill("B", [*_text(10, 4), 50])


# Work in flight


def overlap(run: Run) -> None:
    """A second pass is launched while the first is in flight"""
    run.delay(1, 3)
    run.delay(2, 3)
    run.submit("A", _text(10, 6), 2)
    run.tick()
    run.submit("B", _text(10, 6), 2)
    run.tick()
    if len(run.runner.busy) < 2:
        raise Unmet("B could run, and yet no second pass was launched.")


def cancel(run: Run) -> None:
    """A request is cancelled while a slow pass has still to write its pages"""
    run.delay(1, 6)
    run.submit("A", _text(10, 8), 2)
    run.tick()
    run.cancel("A")
    run.submit("B", _text(20, 25), 6)


def preempt_in_flight(run: Run) -> None:
    """The cache fills while the youngest request is in a slow pass"""
    run.delay(2, 12)
    run.delay(1, 2)
    run.submit("A", _text(10, 24), 6)
    run.tick(5)
    run.submit("B", _text(40, 8), 2)
