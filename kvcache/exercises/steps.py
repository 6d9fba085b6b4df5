"""The steps of the guide: what each starter is cut from, and how an answer is marked."""

from dataclasses import dataclass
from typing import Any

from kvcache.conformance import Setup
from kvcache.exercises import drills, engines
from kvcache.layers import Attention, Recurrent


@dataclass(frozen=True)
class Trial:
    """The drills run in the first set-up, and then the oracle's random examples in all."""

    engine: type[Any]
    setups: list[Setup]
    drills: list[drills.Drill]
    examples: int = 60


@dataclass(frozen=True)
class Step:
    name: str
    task: str
    modules: list[str]
    trials: list[Trial]


_FULL = Attention(1, engines.DIM)
_WINDOW = Attention(1, engines.DIM, window=7)
_HYBRID = [_FULL, Recurrent({"memory": (2,)})]


def _setup(pages: int, page_size: int, layers: Any = (_FULL,), **more: Any) -> Setup:
    """By default it promises all the room, and reuse of every whole page.

    With pages of one cell the oracle counts room to the token, which is what makes forks share.
    """
    promises = ["room", "block_reuse" if page_size > 1 else "reuse"]
    settings: dict[str, Any] = {"promises": promises, "max_batch": 8, "checkpoint_interval": 8}
    return Setup(layers, pages * page_size, block_size=page_size, **settings | more)


def _setups(**more: Any) -> list[Setup]:
    return [_setup(8, 4, **more), _setup(16, 1, **more), _setup(12, 3, **more)]


_PROMPTS = ["prompt", "salt", "adapter"]
_NO_ROOM = ["block_reuse"]

TRIALS = {
    "attention": Trial(
        engines.AttentionEngine, [_setup(8, 4)], [drills.decode, drills.prefill], 12
    ),
    "pages": Trial(
        engines.PagedEngine,
        _setups(without=["fork", *_PROMPTS]),
        [drills.grow, drills.fill, drills.recycle],
    ),
    "forking": Trial(
        engines.PagedEngine,
        _setups(without=_PROMPTS),
        [drills.copy_on_write, drills.outlive, drills.beams],
    ),
    # Nothing is evicted yet, so no room is promised, and most pools are larger than the capacity.
    "hashes": Trial(
        engines.PagedEngine,
        [_setup(8, 4, promises=_NO_ROOM), *_setups(promises=_NO_ROOM, options={"pages": 200})],
        [
            drills.next_turn,
            drills.live_prefix,
            drills.resend,
            drills.other_past,
            drills.kept,
            drills.identities,
            drills.run_together,
            drills.forked_identity,
        ],
    ),
    "eviction": Trial(
        engines.PagedEngine,
        _setups(),
        [drills.evict, drills.tail_first, drills.recently_used, drills.held, drills.twins],
    ),
    "preemption": Trial(engines.SerialEngine, _setups(), [drills.preempt, drills.scheduled_hit]),
    "windows": Trial(
        engines.PagedEngine,
        [_setup(12, 4, [_WINDOW], sequences=2), _setup(24, 2, [_WINDOW], sequences=2)],
        [drills.slide, drills.no_later, drills.outgrow, drills.window_gone, drills.window_held],
    ),
    "state": Trial(
        engines.HybridEngine,
        [
            _setup(8, 4, _HYBRID, options={"slots": 16}),
            _setup(24, 1, _HYBRID, options={"slots": 6}, promises=["room"]),
        ],
        [drills.advance, drills.branch, drills.checkpoint, drills.inside_a_page, drills.held],
    ),
    "in-flight": Trial(
        engines.OverlappedEngine,
        _setups(),
        [drills.overlap, drills.cancel, drills.preempt_in_flight, drills.scheduled_hit],
    ),
}


def _step(name: str, task: str, modules: list[str], *more_trials: str) -> Step:
    return Step(name, task, modules, [TRIALS[each] for each in (name, *more_trials)])


STEPS = [
    _step("attention", "Keep keys and values, and attend to them", ["attention"]),
    _step("pages", "Hand out pages, and keep block tables", ["cache"]),
    _step("forking", "Share pages, and copy one before a write", ["cache"]),
    _step("hashes", "Name pages by their prefix, and reuse them", ["cache"]),
    _step("eviction", "Evict pages, and preempt requests", ["cache", "scheduler"], "preemption"),
    _step("windows", "Give up the pages behind a window", ["cache", "windows"]),
    _step("state", "Keep recurrent states, and resume at checkpoints", ["cache", "state"]),
    _step("in-flight", "Schedule a pass while another is running", ["cache", "scheduler"]),
]
