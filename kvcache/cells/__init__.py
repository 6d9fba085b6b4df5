"""Cells and the ordered (position, cell) index: a KV cache's bookkeeping, with no tensors.

>>> cells = CellArray(16)
>>> index = PositionIndex(cells)
>>> index.append([70, 71, 72, 73], positions=[0, 1, 1, 4])
>>> index.token_at(3)
72
>>> twin = index.fork()
>>> cells.used
4
"""

from kvcache.cells.array import CellArray
from kvcache.cells.index import PositionIndex

__all__ = ["CellArray", "PositionIndex"]
