"""What an engine with its own tensors is told of one step: only the numbers that say where."""

from dataclasses import dataclass

from kvcache._util.arrays import Ints32


@dataclass(frozen=True, eq=False)
class Table:
    """Made by `Step.table`. The arrays are read-only int32, and hold until the step ends.

    Sequences are in the order of the step's mapping. A sequence's row `r` is in the cell
    `pages[b, r // page_size] * page_size + r % page_size`.
    """

    copies: Ints32
    """[n, 2]: (from, to) cells, to copy before writing. No cell is in both columns."""
    slots: Ints32
    """[tokens]: the cell for each new token. This is vLLM's `slot_mapping`."""
    query_starts: Ints32
    """[sequences + 1]: where each sequence's tokens begin in the step."""
    pages: Ints32
    """[sequences, most]: each sequence's pages in order, padded with 0. This is a block table."""
    lengths: Ints32
    """[sequences]: its rows, from the start of its first page to this step's last token."""
    visible: Ints32
    """[2, tokens]: token `t` sees the rows `visible[0, t] <= r < visible[1, t]` of its sequence.

    A row that no token sees may hold anything.
    """
