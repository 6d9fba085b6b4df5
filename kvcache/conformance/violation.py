"""The rules of the contract, and a breach of one."""

from typing import Any

RULES = {
    "hit": "a hit covers only tokens that were committed under the same identity, "
    "and the prompt's last only if its logits are kept",
    "rows": "keys and values are those that a cold run would give, moved as asked",
    "state": "a recurrent state is the one that a cold run would reach",
    "positions": "a sequence has its own tokens, at the positions that it was given",
    "attention": "a query attends to exactly the rows that it may see",
    "logits": "logits are those that a cold run would give",
    "isolation": "what happens to one sequence never changes another",
    "refusal": "an operation that is refused or aborted changes nothing",
    "answer": "a client gets the tokens that the model chose: in order, once, and to the end",
    "progress": "every request ends",
    "leak": "when no sequence or request is live, nothing is in use",
    "audit": "the cache passes its own audit",
    "crash": "the engine does not crash",
    "hang": "the engine answers",
    "room": "what fits beside the live sequences is not refused",
    "reuse": "a prefix that was not pushed out is reused",
    "rewind": "a pinned length, a length within `rewind` and a refusal's `nearest` can be reached",
    "guards": "an edit that cannot be right is refused",
}


class Violation(Exception):
    """The cache broke `RULES[rule]`. Its fields are plain data, for the report.

    If a sequence showed something wrong, `seq` is its number. If that was a row or the result of
    a query, `token` is its index.
    """

    def __init__(
        self,
        rule: str,
        message: str,
        expected: Any = None,
        actual: Any = None,
        seq: int | None = None,
        token: int | None = None,
    ) -> None:
        super().__init__(rule, message, expected, actual)
        self.rule, self.message, self.expected, self.actual = rule, message, expected, actual
        self.seq, self.token = seq, token

    @property
    def explanation(self) -> str:
        return (
            f"[{self.rule}] {self.message}\n"
            f"  rule:     {RULES[self.rule]}\n"
            f"  expected: {self.expected}\n"
            f"  actual:   {self.actual}"
        )
