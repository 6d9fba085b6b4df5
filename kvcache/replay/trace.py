"""Read a trace of requests, as token ids or as the ids of blocks, in any of the public layouts.

A file of requests that are text is handed on to `chats`.
"""

import array
import itertools
import reprlib
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvcache._util import files, inputs
from kvcache._util.arrays import Array
from kvcache.errors import InvalidInputError
from kvcache.replay.chats.logs import Log
from kvcache.replay.records import Records

MOONCAKE_BLOCK = 512
LARGEST_TRACE, MOST_REQUESTS = 16 << 30, 10_000_000

_TOKEN_FIELDS = ("tokens", "input_ids", "token_ids", "prompt_token_ids", "input_tok_ids", "prompt")
_REQUEST_FIELDS = {"messages", "input", "params", "body", "request"}
_USUAL_BLOCKS = [2**power for power in range(13)]
_IN_MEMORY = 32 << 20  # bytes of ids; more wait in a temporary file


class Request(NamedTuple):
    ids: Array
    """One for each of the trace's units. Those of a reply may follow the prompt's."""
    length: int
    """Of the prompt, in tokens. The last unit may be partly filled."""


@dataclass(frozen=True)
class Trace:
    requests: Sequence[Request]
    unit: int
    """The tokens that one id stands for."""
    inferred: bool = False
    """Whether nothing stated the unit, and it is the only one that fits the lengths."""
    seen: Sequence[int] = ()
    """For each request, how many of its ids an earlier one began with, if that is known."""


def read(name: str, block_size: int | None, progress: Callable[[int], None]) -> Trace | Log:
    """`name` is a file, plain or gzipped, or "-" for standard input. Its first record decides."""
    shown = files.shown(name)
    with files.open_text(name, LARGEST_TRACE, errors="replace", newline=None) as text:
        records = Records(text)
        try:
            # The name must say so too, or a CSV file or a server's log would pass for prompts.
            if name.lower().endswith((".txt", ".txt.gz")) and records.starts_with_words():
                return _read_log(Log(shown, is_lines=True), records.lines(), records, progress)
            rest = iter(records)
            first = list(itertools.islice(rest, 1))
            if first and not _has_ids(first[0]):
                found = itertools.chain([records.keep_floats()], rest)
                return _read_log(Log(shown), found, records, progress)
            requests, layout = _Spool(), _Layout(block_size)
            for record in itertools.chain(first, rest):
                for request in layout.requests(record):
                    _require_room(len(requests) + 1)
                    requests.append(request)
                    progress(len(requests))
        except InvalidInputError as error:
            if str(error).startswith(shown):  # it is about the whole file
                raise
            raise InvalidInputError(f"{shown}, line {records.line}: {error}") from None
    if not requests:
        raise InvalidInputError(f"{shown} has no requests")
    if len(layout.units) > 1 and MOONCAKE_BLOCK not in layout.units:
        fitting = " or ".join(map(str, layout.units))
        raise InvalidInputError(
            f"the blocks of {shown} may have {fitting} tokens; give --block-size"
        )
    unit = MOONCAKE_BLOCK if MOONCAKE_BLOCK in layout.units else layout.units[0]
    return Trace(requests, unit, inferred=not layout.stated and unit != MOONCAKE_BLOCK)


def _has_ids(record: Any) -> bool:
    if isinstance(record, list):
        return not (record and isinstance(record[0], str))
    if not isinstance(record, dict):
        return not isinstance(record, str)
    turns = record.get("requests")
    if isinstance(turns, list):
        return not any(isinstance(each, dict) and _REQUEST_FIELDS & each.keys() for each in turns)
    lists = [record[name] for name in _TOKEN_FIELDS if isinstance(record.get(name), list)]
    if any(each and not isinstance(each[0], str | dict) for each in lists):
        return True
    is_empty = [] in lists and not _REQUEST_FIELDS & record.keys()
    return is_empty or "hash_ids" in record or "sub_requests" in record


def _require_room(count: int) -> None:
    if count > MOST_REQUESTS:
        raise InvalidInputError(f"there are more requests than the limit of {MOST_REQUESTS:,}")


def _read_log(
    log: Log, found: Iterator[Any], records: Records, progress: Callable[[int], None]
) -> Log:
    for record in found:
        log.add(record, records.line)
        _require_room(len(log.chats))
        progress(len(log.chats))
    if log.chats:
        return log
    why = ": each goes on from a response that it does not have" * bool(log.unknown_history_lines)
    raise InvalidInputError(f"{log.name} has no requests that can be replayed{why}")


class _Layout:
    """Turns records into requests. `units` are the sizes of block that fit them all so far."""

    def __init__(self, block_size: int | None) -> None:
        self._block_size = block_size
        self.units: list[int] = []
        self.stated = False
        self._numbers: dict[object, int] = {}  # block ids may be of any size, or strings
        self._fresh = itertools.count()

    def requests(self, record: Any) -> Iterator[Request]:
        if not isinstance(record, dict):
            yield self._tokens(record)
        elif "hash_ids" in record:
            yield self._blocks(record, "input_length", record.get("block_size"), self._numbers)
        elif isinstance(record.get("requests"), list):
            yield from self._conversation(record)
        elif isinstance(turns := record.get("sub_requests"), list):  # LLMServingSim's sessions
            yield from itertools.chain.from_iterable(map(self.requests, turns))
        elif lists := [record[n] for n in _TOKEN_FIELDS if isinstance(record.get(n), list)]:
            if not any(lists):  # the prompt is then in a field that is not known
                raise InvalidInputError(
                    "its list of tokens is empty; the ids of blocks must be named hash_ids, with "
                    "an input_length"
                )
            yield self._tokens(next(filter(None, lists)))
        else:
            raise InvalidInputError(
                "it needs hash_ids and input_length, or a list of tokens, as the first record has"
            )

    def _conversation(self, record: dict[str, Any]) -> Iterator[Request]:
        """kv-cache-tester's. A subagent is a request that has requests of its own."""
        numbers = {} if record.get("hash_id_scope") == "local" else self._numbers
        waiting = record["requests"][::-1]
        while waiting:
            if not isinstance(turn := waiting.pop(), dict):
                raise InvalidInputError("each of its requests must be an object")
            if isinstance(turn.get("requests"), list):
                waiting += turn["requests"][::-1]
            elif "in" in turn:
                yield self._blocks(turn, "in", record.get("block_size"), numbers)
            else:
                yield from self.requests({"block_size": record.get("block_size")} | turn)

    def _tokens(self, ids: Any) -> Request:
        if not isinstance(ids, list) or set(map(type, ids)) - {int}:
            raise InvalidInputError(f"token ids must be whole numbers, not {reprlib.repr(ids)}")
        if self._block_size not in (None, 1):
            raise InvalidInputError("it has token ids, and --block-size is for a trace of hash_ids")
        self._state(1)
        return Request(inputs.ids("token ids", ids), len(ids))

    def _blocks(
        self, fields: dict[str, Any], length_name: str, unit: Any, numbers: dict[object, int]
    ) -> Request:
        length = inputs.integer(length_name, fields.get(length_name), 0, inputs.MAX_ID)
        ids = fields.get("hash_ids")
        if not isinstance(ids, list) or set(map(type, ids)) - {int, str}:
            raise InvalidInputError("hash_ids must be a list of integers or strings")
        if unit is not None or self._block_size:
            self._state(self._block_size if unit is None else unit)
        for each in ids:
            if each not in numbers:
                numbers[each] = next(self._fresh)
        dense, units = list(map(numbers.__getitem__, ids)), self.units or _USUAL_BLOCKS
        if length_name == "in" and length % units[0] and len(ids) == length // units[0]:
            dense.append(next(self._fresh))  # this layout has no id for a partly filled block
        self.units = [each for each in units if len(dense) == -(-length // each)]
        if not self.units:
            unit = MOONCAKE_BLOCK if MOONCAKE_BLOCK in units else units[0]
            raise InvalidInputError(
                f"{length:,} tokens in blocks of {unit:,} need {-(-length // unit):,} hash_ids, "
                f"not {len(ids):,}; for another size of block, give --block-size"
            )
        return Request(np.array(dense), length)

    def _state(self, given: Any) -> None:
        unit = inputs.integer("block_size", given, 1, inputs.MAX_ID)
        if self._block_size not in (None, unit):
            raise InvalidInputError(f"its block_size is {unit:,}, and --block-size says otherwise")
        if self.units and unit not in self.units:
            raise InvalidInputError("it mixes token ids and blocks, or two sizes of block")
        self.units, self.stated = [unit], True


class _Spool(Sequence[Request]):
    """Requests whose ids are read back when they are needed, so that a trace can exceed memory."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._lengths = array.array("q", [0]), array.array("q")

    def append(self, request: Request) -> None:
        try:
            written = self._file.write(request.ids.astype(np.int32).tobytes())
        except OSError as error:
            raise InvalidInputError(f"its ids do not fit in a temporary file: {error}") from None
        self._offsets.append(self._offsets[-1] + written)
        self._lengths.append(request.length)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, number: int) -> Request:  # type: ignore[override]
        length, start = self._lengths[number], self._offsets[number]
        self._file.seek(start)
        data = self._file.read(self._offsets[number + 1] - start)
        return Request(np.frombuffer(data, np.int32), length)
