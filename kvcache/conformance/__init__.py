"""An oracle for any KV cache: random operations, checked against a slow and obvious model.

Write an `Adapter` for your cache and pass it to `check`. To learn what a cache must do, read
`reference`. Only `state_machine` needs the `conformance` extra.
"""

from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.conformance.report import Finding, Report
from kvcache.conformance.search import check, replay, state_machine

__all__ = [
    "Adapter",
    "Feed",
    "Finding",
    "Refused",
    "Report",
    "Setup",
    "check",
    "replay",
    "state_machine",
]
