import re
from pathlib import Path

import pytest

from kvcache import conformance
from tests.conformance import toy

FAULTS = [
    # Cells and positions
    "shared cells are moved in place",
    "keys turn the wrong way",
    "the whole head is rotated",
    "a tie goes to the first token",
    "the mask goes by position alone",
    "tokens may be reordered",
    "cached cells are never evicted",
    "an abort leaks a cell",
    "aborted rows are offered",
    "edited rows are offered",
    # Windows
    "the window is one too wide",
    "nothing is kept for a rejected draft",
    "truncation ignores the window",
    "a resend behind the window misses",
    # Recurrent state
    "one list of hashes, two block sizes",
    "state is taken from the nearest checkpoint",
    "a state is truncated",
    "nearest does not work",
    "a shared state is written in place",
    "a refused step keeps its state",
    # Prefix identity
    "digest loses its first byte",
    "adapter is not hashed",
    "salt and adapter are not told apart",
    "positions are not hashed",
    "a hash hit does not compare tokens",
    "block hash leaves out its parent",
    "the whole prompt is reused",
    # Saving and settings
    "a save has the keys from before a shift",
    "a save leaves the state out",
    "a failed load clobbers a sequence",
    "a coarser format is used in silence",
]


def test_every_planted_fault_is_listed():
    planted = re.findall(r'bug\(\s*"(.*?)"', Path(toy.__file__).read_text())
    assert sorted(planted) == sorted(FAULTS)


@pytest.mark.slow
def test_a_cache_of_another_design_passes():
    report = conformance.check(toy.with_fault(None))
    assert not report.findings, report


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_shrunk(fault, seed):
    (finding,) = conformance.check(toy.with_fault(fault), seed=seed, max_findings=1).findings
    assert len(finding.operations) <= 10
    conformance.replay(toy.with_fault(None), finding.setup, finding.operations)
