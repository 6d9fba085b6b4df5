"""Rebuild the books after a change that stopped half-way.

Any count, node or checkpoint may then be wrong, so none is trusted. But an operation changes the
tables and rows of no sequence other than those that it was given. So those are ended, all that
was cached is dropped, and the counts are made again from the tables of the other sequences.

If this is interrupted too, running it again finishes the job.
"""

from collections.abc import Iterable

from kvcache.core.batch import StepBatch
from kvcache.core.manager import Manager
from kvcache.core.sequence_state import SequenceState


def recover(manager: Manager, arguments: Iterable[object]) -> None:
    """`arguments` are those of the operation that did not finish."""
    suspects = {each for argument in arguments for each in _sequences_in(argument)}
    # A sequence with no handle was still being made.
    suspects.update(each for each in manager.live if each.handle is None or manager.closed)
    if manager.step and not suspects.isdisjoint(manager.step.sequences):
        suspects.update(manager.step.sequences)
    manager.abandon(suspects)
    for pool in manager.pools:
        pool.rebuild(pages for sequence in manager.live for pages in sequence.pages_in(pool))
    manager.prefixes.start_afresh()


def _sequences_in(argument: object) -> Iterable[SequenceState]:
    if isinstance(argument, StepBatch):
        return argument.sequences
    if isinstance(argument, dict):
        return [key for key in argument if isinstance(key, SequenceState)]
    return [argument] if isinstance(argument, SequenceState) else []
