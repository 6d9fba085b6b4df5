"""The lines that llama.cpp writes as it loads a model, in llama-server or in any other program."""

import re
from dataclasses import dataclass

from kvcache.servers.logs.events import COUNT, NUMBER, REST, Event, Lines, prefix
from kvcache.servers.logs.loads import FORMAT, Load, Pool, to_bytes
from kvcache.servers.logs.record import Log

_HALF = r"(?:[KVRSP]|c\^KV|kv\^T|KV)"
_PART = rf"{_HALF} \(\w{{1,32}}\):\s*{NUMBER} Mi?B"
_PARTS = re.compile(rf"({_HALF})\s+\((\w+)\):\s*({NUMBER})")
_SIZE = rf"size =\s*(?P<size>{NUMBER}) Mi?B"
_LATENT = {"c^KV": "K", "KV": "K", "kv^T": "V"}  # as ik_llama.cpp names a latent cache's halves

line = Lines()


@dataclass
class _NextPool:
    """What the lines before a pool's own line say about it."""

    kind: str = "full"
    allocated: int = 0
    is_shared: bool = False


class Reader:
    def __init__(self, log: Log) -> None:
        self._log, self._loads = log, log.loads
        self._next_pool = _NextPool()
        self._drafting: Load | None = None  # the load whose draft model or context has begun
        self._awaits_draft_model = False
        self._trials: list[Load] = []  # failed, but the process may yet go on

    @line("verbosity", r"(?:log|print)_info: verbosity = (?P<level>\d)")
    def _verbosity(self, event: Event) -> None:
        self._log.is_quiet = int(event["level"]) < 4
        self._process(event)

    @line("main: load_model:", r"(?:main|load_model): loading model")
    def _process(self, _: Event) -> None:
        self._trials, self._awaits_draft_model = [], False
        self._loads.next()

    @line("-cache-type -ctk -ctv", rf"-(?:-cache-type-|ct)(?P<half>[kv])(?: |=)(?P<type>{FORMAT})")
    def _option(self, event: Event) -> None:
        self._loads.next()
        self._loads.current.asked[event["half"]] = event["type"].lower()

    @line("meta", r"loaded meta data with")
    def _model(self, _: Event) -> None:
        if not self._awaits_draft_model:
            self._loads.next()

    @line("general.name", rf"general\.name = (?P<model>{REST})")
    def _name(self, event: Event) -> None:
        if not self._awaits_draft_model:
            self._loads.next()
            name = event["model"].strip()
            self._loads.current.model = None if name == "n/a" else name

    @line("draft", r"(?:creating MTP|loading) draft (?P<what>context|model)")
    def _draft(self, event: Event) -> None:
        if self._loads.current.has_size:
            self._drafting = self._loads.current
            self._awaits_draft_model = event["what"] == "model"

    @line("llama_context", r"constructing llama_context")
    def _context(self, _: Event) -> None:
        if self._drafting is not self._loads.current:
            self._loads.next(same_model=True)
        self._loads.is_serving, self._next_pool = False, _NextPool()

    @line("SWA", r"creating SWA KV cache")
    def _window(self, _: Event) -> None:
        self._next_pool.kind = "window"

    @line("sharing", rf"layer {COUNT}: sharing with layer")
    def _sharing(self, _: Event) -> None:
        self._next_pool.is_shared = True

    @line("buffer", rf"(?:KV|RS|DSV4 (?P<state>\w{{1,16}}) state) buffer {_SIZE}")
    def _buffer(self, event: Event) -> None:
        before = event.string[max(event.start() - 100, 0) : event.start()].split()
        nbytes, self._awaits_draft_model = to_bytes(event["size"]), False
        self._loads.add_buffer(before[-1] if before else "a device", nbytes)
        if event["state"]:  # it has no line with formats
            self._loads.add_pool(Pool("recurrent", nbytes, None, None, {}))
        else:
            self._next_pool.allocated += nbytes

    @line("MiB MB", rf"{_SIZE}(?: \((?P<shape>[^()]{{0,80}})\))?(?P<parts>(?:, {_PART})+)")
    @line("cells", rf"{_SIZE} \((?P<shape>\s*{COUNT} cells[^()]{{0,80}})\)(?!, {_PART})")
    @line("self", rf"(?:KV|kv) self {_SIZE}(?!, {_PART})")
    @line("MiB MB", rf"(?P<parts>K \(\w{{1,32}}\):\s*{NUMBER} Mi?B(?:, {_PART})+)")
    def _pool(self, event: Event) -> None:
        found, before = event.groupdict(), self._next_pool
        self._next_pool, self._awaits_draft_model = _NextPool(), False
        parts = [
            (_LATENT.get(half, half), name.lower(), to_bytes(size))
            for half, name, size in _PARTS.findall(found.get("parts", ""))
        ]
        of_parts = sum(size for *_, size in parts)
        total = to_bytes(found["size"]) if "size" in found else of_parts
        formats = {half: name for half, name, size in parts if size or total < 2**20}
        if of_parts < 0.9 * total - 2**15:  # the line was cut, so a half is missing
            formats = {}
        if before.is_shared:  # a drafter's line also counts the layers that it borrows
            total = before.allocated
        cells, layers = (_count(word, found.get("shape")) for word in ("cells", "layers"))
        is_state = (parts and parts[0][0] == "R") or "llama_memory_recurrent" in prefix(event)
        if layers != 0 and (total or not before.is_shared):
            kind = "recurrent" if is_state else before.kind
            is_draft = self._drafting is self._loads.current
            self._loads.add_pool(Pool(kind, total, cells, layers, formats, is_draft))

    @line("initialize", r"failed to initialize the context: (?P<why>[^\n]{1,500})")
    @line("loading", r"error loading model: (?P<why>[^\n]{1,500})")
    @line("allocate", r"(?P<why>failed to allocate buffer for (?:kv|rs) cache)")
    @line(
        "requires",
        r"(?P<why>(?:quantized )?V cache (?:quantization )?requires flash_attn[\w\x20]*)",
    )
    @line("divide", r"(?P<why>[KV] cache type \w+ with block size \d+ does not divide \w+=\d+)")
    @line("SPLIT_MODE_TENSOR", r"(?P<why>SPLIT_MODE_TENSOR requires flash_attn)")
    @line("different", r"(?P<why>model does not support different K \(\w+\) and V \(\w+\)[^\n]*)")
    def _error(self, event: Event) -> None:
        """It fails the load, unless the process goes on: llama.cpp tries settings out first."""
        if "is normal" in event["why"]:  # "this warning is normal during memory fitting"
            return
        self._loads.fail(event["why"])
        if not self._trials or self._trials[-1] is not self._loads.current:
            self._trials.append(self._loads.current)

    @line("create", r"failed to create(?: |_)context with model")
    @line("load_model:", r"load_model: failed to load (?:draft |multimodal )?model")
    @line("exiting", r"exiting due to model loading error")
    def _failure(self, event: Event) -> None:
        if self._trials and self._trials[-1] is self._loads.current:
            self._trials.pop()
            self._withdraw_trials()
        self._trials = []
        self._loads.fail(event[0])

    @line("fit", r"encountered an error while trying to fit params")
    @line("measure", r"failed to measure draft model memory")
    def _end_of_trial(self, _: Event) -> None:
        self._withdraw_trials()

    @line("listening", r"server is listening|llama_server: listening on")
    @line("loaded", r"(?:main|llama_server): model loaded")
    def _ready(self, _: Event) -> None:
        self._withdraw_trials()
        self._loads.is_serving = True

    def _withdraw_trials(self) -> None:
        """The errors so far were no failures. A trial that is over is no load either."""
        done = self._loads.done
        while self._trials:
            load = self._trials.pop()
            if load is self._loads.current:
                load.failed, load.cause = False, None
            elif done and done[-1] is load:
                done.pop()


def _count(word: str, shape: str | None) -> int | None:
    found = re.search(rf"(\d+)\s+{word}", shape or "")
    return int(found[1]) if found else None
