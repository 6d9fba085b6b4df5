"""Checkpoints: window cells and recurrent state, kept so that a sequence can resume there.

A checkpoint is filed on the node of the prefix tree that has its last token, by its length. It has
no hash of its own, and goes when that token does.
"""

from collections.abc import Callable, Mapping

from kvcache._util.arrays import Ints, Mask
from kvcache.cells.array import CellArray
from kvcache.cells.table import Span
from kvcache.errors import audit
from kvcache.prefix.nearby import Nearby
from kvcache.prefix.node import Checkpoint, CheckpointReason, PrefixCursor
from kvcache.prefix.policy import CheckpointPolicy
from kvcache.prefix.tree import PrefixTree


class Checkpoints:
    """Owns the `kept` checkpoints, and one cached reference to each of their cells.

    They stay until a pool needs their room. Short windows take so little of that that their number
    needs a limit too, which is `most`.
    """

    def __init__(
        self, tree: PrefixTree, policy: CheckpointPolicy, most: int, evictions: int
    ) -> None:
        self._tree, self.policy, self._most = tree, policy, most
        self.kept: dict[Checkpoint, None] = {}  # a set, the oldest first
        self.evictions = evictions

    def add(
        self, cursor: PrefixCursor, spans: Mapping[CellArray, Span], reason: CheckpointReason
    ) -> Checkpoint:
        """Keep cells that end at `cursor`, unless there is a checkpoint already."""
        length = cursor.length
        if (old := cursor.last_checkpoint(length)) and old.length == length:
            old.add_reason(reason)
            return old
        if len(self.kept) >= self._most:
            self.evict(next(self.policy.victims(self.kept)))
        new = Checkpoint(
            cursor, length, {each: span.copy() for each, span in spans.items()}, reason
        )
        _share_cells(new)
        for array, span in new.spans.items():
            array.cache(span.cells)
        self._tree.attach_checkpoint(new)
        self.kept[new] = None
        return new

    def free_cells(self, array: CellArray, wanted: int) -> None:
        """Evict until `wanted` cells are free. That must be no more than `array.available`."""
        victims = self.policy.victims(self.kept)
        while array.free < wanted:
            checkpoint = next(victims)
            if not array.in_use(checkpoint.spans[array].cells).all():
                self.evict(checkpoint)

    def evict_cells(self, array: CellArray, unwanted: Callable[[Ints], Mask]) -> None:
        """Evict each checkpoint that has a cell which `unwanted` picks. O(checkpoints)."""
        for checkpoint in [each for each in self.kept if unwanted(each.spans[array].cells).any()]:
            self.evict(checkpoint)

    def evict(self, checkpoint: Checkpoint) -> None:
        self._remove(checkpoint)
        self.evictions += 1

    def clear(self) -> None:
        for checkpoint in list(self.kept):
            self._remove(checkpoint)

    def check(self) -> None:
        filed = [each for node in self._tree.root.subtree() for each in node.checkpoints]
        audit(sorted(map(id, filed)) == sorted(map(id, self.kept)), "checkpoints are counted")
        for checkpoint in self.kept:
            node, length = checkpoint.cursor.find()
            audit(checkpoint in node.checkpoints, "a checkpoint is filed on its prefix")
            stops = {length, *(span.stop for span in checkpoint.spans.values())}
            audit(stops == {checkpoint.length}, "a checkpoint's rows end at its length")

    def _remove(self, checkpoint: Checkpoint) -> None:
        self.policy.on_remove(checkpoint)
        self._tree.detach_checkpoint(checkpoint)
        del self.kept[checkpoint]
        for array, span in checkpoint.spans.items():
            array.uncache(span.cells)


def _share_cells(new: Checkpoint) -> None:
    """Where an older checkpoint has whole pages of the same prefix, use those instead."""
    earliest = min(span.start for span in new.spans.values())
    if earliest >= new.length - 1:  # just a state
        return
    for shared, older in Nearby(new.cursor, beyond=True).checkpoints:
        if shared > earliest:
            for array, span in new.spans.items():
                size, theirs = array.page_size, older.spans[array]
                start = max(span.start, -(-theirs.start // size) * size)
                theirs = theirs.between(start, shared // size * size)
                span.between(theirs.start, theirs.stop).cells[:] = theirs.cells
