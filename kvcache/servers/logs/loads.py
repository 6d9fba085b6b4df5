"""A log's loads. A *load* is a model's start in a server, with all its contexts.

What a log does not state stays unknown. Nothing here is guessed.
"""

import re
from dataclasses import dataclass, field

from kvcache.servers.logs.events import COUNT, NUMBER, REST, Line

_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "MB": 2**20, "GiB": 2**30, "TiB": 2**40}
_HALF = r"(?:[KVRSP]|c\^KV|kv\^T|KV)"
_PART = rf"{_HALF} \(\w{{1,32}}\):\s*{NUMBER} Mi?B"
_PARTS = re.compile(rf"({_HALF})\s+\((\w+)\):\s*({NUMBER})")
_LATENT = {"c^KV": "K", "KV": "K", "kv^T": "V"}  # as ik_llama.cpp names a latent cache's halves
_FORMAT = r"[A-Za-z]\w{1,15}"

LINES = {
    # llama.cpp
    "verbosity": Line("verbosity", r"log_info: verbosity = (?P<level>\d)"),
    "server": Line("main:", r"main: loading model"),
    "model": Line("meta", r"loaded meta data with"),
    "name": Line("general.name", rf"general\.name = (?P<model>{REST})"),
    "draft": Line("draft", r"(?:creating MTP|loading) draft (?P<what>context|model)"),
    "context": Line("llama_context", r"constructing llama_context"),
    "window": Line("SWA", r"creating SWA KV cache"),
    "buffer": Line(
        "buffer", rf"\b(?P<on>[\w.:\[\]-]{{1,64}}) (?:KV|RS) buffer size =\s*(?P<mib>{NUMBER})"
    ),
    "pool": Line(
        "MiB MB",
        rf"size =\s*(?P<size>{NUMBER}) Mi?B(?: \((?P<shape>[^()]{{0,80}})\))?"
        rf"(?P<parts>(?:, {_PART})+)",
    ),
    "halves": Line("MiB MB", rf"(?P<parts>K \(\w{{1,32}}\):\s*{NUMBER} Mi?B(?:, {_PART})+)"),
    "size": Line("self", rf"(?:KV|kv) self size =\s*(?P<size>{NUMBER}) Mi?B(?!, {_PART})"),
    "option": Line(
        "-cache-type -ctk -ctv", rf"-(?:-cache-type-|ct)(?P<half>[kv])(?: |=)(?P<type>{_FORMAT})"
    ),
    "failure": Line(
        "failed quantiz divide exiting error",
        r"(?:failed to initialize the context|error loading model): (?P<why>[^\n]{1,500})"
        r"|failed to allocate buffer for (?:kv|rs) cache|V cache quantization requires flash_attn"
        r"|[KV] cache type \w+ with block size \d+ does not divide \w+=\d+"
        r"|failed to create context with model|exiting due to model loading error",
    ),
    "ready": Line("listening started", r"server is listening|llama.(?:runner|server) started in"),
    # Ollama
    "config": Line('msg="server', r'msg="server config"'),
    "setting": Line("OLLAMA_KV", rf"OLLAMA_KV_CACHE_TYPE:(?P<type>{_FORMAT})"),
    "runner": Line(
        'msg="starting', r'msg="starting (?:runner|llama.server)"(?=(?P<rest>[^\n]{0,2000}))'
    ),
    "request": Line(
        "KvCacheType", r"Operation:(?P<operation>\w+)[^}]{0,400}?KvCacheType:(?P<type>\w{0,32})"
    ),
    "trial": Line('msg="kv', r'level=DEBUG source=\S{1,64} msg="kv cache"'),
    "device": Line(
        'msg="kv',
        rf'msg="kv cache" device=(?P<on>\S{{1,64}}) '
        rf'size="(?P<amount>{NUMBER}) (?P<unit>[KMGT]iB|B)"',
    ),
    "warning": Line(
        "level=WARN",
        r'level=WARN [^\n"]{0,80}msg="(?P<text>[^\n"]{0,80}'
        rf"(?i:kv(?: |_)cache|flash(?: |_)attention){REST})",
    ),
    "crash": Line(
        "error=",
        r'msg="(?:error loading llama server|Load failed)"'
        r'[^\n]{0,400}?error="(?P<why>[^\n]{1,500})"',
    ),
    # vLLM
    "tokens": Line("tokens", rf"KV cache size: (?P<count>{COUNT}(?:,\d{{3}}){{0,3}}) tokens"),
    "memory": Line("Available", rf"Available KV cache memory: (?P<gib>{NUMBER}) GiB"),
    "shortage": Line(
        "ValueError",
        rf"ValueError: (?P<why>(?:To serve at least one|No available memory){REST})",
    ),
}
RESTARTS = {"verbosity", "server", "config", "runner"}


@dataclass
class Pool:
    kind: str
    nbytes: int
    cells: int | None
    layers: int | None
    formats: dict[str, str]
    """By the log's letters: K and V, or R and S for a state."""
    draft: bool = False
    """Whether it is a draft context's, which has a setting of its own for its formats."""


@dataclass
class Load:
    """Sizes are as rounded in the log."""

    model: str | None = None
    pools: list[Pool] = field(default_factory=list)
    devices: dict[str, int] = field(default_factory=dict)
    tokens: int | None = None
    """How many fit, where the log says that and no pool's cells."""
    asked: dict[str, str] = field(default_factory=dict)
    """For "k" and "v", the format that the log says its user asked for."""
    requested: str | None = None
    """The format that Ollama's own engine was finally told to use."""
    failed: bool = False
    cause: str | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def nbytes(self) -> int | None:
        """A pool's line may be missing where its devices' lines are not."""
        if not (self.pools or self.devices):
            return 0 if self.failed else None
        return sum(self.devices.values() if self.lacks_a_pool else (p.nbytes for p in self.pools))

    @property
    def lacks_a_pool(self) -> bool:
        padding_and_rounding = 1.01 * sum(pool.nbytes for pool in self.pools) + 2**16
        return not self.pools or sum(self.devices.values()) > padding_and_rounding

    @property
    def states_formats(self) -> bool:
        if not self.pools:
            return bool(self.requested)
        return not self.lacks_a_pool and all(pool.formats for pool in self.pools)

    def formats(self, half: str) -> list[str]:
        """The formats of the keys ("K") or the values ("V"); none if the log does not say."""
        if not self.pools:
            return [self.requested] if self.requested else []
        return sorted({p.formats[half] for p in self.pools if half in p.formats and not p.draft})


class Reader:
    """Takes the events of `LINES` in order. Each has a method of its name."""

    def __init__(self) -> None:
        self.is_quiet = False
        self._loads: list[Load] = []
        self._setting_of_server: dict[str, str] = {}
        self._begin()

    def take(self, name: str, event: re.Match[str]) -> None:
        getattr(self, f"_{name}")(event)

    def note_serving(self) -> None:
        self._is_serving = True

    def loads(self) -> list[Load]:
        self._next()
        return self._loads

    def _begin(self) -> None:
        self._load = Load(asked=self._setting_of_server.copy())
        self._kind, self._is_serving, self._is_committed, self._estimates = (
            "full",
            False,
            False,
            False,
        )
        self._is_draft = self._awaits_draft_model = False

    def _next(self, same_model: bool = False) -> None:
        """Something has begun. If the present load has allocated or failed, it is the next one."""
        load = self._load
        if not (load.pools or load.devices or load.tokens or load.failed):
            return
        self._begin()
        # llama.cpp's dry runs, to see what fits, have pools but no memory behind them.
        is_dry = (
            load.devices and not any(load.devices.values()) and any(p.nbytes for p in load.pools)
        )
        if is_dry or same_model:
            self._load.model, self._load.asked = load.model, load.asked
        if is_dry and not load.failed:
            self._load.warnings = load.warnings
        else:
            self._loads.append(load)

    def _restart(self) -> None:
        self._next()
        self._is_serving = False

    def _fail(self, cause: str) -> None:
        if self._is_serving:
            self._restart()
        self._load.failed, self._load.cause = True, self._load.cause or " ".join(cause.split())

    # llama.cpp

    def _verbosity(self, event: re.Match[str]) -> None:
        self.is_quiet = int(event["level"]) < 4
        self._restart()

    def _server(self, _: re.Match[str]) -> None:
        self._restart()

    def _model(self, _: re.Match[str]) -> None:
        if not self._awaits_draft_model:
            self._restart()

    def _name(self, event: re.Match[str]) -> None:
        if not self._awaits_draft_model:
            self._restart()
            self._load.model = event["model"].strip()

    def _draft(self, event: re.Match[str]) -> None:
        if self._load.pools or self._load.devices:
            self._is_draft, self._awaits_draft_model = True, event["what"] == "model"

    def _context(self, _: re.Match[str]) -> None:
        if not self._is_draft:
            self._next(same_model=True)
        self._is_serving = False

    def _window(self, _: re.Match[str]) -> None:
        self._kind = "window"

    def _buffer(self, event: re.Match[str]) -> None:
        devices, self._awaits_draft_model = self._load.devices, False
        devices[event["on"]] = devices.get(event["on"], 0) + _bytes(event["mib"])

    def _pool(self, event: re.Match[str]) -> None:
        found = event.groupdict()
        parts = [
            (_LATENT.get(half, half), name.lower(), _bytes(size))
            for half, name, size in _PARTS.findall(found.get("parts", ""))
        ]
        total = _bytes(found["size"]) if "size" in found else sum(size for *_, size in parts)
        cells, layers = (_count(word, found.get("shape")) for word in ("cells", "layers"))
        formats = {half: name for half, name, size in parts if size or total < 2**20}
        kind = "recurrent" if parts and parts[0][0] == "R" else self._kind
        if layers != 0:
            self._load.pools.append(Pool(kind, total, cells, layers, formats, self._is_draft))
        self._kind, self._awaits_draft_model = "full", False

    _halves = _size = _pool

    def _option(self, event: re.Match[str]) -> None:
        self._restart()
        self._load.asked[event["half"]] = event["type"].lower()

    def _failure(self, event: re.Match[str]) -> None:
        self._fail(event["why"] or event[0])

    _crash = _shortage = _failure

    def _ready(self, _: re.Match[str]) -> None:
        self._is_serving = True

    # Ollama

    def _config(self, _: re.Match[str]) -> None:
        self._setting_of_server = {}
        self._next()
        self._begin()

    def _setting(self, event: re.Match[str]) -> None:
        self._setting_of_server = dict.fromkeys("kv", event["type"].lower())
        self._restart()
        self._load.asked |= self._setting_of_server

    def _runner(self, event: re.Match[str]) -> None:
        command = event["rest"]
        if "--port" in command and "--model" not in command:  # it only looks for GPUs
            return
        self._restart()
        # Where Ollama runs a model through llama.cpp, its own sizes are estimates made beforehand.
        self._estimates = "cmd=" in command and "--ollama-engine" not in command
        if option := re.search(rf"--kv-cache-type\s+({_FORMAT})", command):
            self._load.asked = dict.fromkeys("kv", option[1].lower()) | self._load.asked

    def _request(self, event: re.Match[str]) -> None:
        """Two processes write the log, so the last request may stand after the sizes it led to."""
        if event["operation"] != "close":
            if self._is_committed:
                self._restart()
            self._load.requested = event["type"] or "f16"
            self._is_committed |= event["operation"] == "commit"

    def _trial(self, _: re.Match[str]) -> None:
        """Ollama tries layouts out before it commits to one. Their sizes do not count."""

    def _device(self, event: re.Match[str]) -> None:
        if not (self._estimates or self._load.pools):
            self._load.devices[event["on"]] = _bytes(event["amount"], event["unit"])

    def _warning(self, event: re.Match[str]) -> None:
        if "find a kv cache slot" in event["text"]:  # of a request, and not of a load
            return
        self._restart()
        self._load.warnings.append(event["text"].replace('"', ""))
        if asked := re.search(rf"\btype=({_FORMAT})", event["text"]):
            self._load.asked = dict.fromkeys("kv", asked[1].lower())

    # vLLM, whose workers may each write the same line

    def _tokens(self, event: re.Match[str]) -> None:
        count = int(event["count"].replace(",", ""))
        if self._load.tokens not in (None, count) or self._load.pools or self._load.failed:
            self._restart()
        self._load.tokens = count

    def _memory(self, event: re.Match[str]) -> None:
        if self._load.tokens or self._load.pools or self._load.failed:
            self._restart()
        self._load.devices["each worker"] = _bytes(event["gib"], "GiB")


def _count(word: str, shape: str | None) -> int | None:
    found = re.search(rf"(\d+)\s+{word}", shape or "")
    return int(found[1]) if found else None


def _bytes(number: str, unit: str = "MiB") -> int:
    return round(float(number.replace(",", ".")) * _UNITS[unit])
