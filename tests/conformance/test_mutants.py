import pytest

from kvcache import conformance
from tests.conformance import mutants
from tests.support import slow


@pytest.mark.parametrize(("seed", "examples"), [(0, 25), *(slow(n, 200) for n in (1, 2))])
def test_the_paged_cache_passes(seed, examples):
    report = conformance.check(mutants.Paged, seed=seed, examples=examples, isolate=False)
    assert not report.findings, report
    assert not [gap for gap in report.not_checked if gap.startswith(("eviction", "prefix reuse"))]


@pytest.mark.slow
def test_nearly_every_mutant_that_behaves_differently_is_caught(monkeypatch):
    monkeypatch.setattr(conformance.search, "_SHRINKING", 0)  # only finding is at stake
    different = [n for n in range(len(mutants.mutations())) if mutants.behaviour(n) != "same"]
    outcomes = [mutants.outcome(number, seed=0) for number in different]
    caught, survived = outcomes.count("caught"), outcomes.count("survived")
    assert caught > 200
    assert caught >= 0.95 * (caught + survived)
