"""Serve a trace on the prefix tree alone. With only full attention, that is the whole story."""

from dataclasses import dataclass

from kvcache.prefix import eviction
from kvcache.prefix.chain import HashChain
from kvcache.prefix.node import PrefixCursor
from kvcache.prefix.tree import PrefixTree
from kvcache.reuse import Reason, Reuse


@dataclass(eq=False)
class _Finished:
    """What the policy is told of a request."""

    chain: HashChain
    cursor: PrefixCursor
    prompt_length: int
    reusable_length: int
    reuse_limit: int
    reuse: Reuse


def serve(tree: PrefixTree, chain: HashChain, capacity: int) -> Reuse:
    """Cache as much of a prompt as fits, and evict for it."""
    length = min(len(chain.tokens), capacity)
    match = tree.match(chain, length, tree.start())
    reuse, end = (
        Reuse(match.length, match.length, Reason.PARTIAL),
        tree.insert(chain, length, match),
    )
    tree.finish(_Finished(chain, end, length, length, length, reuse), is_kept=True)
    if tree.size > capacity:
        tree.hold(end, None)
        eviction.limit_idle_tokens(tree, capacity - length)
        tree.release(end)
    return reuse
