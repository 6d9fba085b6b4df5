"""What the books tell a policy, and the two questions that they ask it.

The questions are where to take a checkpoint, and what to evict. No answer can make a hit wrong.
These base classes are complete, trivial policies. The `policy` package has the default ones, which
keep their own records.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, Protocol

from kvcache.prefix.chain import HashChain
from kvcache.prefix.node import Checkpoint, CheckpointReason, Node, PrefixCursor
from kvcache.reuse import Reuse


class Request(Protocol):
    """A live sequence, as far as a policy may look. `SequenceState` says what each field means."""

    chain: HashChain
    cursor: PrefixCursor
    prompt_length: int
    reusable_length: int
    reuse_limit: int
    reuse: Reuse


class TreeObserver:
    """Is told how the tree's shape changes, so that it can keep records by node."""

    def on_split(self, head: Node, tail: Node) -> None:
        """The new node `head` has taken the first tokens of `tail`."""

    def on_join(self, head: Node, tail: Node) -> None:
        """`head` has taken all the tokens of its only child `tail`, which is gone."""

    def on_shorten(self, leaf: Node) -> None:
        """A leaf has lost its last tokens. If it has none left, it is gone."""


class EvictionPolicy(TreeObserver):
    """Chooses the cached prefix to shorten next. This one takes any leaf that may be shortened."""

    def next_victim(self, evictable: Collection[Node]) -> Node:
        return next(iter(evictable))

    def is_disposable(self, branch: Node) -> bool:
        """Whether to drop an idle side branch at once, to keep a long path quick to match."""
        return False

    def on_evictable(self, node: Node, is_evictable: bool) -> None:
        """A node has become an idle leaf, or has stopped being one."""

    def on_use(self, node: Node) -> None:
        """The prefix that ends with this node has just been used."""

    def on_reject(self, node: Node) -> None:
        """A node's tokens were a rejected draft, or the end of a dead beam."""

    def on_finish(self, request: Request, split: Callable[[PrefixCursor], Node]) -> None:
        """A request has ended. `split` gives the node that ends at a cursor, and makes one."""


class CheckpointPolicy(TreeObserver):
    """Chooses checkpoints. This one takes only those that the caller names, and evicts the oldest.

    The books also keep one wherever a sequence resumes or ends, since that costs no pass.
    """

    def plan(self, request: Request, match: PrefixCursor, hints: list[int]) -> Iterable[int]:
        """The lengths at which a new request should take checkpoints."""
        return hints

    def replan(self, request: Request) -> Iterable[int]:
        """More such lengths, for a request that has caught up with others."""
        return ()

    def victims(self, kept: Collection[Checkpoint]) -> Iterator[Checkpoint]:
        """Each checkpoint, in the order in which to evict them. Any may go between two turns."""
        return iter(list(kept))

    def hit_probability(self, checkpoint: Checkpoint) -> float:
        """The likeliest are saved with a sequence."""
        return 0.0

    def on_checkpoint(
        self, request: Request, checkpoint: Checkpoint, reason: CheckpointReason
    ) -> None:
        """A request has taken a checkpoint, or has found one there already."""

    def on_remove(self, checkpoint: Checkpoint) -> None:
        """A checkpoint is about to go."""

    def on_fork(self, request: Request, fork: Request) -> None:
        """A second request goes on from the same tokens."""

    def on_release(self, request: Request, is_kept: bool) -> None:
        """A request has ended. One that is not kept says nothing about later prompts."""


class Policies(NamedTuple):
    eviction: EvictionPolicy
    checkpoints: CheckpointPolicy


def trivial_policies() -> Policies:
    return Policies(EvictionPolicy(), CheckpointPolicy())
