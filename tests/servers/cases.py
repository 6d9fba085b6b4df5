"""Kinds of server with the verdict that each deserves, for the tests and the benchmark."""

from typing import NamedTuple

TIMED = {"count": None, "seconds_a_token": 3e-5}
QUANTISED = {"is_smooth": True, "noise": 0.04}  # its healthy gap is about that of Q8_0 weights
BLOCKS = {"block": 8320, "has_drafter": True, "context": 32768, "count": "if any"}


class Case(NamedTuple):
    settings: dict
    rule: str | None = None
    """Of its one finding. A healthy server has none."""
    cause: str | None = None
    """The one cause that may be named."""


COUNTED = {
    "healthy": Case({"noise": 0.02}),
    "healthy, no logprobs": Case({"noise": 0.02, "logprobs": False}),
    "healthy, quantised": Case(QUANTISED),
    "healthy, quantised, no cold runs": Case(QUANTISED | {"takes_salt": False}),
    "healthy, blocks of 8,320 and a drafter": Case(BLOCKS),
    "healthy, raw completions bypass the cache": Case({"raw_bypasses_cache": True}),
    "no cache": Case(
        {"fault": "no cache", "seconds_a_token": 1e-5, "context": 32768}, "reuse", "no cache"
    ),
    "two replicas at random": Case({"replicas": 2}, "reuse", "replicas"),
    "the template moves the system text": Case(
        {"template": "moves the system text"}, "reuse", "template"
    ),
    "a window with no checkpoint": Case({"fault": "window"}, "reuse", "no checkpoint"),
    "5% of each hit stale, quantised": Case(QUANTISED | {"fault": "5% stale"}, "logits"),
    "every hit corrupt, blocks of 8,320": Case(BLOCKS | {"fault": "corrupt hits"}, "logits"),
    "a state that the answer moved, no logprobs": Case(
        {"fault": "hybrid", "logprobs": False, "noise": 0.02}, "logits", "state moved by the answer"
    ),
    "a state from beyond the shared part": Case(
        {"fault": "stale state"}, "logits", "kept beyond the shared part"
    ),
    "wrong from the second tier": Case({"fault": "bad second tier"}, "logits", "restored wrongly"),
    "a leak within a batch": Case({"fault": "batch leak"}, "logits", "batch"),
}
BY_THE_CLOCK = {
    "healthy": Case(TIMED | {"noise": 0.02}),
    "healthy, no logprobs": Case(TIMED | {"noise": 0.02, "logprobs": False}),
    "healthy, 20 to 30 ms a request": Case(TIMED | {"seconds_a_request": (0.02, 0.03)}),
    "no cache": Case(TIMED | {"fault": "no cache", "context": 32768}, "reuse", "no cache"),
    "two replicas at random": Case(TIMED | {"replicas": 2}, "reuse", "replicas"),
    "the template moves the system text": Case(
        TIMED | {"template": "moves the system text"}, "reuse", "template"
    ),
    "a window with no checkpoint": Case(TIMED | {"fault": "window"}, "reuse", "no checkpoint"),
    "every hit corrupt, no logprobs": Case(
        TIMED | {"fault": "corrupt hits", "logprobs": False}, "logits"
    ),
}
