"""vLLM's lines. It logs no single requests, and each of its workers may write the same line."""

import re

from kvcache.servers.logs import python_servers
from kvcache.servers.logs.events import COUNT, NUMBER, Event, Lines, number
from kvcache.servers.logs.loads import FORMAT, Load, to_bytes
from kvcache.servers.logs.record import Incident, Log

_CACHING_OFF = Incident(
    "prefix caching is off, so nothing is reused",
    "Start vLLM with --enable-prefix-caching, if it supports that for the model",
)
_PREEMPTED = Incident(
    "running requests were evicted from a full cache, and computed again",
    "Raise --gpu-memory-utilization, or lower --max-num-seqs",
)
_WORKER = "each worker"

line = Lines()


class Reader:
    def __init__(self, log: Log, server: python_servers.Reader) -> None:
        self._log, self._loads, self._server = log, log.loads, server
        self._extended: Load | None = None

    def _load(self) -> Load:
        return self._server.progress("vLLM")

    def _sized_load(self, is_another: bool) -> Load:
        """An excerpt may have only the sizes of several loads."""
        load = self._loads.current
        if not self._server.is_loading and (is_another or load.pools or load.failed):
            self._loads.next()
        return self._load()

    @line("vLLM non-default", r"vLLM API server version|non-default args: \{")
    def _api_server(self, _: Event) -> None:
        self._server.finish()
        self._server.start("vLLM")

    @line("LLM", r"Initializing an? (?:V\d )?LLM engine (?=(?P<config>(?s:.{0,3500})))")
    def _engine(self, event: Event) -> None:
        load, config = self._server.start("vLLM"), event["config"]
        if model := re.search(r"\bmodel='([^'\n]*)'", config):
            load.model = model[1]
        if dtype := re.search(rf"\bkv_cache_dtype=({FORMAT}),", config):
            self._set_format(dtype[1])
        if caching := re.search(r"\benable_prefix_caching=\s*(True|False)", config):
            load.prefix_caching = caching[1] == "True"
            if not load.prefix_caching and "pooler_config=PoolerConfig" not in config:
                self._server.note_of_load(_CACHING_OFF)  # a pooling model often has no cache

    @line(
        "Disabling disabling",
        r"Disabling prefix caching|Prefix caching is not supported[^\n]{0,80}disabling",
    )
    def _caching_disabled(self, _: Event) -> None:
        self._load().prefix_caching = False

    @line(
        "FlashInfer",
        rf"resolved query dtypes: [^\n]{{0,200}}kv_cache_dtype=(?:torch\.)?(?P<type>{FORMAT})",
    )
    @line("store", rf"Using (?P<type>{FORMAT}) data type to store kv cache")
    @line("format", rf"Using (?:standard )?(?P<type>{FORMAT}) KV cache format")
    def _format(self, event: Event) -> None:
        self._load()
        self._set_format(event["type"])

    def _set_format(self, dtype: str) -> None:
        """`auto` leaves it unknown: a checkpoint may ask for a format of its own."""
        if dtype not in ("auto", "uint8"):  # the second only holds a packed format's bytes
            self._loads.current.requested = python_servers.format_named(dtype)

    @line("block", rf"Setting (?:attention|kv cache) block size to (?P<count>{COUNT}) ")
    def _block_size(self, event: Event) -> None:
        self._load().block_size = int(event["count"])

    @line("Available", rf"Available KV cache memory: (?P<gib>{NUMBER}) GiB")
    @line("reserved", rf"reserved (?P<gib>{NUMBER}) GiB memory for KV Cache")
    @line("node", rf"set \((?P<gib>{NUMBER})/{NUMBER}\) GiB for KV cache")
    def _memory(self, event: Event) -> None:
        load = self._sized_load(is_another=bool(self._loads.current.tokens))
        load.devices[_WORKER] = to_bytes(event["gib"], "GiB")

    @line("Extended", rf"Extended KV cache to {COUNT} blocks \((?P<gib>{NUMBER}) GiB\)")
    def _extension(self, event: Event) -> None:
        """The memory that was called available before was an estimate."""
        self._extended = self._load()
        self._extended.devices[_WORKER] = to_bytes(event["gib"], "GiB")

    @line("tokens", rf"KV cache size: (?P<count>{COUNT}(?:,\d{{3}}){{0,3}}) tokens")
    def _tokens(self, event: Event) -> None:
        count, load = int(event["count"].replace(",", "")), self._loads.current
        is_another = load.tokens not in (None, count) and load is not self._extended
        self._sized_load(is_another).tokens = count

    @line("warmup", r"init engine \(profile, create kv cache, warmup model\) took")
    def _loaded(self, _: Event) -> None:
        self._server.end_load()

    @line("start", r"(?:EngineCore|WorkerProc) failed to start")
    def _failure(self, _: Event) -> None:
        """Its traceback follows."""
        self._load()
        self._server.fail()

    @line("initialization", r"Engine core initialization failed|Engine process failed to start")
    def _failure_passed_on(self, _: Event) -> None:
        self._server.fail()

    @line("fatal", r"EngineCore encountered a fatal error")
    def _crash(self, _: Event) -> None:
        self._server.crash()

    @line("rate:", rf"(?<!External\s)Prefix cache hit rate: (?:GPU: )?(?P<percent>{NUMBER})%")
    def _hit_rate(self, event: Event) -> None:
        self._load().hit_rate = round(number(event["percent"]) / 100, 6)
        self._loads.is_serving = True

    @line("Preemptions:", r"Preemptions: [1-9]")
    @line("preempted", r"is preempted by PreemptionMode")
    def _preemption(self, _: Event) -> None:
        self._log.report(_PREEMPTED)
