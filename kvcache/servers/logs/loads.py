"""A log's loads. A *load* is a model's start in a server, with all its contexts.

What a log does not state stays unknown. Nothing here is guessed.
"""

from dataclasses import dataclass, field

from kvcache.servers.logs.events import number

FORMAT = r"[A-Za-z]\w{1,31}"
_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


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
    """How many fit, where the log says that."""
    asked: dict[str, str] = field(default_factory=dict)
    """For "k" and "v", the format that the log says its user asked for."""
    requested: str | None = None
    """The format that the engine was finally told to use, for a log that gives no pools."""
    failed: bool = False
    cause: str | None = None
    warnings: list[str] = field(default_factory=list)
    prefix_caching: bool | None = None
    block_size: int | None = None
    hit_rate: float | None = None
    """The last that the server logged, from 0 to 1."""

    @property
    def has_size(self) -> bool:
        return bool(self.pools or self.devices or self.tokens)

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
        return not self.lacks_a_pool and all(p.formats or p.kind == "recurrent" for p in self.pools)

    def formats(self, half: str) -> list[str]:
        """The formats of the keys ("K") or the values ("V"); none if the log does not say."""
        if not self.pools:
            return [self.requested] if self.requested else []
        return sorted({p.formats[half] for p in self.pools if half in p.formats and not p.draft})


class Loads:
    """The loads so far, and the one under way. Every engine's reader builds on that one."""

    def __init__(self) -> None:
        self.done: list[Load] = []
        self.lines = 0
        """How many lines have added to what is held here."""
        self.setting_of_server: dict[str, str] = {}
        """The formats that every load is asked for."""
        self.begin()

    def begin(self) -> None:
        """Drop the present load."""
        self.current = Load(asked=self.setting_of_server.copy())
        self.is_serving = False
        self.is_announced = False
        """Whether the log has said that this load began. It is then listed even with no size."""

    def next(self, same_model: bool = False) -> None:
        """Something has begun. If the present load has come to anything, it is the next load."""
        load, was_serving, self.is_serving = self.current, self.is_serving, False
        if not (load.has_size or load.failed or (self.is_announced and was_serving)):
            return
        self.begin()
        self.lines += 1
        # llama.cpp's dry runs, to see what fits, have pools but no memory behind them.
        is_dry = (
            load.devices and not any(load.devices.values()) and any(p.nbytes for p in load.pools)
        )
        if is_dry or same_model:
            self.current.model, self.current.asked = load.model, load.asked
        if is_dry and not load.failed:
            self.current.warnings = load.warnings
        else:
            self.done.append(load)

    def finish(self) -> None:
        self.is_serving = True
        self.next()

    def add_pool(self, pool: Pool) -> None:
        self.lines += 1
        self.current.pools.append(pool)

    def add_buffer(self, device: str, nbytes: int) -> None:
        self.lines += 1
        self.current.devices[device] = self.current.devices.get(device, 0) + nbytes

    def warn(self, text: str) -> None:
        self.lines += 1
        self.current.warnings.append(text)

    def fail(self, cause: str | None) -> None:
        """The first cause counts: later errors only pass it on."""
        if self.is_serving:
            self.next()
        load = self.current
        load.failed, load.cause = True, load.cause or (cause and " ".join(cause.split()))


def to_bytes(amount: str, unit: str = "MiB") -> int:
    return round(number(amount) * _UNITS[unit])
