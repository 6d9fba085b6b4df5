"""Compare what a cache shows of a sequence with what the reference model says."""

import pickle
from typing import Any

import numpy as np

from kvcache._util.arrays import Array
from kvcache.conformance import fingerprints
from kvcache.conformance.adapter import Feed, Setup
from kvcache.conformance.engine import Engine
from kvcache.conformance.reference import Row, Sequence, visible
from kvcache.conformance.violation import Violation
from kvcache.errors import InvalidInputError
from kvcache.layers import Attention, Shared, attention_layers, recurrent_layers

Call = tuple[Any, ...]


class Views:
    def __init__(self, engine: Engine, setup: Setup, available: frozenset[str]) -> None:
        self._engine, self._setup, self._available = engine, setup, available
        self.attention: dict[int, tuple[int, Attention]] = {}  # the layer that has the rows
        self.recurrent, with_rows = recurrent_layers(setup.layers), attention_layers(setup.layers)
        for number, layer in enumerate(setup.layers):
            source = layer.source if isinstance(layer, Shared) else number
            if source in with_rows:
                self.attention[number] = source, with_rows[source]
        self._verified: dict[int, dict[Call, bytes]] = {}

    def verify(self, seq: int, model: Sequence, untouched: tuple[str, str] | None = None) -> None:
        """Check all that the cache shows of a sequence.

        If the sequence should be `untouched`, any fault breaks that rule, for that reason.
        """
        calls = self._calls(seq, model)
        known = self._verified.get(seq, {}) if untouched else {}
        self._verified[seq] = now = {}
        for call, shown in zip(calls, self._engine.call_each(calls), strict=True):
            shown = _plain(call[0], shown)
            now[call] = pickle.dumps(shown)
            if now[call] == known.get(call):
                continue
            try:
                getattr(self, f"_{call[0]}")(model, shown, *call[2:])
            except Violation as wrong:
                rule, reason = untouched or (wrong.rule, "")
                message = f"sequence {seq}{reason}: {wrong.message}"
                raise Violation(
                    rule, message, wrong.expected, wrong.actual, seq, wrong.token
                ) from None

    def forget(self, seq: int) -> None:
        self._verified.pop(seq, None)

    def verify_result(
        self, feed: Feed, model: Sequence, like_cold: bool, result: Any
    ) -> str | None:
        """Check what a step returned, and say which kind of result it was, if it was checked.

        Logits are checked only if they should be `like_cold`: those of a run with no cache.
        """
        moves = self._roundings(model.rows).max()
        tokens = list(range(feed.start, len(model.rows)))
        if "cold" in self._available:
            if not like_cold:
                return None
            cold = _array("cold", self._engine.call("cold", model.tokens, model.positions))
            what = f"sequence {feed.seq}: the logits after token {{}}"
            actual = _array("step", result)
            self._compare("logits", what, cold[None], actual[None], moves, tokens[-1:])
            return "logits"
        if result is None:
            return None
        if not (isinstance(result, dict) and result.keys() <= {*self.attention, *self.recurrent}):
            raise InvalidInputError("step must return None, or a dict of attention by layer number")
        for number, out in result.items():
            if number not in self.attention:
                self._state(model, _plain("state", out), number)
                continue
            if number in self.recurrent and isinstance(out, tuple):
                out, state = out
                self._state(model, _plain("state", state), number)
            expected = fingerprints.attention(
                *self.attention[number], model.rows, feed.q[number], self._setup.sinks
            )
            what = f"sequence {feed.seq}: layer {number}'s attention for token {{}}"
            self._compare("attention", what, expected, _array("step", out), moves + 1, tokens)
        return "attention" if result.keys() & self.attention.keys() else None

    def _calls(self, seq: int, model: Sequence) -> list[Call]:
        last = model.next_position
        calls: list[Call] = [("length", seq), ("positions", seq)]
        calls += [
            ("token_at", seq, position) for position in sorted({0, last // 2, last - 2, last})
        ]
        calls += [("read", seq, number) for number in self.attention]
        calls += [("state", seq, number) for number in self.recurrent]
        return [call for call in calls if call[0] in self._available]

    def _length(self, model: Sequence, shown: int) -> None:
        if shown != len(model.rows):
            raise Violation("positions", "its length is wrong", len(model.rows), shown)

    def _positions(self, model: Sequence, shown: list[int]) -> None:
        count = max([len(shown), *(self._needed(model, number) for number in self.attention)])
        expected = [model.rows[at].position for at in _kept(model, count, self._setup.sinks)]
        if shown != expected:
            raise Violation("positions", "its positions are wrong", expected, shown)

    def _token_at(self, model: Sequence, shown: int, position: int) -> None:
        if shown != (expected := model.token_at(position)):
            raise Violation("positions", f"token_at({position}) is wrong", expected, shown)

    def _read(self, model: Sequence, shown: list[Array], number: int) -> None:
        source, layer = self.attention[number]
        needed = self._needed(model, number)
        if not needed <= len(shown[0]) <= len(model.rows):
            allowed = needed if needed == len(model.rows) else f"{needed} to {len(model.rows)}"
            raise Violation(
                "rows", f"layer {number} has a wrong count of rows", allowed, len(shown[0])
            )
        if kept := _kept(model, len(shown[0]), self._setup.sinks if layer.window else 0):
            rows = [model.rows[at] for at in kept]
            moves = self._roundings(rows)
            expected = fingerprints.keys_and_values(source, layer, rows)
            for name, ours, theirs in zip(("key", "value"), expected, shown, strict=True):
                what = f"layer {number}'s {name} for token {{}}"
                self._compare("rows", what, ours, theirs, moves, kept)

    def _state(self, model: Sequence, shown: dict[str, Array], number: int) -> None:
        changes = fingerprints.state_changes(number, self.recurrent[number], model.rows)
        for name, by in changes.items():
            expected = fingerprints.add(0, by)
            actual = shown.get(name, np.zeros_like(expected))
            if not np.array_equal(expected, actual):
                what = f"layer {number}'s state {name!r} after {len(model.rows)} tokens is wrong"
                raise Violation("state", what, _sample(expected), _sample(actual))

    def _needed(self, model: Sequence, number: int) -> int:
        """How many rows of a layer the next token sees."""
        _, layer = self.attention[number]
        return len(visible(layer, model.rows, model.next_position, self._setup.sinks))

    def _roundings(self, rows: list[Row]) -> Array:
        """How often each row's key may have been rounded again."""
        return np.array([0 if self._setup.exact_moves else row.moves for row in rows])

    def _compare(
        self, rule: str, what: str, expected: Array, actual: Array, moves: Any, tokens: list[int]
    ) -> None:
        """Row by row. Each move may add a whole rounding error, in the same direction each time.

        That is what happens when a key turns by less than its format's step, and is rounded back.
        """
        if expected.shape != actual.shape:
            message = f"{what.format(f'{tokens[0]} on')}: the shape is wrong"
            raise Violation(rule, message, list(expected.shape), list(actual.shape))
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.square(expected - actual).reshape(len(expected), -1).mean(axis=1) ** 0.5
        wrong = np.flatnonzero(~(errors <= self._setup.tolerance * (1 + moves)))
        if len(wrong):
            row = wrong.item(0)
            message = f"{what.format(tokens[row])}: off by {errors[row]:.2g} (root mean square)"
            samples = _sample(expected[row]), _sample(actual[row])
            raise Violation(rule, message, *samples, token=tokens[row])


def _kept(model: Sequence, count: int, sinks: int) -> list[int]:
    """Which tokens a cache has if it shows `count` of them: the sinks, and then the last."""
    length = len(model.rows)
    sinks = min(sinks, length, count)
    return [*range(sinks), *range(max(length - count, 0) + sinks, length)]


def _sample(values: Array) -> list[float | str]:
    """The first few values, in a form that JSON can hold."""
    return [round(x, 4) if np.isfinite(x) else str(x) for x in values.ravel()[:4].tolist()]


def _array(method: str, value: Any) -> Array:
    try:
        if value is None:
            raise TypeError("it returned None")
        return np.asarray(value, np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"the adapter's {method} must give arrays: {error}") from None


def _plain(method: str, shown: Any) -> Any:
    """An adapter's answer in one standard form. A form that makes no sense is its author's slip."""
    try:
        if method == "read":
            k, v = shown
            return [_array(method, k), _array(method, v)]
        if method == "state":
            return {name: _array(method, array) for name, array in (shown or {}).items()}
        return [int(each) for each in shown] if method == "positions" else int(shown)
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidInputError(
            f"the adapter's {method} returned the wrong thing: {error}"
        ) from None
