"""Faults planted in the calls for work in flight. `self-external` must find each."""

from dataclasses import replace

import pytest

import kvcache as kv
from kvcache import conformance
from kvcache.conformance.adapters.external import ExternalCache
from kvcache.layers import recurrent_layers


def copies_are_left_out(right, seq, count, *, states):
    return tuple(copies[:0] for copies in right(seq, count, states=states))


def a_reservation_shrinks(right, seq, count, *, states):
    if count < seq.reserved and not states:
        seq.truncate(len(seq))
    return right(seq, count, states=states)


def reserved_pages_change_places(right, seq, layer):
    first, pages = right(seq, layer)
    if seq.reserved > 16:
        pages = pages.copy()
        pages[-2:] = pages[-2:][::-1]
    return first, pages


def every_page_is_the_first(right, seq, layer):
    """Only the garbage in lookahead cells is written by these pages, so only that can show it."""
    first, pages = right(seq, layer)
    return first, pages * 0


def the_source_is_a_reserved_slot(right, seq):
    source, reserved = right(seq)
    return (reserved[0] if len(reserved) > 1 else source), reserved


def a_query_misses_its_own_row(right, cache, layer, batch):
    table = right(cache, layer, batch)
    first, stop = table.visible
    return replace(table, visible=table.visible - [0 * first, stop - first > 1])


def the_last_drafts_state_is_kept(right, cache, batch, *, states):
    right(cache, batch, states={seq: seq.slots()[1][-1] for seq in states})


def a_commit_gives_the_rest_back(right, cache, batch, *, states):
    right(cache, batch, states=states)
    for seq in states:
        seq.truncate(len(seq))


def no_state_is_asked_for(right, seq):
    return None


def every_prompt_is_admitted(right, cache, prompt, **identity):
    return True


def no_prompt_is_admitted(right, cache, prompt, **identity):
    return False


def the_limit_is_ignored(right, cache, prompt, **identity):
    return right(cache, prompt, **{**identity, "reuse_at_most": None})


FAULTS = [
    (kv.Sequence, "reserve", copies_are_left_out, "[attention]"),
    (kv.Sequence, "reserve", a_reservation_shrinks, "tokens are reserved, not"),
    (kv.Sequence, "pages", reserved_pages_change_places, "became"),
    (kv.Sequence, "pages", every_page_is_the_first, "[attention]"),
    (kv.Sequence, "slots", the_source_is_a_reserved_slot, "state"),
    (kv.Sequence, "next_checkpoint", no_state_is_asked_for, "[reuse]"),
    (kv.Cache, "table", a_query_misses_its_own_row, "[attention]"),
    (kv.Cache, "commit", the_last_drafts_state_is_kept, "other slots"),
    (kv.Cache, "commit", a_commit_gives_the_rest_back, "tokens are reserved, not"),
    (kv.Cache, "admits", every_prompt_is_admitted, "ran out of room"),
    (kv.Cache, "admits", no_prompt_is_admitted, "admit"),
    (kv.Cache, "peek", the_limit_is_ignored, "reuse_at_most"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault", "sign"), FAULTS, ids=[each[2].__name__ for each in FAULTS]
)
def test_a_fault_is_found(owner, name, fault, sign, monkeypatch):
    right = getattr(owner, name)

    def wrong(*args, **kwargs):
        return fault(right, *args, **kwargs)

    monkeypatch.setattr(owner, name, property(wrong) if isinstance(right, property) else wrong)
    monkeypatch.setattr(conformance.search, "_SHRINKING", 0)  # only finding is at stake
    if name == "next_checkpoint":  # it matters only where a state's reuse is promised
        setups = [s for s in ExternalCache.setups if "reuse" in s.promises]
        monkeypatch.setattr(
            ExternalCache, "setups", [s for s in setups if recurrent_layers(s.layers)]
        )
    report = conformance.check("self-external", examples=180, max_findings=1, isolate=False)
    assert report.findings
    assert sign in str(report)
