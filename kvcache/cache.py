"""The cache: fixed memory, shared by any number of sequences."""

import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeVar

from numpy.typing import ArrayLike

from kvcache._util import inputs, memory
from kvcache._util.inputs import Label
from kvcache.core import audit, tables
from kvcache.core.bidirectional import Bidirectional
from kvcache.core.gate import Gate
from kvcache.core.manager import Manager
from kvcache.core.pools import Pool
from kvcache.core.sequence_state import Prompt, SequenceState
from kvcache.core.settings import Calibrating, Settings
from kvcache.errors import CacheFullError, InvalidInputError, KVCacheError, UnsupportedError
from kvcache.events import Event
from kvcache.layers import Layer, checked_layers
from kvcache.policy import default_policies
from kvcache.prefix.chain import Media, scope_for
from kvcache.reuse import Reuse
from kvcache.sequence import Sequence, checked_state
from kvcache.stats import Stats
from kvcache.step import Step
from kvcache.table import Table
from kvcache.tensors.layout import CacheLayout
from kvcache.tensors.pools import Tensors
from kvcache.tensors.transfer import Transfer, TransferError

if TYPE_CHECKING:  # pictures and storage are imported when they are first used
    from kvcache.pictures.canvas import Picture


_Value = TypeVar("_Value")


class Cache:
    """Keys, values and recurrent state for a model with the given `layers`, one entry a layer.

    Whatever it hands back is what a cold run would give, or it refuses and changes nothing. Tensor
    memory is fixed here and touched only when used.

    Layers with the same rule for what a query sees share a *pool*, and each token gets one *cell*
    in each attention pool. Its key and value in one layer are a *row*. A full-attention cell stays
    cached after its sequence ends. A later prompt gets a window's cells or a recurrent state only
    from a live sequence or from a *checkpoint*, which keeps them as they were at one length.

    Args:
        capacity: cells in the full-attention pool, shared by all sequences.
        k, v: the formats of keys and values.
        sequences, checkpoints, max_batch: how many live sequences, kept checkpoints and tokens in
            a step always fit in the window and state pools. More run while there is room.
        checkpoint_interval: tokens between periodic checkpoints; None for none.
        rewind: tokens kept behind every window, for rejected drafts and small edits.
        block_size: tokens hashed together. Reuse is to the token whatever it is.
        prefix_caching: whether prompts reuse what earlier sequences computed.
        exact_recent: in quantised layers, each query sees this many last keys and values at f16.
        eviction: which cached prefix goes first: "lru", or "adaptive", which learns what returns.
        tensors: "external" if your engine keeps the keys, values and states, and asks each step
            where they go. False for bookkeeping only, in which nobody keeps any.
        page_size: with external tensors, the cells in a page. Reuse is still to the token.
        transfer: with external tensors, reads and writes their rows for files and a store. It is
            called only from `begin`, `release`, `save`, `load`, `flush` and `close`, and reads
            only what is committed. It gets int64 cells and read-only arrays, and may return views
            or CPU tensors, which are copied. If it raises or returns a wrong shape or dtype,
            `save` and `load` raise `InvalidInputError`, and a store takes a miss.
        threads: for long attention; by default one a processor. The result is the same.
        model_id: a name for the weights that the rows come from. Saving and a store need one.
        store: a folder or a `redis://` URL that keeps released prefixes for any process.
        store_limit: the bytes that a folder may take; 10 GiB by default.
        store_timeout: the seconds that a request waits for the store before it takes a miss.
        events: whether `take_events` reports the blocks that are cached, as a router needs.
        calibration: a `Calibration` of this model, with which quantised formats lose far less.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        capacity: int,
        *,
        k: str = Settings.k,
        v: str = Settings.v,
        sequences: int = Settings.sequences,
        max_batch: int = Settings.max_batch,
        checkpoints: int = Settings.checkpoints,
        checkpoint_interval: int | None = Settings.checkpoint_interval,
        rewind: int = Settings.rewind,
        block_size: int = Settings.block_size,
        prefix_caching: bool = Settings.prefix_caching,
        exact_recent: int = Settings.exact_recent,
        eviction: str = Settings.eviction,
        tensors: bool | Literal["external"] = Settings.tensors,
        page_size: int = Settings.page_size,
        transfer: Transfer | None = Settings.transfer,
        threads: int | None = Settings.threads,
        model_id: str | None = Settings.model_id,
        store: str | os.PathLike[str] | None = Settings.store,
        store_limit: int | None = Settings.store_limit,
        store_timeout: float = Settings.store_timeout,
        events: bool = Settings.events,
        calibration: Calibrating | None = Settings.calibration,
    ) -> None:
        settings = Settings(
            capacity=capacity,
            k=k,
            v=v,
            sequences=sequences,
            max_batch=max_batch,
            checkpoints=checkpoints,
            checkpoint_interval=checkpoint_interval,
            rewind=rewind,
            block_size=block_size,
            prefix_caching=prefix_caching,
            exact_recent=exact_recent,
            eviction=eviction,
            tensors=tensors,
            page_size=page_size,
            transfer=transfer,
            threads=threads,
            model_id=model_id,
            store=store,
            store_limit=store_limit,
            store_timeout=store_timeout,
            events=events,
            calibration=calibration,
        )
        self._layout = layout = CacheLayout(checked_layers(layers), settings)
        with memory.claim(layout.allocated_bytes, f"a cache with a capacity of {self.capacity:,}"):
            pools = [Pool(each) for each in layout.pools]
            self._tensors = Tensors(layout, pools)
        self._empty_pools = [layout.stats(each) for each in layout.pools]
        policies = partial(default_policies, settings, has_state=bool(layout.recurrent))
        self._books = Manager(pools, settings, policies)
        # `gate.change(books.f, x)` is `books.f(x)`, made safe against threads and Ctrl-C.
        self._gate = Gate(self._books)
        self._store = None
        if store is not None:
            from kvcache.storage.sync import StoreSync

            self._store = StoreSync(self._gate, self._tensors)
        self._new_sequence = partial(Sequence, self._gate, self._tensors, self._store)
        self._new_step: Callable[..., Step] = partial(Step, self._gate, self._tensors)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layout.layers

    @property
    def capacity(self) -> int:
        return self._layout.settings.capacity

    @property
    def page_size(self) -> int:
        return self._layout.settings.page_size

    @property
    def calibration(self) -> Calibrating | None:
        return self._layout.settings.calibration

    @property
    def model_id(self) -> str | None:
        return self._layout.settings.model_id

    def begin(
        self,
        prompt: ArrayLike = (),
        *,
        salt: Label | None = None,
        adapter: Label | None = None,
        media: Iterable[tuple[int, int, Label]] = (),
        positions: ArrayLike | None = None,
        bidirectional: Iterable[tuple[int, int]] = (),
        checkpoint_at: ArrayLike | Set[int] = (),
        reuse_at_most: int | None = None,
    ) -> Sequence:
        """Start a sequence at the longest prefix of `prompt` that every layer can resume.

        A prefix is reused only under the same `salt`, `adapter`, `positions`, `media`, which are
        (start, stop, digest) triples, and `bidirectional` (start, stop) spans. The tokens of such
        a span see each other, and no step, hit or truncation ends inside one. A checkpoint that is
        asked for there goes to the span's start, and a prompt that ends in a span computes all of
        that span again when it is resent.

        `checkpoint_at` names lengths where later prompts will part from this one. `reuse_at_most`
        limits the hit, as for prompt logprobs. `begin` never runs out of room.

        Feed the rest of the prompt with `seq.chunks()`. A recurrent state is kept only where a
        pass ends, so the chunks end where checkpoints are due.
        """
        checked = _checked_prompt(
            prompt, salt, adapter, media, positions, bidirectional, reuse_at_most
        )
        due = inputs.lengths("checkpoint_at", checkpoint_at)
        if self._store:
            return self._store.begin(self._new_sequence, checked, due)
        return self._gate.create_handle(self._new_sequence, self._books.begin, checked, due)

    def peek(
        self,
        prompt: ArrayLike = (),
        *,
        salt: Label | None = None,
        adapter: Label | None = None,
        media: Iterable[tuple[int, int, Label]] = (),
        positions: ArrayLike | None = None,
        bidirectional: Iterable[tuple[int, int]] = (),
        reuse_at_most: int | None = None,
    ) -> Reuse:
        """What `begin` would reuse from memory now. It changes nothing, and asks no store."""
        checked = _checked_prompt(
            prompt, salt, adapter, media, positions, bidirectional, reuse_at_most
        )
        return self._gate.look(self._books.peek, checked)

    def admits(
        self,
        prompt: ArrayLike = (),
        *,
        salt: Label | None = None,
        adapter: Label | None = None,
        media: Iterable[tuple[int, int, Label]] = (),
        positions: ArrayLike | None = None,
        bidirectional: Iterable[tuple[int, int]] = (),
        reuse_at_most: int | None = None,
    ) -> bool:
        """Whether the whole prompt, in chunks, has room beside what live sequences hold now.

        The answer holds however the prompt is cut into chunks of up to `max_batch` tokens.
        """
        checked = _checked_prompt(
            prompt, salt, adapter, media, positions, bidirectional, reuse_at_most
        )
        return self._gate.change(self._books.admits, checked)

    def step(self, batch: Mapping[Sequence, ArrayLike]) -> Step:
        """Open a step that adds tokens to sequences, and reserve all that it needs.

        While some prompt is left, the tokens must be its next ones. One step is open at a time.
        A step that does not fit raises `CacheFullError` and evicts nothing.
        """
        if not (checked := self._by_state("a step", batch, "tokens", inputs.step_tokens)):
            raise InvalidInputError("a step needs a mapping with at least one sequence")
        if not all(map(len, checked.values())):
            raise InvalidInputError("a sequence in a step needs at least one token; leave it out")
        return self._gate.create_handle(self._new_step, self._books.open_step, checked)

    def fits(self, batch: Mapping[Sequence, int]) -> bool:
        """Whether there is room for a step that adds that many tokens to each sequence.

        A step that would end inside a bidirectional span does not fit. What `step` would refuse
        for any other reason, such as a step that is still open, raises here too.
        """
        if not (counts := self._by_state("fits", batch, "count", _checked_count)):
            raise InvalidInputError("fits needs a mapping with at least one sequence")
        return self._gate.change(self._books.fits, counts)

    def table(self, layer: int, batch: Mapping[Sequence, range]) -> Table:
        """The `Table` of a pass over a range of each sequence's committed or reserved indices.

        It has no `copies`, since `Sequence.reserve` gave those.
        """
        self._tensors.require_elsewhere("table")
        binding = self._tensors.bindings.attention(layer)
        if not (ranges := self._by_state("a table", batch, "range(start, stop)", _checked_range)):
            raise InvalidInputError("a table needs a mapping with at least one sequence")
        return self._gate.read(tables.table_for, ranges, binding)

    def commit(
        self, batch: Mapping[Sequence, ArrayLike], *, states: Mapping[Sequence, int] | None = None
    ) -> None:
        """Name the tokens in each sequence's first reserved cells, and offer them for reuse.

        The other cells stay reserved. `states` hands over one of a sequence's reserved slots, as
        its recurrent state after these tokens. A refusal changes no sequence.
        """
        if self._tensors.is_own:
            raise self._tensors.present("commit")
        checked = self._by_state("a commit", batch, "tokens", inputs.step_tokens)
        slots = {} if states is None else self._by_state("states", states, "slot", _checked_slot)
        self._gate.change(self._books.commit, checked, slots)

    def load(self, path: str | os.PathLike[str]) -> Sequence:
        """The sequence that `Sequence.save` wrote. A file that is refused changes nothing."""
        self._gate.read(self._books.require_open)
        self._tensors.require_transfer("load")
        from kvcache.storage import disk, saved_sequence
        from kvcache.storage.signature import signature

        file, model = disk.path_from("the file", path), signature(self._layout)
        try:
            saved = disk.load(file, saved_sequence.KIND)
            restore = partial(saved_sequence.restore, self._books, self._tensors)
            return self._gate.create_handle(self._new_sequence, restore, model, saved)
        except (CacheFullError, TransferError):
            raise
        except KVCacheError as error:
            raise type(error)(f"{file} {error}") from None

    def flush(self) -> None:
        """Wait until every released prefix has been written to the store, or given up."""
        if self._store:
            self._store.flush()

    def take_events(self) -> list[Event]:
        """How the whole blocks that are cached in memory have changed since the last call."""
        if not (journal := self._books.prefixes.journal):
            raise InvalidInputError("this cache keeps no events; make it with events=True")
        if self._gate.is_at_rest() and not journal.has_news():  # as after most decode steps
            return []
        try:
            return self._gate.change(journal.take)
        except KVCacheError:
            raise
        except BaseException:  # they may be lost, so start afresh, which gives a `Cleared`
            self._gate.abandon()
            raise

    def stats(self) -> Stats:
        errors = self._store.errors if self._store else 0
        return self._gate.read(self._books.stats, self._empty_pools, errors)

    def picture(self, *parts: str) -> "Picture":
        """The cache as it is now: text when printed, and SVG in a notebook.

        `parts` are some of "cells", "sequences", "checkpoints", "tree" and "mask"; all by default.
        Sequences are lettered in the order they began, as their `repr` says. In the tree, "marked"
        is where a salt, an adapter, media or positions set a branch apart.
        """
        from kvcache.pictures.parts import draw

        return self._gate.look(draw, self._books, self._tensors.bindings.visibilities(), parts)

    def check(self) -> None:
        """Audit every invariant, and raise `CorruptDataError` on a breach. O(the whole cache)."""
        self._gate.read(audit.check, self._books)

    def clear(self) -> None:
        """Drop all that is cached in memory. Live sequences keep their rows, but offer none."""
        self._gate.change(self._books.clear)

    def close(self) -> None:
        """Abort the open step, release every sequence, `flush`, and give the memory back."""
        self._gate.change(self._books.close)
        if self._store:
            self._store.close()
        self.clear()
        self._tensors.close()

    def __enter__(self) -> Self:
        self._gate.read(self._books.require_open)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a cache cannot be copied or pickled; save() a sequence, or share a store"
        )

    def __repr__(self) -> str:
        pools = (f"{pool.kind} {pool.used:,}/{pool.size:,}" for pool in self.stats().pools)
        return f"<Cache of {len(self.layers)} layers: {', '.join(pools)}>"

    def _by_state(
        self, call: str, given: object, what: str, check: Callable[[Any], _Value]
    ) -> dict[SequenceState, _Value]:
        """A mapping from this cache's sequences, with each value checked."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise InvalidInputError(f"{call} needs a mapping from sequences: {{seq: {what}}}")
        checked = {}
        for seq, value in given.items():
            checked[checked_state(seq, self._gate)] = check(value)
        return checked


def _checked_count(count: object) -> int:
    return inputs.integer("a count of tokens", count, 1)


def _checked_slot(slot: object) -> int:
    return inputs.integer("a slot", slot)


def _checked_range(indices: object) -> range:
    if not (isinstance(indices, range) and indices.step == 1 and 0 <= indices.start < indices.stop):
        raise InvalidInputError(
            f"a pass has a range(start, stop) of at least one index, not {reprlib.repr(indices)}"
        )
    return indices


def _checked_prompt(
    prompt: Any,
    salt: Any,
    adapter: Any,
    media: Any,
    positions: Any,
    bidirectional: Any,
    at_most: Any,
) -> Prompt:
    tokens = inputs.ids("the prompt's token ids", prompt)
    return Prompt(
        tokens,
        None if positions is None else inputs.ordered_positions(positions, len(tokens)),
        tuple(Media(*item) for item in inputs.media(media, len(tokens))),
        Bidirectional(inputs.spans("bidirectional", bidirectional, len(tokens))),
        scope_for(
            None if salt is None else inputs.label("salt", salt),
            None if adapter is None else inputs.label("adapter", adapter),
        ),
        sys.maxsize if at_most is None else inputs.integer("reuse_at_most", at_most),
    )
