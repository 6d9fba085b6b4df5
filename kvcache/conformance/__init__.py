"""An oracle for any KV cache: random operations, checked against a slow and obvious model.

Write an `Adapter` for your cache, or a `SchedulerAdapter` for your whole engine, and pass it to
`check`. To learn what a cache must do, read `reference`.
Only `state_machine` needs the `conformance` extra.
"""

from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.conformance.report import Finding, Report
from kvcache.conformance.schedulers.adapter import SchedulerAdapter
from kvcache.conformance.schedulers.model import Chunk
from kvcache.conformance.schedulers.oracle import Oracle
from kvcache.conformance.schedulers.streams import DeviceError
from kvcache.conformance.search import check, replay, state_machine

__all__ = [
    "Adapter",
    "Chunk",
    "DeviceError",
    "Feed",
    "Finding",
    "Oracle",
    "Refused",
    "Report",
    "SchedulerAdapter",
    "Setup",
    "check",
    "replay",
    "state_machine",
]
