"""What the adapters for this library's cache share, whoever keeps the tensors."""

from typing import Any

import kvcache as kv
from kvcache.conformance.adapter import Adapter, Feed, Setup

_SIZES = (
    *("capacity", "block_size", "checkpoint_interval", "sequences"),
    *("max_batch", "checkpoints", "rewind", "exact_recent"),
)


class LibraryAdapter(Adapter):
    """It also holds `peek` to what `begin` then does, and `fits` to what `step` does."""

    engine = f"kvcache {kv.__version__}"

    def __init__(self, setup: Setup, **settings: Any) -> None:
        super().__init__(setup)
        self.live: dict[int, kv.Sequence] = {}
        self.cache = self.new_cache(**settings)

    def new_cache(self, **settings: Any) -> kv.Cache:
        sizes = {name: getattr(self.setup, name) for name in _SIZES}
        options = {name: each for name, each in self.setup.options.items() if name != "lookahead"}
        return kv.Cache(self.setup.layers, **{**sizes, **options, **settings})

    def compute(self, step: kv.Step, feeds: list[Feed]) -> list[dict[int, Any]]:
        """Do a step's work in every layer, and return each sequence's result."""
        raise NotImplementedError

    def limit_reuse(self, seq: int, prompt: list[int], identity: dict[str, Any]) -> int | None:
        """The `reuse_at_most` for a prompt that is about to begin."""
        return None

    def begin(
        self,
        seq: int,
        prompt: list[int],
        salt: str | None = None,
        adapter: str | None = None,
        media: Any = (),
        positions: list[int] | None = None,
        bidirectional: Any = (),
        checkpoint_at: Any = (),
    ) -> int:
        identity: dict[str, Any] = {"salt": salt, "adapter": adapter, "media": media}
        identity |= {"positions": positions, "bidirectional": bidirectional}
        identity["reuse_at_most"] = self.limit_reuse(seq, prompt, identity)
        peeked = self.cache.peek(prompt, **identity)
        self.live[seq] = self.cache.begin(prompt, checkpoint_at=checkpoint_at, **identity)
        reuse = self.live[seq].reuse
        assert reuse == peeked or "store" in self.setup.promises, f"peek gave {peeked!r}"
        return reuse.length

    def step(self, feed: Feed) -> dict[int, Any]:
        return self.batch([feed])[0]

    def batch(self, feeds: list[Feed], abort: bool = False) -> list[dict[int, Any]]:
        batch = {self.live[feed.seq]: feed.tokens for feed in feeds}
        fits = self.cache.fits({seq: len(tokens) for seq, tokens in batch.items()})
        try:
            step = self.cache.step(batch)
        except kv.CacheFullError:
            assert not fits, "a step that fits was refused"
            raise
        with step:
            assert fits, "a step that does not fit was accepted"
            assert step.positions.tolist() == [at for feed in feeds for at in feed.positions]
            results = self.compute(step, feeds)
            if abort:
                step.abort()
        return results

    def abort(self, feeds: list[Feed]) -> None:
        self.batch(feeds, abort=True)

    def fork(self, seq: int, new: int) -> None:
        self.live[new] = self.live[seq].fork()

    def truncate(self, seq: int, length: int) -> None:
        self.live[seq].truncate(length)

    def remove(self, seq: int, start: int, stop: int | None) -> None:
        self.live[seq].remove(start, stop)

    def checkpoint(self, seq: int) -> None:
        self.live[seq].checkpoint()

    def release(self, seq: int) -> None:
        self.live.pop(seq).release(keep="store" in self.setup.promises or seq % 5 != 4)

    def reload_weights(self, adapter: str | None) -> None:
        self.cache.clear()

    def length(self, seq: int) -> int:
        return len(self.live[seq])

    def positions(self, seq: int) -> list[int]:
        return list(self.live[seq].positions.tolist())

    def token_at(self, seq: int, position: int) -> int:
        return self.live[seq].token_at(position)

    def used(self) -> int:
        return sum(pool.used for pool in self.cache.stats().pools)

    def audit(self) -> None:
        self.cache.check()
        assert not self.cache.stats().store_errors

    def close(self) -> None:
        self.cache.close()
