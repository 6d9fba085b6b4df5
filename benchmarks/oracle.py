"""How many faults the oracle finds."""

import collections

from benchmarks.harness import Table
from tests.conformance import mutants as cache


def mutants() -> Table:
    table = Table(
        "Faults that the oracle catches",
        "Every small change to the source of [a paged cache](../tests/conformance/block_manager.py)"
        ": an operator, a constant, a condition, an operand or a statement. A mutant counts if it "
        "can be built, and if the oracle or 18,000 random calls tell it from the original, even by "
        "a miss that the contract allows. The oracle has its default seed.",
        ["mutants", "that count", "caught", "survivors"],
    )
    found = collections.defaultdict(list)
    for number in range(len(cache.mutations())):
        found[cache.outcome(number, seed=0)].append(number)
    caught, survived = found["caught"], found["survived"]
    survivors = "; ".join(f"`{cache.describe(number)}`" for number in survived)
    table.add(len(cache.mutations()), len(caught + survived), len(caught), survivors)
    return table
