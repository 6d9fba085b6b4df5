"""What a llama.cpp or Ollama log says was really allocated.

Lines are recognised wherever they start, so timestamps and prefixes do not matter, and by any
white space, since PowerShell wraps long ones.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TextIO

from kvcache.errors import InvalidInputError

LARGEST_LOG = 2 << 30
_MOST_EVENTS = 500_000  # lines about caches; a load has about ten
_BLOCK, _LONGEST_EVENT = 1 << 16, 4096  # in characters

_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "MB": 2**20, "GiB": 2**30, "TiB": 2**40}
_NUMBER = r"\d{1,12}(?:[.,]\d{1,6})?"
_COLOUR = re.compile(r"(?:\x1b|\\u001b|#033)\[[0-9;?]*[A-Za-z]")
_PART = re.compile(rf"([A-Z])\s+\((\w+)\):\s*({_NUMBER})\s+Mi?B")
_LINES = {
    "start": r"loaded meta data with|constructing llama_context",
    "name": r"general\.name = (?P<model>[^\n]{0,2000})",
    "window": r"creating SWA KV cache",
    "buffer": rf"(?P<on>[\w.:\[\]-]{{1,64}}) (?:KV|RS) buffer size = (?P<mib>{_NUMBER}) Mi?B",
    "pool": rf"size = (?P<size>{_NUMBER}) Mi?B(?: \((?P<shape>[^()]{{0,80}})\))?"
    rf"(?P<parts>(?:, [KVRSP] \(\w+\): {_NUMBER} Mi?B)+)",
    "failure": r"failed to allocate buffer for (?:kv|rs) cache",
    # The rest are Ollama's own.
    "runner": r'msg="starting (?:runner|llama server)"[^\n]{0,2000}',
    "request": r"Operation:(?P<operation>\w+)[^}]{0,400}?KvCacheType:(?P<type>\w{0,32})",
    "device": r'msg="kv cache" device=(?P<at>\S{1,64}) '
    rf'size="(?P<amount>{_NUMBER}) (?P<unit>[KMGT]iB|B)"',
    "warning": r'level=WARN [^\n"]{0,80}msg="[^\n"]{0,80}(?:kv cache|flash attention)[^\n]{0,2000}',
}
_EVENTS = re.compile(
    r"\b(?:" + "|".join(f"(?P<{n}>{line})" for n, line in _LINES.items()).replace(" ", r"\s+") + ")"
)
# Every event has one of these. Looking for them is a hundred times as fast as the pattern.
_TELLING_WORDS = (
    *("meta", "llama_context", "general.name", "SWA", "MiB", "MB", "allocate"),
    *('msg="starting', "KvCacheType", 'msg="kv', "level=WARN"),
)


@dataclass
class Pool:
    kind: str
    nbytes: int
    cells: int | None
    layers: int | None
    formats: dict[str, str]
    """By the log's letters: K and V, or R and S for a state."""


@dataclass
class Load:
    """One model's cache. Sizes are as rounded in the log."""

    model: str | None = None
    pools: list[Pool] = field(default_factory=list)
    devices: dict[str, int] = field(default_factory=dict)
    requested: str | None = None
    """The format that Ollama's own engine was finally told to use."""
    failed: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools) or sum(self.devices.values())

    def formats(self, half: str) -> list[str]:
        """The formats of the keys ("K") or the values ("V"); none if the log does not say."""
        if not self.pools:
            return [self.requested] if self.requested else []
        return sorted({pool.formats[half] for pool in self.pools if half in pool.formats})


def read_loads(text: TextIO) -> list[Load]:
    # Where Ollama runs a model through llama.cpp, its own sizes are estimates made beforehand.
    loads, kind, trial, estimates = [Load()], "full", False, False
    for count, event in enumerate(_events(text)):
        if count == _MOST_EVENTS:
            raise InvalidInputError(
                f"the log has more lines about caches than the limit of {count:,}; give a part"
            )
        name, load = event.lastgroup, loads[-1]
        over = load.pools or load.devices or load.failed
        if name in ("start", "runner", "request", "warning") and over:
            loads.append(load := Load(load.model if event[0].startswith("constructing") else None))
        if name == "name":
            load.model = event["model"].strip()
        elif name == "failure":
            load.failed = True
        elif name == "window":
            kind = "window"
        elif name == "warning":
            load.warnings.append(event[0].partition('msg="')[2].replace('"', ""))
        elif name == "request":  # Ollama tries layouts out before it commits to one
            load.requested, trial = event["type"] or "f16", event["operation"] != "commit"
        elif name == "device" and not (trial or load.pools or estimates):
            load.devices[event["at"]] = _bytes(event["amount"], event["unit"])
        elif name == "runner":
            estimates = "--ollama-engine" not in event[0] and "cmd=" in event[0]
        elif name == "buffer":
            load.devices[event["on"]] = load.devices.get(event["on"], 0) + _bytes(event["mib"])
        elif name == "pool":
            load.pools += _pool(event, kind)
            kind = "full"
    # llama.cpp's dry runs, to see what fits, have pools but no memory behind them.
    dry = (
        load.devices and load.nbytes > 2**20 and not any(load.devices.values()) for load in loads
    )
    return [
        load
        for load, skip in zip(loads, dry, strict=True)
        if (load.pools or load.devices or load.failed) and not skip
    ]


def _events(text: TextIO) -> Iterator[re.Match[str]]:
    """A block at a time. An event may begin in the end of a block, so that is read again."""
    rest = ""
    while (block := text.read(_BLOCK)) or rest:
        clean = _COLOUR.sub("", rest + block).replace("\r", "\n").replace('\\"', '"')
        done = max(len(clean) - _LONGEST_EVENT, 0) if block else len(clean)
        if any(word in clean for word in _TELLING_WORDS):
            for event in _EVENTS.finditer(clean):
                if event.start() >= done:
                    break
                done = max(done, event.end())
                yield event
        rest = clean[done:]


def _pool(event: re.Match[str], kind: str) -> list[Pool]:
    parts = [(half, name, _bytes(size)) for half, name, size in _PART.findall(event["parts"])]
    cells, layers = (
        re.search(rf"(\d+)\s+{word}", event["shape"] or "") for word in ("cells", "layers")
    )
    if layers and not int(layers[1]):
        return []
    total = _bytes(event["size"])
    formats = {half: name.lower() for half, name, size in parts if size or total < 2**20}
    kind = "recurrent" if parts[0][0] == "R" else kind
    return [Pool(kind, total, cells and int(cells[1]), layers and int(layers[1]), formats)]


def _bytes(number: str, unit: str = "MiB") -> int:
    return round(float(number.replace(",", ".")) * _UNITS[unit])
