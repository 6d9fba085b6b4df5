"""Run operations on a cache and on the reference model, and raise where they part.

An operation is a tuple of plain data, such as `("shift", 1, 4, None, -2)`, named for the adapter
method that it calls. One that does not apply is skipped, so any part of a script is a script.
"""

import collections
import numbers
from dataclasses import replace
from typing import Any, TypeAlias

from kvcache.conformance import fingerprints
from kvcache.conformance.adapter import Feed, Refused, Setup
from kvcache.conformance.engine import Engine
from kvcache.conformance.promises import Promises, Standing
from kvcache.conformance.reference import (
    Reference,
    Row,
    Sequence,
    after_span,
    in_order,
    reusable,
    splits_span,
)
from kvcache.conformance.targets import Description
from kvcache.conformance.views import Views
from kvcache.conformance.violation import Violation
from kvcache.errors import InvalidInputError

Operation: TypeAlias = tuple[Any, ...]

EDITS = ("remove", "shift", "divide")


class Runner:
    """One example. `trace` has the operations so far, and `tally` counts how they went."""

    def __init__(self, engine: Engine, description: Description, setup: Setup) -> None:
        engine.open(setup)
        self.setup, self.description, self._engine = setup, description, engine
        self._reference = Reference()
        self.live = self._reference.sequences
        self.promises = Promises(setup, self._reference)
        self._views = Views(engine, setup, description.views)
        self.saved: dict[str, tuple[Any, Sequence, Standing]] = {}
        self._reused: set[int] = set()  # rows that a hit has shown to be in the cache
        self.trace: list[Operation] = []
        self.tally: collections.Counter[tuple[str, str]] = collections.Counter()

    @property
    def shows_all(self) -> bool:
        """Whether every layer can be looked at without a step."""
        needed = {"read": self._views.attention, "state": self._views.recurrent}
        return all(view in self.description.views for view, layers in needed.items() if layers)

    def run(self, operation: Operation) -> bool:
        """Do one operation and check its effects. Return whether the cache accepted it."""
        if (applied := self._applicable(operation)) is None:
            return False
        name, *arguments = applied
        self.trace.append(applied)
        involved = set(named_sequences(applied))
        try:
            if name in EDITS:
                self._edit(name, *arguments)
            else:
                getattr(self, f"_{name}")(*arguments)
            self.promises.nearest, accepted = None, True
        except Refused as refusal:
            offered = name == "truncate" and refusal.nearest is not None
            self.promises.nearest = (arguments[0], refusal.nearest or 0) if offered else None
            accepted = False
        self.tally[name, "done" if accepted else "refused"] += 1

        for seq, model in self._showable():
            if seq in involved and accepted and name != "abort":
                self._views.verify(seq, model)
            elif seq in involved:
                self._views.verify(seq, model, ("refusal", f" was changed by a {name} that failed"))
            elif name != "step":  # the commonest; what it does to others shows at the next look
                self._views.verify(seq, model, ("isolation", f" was wrong after another's {name}"))
        if not self.live and "used" in self.description.views and (n := self._engine.call("used")):
            raise Violation("leak", "no sequence is live, but something is in use", 0, int(n))
        return accepted

    def finish(self) -> None:
        """Take a last look."""
        for seq, model in self._showable():
            self._views.verify(seq, model, ("isolation", " was wrong after another's step"))
        if "audit" in self.description.views:
            self._engine.call("audit")

    def _showable(self) -> list[tuple[int, Sequence]]:
        empty_too = self.description.empty_sequences
        return [(seq, model) for seq, model in self.live.items() if model.rows or empty_too]

    def _applicable(self, operation: Operation) -> Operation | None:
        """The operation as it will be run, or None."""
        name, *arguments = operation
        if name not in ("begin", "step", *self.description.features):
            return None
        if not ingredients([operation]).isdisjoint(self.setup.without):
            return None
        if name == "reload_weights":
            return operation
        if name in ("step", "batch", "abort"):
            parts = dict([arguments] if name == "step" else arguments[0])
            kept = [(s, self._continuing(s, t)) for s, t in parts.items() if s in self.live and t]
            return None if not kept else (name, *kept[0]) if name == "step" else (name, kept)
        if name == "restart":
            return None if self.live else operation
        if name in ("begin", "restore"):
            known = self._may_begin(arguments[1]) if name == "begin" else arguments[1] in self.saved
            return operation if known and arguments[0] not in self.live else None
        if arguments[0] not in self.live or (name == "fork" and arguments[1] in self.live):
            return None
        model = self.live[arguments[0]]
        if name == "truncate" and arguments[1] > len(model.rows):
            return None
        if name == "speculate" and (model.prompt or not 1 <= arguments[2] <= len(arguments[1])):
            return None
        if not self.description.empty_sequences and _meets_empty(model, name, *arguments[1:]):
            return None
        guarded = name in (*EDITS, "truncate") and not self.promises.made("guards")
        if guarded and self._objection(name, *arguments):
            return None
        return operation

    def _may_begin(self, prompt: list[int]) -> bool:
        takes_prompts = "prompt" in self.description.features
        return bool(prompt) or self.description.empty_sequences or not takes_prompts

    def _continuing(self, seq: int, tokens: list[int]) -> list[int]:
        prompt = self.live[seq].prompt
        due = [given.token for given in prompt[: after_span(prompt, len(tokens))]]
        return due + tokens[len(due) :]

    def _call(self, owed: str | None, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call the adapter. If the cache `owed` a success under some rule, a refusal breaks it."""
        try:
            return self._engine.call(method, *args, **kwargs)
        except Refused as refusal:
            if owed:
                raise Violation(owed, f"{method} was refused", "success", str(refusal)) from None
            raise

    def _begin(self, seq: int, prompt: list[int], options: dict[str, Any]) -> None:
        model = self._reference.begin(prompt, **options)
        possible = reusable(model, self._reference.committed, self.description.keeps_logits)
        owed = "room" if self.promises.begin_fits(model) else None
        if "prompt" in self.description.features:
            hit = self._call(owed, "begin", seq, prompt=list(prompt), **options)
        else:
            hit = self._call(owed, "begin", seq) and 0
        if not isinstance(hit := hit or 0, numbers.Integral):
            raise InvalidInputError(f"the adapter's begin must return a length, not {hit!r}")
        hit = int(hit)
        if not 0 <= hit <= len(possible):
            raise Violation(
                "hit", f"sequence {seq} reused too much", f"at most {len(possible)}", hit
            )
        if splits_span(model.prompt, hit):
            what = f"sequence {seq}'s hit ends inside a bidirectional span"
            raise Violation("hit", what, "a length outside it", hit)
        if hit < (least := self.promises.least_hit(model, possible)):
            raise Violation("reuse", f"sequence {seq} reused too little", f"at least {least}", hit)
        self.tally["hit", "done"] += hit > 0
        missed = possible[hit : len(prompt) - 1]
        self.tally["eviction", "done"] += any(row.fingerprint in self._reused for row in missed)
        self._reused.update(row.fingerprint for row in possible[:hit])
        model.append(possible[:hit])
        self.live[seq] = model
        self.promises.began(seq)

    def _step(self, seq: int, tokens: list[int]) -> None:
        self._batch([(seq, tokens)], "step")

    def _abort(self, parts: list[tuple[int, list[int]]]) -> None:
        self._batch(parts, "abort")

    def _speculate(self, seq: int, tokens: list[int], accepted: int) -> None:
        length = len(self.live[seq].rows) + accepted
        self._batch([(seq, tokens)], "speculate", accepted)
        self.promises.truncating(seq, length)
        self.live[seq].truncate(length)

    def _batch(self, parts: list[tuple[int, list[int]]], method: str = "batch", *more: int) -> None:
        new = {seq: self.live[seq].compute(tokens) for seq, tokens in parts}
        owed = "room" if self.promises.step_fits(new) else None
        self.promises.stepping(new)
        feeds = [self._feed(seq, rows) for seq, rows in new.items()]
        single = method in ("step", "speculate")
        result = self._call(owed, method, feeds[0] if single else feeds, *more)
        if method == "abort":
            return
        results = [result] * len(feeds) if single or result is None else list(result)
        if len(results) != len(feeds):
            raise InvalidInputError("the adapter's batch must return one result a feed, or None")
        for feed, each in zip(feeds, results, strict=True):
            self._reference.commit(feed.seq, new[feed.seq])
            self.promises.stepped(feed.seq)
            self.tally["long", "done"] += len(self.live[feed.seq].rows) > 256
            standing = self.promises.standings[feed.seq]
            like_cold = not standing.reloaded and (self.setup.exact_edits or not standing.edited)
            if kind := self._views.verify_result(feed, self.live[feed.seq], like_cold, each):
                self.tally[kind, "done"] += 1

    def _feed(self, seq: int, rows: list[Row]) -> Feed:
        k, v, q = {}, {}, {}
        for number, (source, layer) in self._views.attention.items():
            q[number] = fingerprints.queries(number, layer, rows)
            if number == source:
                k[number], v[number] = fingerprints.keys_and_values(number, layer, rows)
        recurrent = self._views.recurrent.items()
        changes = {n: fingerprints.state_changes(n, layer, rows) for n, layer in recurrent}
        tokens, positions = [row.token for row in rows], [row.position for row in rows]
        return Feed(seq, len(self.live[seq].rows), tokens, positions, k, v, q, changes)

    def _fork(self, seq: int, new: int) -> None:
        self._call(None, "fork", seq, new)
        self.live[new] = self.live[seq].copy()
        self.promises.began(new, self.promises.standings[seq])

    def _truncate(self, seq: int, length: int) -> None:
        try:
            self._call(
                "rewind" if self.promises.can_truncate(seq, length) else None,
                "truncate",
                seq,
                length,
            )
        except Refused as refusal:
            if refusal.nearest is not None and not 0 <= refusal.nearest < length:
                raise Violation(
                    "rewind", "`nearest` is out of range", f"below {length}", refusal.nearest
                ) from None
            raise
        if objection := self._objection("truncate", seq, length):
            raise _unguarded("truncate", objection)
        self._reused.difference_update(row.fingerprint for row in self.live[seq].rows)
        self.promises.truncating(seq, length)
        self.live[seq].truncate(length)

    def _objection(self, how: str, seq: int, *arguments: Any) -> str | None:
        """Why an edit or a truncation cannot be right."""
        model = self.live[seq]
        rows = model.rows[: arguments[0]] if how == "truncate" else model.edited(how, *arguments)
        if rows == model.rows[: len(rows)] and splits_span(model.rows, len(rows)):
            return "it ends the sequence inside a bidirectional span"
        if how == "truncate":
            return None
        if self.promises.recurrent:
            return "a recurrent state has taken in every token"
        if model.prompt:
            return "the prompt is not finished"
        if not in_order(rows):
            return "it reorders tokens or goes below position 0"
        if how != "remove" and rows != model.rows and not self.promises.movable:
            return "a layer has no rope to move its keys by"
        return None

    def _edit(self, how: str, seq: int, *arguments: Any) -> None:
        model, objection = self.live[seq], self._objection(how, seq, *arguments)
        rows = model.edited(how, *arguments)
        moved = len(set(rows) - set(model.rows))
        self.promises.editing(seq, [] if objection else rows, moved)
        owed = "room" if not objection and self.promises.edit_fits(moved) else None
        self._call(owed, how, seq, *arguments)
        if objection and rows != model.rows:
            raise _unguarded(how, objection)
        if rows != model.rows:
            model.rows = rows
            self.promises.edited(seq)

    def _checkpoint(self, seq: int) -> None:
        self._call("rewind" if self.promises.pin_fits(seq) else None, "checkpoint", seq)
        self.promises.pinned(seq)

    def _release(self, seq: int) -> None:
        self._call(None, "release", seq)
        self.promises.releasing(seq)
        self._views.forget(seq)
        del self.live[seq]

    def _save(self, seq: int, name: str) -> None:
        data = self._call(None, "save", seq)
        self.saved[name] = data, self.live[seq].copy(), replace(self.promises.standings[seq])

    def _restore(self, new: int, name: str) -> None:
        data, model, standing = self.saved[name]
        self.promises.restoring(model.rows)
        self._call("room" if self.promises.restore_fits(model) else None, "restore", new, data)
        self.live[new] = replace(model.copy(), rows=[replace(row) for row in model.rows])
        self.promises.restored(new, standing)

    def _restart(self) -> None:
        self._call(None, "restart")
        self._reused.clear()
        self.promises.restarted()

    def _reload_weights(self, adapter: str | None) -> None:
        self._call(None, "reload_weights", adapter)
        self._reference.reload_weights(adapter)
        self.saved.clear()  # to restore them under other weights would be the caller's mistake
        self._reused.clear()
        self.promises.reloaded()


def _meets_empty(model: Sequence, name: str, *arguments: Any) -> bool:
    """Whether an operation is on a sequence that has no tokens, or would leave one."""
    if name == "truncate":
        return not arguments[0]
    return name != "release" and not (
        model.edited(name, *arguments) if name in EDITS else model.rows
    )


def _unguarded(how: str, objection: str) -> Violation:
    return Violation("guards", f"{how} was accepted, though {objection}", "a refusal", "success")


def named_sequences(operation: Operation) -> list[int]:
    name, *arguments = operation
    if name == "reload_weights":
        return []
    if name in ("batch", "abort"):
        return [seq for seq, _ in arguments[0]]
    return arguments[:2] if name == "fork" else arguments[:1]


def ingredients(script: list[Operation]) -> frozenset[str]:
    """The features that a script uses, besides beginning and stepping."""
    used = {name for name, *_ in script} - {"begin", "step"}
    for name, *arguments in script:
        if name == "begin" and arguments[1]:
            used |= {"prompt", *arguments[2]}
    return frozenset(used)
