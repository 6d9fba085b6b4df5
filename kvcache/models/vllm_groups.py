"""How vLLM deals a model's layers into groups that draw on one pool of equal blocks.

A block holds one page for each layer of one group. It is as large as the largest group needs, so
any smaller page or group is padding.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvcache.errors import UnsupportedError
from kvcache.models.serving import ceil_div
from kvcache.stats import PoolKind


@dataclass(frozen=True)
class Page:
    """What one layer keeps of `tokens` tokens, or its state."""

    layer: int
    kind: PoolKind
    limit: int | None
    """Its window or chunk."""
    tokens: int
    nbytes: int
    format: str
    latent: bool = False
    part: str = ""
    """Which of a layer's further states it is, if any: its "tail" or its "n-grams"."""

    @property
    def policy(self) -> tuple[object, ...]:
        """Pages with the same one can share a block table."""
        return self.kind, self.limit, self.tokens, self.part


Group = list[Page]


def equal_groups(pages: list[Page]) -> list[Group]:
    """The usual way: pages are made equally large, and groups equally long."""
    if len(_by_policy(pages)) == 1:
        return [pages]
    largest = max(page.nbytes for page in pages)
    kinds = _by_policy(_enlarged(page, largest) for page in pages)
    fewest, most = min(map(len, kinds)), max(map(len, kinds))
    length = most if most < 1.5 * fewest else fewest
    return [group for kind in kinds for group in _dealt(kind, ceil_div(len(kind), length))]


def packed_groups(pages: list[Page]) -> list[Group]:
    """The way for compressed rows: pages keep their sizes, and a group has equally many of each.

    A kind with unequal numbers of each size stays one group.
    """
    kinds = [_by_size(kind) for kind in _by_policy(pages)]
    even = [kind for kind in kinds if len(set(map(len, kind))) == 1]
    least = max((len(kind[0]) for kind in even if len(kind) > 1), default=0)
    if not least:
        raise UnsupportedError(
            "cannot tell how vLLM groups these layers, since none has an indexer"
        )
    repeats = [len(kind[0]) for kind in even]
    lengths = range(max(repeats), least - 1, -1)
    length = min(lengths, key=lambda each: sum(-count % each for count in repeats))  # least padding
    counts = [ceil_div(len(kind[0]), length) if kind in even else 1 for kind in kinds]
    largest = max(
        sum(
            size[0].nbytes * (1 if _is_state(size) else ceil_div(len(size), count)) for size in kind
        )
        for kind, count in zip(kinds, counts, strict=True)
    )
    groups: list[Group] = []
    for kind, count in zip(kinds, counts, strict=True):
        if _is_state(kind[0]):  # states are split further, so that they never enlarge the block
            count = max(count, ceil_div(len(kind[0]), largest // kind[0][0].nbytes))
        groups += [[page for size in kind for page in size[n::count]] for n in range(count)]
    return groups


def _is_state(pages: Group) -> bool:
    return pages[0].kind is PoolKind.RECURRENT


def _enlarged(page: Page, nbytes: int) -> Page:
    """With more tokens if that fills it exactly, and otherwise with padding."""
    if page.kind is not PoolKind.RECURRENT and nbytes % page.nbytes == 0:
        return replace(page, tokens=page.tokens * nbytes // page.nbytes, nbytes=nbytes)
    if page.latent:
        raise UnsupportedError("cannot tell how vLLM pads latent rows of different sizes")
    return replace(page, nbytes=nbytes)


def _by_policy(pages: Iterable[Page]) -> list[Group]:
    kinds: dict[object, Group] = {}
    for page in pages:
        kinds.setdefault(page.policy, []).append(page)
    return list(kinds.values())


def _by_size(pages: Group) -> list[Group]:
    sizes = dict.fromkeys(page.nbytes for page in pages)
    return [[page for page in pages if page.nbytes == size] for size in sizes]


def _dealt(pages: Group, count: int) -> list[Group]:
    return [pages[first::count] for first in range(count)]
