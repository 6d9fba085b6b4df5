"""How many faults the oracle finds."""

import collections
import time

from benchmarks.harness import Table, duration
from tests.conformance import mutants as cache


def mutants() -> Table:
    table = Table(
        "Faults that the oracle catches",
        "Every small change to the source of [a paged cache](../tests/conformance/block_manager.py)"
        ": an operator, a constant, a condition, an operand or a statement. A mutant counts if it "
        "can be built, and if the oracle or 18,000 random calls tell it from the original, even by "
        "a miss that the contract allows. The time is the longest to a shrunk finding.",
        ["seed", "mutants", "that count", "caught", "share", "time", "survivors"],
    )
    for seed in range(3):
        found, longest = collections.defaultdict(list), 0.0
        for number in range(len(cache.mutations())):
            started = time.perf_counter()
            found[outcome := cache.outcome(number, seed)].append(number)
            if outcome == "caught":
                longest = max(longest, time.perf_counter() - started)
        caught, counted = len(found["caught"]), len(found["caught"] + found["survived"])
        survivors = "; ".join(f"`{cache.describe(number)}`" for number in found["survived"])
        share = f"{caught / counted:.1%}"
        table.add(
            seed, len(cache.mutations()), counted, caught, share, duration(longest), survivors
        )
    return table
