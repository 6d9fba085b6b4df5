"""An oracle for any KV cache: random operations, checked against a slow and obvious model.

Write an `Adapter` for your cache and pass it to `check`. To learn what a cache must do, read
`reference`. Running the oracle needs the `conformance` extra.
"""

from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.conformance.report import Finding, Report
from kvcache.conformance.search import check, replay

__all__ = ["Adapter", "Feed", "Finding", "Refused", "Report", "Setup", "check", "replay"]
